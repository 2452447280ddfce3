"""The time range in the toolbar: what it is now, and the ways to change it."""

from contextlib import suppress

import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.base.times import SECOND, timestamp
from taillens.base.zones import Zone
from taillens.dashboard import url, widgets
from taillens.dashboard.context import Context
from taillens_data.errors import InputError
from taillens_diagnosis.core.results import Period
from taillens_diagnosis.findings.trend import DAY_NS

_RECENT = ("5m", "15m", "1h", "6h", "24h", "7d")
_FORGET = dict.fromkeys(url.OF_A_RANGE)
_BEFORE_PAUSE = "range before the pause"
_TYPED = (
    "A time such as 14:30 or 2026-03-01 14:30, or 15m for 15 minutes ago. A request counts where it arrived."
)


def show(context: Context, period: Period | None, zone: Zone) -> None:
    """`period` is None when the view could not be diagnosed, which a wrong range may be the reason for."""
    view, live = context.view, context.is_live
    end_ns = period.end_ns if period else None
    with st.popover(_name(period, zone), icon=":material/schedule:"):
        if live:
            recent = view.since if view.since in _RECENT and not view.until else None
            st.pills("The last", _RECENT, **url.bound("recent", recent, _last))
        field("since", "Since", "an hour before the end" if live else "the start", zone, end_ns)
        field("until", "Until", "the end", zone, end_ns)
        widgets.caption("Or drag over any chart of time.")
    if view.since or view.until:
        if period and period.start_ns is not None and period.end_ns is not None:
            wider = _doubled(period.start_ns, period.end_ns)
            url.button("", wider, key="zoom-out", help="Zoom out", icon=":material/zoom_out:")
        meaning = "Back to the last hour" if live else "Back to the whole run"
        url.button("Reset", _last(None), key="reset-range", help=meaning)


def fixed(data: DiagnosisView) -> dict[str, str]:
    """The parameters that give these same figures later: no `15m`, and no span that arrives after now."""
    window = data.options.window
    ends = {"since": window.since_ns, "until": window.until_ns}
    stamps = {name: timestamp(time_ns) for name, time_ns in ends.items() if time_ns is not None}
    return stamps | ({"paused": str(data.trace.as_of_ns)} if data.trace.now_ns else {})


def pause_button(context: Context, data: DiagnosisView) -> None:
    view = context.view

    def pause() -> None:
        held = fixed(data)
        st.session_state[_BEFORE_PAUSE] = {(held.get("since"), held.get("until")): (view.since, view.until)}
        url.update(held)

    def resume() -> None:
        """The range moves again as it did, unless the user chose another while paused."""
        ends = (view.since, view.until)
        since, until = st.session_state.pop(_BEFORE_PAUSE, {}).get(ends, ends)
        url.update({"since": since, "until": until, "paused": None})

    if view.paused:
        st.button("Paused", "pause", "Click to follow new requests", resume, icon=":material/play_arrow:")
    else:
        st.button("Live", "pause", "Click to hold these figures", pause, icon=":material/pause:")


def field(name: str, label: str, when_empty: str, zone: Zone, near_ns: int | None = None) -> None:
    """The URL has the time in UTC, so that a link means the same in any zone.

    A time of day is taken on the day that puts it closest to `near_ns`.
    """

    def changes(text: str) -> url.Changes:
        if (
            near_ns
            and (day_ns := _typed_ns(f"{zone.wall(near_ns).date()} {text.strip()}", zone))
            and ":" in text
        ):
            text = timestamp(day_ns + round((near_ns - day_ns) / DAY_NS) * DAY_NS)
        return {name: text.strip() if (ns := _typed_ns(text, zone)) is None else timestamp(ns), **_FORGET}

    time_ns = _typed_ns(stored := url.get(name) or "", Zone())
    shown = stored if time_ns is None else zone.exact(time_ns).removesuffix(".000")
    st.text_input(
        f"{label} ({zone.label})", placeholder=when_empty, help=_TYPED, **url.bound(name, shown, changes)
    )


def _name(period: Period | None, zone: Zone) -> str:
    if period is None or period.start_ns is None or period.end_ns is None:
        return "Time range"
    return zone.range(period.start_ns, period.end_ns)


def _last(length: str | None) -> url.Changes:
    return {"since": length, "until": None, "paused": None, **_FORGET}


def _doubled(start_ns: int, end_ns: int) -> url.Changes:
    half = max(end_ns - start_ns, SECOND) // 2
    return {"since": timestamp(max(start_ns - half, 0)), "until": timestamp(end_ns + half), **_FORGET}


def _typed_ns(text: str, zone: Zone) -> int | None:
    """None for a duration such as 15m, and for invalid text, which the page reports later."""
    with suppress(InputError):
        return zone.parse_ns(text) if "-" in text else None
    return None
