"""The frame around a page that is about one view of one run."""

from collections.abc import Callable

import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.base.zones import Zone
from taillens.dashboard import controls, share, time_range, url, widgets
from taillens.dashboard.context import PAUSE_NOW, Context
from taillens_data.errors import TaillensError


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
            share.show(context, data)
        try:
            if needs_requests and data.why_no_diagnosis:
                widgets.info(data.why_no_diagnosis)
            else:
                draw(context, data)
        except TaillensError as error:
            widgets.error(error)
        if follows:
            context.follow(data, **ignored)

    return show
