"""Runs that look like one fault and are another, or none. Some are made of the recordings of real vLLM."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import taillens
from taillens_data.joins.arrays import with_column
from taillens_data.recordings import FOLDER
from taillens_data.tables import Rows
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.shard import baseline_of
from taillens_diagnosis.measure.peer_groups import PeerGroup
from taillens_diagnosis.measure.routing import hot_intervals
from taillens_diagnosis.whatif.tune import tune
from tests.diagnosis.findings.fleets import chats, diagnosed, e2e_ms, fleet, pauses, run, seconds
from tests.diagnosis.pipeline import analyze
from tests.diagnosis.plain.costs import LinearCosts
from tests.diagnosis.plain.inputs import Engine, Settings, Slowdown
from tests.diagnosis.plain.spans import START_NS
from tests.diagnosis.plain.workloads import Workload
from tests.diagnosis.simulated import requests_table

QUICK_GPU = LinearCosts(base=3.5, sequence=0.02, context_token=3e-5, prefill_token=0.022, attention=6e-7)


def on_a_quick_gpu(requests, slowdowns=()):
    return Workload(Engine(Settings(), QUICK_GPU, slowdowns), ()).with_requests(requests).run().results


@cache
def recorded(name):
    return taillens.load(FOLDER / name / "spans.jsonl.gz").rows.requests


def one_after_another(*names):
    """On one engine, which is restarted between them."""
    tables, at_ns = [], START_NS
    for number, table in enumerate(map(recorded, names)):
        arrival = table["arrival_ns"].to_numpy()
        arrival = arrival - arrival.min() + at_ns
        table = with_column(table, "arrival_ns", pa.array(arrival))
        for column in ("trace_id", "span_id", "request_id"):
            table = with_column(table, column, pa.array(f"{number}-{e}" for e in table[column].to_pylist()))
        tables.append(with_column(table, "replica", pa.repeat("engine", len(table))))
        at_ns = int(arrival.max()) + 10 * 10**9
    return Rows(pa.concat_tables(tables))


def hot_replicas(arrivals_s):
    """Each replica's name, with the times of its requests."""
    tables = [
        requests_table(len(at), name, arrival_ns=START_NS + (at * 1e9).astype(np.int64), e2e_ns=10**9)
        for name, at in arrivals_s.items()
    ]
    traffic = Traffic.of(pa.concat_tables(tables))
    found = hot_intervals(traffic, PeerGroup("model", False, False, traffic.rows_by_replica))
    return {name: [each.load for each in intervals] for name, intervals in found.items() if intervals}


def arrivals(seed, since_s, until_s, rate=30):
    return np.random.default_rng(seed).uniform(since_s, until_s, round(rate * (until_s - since_s)))


BRIEF_PODS = {f"brief-{k}": arrivals(k, 3 * k, 3 * k + 0.27) for k in range(40)}


@pytest.mark.parametrize(
    "others",
    [
        BRIEF_PODS | {"b": arrivals(101, 0, 120)},
        BRIEF_PODS | {"b": np.r_[arrivals(101, 0, 45), arrivals(102, 70, 120)]},
        {f"rolling-{k}": arrivals(k, 4 * k, 4 * k + 4) for k in range(30)},
        {f"scaled-out-{k}": arrivals(k, 50, 65) for k in range(30)},
    ],
    ids=["brief pods", "and a restart", "a rolling restart", "an autoscaler"],
)
def test_an_even_share_is_of_the_replicas_that_were_up(others):
    assert hot_replicas({"a": arrivals(100, 0, 120)} | others) == {}


def test_a_hot_replica_is_still_found_among_pods_that_come_and_go():
    found = hot_replicas({"a": arrivals(100, 0, 120, 54), "b": arrivals(101, 0, 120, 6)} | BRIEF_PODS)
    assert found == {"a": [pytest.approx(1.8, abs=0.1)]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "caps"),
    [
        (("slot-limit", "healthy-a"), ["13", None]),
        (("slot-limit", "healthy-a", "slot-limit"), ["13", None, "13"]),
    ],
)
def test_a_remedy_leaves_the_uncapped_part_of_a_window_as_it_was(names, caps):
    result = diagnosed(one_after_another(*names))
    assert [model.settings.get("max_num_seqs") for model in result.replicas] == caps
    assert {result.finding.cause, *(each.cause for each in result.incidents)} == {Cause.SLOT_LIMIT}
    uncapped_ms = np.percentile(recorded("healthy-a")["ttft_ns"], 99) / 1e6
    assert result.remedies[0].gain.after_ms == pytest.approx(uncapped_ms, rel=0.2)


@pytest.mark.slow
def test_a_remedy_for_one_fault_leaves_another_in_the_same_window():
    result = diagnosed(one_after_another("kv-pressure", "slot-limit"), slo="ttft=200ms")
    capped_ms = recorded("slot-limit")["ttft_ns"].to_numpy() / 1e6
    gain = next(each.gain for each in result.remedies if "kv_cache_tokens" in each.gain.changes)
    assert gain.after_ms == pytest.approx(np.percentile(capped_ms, 99), rel=0.1)
    assert gain.attainment_after == pytest.approx(
        1 - np.sum(capped_ms > 200) / result.requests.completed, abs=0.02
    )


def capped(*caps):
    """Alike requests, so that the tokens in flight step with the cap."""
    parts = [
        [replace(e, prompt=300) for e in chats(k, 1.3 * cap, start_s=60 * k)] for k, cap in enumerate(caps)
    ]
    return fleet([each for part, cap in zip(parts, caps, strict=True) for each in run(part, slots=cap)])


@pytest.mark.parametrize("caps", [(4, 5), (6, 3)])
def test_a_changed_cap_is_named_with_both_values(caps):
    result = diagnosed(capped(*caps))
    assert result.finding.cause is Cause.SLOT_LIMIT
    assert any(f"max_num_seqs was {caps[0]}, and then {caps[1]}." in each for each in result.warnings)


@pytest.mark.slow
def test_processes_with_other_hash_seeds_give_the_same_answer(tmp_path):
    others = fleet(run(chats(7, seconds=100), pauses([30], 2000)), run(chats(8, 1, 100)), names=["b", "c"])
    pq.write_table(Rows.concat([capped(3, 6), others]).requests, path := tmp_path / "requests.parquet")
    program = (
        "import sys, msgspec, pyarrow.parquet as pq\n"
        "from tests.diagnosis.findings.fleets import Rows, diagnosed\n"
        "print(msgspec.json.encode(diagnosed(Rows(pq.read_table(sys.argv[1])), slo='ttft=200ms')).decode())"
    )
    answers = {
        subprocess.check_output(
            [sys.executable, "-c", program, path], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "01"
    }
    [answer] = answers
    assert any("max_num_seqs was 3, and then 6" in each for each in json.loads(answer)["warnings"])


@pytest.mark.parametrize("asked", [{}, {"metric": "ttft"}, {"metric": "tpot"}])
def test_one_brief_pause_is_no_fault(asked):
    result = diagnosed(fleet(on_a_quick_gpu(chats(4, 80, 15, 200), pauses([8], 110))), **asked)
    assert len(result.replicas[0].stalls) == 1
    assert (result.finding.fault, result.incidents) == (False, ())


def test_a_stall_costs_only_those_whom_it_or_its_backlog_met():
    requests = chats(3, 40, 20, 200)
    stalled, well = (
        e2e_ms(results := on_a_quick_gpu(requests, pauses([12], 600))),
        e2e_ms(on_a_quick_gpu(requests)),
    )
    harm = np.array([stalled[name] - well[name] for name in well])
    result = diagnosed(fleet(results))
    [incident] = result.incidents
    assert incident.requests == pytest.approx(np.sum(harm > 30), rel=0.15)
    assert incident.lost_ms / incident.requests == pytest.approx(harm[harm > 30].mean(), rel=0.15)
    assert (seconds(incident.start_ns), seconds(incident.end_ns)) == pytest.approx((12, 12.7), abs=0.2)


def with_arrivals_held(requests, since_ms=10_000, until_ms=11_500):
    held = [each for each in requests if since_ms <= each.arrival < until_ms]
    stamped = {each.id: until_ms + 3 + 0.7 * place for place, each in enumerate(held)}
    return [replace(each, arrival=stamped.get(each.id, each.arrival)) for each in requests]


def with_answers_held(rows, since_ms=10_000, until_ms=11_500):
    table, arrival = rows.requests, rows.requests["arrival_ns"].to_numpy()
    since, until = (START_NS + ms * 10**6 for ms in (since_ms, until_ms))
    for column in ("ttft_ns", "e2e_ns"):
        moment = arrival + table[column].to_numpy()
        table = with_column(
            table, column, pa.array(np.where((moment > since) & (moment < until), until, moment) - arrival)
        )
    return Rows(table)


@pytest.mark.parametrize(("rate", "prompt"), [(30, 200), (12, 1200)])
@pytest.mark.parametrize(
    ("paused", "cause", "words"),
    [
        ("the API server", Cause.FRONTEND, "the API server stood still for 1."),
        ("the whole process", Cause.STALL, "the engine stood still"),
        ("something before it", Cause.UNEXPLAINED, "No request arrived for 1."),
    ],
)
def test_arrivals_that_a_pause_held_back_are_no_overload(paused, cause, words, rate, prompt):
    stalls = pauses([10], 1500) if paused == "the whole process" else ()
    rows = fleet(on_a_quick_gpu(with_arrivals_held(chats(2, rate, 20, prompt)), stalls))
    result = diagnosed(with_answers_held(rows) if paused == "the API server" else rows)
    assert result.finding.cause is cause
    assert words in f"{result.finding.text} {result.finding.record_next}"
    assert {each.cause for each in result.incidents} <= {cause}


@pytest.mark.parametrize("quiet_s", [0, 0.5])
def test_a_real_burst_is_overload_even_after_a_quiet_moment(quiet_s):
    usual = [each for each in chats(2, 30, 20, 400) if not 10 - quiet_s < each.arrival / 1000 < 10]
    result = diagnosed(fleet(on_a_quick_gpu([*usual, *chats(3, 1000, 0.1, 400, start_s=10)])))
    assert result.finding.cause is Cause.OVERLOAD


@pytest.mark.slow
def test_tune_evens_the_routing_before_it_asks_for_replicas():
    requests, slo = chats(0, rate=32, seconds=20, prompt=600), parse_slo("ttft=300ms,tpot=40ms")
    pods = np.random.default_rng(0).choice(4, len(requests), p=[0.7, 0.1, 0.1, 0.1])
    hot = fleet(
        *(run([each for each, pod in zip(requests, pods, strict=True) if pod == k]) for k in range(4))
    )
    even = diagnosed(fleet(*(run(requests[k::4]) for k in range(4))), slo=str(slo)).goodput.attainment
    result = tune(baseline_of(analyze(hot, AnalysisOptions(slo=slo)).shards), slo)
    assert result.current.attainment < slo.target < even
    assert result.meets_slo
    assert "routing" in result.best.changes
    assert result.replicas_needed <= 4


@pytest.mark.slow
def test_tune_sends_no_request_to_a_replica_that_was_not_up_yet():
    rows, slo = fleet(*(run(chats(k, 16, 20, 600, start_s=20 * k)) for k in range(2))), parse_slo("tpot=25ms")
    result = tune(baseline_of(analyze(rows, AnalysisOptions(slo=slo)).shards), slo)
    assert result.current.attainment < slo.target
    assert not any("routing" in each.changes for each in result.trials)


@pytest.mark.slow
def test_tune_says_when_a_stall_is_why_the_slo_is_missed():
    rows, slo = fleet(run(chats(0, 10), pauses([10, 25], 3000))), parse_slo("ttft=300ms,target=95%")
    result = tune(baseline_of(analyze(rows, AnalysisOptions(slo=slo)).shards), slo)
    assert not result.meets_slo
    assert "without its stalls or slow steps, these replicas would meet it" in result.text


@pytest.mark.slow
@pytest.mark.parametrize(("since_s", "until_s"), [(0, 260), (10, 260), (51, 232), (60, 260)])
def test_the_factor_of_slow_steps_is_the_planted_one_in_every_window(since_s, until_s):
    table = taillens.load(FOLDER / "emulated-fleet").rows.requests
    start_ns, arrival = pc.min(table["arrival_ns"]).as_py(), pc.field("arrival_ns")
    inside = (arrival > start_ns + since_s * 10**9) & (arrival < start_ns + until_s * 10**9)
    [model] = diagnosed(Rows(table.filter(inside & (pc.field("replica") == "vllm/vllm-1")))).replicas
    assert [each.slower for each in model.slow_steps] == [pytest.approx(1.8, abs=0.1)]


@pytest.mark.parametrize("factor", [1.5, 2, 2.5])
def test_the_factor_of_slow_steps_holds_under_load(factor):
    [model] = diagnosed(fleet(run(chats(1, 12, 60), (Slowdown(20_000, 40_000, factor),)))).replicas
    assert [each.slower for each in model.slow_steps] == [pytest.approx(factor, abs=0.1)]
