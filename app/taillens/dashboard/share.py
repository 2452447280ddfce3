"""Taking a view elsewhere: a link that will not move, a report, a command."""

import shlex
from collections.abc import Mapping
from functools import partial
from urllib.parse import urlencode, urlsplit

import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.base.times import timestamp
from taillens.dashboard import time_range, url, widgets
from taillens.dashboard.context import Context

_FLAGS = {"length": "length-class", "group_by": "group-by"}
_NO_FLAG = ("tz", "paused", "where")  # the last has a flag for each of its parts
_MS = 10**6


def show(context: Context, data: DiagnosisView) -> None:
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
