"""The conditions of two runs side by side, and which differences make them incomparable."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from taillens_data.conditions import VARIES
from taillens_diagnosis.compare.results import Condition
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.arrays import Floats, known

_ALWAYS = ("model", "precision", "tokenizer", "hardware", "engine", "engine_version", "data_version")
_NOT_CONDITIONS = ("note", "clock", "duration_s")
SIMILAR_RATIO = 1.25  # lengths and rates within this ratio
# An engine, its version and its settings are what a comparison usually tests. These are not.
_INCOMPARABLE = {
    "model": "so the work per token differs",
    "precision": "so speed may have been bought with answer quality, which is not measured",
    "tokenizer": "so token counts and TPOT are in different units",
    "hardware": "so the change is not the software's alone",
    "data_version": "so the requests are not the same",
    "streaming": "so first tokens are not timed alike",
    "boundary": "so one side includes the network and the other does not",
    "prompt_tokens": "so the work differs",
    "output_tokens": "so the work differs",
    "arrival_rate": "so the load differs",
    "request_rate": "so the load differs",
    "max_concurrency": "so the load differs",
}
OTHER_MEASURE = ("model", "tokenizer", "boundary")  # where these differ, no latency can be compared
INFERRED = " (inferred)"
_FIT_ERROR = 0.1  # a limit that was inferred can be this far from the true one
_MANY = 200  # requests on each side; the lengths and rates of fewer differ by up to twice by chance
_SAME_MODELS = 0.9  # of each side's requests must be for models that both sides serve

Measure = tuple[str | None, list[float]]  # as it is shown, and the figures that are compared


def conditions(base: Side, candidate: Side) -> tuple[Condition, ...]:
    ratio = SIMILAR_RATIO if min(len(base.traffic), len(candidate.traffic)) >= _MANY else 2
    load = {"prompt_tokens": _prompts, "output_tokens": _outputs, "arrival_rate": _rate}
    return (
        *side_by_side(*_stated(base, candidate)),
        *(measured(name, measure(base), measure(candidate), ratio) for name, measure in load.items()),
    )


def measured(name: str, before: Measure, after: Measure, ratio: float = SIMILAR_RATIO) -> Condition:
    """Its change is that of the figure that moved most."""
    ratios = [new / old for old, new in zip(before[1], after[1], strict=False) if old and new]
    most = max(ratios, key=lambda each: max(each, 1 / each), default=None)
    if most is None:
        return Condition(name, before[0], after[0], False)
    return Condition(name, before[0], after[0], max(most, 1 / most) > ratio, most - 1)


def side_by_side(before: Mapping[str, str], after: Mapping[str, str]) -> list[Condition]:
    names = [*_ALWAYS, *sorted((before.keys() | after.keys()) - {*_ALWAYS, *_NOT_CONDITIONS})]
    return [
        Condition(name, before.get(name), after.get(name), _differ(before.get(name), after.get(name)))
        for name in names
    ]


def unlike(found: Sequence[Condition]) -> list[Condition]:
    """Those that make the runs not comparable."""
    return [each for each in found if each.differs and each.name in _INCOMPARABLE]


def unlike_text(each: Condition) -> str:
    values = f"{each.base}, then {each.candidate}" if each.change is None else f"{each.change:+,.0%}"
    return f"the runs differ in {each.name.replace('_', ' ')} ({values}), {_INCOMPARABLE[each.name]}"


def _stated(base: Side, candidate: Side) -> tuple[dict[str, str], dict[str, str]]:
    """A rarely used model, such as an adapter that only one side happened to serve, is no difference."""
    before, after = _seen(base), _seen(candidate)
    old, new = base.traffic.tally("model"), candidate.traffic.tally("model")
    shared = old.keys() & new.keys()
    if shared and all(
        sum(each[name] for name in shared) >= _SAME_MODELS * sum(each.values()) for each in (old, new)
    ):
        before["model"] = after["model"] = _listed(shared)
    return _with_given(before, base), _with_given(after, candidate)


def _with_given(seen: dict[str, str], side: Side) -> dict[str, str]:
    return seen | {key: value for key, value in side.conditions.items() if value != VARIES or key not in seen}


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _seen(side: Side) -> dict[str, str]:
    traffic = side.traffic
    seen = {"boundary": str(side.selection.boundary)}
    if traffic.completed.any():
        seen["streaming"] = "no" if np.isnan(traffic.ttft).all() else "yes"
    for column in {"model", "engine"} & set(traffic.table.column_names):
        if names := traffic.tally(column):
            seen[column] = _listed(names)
    seen["replicas"] = str(len(pc.unique(traffic.table["replica"])))
    if side.analysis:
        fitted = max(side.analysis.diagnosis.replicas, key=lambda model: model.requests).settings
        seen |= {name: f"{value}{INFERRED}" for name, value in fitted.items() if name != "policy"}
    return seen


def _differ(before: str | None, after: str | None) -> bool:
    if before is None or after is None:
        return False
    old, new = (each.removesuffix(INFERRED).strip().lower() for each in (before, after))
    if INFERRED in before + after and old.isdecimal() and new.isdecimal():
        return not math.isclose(int(old), int(new), rel_tol=_FIT_ERROR)
    return old != new


def _prompts(side: Side) -> Measure:
    return _lengths(side.traffic.prompt_tokens)


def _outputs(side: Side) -> Measure:
    return _lengths(side.traffic.output_tokens[side.traffic.completed])


def _lengths(tokens: Floats) -> Measure:
    """Judged by the median and the mean: a P99 of lengths swings too much by chance."""
    tokens = known(tokens)
    if not len(tokens):
        return None, []
    median, p99 = np.percentile(tokens, [50, 99]).tolist()
    return f"median {median:,.0f}, mean {tokens.mean():,.0f}, P99 {p99:,.0f}", [median, float(tokens.mean())]


def _rate(side: Side) -> Measure:
    rate = side.arrival_rate
    return (None, []) if rate is None else (f"{rate:,.{1 if rate >= 1 else 3}f} requests/s", [rate])
