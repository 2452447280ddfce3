"""Predictions from scrapes, against reruns of the plain simulator."""

from dataclasses import replace

import numpy as np
import pytest

import taillens
from taillens_data.errors import InputError, NoDataError
from taillens_data.recordings import FOLDER
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.diagnose import baseline, diagnose
from taillens_diagnosis.scrapes.history import Histogram
from taillens_diagnosis.scrapes.model import part
from taillens_diagnosis.scrapes.model.workload import _lengths
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.whatif.predict import predict
from tests.diagnosis.plain.draws import p99s
from tests.diagnosis.plain.scrapes import to_rows, to_text
from tests.diagnosis.scrapes.engines import (
    FAULTS,
    FLEETS,
    START_NS,
    chats,
    fleet_text,
    scraped,
    sharing_a_prefix,
    together,
    traced,
)


def fitted(rows, **settings):
    return baseline(Dataset(rows), AnalysisOptions(settings=settings))


def assert_near(prediction, *reruns):
    for metric, real in p99s(each for rerun in reruns for each in rerun.run().results).items():
        said = getattr(prediction.predicted, f"{metric}_ms")
        assert said.p99_low <= real <= said.p99_high, metric
        assert said.p99 == pytest.approx(real, rel=0.3), metric


@pytest.mark.parametrize(
    ("fault", "changes", "stated"),
    [
        ("slot_limit", {"max_num_seqs": 256}, {}),
        ("kv_pressure", {"kv_cache_tokens": 500_000}, {"kv_cache_tokens": "3200"}),
        ("slow_steps", {"slow_steps": False}, {}),
    ],
)
def test_a_fix_is_predicted_as_its_rerun(fault, changes, stated):
    assert_near(predict(fitted(scraped(fault), **stated), changes), chats())


def test_todays_p99s_lie_in_their_buckets_and_are_called_estimates():
    found = predict(fitted(scraped("slot_limit")), {})
    bounds = diagnose(Dataset(scraped("slot_limit")), AnalysisOptions(predicts=False)).scraped.histograms
    for key in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert bounds[key].p99.low <= getattr(found.observed, key).p99 <= bounds[key].p99.high
    assert found.estimated
    assert "estimates within a histogram's bucket" in found.warnings[0]
    assert ("max_num_seqs", "9", "inferred") in [tuple(vars(each).values()) for each in found.current]


@pytest.mark.slow
def test_without_histograms_no_latency_is_called_observed():
    found = predict(fitted(scraped("slot_limit", histograms=False)), {"max_num_seqs": 256})
    assert (found.observed.ttft_ms, found.observed.e2e_ms, found.replay_error) == (None, None, {})
    assert found.predicted.ttft_ms.p99_high > 2.5 * found.predicted.ttft_ms.p99_low
    remedy = diagnose(Dataset(scraped("slot_limit", histograms=False)), AnalysisOptions()).remedies[0]
    assert remedy.gain is None
    assert int(remedy.flag.removeprefix("--max-num-seqs ")) > 9


def test_a_sample_of_spans_stands_in_for_the_histograms():
    sample = traced(FAULTS["slot_limit"](), lambda _, place: place < 0.15)
    found = predict(fitted(together(sample, scraped("slot_limit", histograms=False))), {"max_num_seqs": 256})
    assert "from the sample of spans" in found.warnings[0]
    assert_near(found, chats())


@pytest.mark.slow
def test_a_slow_replica_is_told_from_its_peers():
    found = fitted(to_rows(fleet_text("slow_steps")))
    assert found.slowest_replica == "pod-1"
    assert_near(predict(found, {"slow_steps": False}), *FLEETS[None]())


def test_a_remedy_has_a_value_and_a_gain():
    best = diagnose(Dataset(scraped("slot_limit")), AnalysisOptions()).remedies[0]
    assert best.flag == f"--max-num-seqs {best.gain.changes['max_num_seqs']}"
    assert best.gain.after_ms == pytest.approx(p99s(chats().run().results)["ttft"], rel=0.3)


@pytest.mark.slow
def test_a_run_that_the_replay_cannot_reproduce_gets_no_prediction():
    """Its cap came into force half-way."""
    capped = replace(chats().engine.settings, slots=6)
    rows = to_rows(to_text(chats().with_engine(changes=((60_000, capped),))))
    with pytest.raises(NoDataError, match="does not reproduce this run"):
        fitted(rows)
    found = diagnose(Dataset(rows), AnalysisOptions())
    assert (found.remedies[0].flag, found.remedies[0].gain) == ("--max-num-seqs N", None)
    assert "nothing is predicted" in found.warnings[-1]


def test_clients_that_wait_for_their_answers_are_not_replayed_as_fixed_arrivals():
    counters = [line for line in to_text(chats()).splitlines(True) if ":num_requests_" not in line]
    times = sorted({line.split()[-1] for line in counters})
    labels = '{pod="pod-0",model_name="model",engine="0"}'
    steady = [f"vllm:num_requests_running{labels} 24 {time}\n" for time in times]
    with pytest.raises(NoDataError, match="24 requests were always in flight"):
        fitted(to_rows("".join(counters + steady)))


def test_what_a_kv_cache_does_to_hits_is_not_guessed():
    with pytest.raises(InputError, match="its hits"):
        predict(fitted(to_rows(to_text(sharing_a_prefix(10**9)))), {"kv_cache_tokens": 10**6})


def test_removing_a_stall_that_the_metrics_do_not_show_is_not_said_to_gain_nothing():
    with pytest.raises(InputError, match="no stalls to remove"):
        predict(fitted(scraped("slow_steps")), {"stalls": False})


def test_of_a_long_window_the_time_of_the_fault_is_replayed(monkeypatch):
    monkeypatch.setattr(part, "_MOST_REQUESTS", 360)
    found = fitted(scraped("slow_steps"))
    first, last = (found.cases[0].arrival_ns[found.cases[0].requests.timed][[0, -1]] - START_NS) / 1e9
    assert len(found.requests) < 0.6 * found.selected
    assert first < 45 < 80 < last


def test_documents_beyond_the_last_edge_keep_their_size_and_their_interval():
    edges = np.array([200, 500, 1000, 10_000, 20_000, np.inf])
    histogram = Histogram(edges, np.array([[300.0, 600, 90, 0, 5, 5]]))
    block, totals = np.repeat(np.arange(10), 100), np.array([30_000.0] * 9 + [230_000])
    lengths = _lengths(histogram, block, totals, np.random.default_rng(0))
    assert lengths.sum() == pytest.approx(totals.sum(), rel=0.01)
    assert block[lengths > 5000].tolist() == [9] * 10
    assert lengths.max() < 40_000


@pytest.mark.slow
def test_a_token_budget_that_nothing_shows_is_called_assumed():
    def budget(**stated):
        current = predict(fitted(scraped("mixed_batch"), **stated), {}).current
        return next((each.value, each.source) for each in current if each.name == "max_num_batched_tokens")

    assert budget() == ("8192", "assumed")
    assert budget(max_num_batched_tokens="8192") == ("8192", "stated")


@pytest.mark.slow
def test_gains_that_are_not_shown_do_not_put_cutting_prompts_first():
    found = taillens.diagnose(FOLDER / "kv-pressure" / "metrics.prom.gz").remedies
    assert [each.gain for each in found] == [None] * len(found)
    assert (found[0].action[:19], found[-1].action) == ("Double the KV cache", "Shorten the prompts.")
