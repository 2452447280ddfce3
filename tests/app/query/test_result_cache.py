import pickle
import time
from dataclasses import replace

import pytest

from taillens.query import evidence, pipeline, result_cache
from taillens.query.loading import load, load_stored
from taillens_data.store import Store
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from tests.app.query import runs
from tests.data.upkeep import add_live
from tests.diagnosis.simulated import START_NS

pytestmark = pytest.mark.usefixtures("streamed")

EARLY = Window(START_NS, START_NS + 100 * 10**9)


@pytest.fixture
def worked(monkeypatch):
    """The options of each analysis that was computed."""
    asked, analysis = [], pipeline._analyze
    monkeypatch.setattr(
        pipeline,
        "_analyze",
        lambda trace, options, *more: asked.append(options) or analysis(trace, options, *more),
    )
    return asked


def test_a_later_command_gets_the_same_answer_without_working(tmp_path, worked):
    with Store(tmp_path) as store:
        store.import_rows(runs.engine("a", 1), "run")
    first, again = (evidence.diagnosis(load(data_dir=tmp_path).dataset, AnalysisOptions()) for _ in range(2))
    assert (len(worked), first) == (1, again)


def test_whatever_could_change_a_result_makes_a_new_one(store, worked, monkeypatch):
    rows = runs.changed(runs.stock().requests, boundary="client", replica="client").sort_by("arrival_ns")
    add_live(store, Rows(rows[1:-1]))

    def is_new(percentile=99):
        before = len(worked)
        evidence.diagnosis(
            load_stored(store, "live", EARLY).dataset,
            AnalysisOptions(percentile=percentile, window=EARLY, now_ns=time.time_ns()),
        )
        return len(worked) > before

    assert [is_new(), is_new()] == [True, False]
    add_live(store, Rows(rows[-1:]))
    assert not is_new()  # far beyond the window
    assert is_new(percentile=90)
    for change in (
        lambda: add_live(store, Rows(rows[:1])),
        lambda: add_live(store, replace(runs.engine("a", 1), requests=rows[:0])),
        lambda: store.state_conditions("live", {"max_num_seqs": "8"}),
        lambda: monkeypatch.setattr(result_cache, "code_hash", lambda: "next"),
    ):
        change()
        assert [is_new(), is_new()] == [True, False]


def test_a_provisional_result_is_not_cached(store):
    add_live(store, runs.stock())
    window = load_stored(store, "live", Window()).dataset
    assert result_cache.ResultCache.of(window, AnalysisOptions(now_ns=START_NS + 401 * 10**9)) is None


def test_a_value_that_is_not_ours_is_a_miss(store, worked):
    store.import_rows(runs.untimed(), "run")
    trace = load_stored(store, "run", Window())
    first = evidence.diagnosis(trace.dataset, AnalysisOptions())
    [name] = trace.dataset.stored.derived.names()
    trace.dataset.stored.derived.write(name, pickle.dumps(first))
    assert evidence.diagnosis(trace.dataset, AnalysisOptions()) == first
    assert len(worked) == 2
