"""The Streamlit application: its settings and its pages."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import streamlit as st
from starlette.routing import BaseRoute
from streamlit.web.bootstrap import load_config_options

from taillens.dashboard import browser, url, widgets
from taillens.dashboard.cache import REFRESH_S, Cache
from taillens.dashboard.context import Context
from taillens.dashboard.frame import sidebar_settings, with_diagnosis
from taillens.dashboard.views import (
    alerts,
    batches,
    capacity,
    compare,
    data,
    fleet,
    gpu,
    overview,
    request,
    whatif,
)
from taillens.query.loading import default_run
from taillens.server.auth import LOGIN_PATH
from taillens.server.services import Services
from taillens_data.errors import TaillensError

# The path in the URL, the title, the icon, and the function that draws the page. The first is the default.
PAGES = (
    ("overview", "Overview", "troubleshoot", with_diagnosis(overview.show)),
    ("fleet", "Fleet", "dns", with_diagnosis(fleet.show, replicas=False)),
    ("batches", "Batches", "view_timeline", with_diagnosis(batches.show)),
    ("request", "Request", "manage_search", with_diagnosis(request.show, follows=False)),
    ("gpu", "GPU and memory", "memory", with_diagnosis(gpu.show)),
    ("whatif", "What if", "tune", with_diagnosis(whatif.show, follows=False)),
    ("capacity", "Capacity", "speed", with_diagnosis(capacity.show, lengths=False, follows=False)),
    (
        "compare",
        "Compare",
        "compare_arrows",
        with_diagnosis(compare.show, lengths=False, own_range=compare.has_own_range),
    ),
    ("alerts", "Alerts", "notifications", alerts.show),
    ("data", "Data", "database", data.show),
)
UNEXPECTED = "This page failed, through a fault in taillens. The server's log has the details."

_log = logging.getLogger(__name__)
_MARK = '<path d="M0 15V8h2V1h3v6h3v4h2v4z" fill="#2F80C8"/><path d="M10 12h3v1h3v2h-6z" fill="#D55E00"/>'
_NAME = '<text x="20" y="14" style="font: 600 14px sans-serif" fill="#2F80C8">taillens</text>'
_SVG = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} 16">{}</svg>'


def dashboard_app(services: Services, routes: Sequence[BaseRoute]) -> st.App:
    load_config_options(_options(services))
    cache = Cache()

    def script() -> None:
        show(services, cache)

    return st.App(script, routes=routes)


def show(services: Services, cache: Cache) -> None:
    st.set_page_config(page_icon=_SVG.format(16, _MARK), layout="wide", initial_sidebar_state=200)
    st.logo(_SVG.format(80, _MARK + _NAME), icon_image=_SVG.format(16, _MARK))
    browser.set_up()
    runs = services.store.runs()
    filled = [run for run in runs if run.requests or run.samples]
    if filled and url.get("run") is None:
        url.update({"run": default_run(filled).name})  # named, or the link would change with the next import
    context = Context(services, cache, url.View.current(), runs)
    for path, title, _, draw in PAGES:
        # No icon here: Streamlit would fetch it from a font host, as the tab's favicon.
        context.pages[path] = st.Page(
            partial(draw, context), title=f"{title} · taillens", url_path=path, default=not context.pages
        )
    # Its own menu would drop the view from the URL.
    page = st.navigation(list(context.pages.values()), position="hidden")
    with st.sidebar:
        browser.every(REFRESH_S, "menu", lambda _: _menu(context))  # for the count of firing alerts
        st.space("xsmall")
        sidebar_settings(context)
        if context.read_only:
            st.caption(f"Read only. [Sign in]({LOGIN_PATH}) to make changes.")
    with suppress(TaillensError):  # a wrong zone, which the page will name
        widgets.reword_for(context.zone, services.store.folder)
    try:
        page.run()
    except TaillensError as error:
        widgets.error(error)
    except Exception:  # Streamlit's own message would send the user to its cloud
        _log.exception("The page /%s failed.", page.url_path)
        widgets.error(UNEXPECTED)


def _menu(context: Context) -> None:
    firing = alerts.firing_count(context)
    with st.container(gap="xxsmall"):
        for path, title, icon, _ in PAGES:
            badge = f" :red-badge[{firing}]" if path == "alerts" and firing else ""
            context.link(path, title + badge, icon=f":material/{icon}:")


def _options(services: Services) -> dict[str, object]:
    settings = services.config.server
    return {
        "browser.gatherUsageStats": False,
        "client.disableDataExport": True,  # `widgets` has copy buttons, and CSV that is safe in a spreadsheet
        "client.showErrorDetails": "none",
        "client.showErrorLinks": False,
        "client.toolbarMode": "viewer",
        "global.developmentMode": False,
        "global.disableWidgetStateDuplicationWarning": True,
        "server.address": settings.host,
        "server.baseUrlPath": "",
        # Streamlit asks an outside service for its own address before it judges an origin it does not know.
        "server.corsAllowedOrigins": [settings.public_url] if settings.public_url else [],
        "server.enableAgentApi": False,
        "server.fileWatcherType": "none",
        "server.headless": True,
        "server.maxUploadSize": services.config.limits.max_upload_mib,
        "theme.baseFontSize": 15,
        "theme.baseRadius": "0.4rem",
        "theme.headingFontSizes": ["2rem", "1.6rem", "1.15rem", "1.25rem"],
        "theme.metricValueFontSize": "1.65rem",
        "theme.metricValueFontWeight": 600,
        "theme.paddingTop": "0rem",
        "theme.paddingBottom": "3rem",
        "theme.light.primaryColor": "#0072B2",
        "theme.dark.primaryColor": "#3B8FD9",
    }
