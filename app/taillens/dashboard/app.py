"""The Streamlit application: its settings and its pages."""

from collections.abc import Sequence
from functools import partial

import streamlit as st
from starlette.routing import BaseRoute
from streamlit.web.bootstrap import load_config_options

from taillens.dashboard.context import Context
from taillens.dashboard.views import data, overview
from taillens.server.services import Services

# The path in the URL, the title, and the function that draws the page. The first is the default.
# No page has an icon: Streamlit would fetch it from a font host, as the tab's favicon.
PAGES = (
    ("overview", "Overview", overview.show),
    ("data", "Data", data.show),
)

_FAVICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path d="M0 15V8h2V1h3v6h3v4h2v4z" fill="#0072B2"/><path d="M10 12h3v1h3v2h-6z" fill="#D55E00"/></svg>'
)


def dashboard_app(services: Services, routes: Sequence[BaseRoute]) -> st.App:
    load_config_options(_options(services))

    def script() -> None:
        show(services)

    return st.App(script, routes=routes)


def show(services: Services) -> None:
    st.set_page_config(page_title="taillens", page_icon=_FAVICON, layout="wide")
    context = Context(services, {})
    for path, title, draw in PAGES:
        context.pages[path] = st.Page(
            partial(draw, context), title=title, url_path=path, default=not context.pages
        )
    st.navigation(list(context.pages.values())).run()


def _options(services: Services) -> dict[str, object]:
    settings = services.config.server
    return {
        "browser.gatherUsageStats": False,
        "client.disableDataExport": True,  # tables have a download that is safe to open in a spreadsheet
        "client.showErrorDetails": "none",
        "client.showErrorLinks": False,
        "client.toolbarMode": "viewer",
        "global.developmentMode": False,
        "server.address": settings.host,
        "server.baseUrlPath": "",
        # Streamlit asks an outside service for its own address before it judges an origin it does not know.
        "server.corsAllowedOrigins": [settings.public_url] if settings.public_url else [],
        "server.enableAgentApi": False,
        "server.fileWatcherType": "none",
        "server.headless": True,
        "server.maxUploadSize": services.config.limits.max_upload_mib,
        "theme.baseFontSize": 15,
        "theme.headingFontSizes": ["2rem", "1.6rem", "1.3rem", "1.3rem"],
        "theme.metricValueFontSize": "1.7rem",
        "theme.paddingTop": "3rem",
        "theme.light.primaryColor": "#0072B2",
        "theme.dark.primaryColor": "#56B4E9",
    }
