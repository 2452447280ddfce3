"""The controls of the What if page. Each is a parameter in the URL, named as `taillens whatif` names it."""

from collections.abc import Mapping, Sequence

import streamlit as st

from taillens.base.escaping import for_markdown
from taillens.dashboard import url
from taillens_diagnosis.simulator.router import ROUTINGS
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.changes import KEYS, POLICIES
from taillens_diagnosis.whatif.results import Setting

SET, CURRENT = "set.", "current."

_AS_NOW = "as now"
_LABELS = {
    "max_num_batched_tokens": "Token budget",
    "max_num_seqs": "Running requests",
    "isolate_prompts_over": "Move prompts over",
    "max_output_tokens": "Cut outputs at",
    "rate_scale": "Arrival rate, ×",
    "replicas": "Replicas",
}
_SWITCHES = ("separate_queues", "mixed_chunks", "stalls", "slow_steps")
_CHOICES = {"policy": POLICIES, "routing": ROUTINGS, **dict.fromkeys(_SWITCHES, ("true", "false"))}


def from_url(prefix: str) -> dict[str, str]:
    given = st.query_params.to_dict().items()
    return {
        name.removeprefix(prefix): value for name, value in sorted(given) if name.startswith(prefix) and value
    }


def only(changes: Mapping[str, str]) -> url.Changes:
    """These changes, in place of any others."""
    return {SET + name: None for name in from_url(SET)} | {
        SET + name: value for name, value in changes.items()
    }


def panel(typed: Mapping[str, str], settings: Sequence[Setting], baseline: Baseline) -> None:
    now = {each.name: each.value for each in settings} | {
        "rate_scale": "1",
        "replicas": str(baseline.replicas),
    }
    with st.container(border=True, gap="xxsmall"):
        with st.grid(len(_LABELS), min_column_width=130, gap="medium"):
            for name, stops in _stops(baseline).items():
                _slider(name, stops, now.get(name, "0"), typed.get(name))
        others = [name for name in KEYS if name not in _LABELS]
        used = sum(name in typed for name in others)
        title = f"More settings ({used} set)" if used else "More settings"
        with st.expander(title, type="compact", key="more-settings"):
            _fields(SET, others, typed, now)


def statements(stated: Mapping[str, str]) -> None:
    with st.expander(
        "State the engine's real settings, where the trace does not show them", bool(stated), type="compact"
    ):
        _fields(CURRENT, [name for name, key in KEYS.items() if key.engine_setting], stated, {})


def _stops(baseline: Baseline) -> dict[str, Sequence[float]]:
    requests, replicas = baseline.as_is.requests, baseline.replicas

    def doubling(low: float, high: float) -> list[float]:
        return [2**power for power in range(24) if low <= 2**power <= max(high, 2 * low)]

    return {
        "max_num_batched_tokens": doubling(64, 32768),
        "max_num_seqs": doubling(2, 1024),
        "isolate_prompts_over": doubling(max(requests.prompt.min(), 16), requests.prompt.max()),
        "max_output_tokens": doubling(8, requests.output.max()),
        "rate_scale": [0.25, 0.5, 0.75, 0.9, 1.1, 1.25, 1.5, 2, 3, 4],
        "replicas": [max(round(replicas * each), 1) for each in (0.5, 0.75, 1.25, 1.5, 2, 3, 4)]
        + [replicas + 1],
    }


def _slider(name: str, stops: Sequence[float], now: str, typed: str | None) -> None:
    """`as now` takes its place among the stops, which is at the top where there is no limit."""
    values = {f"{stop:g}" for stop in stops} - {now} | set(filter(None, [typed]))
    resting = _AS_NOW if now == "0" else f"{now} (now)"

    def place(option: str) -> float:
        digits = now if option == resting else option
        return (float(digits) if digits.replace(".", "", 1).isdecimal() else 0) or float("inf")

    st.select_slider(
        _LABELS[name],
        sorted([*sorted(values), resting], key=place),
        format_func=for_markdown,
        help=f"`{name}`: {KEYS[name].about}",
        **url.bound(
            SET + name, typed or resting, lambda chosen: {SET + name: None if chosen == resting else chosen}
        ),
    )


def _fields(prefix: str, names: Sequence[str], typed: Mapping[str, str], now: Mapping[str, str]) -> None:
    with st.grid(4, min_column_width=210):
        for name in names:
            key, value = KEYS[name], typed.get(name)
            label, meaning = key.about[0].upper() + key.about[1:], f"`{name}`: {key.wanted}"
            empty = _AS_NOW if now.get(name, "0") == "0" else f"{now[name]} (now)"
            if choices := _CHOICES.get(name):
                options = list(dict.fromkeys(filter(None, [*choices, value])))
                st.selectbox(
                    label, options, None, help=meaning, placeholder=empty, **url.bound(prefix + name, value)
                )
            else:
                st.text_input(label, help=meaning, placeholder=empty, **url.bound(prefix + name, value or ""))
