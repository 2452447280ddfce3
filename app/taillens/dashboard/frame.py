"""The frame around a page that is about one view of one run, with the ways to share that view."""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from urllib.parse import urlencode, urlsplit

import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.base.times import timestamp
from taillens.base.zones import Zone
from taillens.dashboard import controls, time_range, url, widgets
from taillens.dashboard.context import PAUSE_NOW, Context
from taillens_data.errors import TaillensError

_FLAGS = {"length": "length-class", "group_by": "group-by"}
_NO_FLAG = ("tz", "paused", "where")  # the last has a flag for each of its parts
_MS = 10**6


def with_diagnosis(
    draw: Callable[[Context, DiagnosisView], None],
    *,
    lengths: bool = True,
    replicas: bool = True,
    follows: bool = True,
    needs_requests: bool = False,
    own_range: Callable[[], bool] = lambda: False,
) -> Callable[[Context], None]:
    """`lengths` and `replicas` are false where those stand side by side, so that their filter is ignored.

    `follows` is false where a refresh would distract.
    `own_range` says whether the page now chooses the time range itself, so that the toolbar offers none.
    """

    def show(context: Context) -> None:
        if context.view.run is None:
            st.switch_page(context.pages["data"])
        bar, live = controls.toolbar(context, lengths, replicas), context.is_live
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
        with widgets.showing_errors():
            if needs_requests and data.why_no_diagnosis:
                widgets.info(data.why_no_diagnosis)
            else:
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
