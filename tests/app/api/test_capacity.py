"""`taillens capacity`, against reruns on plain engines that share no code with the replay."""

import json
import random
from dataclasses import replace

import pyarrow as pa
import pytest

import taillens
from taillens import InputError, NoDataError
from taillens.query.dataset import dataset_of
from taillens.query.loading import Origin, Trace
from taillens.query.source import InMemory
from taillens_data.joins.arrays import with_column
from taillens_data.recordings import FOLDER
from taillens_data.summaries import LoadSummary
from taillens_data.tables import Rows
from taillens_data.window import Window
from tests.diagnosis.looped import at_client, closed_loop
from tests.diagnosis.plain.costs import realistic_costs
from tests.diagnosis.plain.engine import simulate
from tests.diagnosis.plain.inputs import Engine, Request, Settings
from tests.diagnosis.plain.spans import to_rows


def trace(*tables, summaries=()):
    rows = Rows(pa.concat_tables(tables)) if tables else Rows()
    return Trace(dataset_of(InMemory(rows)), Origin("test", (), None, Window()), summaries=tuple(summaries))


def attainment(table, slo):
    return taillens.diagnose(trace(table), slo=slo).goodput.attainment


def summary(users, per_s, e2e_ms, **more):
    stated = {"requests_per_s": per_s, "output_tokens_per_s": 100 * per_s, "completed": 1000} | more
    e2e = {"mean": 1000 * users / per_s} | e2e_ms
    return LoadSummary(tool="test", concurrency=users, latencies_ms={"e2e": e2e}, **stated)


SWEEP = [
    summary(64, 10, {"p50": 6000, "p99": 9000}),
    summary(1, 1, {"p50": 1000, "p99": 1200}),
    summary(16, 9, {"p50": 1700, "p99": 2500}),
    summary(4, 3.5, {"p50": 1100, "p99": 1400}),
]


def sized(levels=SWEEP, **asked):
    return taillens.capacity(trace(summaries=levels), **asked)


def test_a_sweep_gives_users_replicas_and_cost_as_worked_out_by_hand():
    result = sized(slo="e2e=3s", traffic="5x", gpu_hour=3.24)
    assert [(each.concurrency, each.meets_slo) for each in result.levels] == [
        (1, True),
        (4, True),
        (16, True),
        (64, False),
    ]
    assert (result.max_concurrency, result.max_requests_per_s, result.at_least) == (16, 9, False)
    assert result.replicas == 6  # for 5 × 10 requests/s
    assert result.cost_per_million_tokens == pytest.approx(1)  # 900 tokens/s are 3.24 million an hour
    assert result.knee.concurrency == 16
    assert sized(slo="e2e=3s", traffic=18).replicas == 2


def test_stated_replicas_divide_the_capacity():
    assert any("taken to be one replica" in each for each in sized().warnings)
    result = sized(slo="e2e=3s", gpu_hour=3.24, current={"replicas": 4})
    assert (result.max_concurrency, result.max_requests_per_s, result.warnings) == (4, 2.25, ())
    assert result.cost_per_million_tokens == pytest.approx(4)


@pytest.mark.parametrize(
    ("slo", "users", "text"),
    [
        ("e2e=10s", 64, "at least 64 users"),
        ("e2e=2s", 4, "at least 4 users"),  # at 16, the limit lies between the P50 and the P99
        ("e2e=500ms", None, "No level meets"),
        ("e2e=1100ms", None, "No level is known to meet"),
        ("ttft=1s", None, "No level is known to meet"),
    ],
)
def test_no_more_is_claimed_than_the_percentiles_show(slo, users, text):
    result = sized(slo=slo, traffic=100)
    assert (result.max_concurrency, result.replicas is None) == (users, users is None)
    assert text in result.text


def test_failures_and_a_missed_repeat_count_against_a_level():
    quick = {"p99": 1000}
    assert sized([*SWEEP[1:], summary(32, 20, quick, failed=200)], slo="e2e=3s").max_concurrency == 16
    repeated = sized([*SWEEP, summary(16, 5, {"p50": 3100})], slo="e2e=3s")
    assert (repeated.max_concurrency, repeated.at_least) == (4, False)
    assert "that a repeat or a higher level met" in repeated.warnings[0]
    assert sized([summary(16, 8, quick), *SWEEP], slo="e2e=3s").max_requests_per_s == 8


def test_without_an_slo_there_are_the_levels_and_the_knee_if_they_show_it():
    result = sized()
    assert (result.text.startswith("The knee is at 16 users"), result.max_concurrency) == (True, None)
    assert (sized(SWEEP[1:]).knee, sized(SWEEP[1:]).text.endswith("above 4 users.")) == (None, True)
    alone = sized(SWEEP[:1])
    assert (len(alone.levels), alone.knee) == (1, None)
    assert any("No other level can be predicted" in each for each in alone.warnings)


@pytest.mark.parametrize(
    "asked",
    [
        {"traffic": "5x"},
        {"slo": "e2e=3s", "traffic": "lots"},
        {"slo": "e2e=3s", "traffic": "-2x"},
        {"slo": "e2e=3s", "gpu_hour": float("nan")},
        {"current": {"replicas": 0}},
    ],
)
def test_a_bad_question_is_refused(asked):
    with pytest.raises(InputError):
        sized(**asked)


def test_levels_of_two_models_are_refused_and_those_of_two_workloads_get_a_warning():
    with pytest.raises(InputError, match="one model"):
        sized([replace(SWEEP[0], model="a"), replace(SWEEP[1], model="b")])
    assert "not one sweep" in sized([replace(SWEEP[0], output_tokens_per_s=5000), SWEEP[1]]).warnings[0]


def staged(users, **more):
    labels = [[("stage", f"{users} users"), ("concurrency", str(users))]] * 200
    ids = [f"{users}-{number}" for number in range(200)]
    return closed_loop(users, 200, cap=8, attributes=labels, trace_id=ids, request_id=ids, **more)


@pytest.mark.slow
def test_the_stages_of_one_run_are_diagnosed_apart_and_one_may_have_failed_whole():
    result = taillens.capacity(
        trace(staged(24), staged(2), staged(8), staged(48, outcome="failed")), slo="ttft=300ms"
    )
    assert [(each.concurrency, each.measured, each.meets_slo) for each in result.levels] == [
        (2, True, True),
        (8, True, True),
        (24, True, False),
        (48, True, False),
    ]
    assert (result.levels[2].cause, result.knee.concurrency, result.max_concurrency) == ("slot_limit", 8, 8)
    assert result.flag == "--max-num-seqs 32"


@pytest.mark.slow
def test_spans_go_with_the_stage_of_their_client():
    spans = closed_loop(4, 200, outcome=["completed"] * 150 + ["failed"] * 50)
    stages = [[("stage", "first" if number < 150 else "second")] for number in range(200)]
    clients = with_column(at_client(spans, attributes=stages), "request_id", spans["request_id"])
    found = {each.name: each for each in taillens.capacity(trace(spans, clients), slo="e2e=60s").levels}
    assert [(found[name].requests, found[name].attainment) for name in ("first", "second")] == [
        (150, 1),
        (50, 0),
    ]


@pytest.mark.slow
def test_one_level_of_a_closed_loop_predicts_the_others():
    slo = "tpot=16ms"
    result = taillens.capacity(trace(closed_loop(8)), slo=slo)
    users = int(result.max_concurrency)
    assert (result.measured, [each.concurrency for each in result.levels if each.measured]) == (False, [8])
    assert "as predicted from 8 users" in result.text
    assert attainment(closed_loop(round(0.8 * users), seed=1), slo) > 0.9
    assert attainment(closed_loop(round(1.25 * users), seed=1), slo) < 0.9
    rerun = taillens.diagnose(trace(closed_loop(users, 50 * users, seed=1)))
    assert result.max_requests_per_s == pytest.approx(rerun.throughput.requests_per_s, rel=0.15)
    tuned = taillens.tune(trace(closed_loop(8)), slo=slo)
    assert (tuned.current.max_concurrency, "at 8 users" in tuned.text) == (users, True)


@pytest.mark.slow
def test_a_loose_slo_gives_only_a_lower_bound_and_says_how_far_it_is():
    result = taillens.capacity(trace(closed_loop(4, 200)), slo="e2e=60s")
    assert (result.max_concurrency, result.at_least) == (32, True)
    assert "8.0 times the load" in result.text


@pytest.mark.slow
def test_a_batch_of_one_size_leaves_the_cost_of_a_larger_one_open():
    assert "Other costs fit this run" in taillens.capacity(trace(closed_loop(4)), slo="tpot=16ms").warnings[0]


@pytest.mark.slow
def test_a_run_with_failures_predicts_nothing():
    outcomes = ["failed" if number % 20 == 0 else "completed" for number in range(200)]
    result = taillens.capacity(trace(closed_loop(4, 200, outcome=outcomes)), slo="e2e=60s")
    assert (len(result.levels), result.max_concurrency, result.at_least) == (1, 4, True)
    assert "5% of the requests failed" in result.warnings[0]


@pytest.mark.slow
def test_one_user_predicts_nothing():
    result = taillens.capacity(trace(closed_loop(1, 60)), slo="e2e=60s")
    assert (len(result.levels), "at least 1 user and" in result.text) == (1, True)


def at_rate(per_s, seconds=60):
    rng = random.Random(per_s)
    arrivals = sorted(rng.uniform(0, 1000 * seconds) for _ in range(round(per_s * seconds)))
    requests = [
        Request(f"r{k}", at, rng.randint(200, 900), rng.randint(30, 90)) for k, at in enumerate(arrivals)
    ]
    engine = Engine(Settings(), realistic_costs(random.Random(1)))
    return to_rows(simulate(engine, requests).results).requests


@pytest.mark.slow
def test_spans_of_an_open_loop_predict_the_highest_rate():
    slo = f"tpot={1.5 * taillens.diagnose(trace(at_rate(8))).metrics.tpot_ms.p95:.1f}ms"
    result = taillens.capacity(trace(at_rate(8)), slo=slo)
    most = result.max_requests_per_s
    assert attainment(at_rate(round(0.8 * most)), slo) > 0.9 > attainment(at_rate(round(1.25 * most)), slo)


@pytest.mark.slow
def test_the_command_names_the_cap_of_a_real_run(taillens):
    asked = "capacity", FOLDER / "slot-limit", "--slo", "ttft=200ms", "--traffic", "2x", "--gpu-hour", "4"
    found = json.loads(taillens(*asked, "--json").out)
    assert {"concurrency", "requests_per_s", "attainment", "cause", "measured"} <= set(found["levels"][0])
    assert (found["flag"], found["replicas"]) == ("--max-num-seqs 52", 3)
    assert [each["cause"] for each in found["levels"] if each["measured"]] == ["slot_limit"]
    assert found["text"].split(",")[0] in taillens(*asked).out


def test_a_gpu_log_alone_is_no_level():
    with pytest.raises(NoDataError, match="Each PATH is a level"):
        taillens.capacity(FOLDER / "healthy-a" / "gpu.csv")


@pytest.mark.slow
def test_two_runs_at_nearly_one_rate_are_repeats_and_no_sweep():
    run = FOLDER / "healthy-a"
    found = taillens.capacity([run / "metrics.prom.gz", run / "spans.jsonl.gz"], slo="ttft=200ms")
    assert len({each.offered_per_s for each in found.levels if each.measured}) == 2
    assert (found.measured, found.at_least) == (False, False)
    assert "The knee is predicted at" in found.details[0]


@pytest.mark.slow
def test_a_run_with_slow_steps_gives_falling_attainment_and_the_capacity_without_them():
    result = taillens.capacity(FOLDER / "emulated-fleet", slo="ttft=1s")
    met = [each.attainment for each in result.levels]
    assert met == sorted(met, reverse=True)
    assert "on 2 replicas" in result.text
    assert any("Without them the SLO would hold up to" in each for each in result.warnings)
