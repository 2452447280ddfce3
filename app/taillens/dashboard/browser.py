"""The server's side of page.js."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from zoneinfo import available_timezones

import streamlit as st

_SCRIPT, _STYLE = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.js", "page.css"))
_NARROW = "narrow screen"
_zones = cache(available_timezones)


def set_up() -> None:
    """Once in each run of the script, before anything is drawn."""

    def remember() -> None:
        if report := st.session_state["script-width"].get("fired"):
            st.session_state[_NARROW] = bool(report["narrow"])

    st.html(f"<style>{_STYLE}</style>")
    _mount("script-width", {"narrow": is_narrow()}, remember)


def is_narrow() -> bool:
    return bool(st.session_state.get(_NARROW))


def zone() -> str:
    """The browser's own, if this machine knows it."""
    return name if (name := st.context.timezone or "") in _zones() else "UTC"


def every(seconds: float, name: str, draw: Callable[[bool], None]) -> None:
    """Calls `draw` now with False, and from then on, without the rest of the page, with True.

    Streamlit's `run_every` also fires while the server is changing pages, which leaves the new page blank.
    This timer fires only while nothing is running.
    """

    @st.fragment
    def timed() -> None:
        draw(_mount(f"script-{name}", {"everyMs": seconds * 1000}, lambda: None))

    timed()


def _mount(key: str, data: object, on_fired: Callable[[], None]) -> bool:
    # Registered here, since at import there is no Streamlit runtime to keep it.
    script = st.components.v2.component("taillens_page", js=_SCRIPT)
    return bool(script(key=key, data=data, on_fired_change=on_fired).get("fired"))
