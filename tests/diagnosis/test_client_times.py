"""A load tester's times alone, from the plain simulator and from loops on a plain engine."""

import random
from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from taillens_data.joins.arrays import with_column
from taillens_data.tables import Rows
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.shard import baseline_of
from taillens_diagnosis.measure.closed_loop import closed_loop as loop_of
from taillens_diagnosis.whatif.predict import predict
from tests.diagnosis.looped import at_client, closed_loop
from tests.diagnosis.pipeline import analyze, diagnose, request_table
from tests.diagnosis.plain.costs import LinearCosts
from tests.diagnosis.plain.engine import simulate
from tests.diagnosis.plain.inputs import Engine, Request, Settings, Slowdown
from tests.diagnosis.plain.spans import to_rows
from tests.diagnosis.simulated import START_NS, nanoseconds, requests_table

ANY = AnalysisOptions(any_metric=True, predicts=False)
COSTS = LinearCosts(base=10, sequence=0.1, prefill_token=0.05)


def chats(count=300, per_s=8.0, seed=0):
    rng, now, found = random.Random(seed), 0.0, []
    for number in range(count):
        now += rng.expovariate(per_s / 1000)
        found.append(Request(f"{seed}-{number}", now, rng.randint(200, 1400), rng.randint(30, 120)))
    return found


def streamed(requests, slowdowns=(), **settings):
    """What a client saves of each stream."""
    results = simulate(Engine(Settings(**settings), COSTS, slowdowns), requests, logged=True).results
    table = at_client(to_rows(results).requests)
    gaps = [nanoseconds(np.diff(each.tokens_at)).tolist() for each in results]
    return with_column(table, "chunk_gaps_ns", pa.array(gaps))


def without_chunks(table):
    return with_column(table, "chunk_gaps_ns", pa.nulls(len(table)))


def found_in(table):
    return diagnose(Rows(table), ANY)


DOCUMENTS = [Request(f"document-{k}", 5000 + 9000 * k, 16_000, 40) for k in range(4)]
RUNS = {
    "long_output": lambda: streamed(chats()),
    "mixed_batch": lambda: streamed(chats() + DOCUMENTS),
    "slot_limit": lambda: streamed(chats(), slots=9),
    "kv_pressure": lambda: streamed(chats(), kv_tokens=8500),
    "stall": lambda: streamed(chats(), (Slowdown(15_000, 17_000),)),
}


@pytest.mark.parametrize("seen", [lambda table: table, without_chunks], ids=["chunks", "first and last"])
@pytest.mark.parametrize("cause", RUNS)
def test_the_planted_cause_is_named(cause, seen):
    finding = found_in(seen(RUNS[cause]())).finding
    assert (finding.cause, finding.fault, finding.evidence) == (cause, cause != "long_output", "client only")


def test_the_harm_of_long_prompts_matches_a_twin_run_without_them():
    ledger = request_table(Rows(RUNS["mixed_batch"]()), ANY).to_pylist()
    said = {row["request_id"]: row for row in ledger}
    twin = RUNS["long_output"]().to_pylist()
    measured = [said[row["request_id"]]["e2e_ms"] - row["e2e_ns"] / 1e6 for row in twin]
    mixed = [said[row["request_id"]]["causes_ms"]["mixed_batch"] for row in twin]
    assert np.corrcoef(measured, mixed)[0, 1] > 0.95
    assert sum(mixed) == pytest.approx(sum(measured), rel=0.15)


@pytest.mark.parametrize("seen", [lambda table: table, without_chunks], ids=["chunks", "first and last"])
def test_two_replicas_are_not_taken_for_one_engine(seen):
    slow = (Slowdown(0, 10**6, 1.5),)
    both = pa.concat_tables([streamed(chats()), streamed(chats(seed=1), slow)])
    finding = found_in(seen(both)).finding
    assert (finding.cause, "several replicas" in finding.record_next) == ("unexplained", True)


def test_a_cap_and_a_cache_that_look_alike_are_left_open():
    finding = found_in(at_client(closed_loop(32, cap=10, equal=True))).finding
    assert (finding.cause, "state max_num_seqs" in finding.record_next) == ("unexplained", True)


def test_slow_requests_that_follow_idle_time_are_told_apart_by_it():
    cold = np.arange(200) % 12 == 5
    ttft = np.where(cold, 300.0, 30.0) + np.random.default_rng(0).uniform(0, 5, 200)
    table = requests_table(
        200,
        boundary="client",
        arrival_ns=START_NS + nanoseconds(np.cumsum(np.where(cold, 15_000, 1000))),
        ttft_ns=nanoseconds(ttft),
        e2e_ns=nanoseconds(ttft + 490),
        prompt_tokens=np.full(200, 300, np.int32),
        output_tokens=np.full(200, 50, np.int32),
    )
    finding = found_in(table).finding
    assert finding.cause == "unexplained"
    assert "of the 10 slowest came after 14.5 s or more with no request in flight" in finding.text


@pytest.mark.parametrize("side", [lambda spans: spans, at_client], ids=["spans", "client"])
@pytest.mark.parametrize(("clients", "equal"), [(1, False), (7, False), (40, False), (24, True)])
def test_a_closed_loop_shows_in_the_arrivals(side, clients, equal):
    assert loop_of(Traffic.of(side(closed_loop(clients, 200, equal=equal)))).clients == clients


@pytest.mark.parametrize("per_s", [0.5, 8, 20])
def test_an_open_loop_is_not_taken_for_a_closed_one(per_s):
    at_a_constant_rate = [Request(str(k), 1000 * k / per_s, 500, 60) for k in range(200)]
    for requests in (chats(200, per_s), at_a_constant_rate):
        assert loop_of(Traffic.of(without_chunks(streamed(requests)))) is None


@pytest.mark.parametrize("side", [lambda spans: spans, at_client], ids=["spans", "client"])
def test_the_opening_burst_is_the_tests_own_and_no_overload(side):
    finding = found_in(side(closed_loop(64, 600))).finding
    assert not finding.fault
    assert "the test's own start, when 64 clients sent at once" in finding.text


@pytest.mark.parametrize("seed", range(3))
def test_the_last_steps_of_a_closed_loop_show_what_a_batch_costs(seed):
    def on_a_cpu(clients):
        spans = closed_loop(clients, 200, seed=seed, base_ms=1, sequence_ms=1.4, chunks=True)
        return with_column(at_client(spans), "chunk_gaps_ns", spans["chunk_gaps_ns"])

    real = Traffic.of(on_a_cpu(2))
    prediction = predict(
        baseline_of(analyze(Rows(on_a_cpu(8)), AnalysisOptions()).shards), {"concurrency": 2}
    )
    assert prediction.predicted.e2e_ms.p50 == pytest.approx(np.median(real.e2e) / 1e6, rel=0.15)


@cache
def capped_loop():
    return baseline_of(analyze(Rows(at_client(closed_loop(32, cap=10))), AnalysisOptions()).shards)


@pytest.mark.parametrize(
    ("changes", "rerun"),
    [({"max_num_seqs": 20}, {"clients": 32, "cap": 20}), ({"concurrency": 6}, {"clients": 6, "cap": 10})],
)
def test_a_closed_loop_is_replayed_closed_so_its_throughput_is_predicted(changes, rerun):
    real, prediction = Traffic.of(at_client(closed_loop(**rerun))), predict(capped_loop(), changes)
    per_s = len(real) / ((real.arrival + real.e2e).max() / 1e9)
    assert per_s != pytest.approx(prediction.rates.requests_per_s.observed, rel=0.2)
    assert prediction.rates.requests_per_s.predicted == pytest.approx(per_s, rel=0.1)
    assert prediction.predicted.e2e_ms.p50 == pytest.approx(np.median(real.e2e) / 1e6, rel=0.12)
