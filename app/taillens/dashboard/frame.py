"""The frame around the pages: the toolbar above, and the settings and ways to share in the sidebar."""

import shlex
from collections.abc import Callable, Collection, Mapping
from functools import partial
from urllib.parse import urlencode, urlsplit

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from taillens.api.view import DiagnosisView
from taillens.base.escaping import for_markdown
from taillens.base.times import timestamp
from taillens.base.zones import Zone
from taillens.dashboard import browser, time_range, url, widgets
from taillens.dashboard.context import PAUSE_NOW, Context
from taillens_data.errors import TaillensError
from taillens_diagnosis.core.options import Lengths
from taillens_diagnosis.core.slo import Metric

_FLAGS = {"length": "length-class", "group_by": "group-by"}
_NO_FLAG = ("tz", "paused", "where")  # the last has a flag for each of its parts
_MS = 10**6
_AUTO = "Auto"  # the latency that the finding is about
_UNFILTERED = "The filter does not apply to the engine's gauges."
_LENGTHS: dict[str, str] = {
    Lengths.SHORT: "Short requests",
    Lengths.LONG_PROMPT: "Long prompts",
    Lengths.LONG_OUTPUT: "Long outputs",
}
_SLO_HELP = "Bounds, and the share that must meet them: ttft=200ms,tpot=50ms,offline.e2e=60s,target=95%"
_WHERE_HELP = (
    "An attribute and its value, such as tenant.id=archive. Put commas between several, and double "
    "quotes around one that holds a comma. The other requests still count as causes of delay."
)


def with_diagnosis(
    draw: Callable[[Context, DiagnosisView], None],
    *,
    lengths: bool = True,
    replicas: bool = True,
    follows: bool = True,
    own_range: Callable[[], bool] = lambda: False,
) -> Callable[[Context], None]:
    """`lengths` and `replicas` are false where those stand side by side, so that their filter is ignored.

    `follows` is false where a refresh would distract.
    `own_range` says whether the page now chooses the time range itself, so that the toolbar offers none.
    """

    def show(context: Context) -> None:
        if context.view.run is None:
            st.switch_page(context.pages["data"])
        bar, live = _toolbar(context, lengths, replicas), context.is_live
        waiting = st.empty()  # the spinner's place, so that the page does not jump
        ignored = {name: None for name, used in (("length", lengths), ("replica", replicas)) if not used}
        if own_range():
            ignored |= {"since": None, "until": None}
        try:
            zone = context.zone
            with waiting, st.spinner("Diagnosing…", show_time=True):
                data = context.diagnose(**ignored)
        except TaillensError:
            with bar:  # the range may be what is wrong
                time_range.show(context, None, Zone())
            raise
        if live and context.view.paused == PAUSE_NOW:
            url.update(time_range.fixed(data))
            st.rerun()
        with bar:
            if not own_range():
                time_range.show(context, data.period, zone)
            if live:
                time_range.pause_button(context, data)
        with st.sidebar:
            _share(context, data)
        if context.view.where or context.view.model or (lengths and context.view.length):
            widgets.caption(_UNFILTERED)
        with widgets.showing_errors():
            draw(context, data)
        if follows:
            context.follow(data, **ignored)

    return show


def _share(context: Context, data: DiagnosisView) -> None:
    view = context.view.link({**time_range.fixed(data), "slo": context.slo})
    with st.popover("Share", icon=":material/share:", width="stretch"), st.container(width=460):
        st.caption("A link to this view, with these figures")
        widgets.code(f"{_page_url(context)}?{urlencode(st.query_params.to_dict() | view, safe=':,=')}")
        later = " It also counts requests of this range that end later." if data.trace.now_ns else ""
        st.caption(
            f"The Overview's figures, in a terminal on the server.{later} "
            "`taillens requests` with these options gives their rows."
        )
        widgets.code(_command(context, data, view))
        if data.result:
            report = partial(data.html, context.zone, context.services.store.markers(context.run.name))
            widgets.download("Report for a post-mortem (HTML)", report, "taillens-report.html", "text/html")


def _command(context: Context, data: DiagnosisView, view: Mapping[str, str]) -> str:
    options = {"data-dir": str(context.services.store.folder)}
    options |= {_FLAGS.get(name, name): value for name, value in view.items() if name not in _NO_FLAG}
    if data.trace.now_ns:
        options.setdefault("until", timestamp(max(data.trace.now_ns, data.period.end_ns or 0) + _MS))
    # As they were understood, since a page also takes TTFT and 99%.
    understood = {"metric": str(data.options.metric), "percentile": f"{data.options.percentile:g}"}
    flags = [f"--{name}={understood.get(name, value)}" for name, value in options.items()]
    filters = [f"--where={each}" for each in url.filters(view.get("where"))]
    return shlex.join(["taillens", "diagnose", *flags, *filters])


def _page_url(context: Context) -> str:
    here = urlsplit(st.context.url or context.services.urls.dashboard)
    site = context.services.config.server.public_url or f"{here.scheme}://{here.netloc}"
    return site.rstrip("/") + (here.path or "/")


def _toolbar(context: Context, lengths: bool, replicas: bool) -> DeltaGenerator:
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
        if lengths and (view.length or (run and run.requests)):
            _filter("length", view.length, list(map(str, Lengths)), lambda name: _LENGTHS.get(name, name))
        chosen = view.metric and view.metric.lower()
        st.segmented_control(
            "Tail of",
            [_AUTO, *map(str, Metric)],
            required=True,
            format_func=lambda name: name if name == _AUTO else name.upper(),
            label_visibility="collapsed",
            **url.bound(
                "metric",
                chosen if chosen in list(Metric) else _AUTO,
                lambda name: {"metric": None if name == _AUTO else name, "band": None},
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


def sidebar_settings(context: Context) -> None:
    own = context.services.slo
    st.text_input(
        "SLO",
        placeholder="None",
        help=_SLO_HELP,
        **url.bound("slo", context.slo or "", lambda text: {"slo": text.strip() or (own and "none")}),
    )
    _text("Only requests with", "where", "No filter", _WHERE_HELP)
    _text(
        "Group by", "group_by", "The tenant", "An attribute. The Overview gets a row for each of its values."
    )
    url.open_choice("Tail from percentile", "percentile", ["90", "95", "99", "99.9"], "99")
    meaning = "Or type one, such as Europe/Paris or +02:00."
    url.open_choice("Time zone", "tz", [browser.zone(), "UTC"], browser.zone(), help=meaning)


def _text(label: str, name: str, example: str, meaning: str) -> None:
    bound = url.bound(name, url.get(name) or "", lambda text: {name: text.strip()})
    st.text_input(label, placeholder=example, help=meaning, **bound)
