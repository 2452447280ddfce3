"""The controls that all pages share: the toolbar above, and the settings in the sidebar."""

from collections.abc import Callable, Collection

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from taillens.base.escaping import for_markdown
from taillens.dashboard import browser, url, widgets
from taillens.dashboard.context import Context
from taillens_diagnosis.core.options import Lengths
from taillens_diagnosis.core.slo import Metric

_LENGTHS: dict[str, str] = {
    Lengths.SHORT: "Short requests",
    Lengths.LONG_PROMPT: "Long prompts",
    Lengths.LONG_OUTPUT: "Long outputs",
}
_SLO_HELP = "Bounds, and the share that must meet them: ttft=200ms,tpot=50ms,offline.e2e=60s,target=95%"
_WHERE_HELP = (
    "An attribute and its value. Put commas between several, and double quotes around one that holds a "
    "comma. The other requests still count as causes of delay."
)


def toolbar(context: Context, lengths: bool, replicas: bool) -> DeltaGenerator:
    """Returns the place for the time range, which is drawn once the period is known."""
    view = context.view
    with widgets.row(gap="xsmall"):
        runs = sorted(
            (run for run in context.runs if run.requests or run.samples), key=lambda run: -run.run_id
        )
        st.selectbox(
            "Run",
            list(dict.fromkeys([*(run.name for run in runs), view.run])),
            label_visibility="collapsed",
            icon=":material/database:",
            width=185,
            **url.bound("run", view.run, url.to_run),
        )
        run = next((run for run in runs if run.name == view.run), None)
        traffic = context.traffic(run) if run else []
        _filter("model", view.model, {each.model for each in traffic if each.model is not None})
        if replicas:
            _filter("replica", view.replica, {each.replica for each in traffic})
        if lengths:
            _filter("length", view.length, list(map(str, Lengths)), lambda name: _LENGTHS.get(name, name))
        metric = (view.metric or Metric.E2E).lower()
        st.segmented_control(
            "Tail of",
            list(map(str, Metric)),
            required=True,
            format_func=str.upper,
            label_visibility="collapsed",
            **url.bound(
                "metric",
                metric if metric in list(Metric) else None,
                # E2E is the default, under which the finding weighs all three latencies.
                lambda name: {"metric": None if name == Metric.E2E else name, "band": None},
            ),
        )
        if view.where:  # the sidebar, which sets it, may be closed
            label, meaning = (
                for_markdown(view.where[:40]),
                "Only these requests are shown. Click to show all.",
            )
            url.button(
                label, {"where": None}, key="clear-where", help=meaning, icon=":material/filter_alt_off:"
            )
        st.space("stretch")
        return st.container(horizontal=True, wrap=browser.is_narrow(), width="content", gap="xsmall")


def _filter(name: str, chosen: str | None, names: Collection[str], show: Callable[[str], str] = str) -> None:
    if len(names) > 1 or chosen is not None:
        st.selectbox(
            name.capitalize(),
            sorted({*names, *filter(None, [chosen])}),
            None,
            show,
            placeholder=f"All {name}s",
            label_visibility="collapsed",
            width=150,
            **url.bound(name, chosen),
        )


def settings(context: Context) -> None:
    own = context.services.config.slo
    st.text_input(
        "SLO",
        placeholder="ttft=200ms,tpot=50ms",
        help=_SLO_HELP,
        **url.bound("slo", context.slo or "", lambda text: {"slo": text.strip() or (own and "none")}),
    )
    _text("Only requests with", "where", "tenant.id=archive", _WHERE_HELP)
    _text(
        "Group by", "group_by", "the tenant", "An attribute. The Overview gets a row for each of its values."
    )
    url.open_choice("Tail from percentile", "percentile", ["90", "95", "99", "99.9"], "99")
    meaning = "Or type one, such as Europe/Paris or +02:00."
    url.open_choice("Time zone", "tz", ["UTC", st.context.timezone], "UTC", help=meaning)


def _text(label: str, name: str, example: str, meaning: str) -> None:
    bound = url.bound(name, url.get(name) or "", lambda text: {name: text.strip()})
    st.text_input(label, placeholder=example, help=meaning, **bound)
