"""The diagnosis behind a page, kept until its run is next written."""

from dataclasses import dataclass

import streamlit as st

from taillens import api, frames
from taillens.dashboard.controls import Choice
from taillens.loading import load_stored, make_window
from taillens_data.errors import NoDataError
from taillens_data.runs import run_named
from taillens_data.store import Store
from taillens_data.window import Window
from taillens_diagnosis.results import Summary
from taillens_diagnosis.slo import Slo


@dataclass(frozen=True)
class Answer:
    label: str
    result: Summary | NoDataError
    over_time: frames.OverTime
    slo: Slo | None


def answer(store: Store, choice: Choice) -> Answer:
    run = run_named(store.runs(), choice.run)
    window = make_window(choice.since, choice.until, choice.model, choice.replica)
    return _answer(store, choice, window, (run.run_id, run.created_ns, run.revision))


@st.cache_resource(max_entries=16, show_spinner="Diagnosing…")
def _answer(_store: Store, choice: Choice, window: Window, version: tuple[int, ...]) -> Answer:
    trace = load_stored(_store, choice.run, window)
    question = api.question_for(trace, choice.metric, choice.percentile, choice.slo)
    try:
        result = api.diagnose(trace, metric=choice.metric, percentile=choice.percentile, slo=choice.slo)
    except NoDataError as error:
        bare = NoDataError(str(error))  # without the traceback, which would keep the rows in the cache
        return Answer(trace.origin.label, bare, frames.gauges_over_time(trace.rows, question), question.slo)
    return Answer(trace.origin.label, result, frames.over_time(trace.rows, question), question.slo)
