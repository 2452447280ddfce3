"""Replicas against their peers. The harm is measured against a twin run without the fault."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from taillens_data.window import Window
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from tests.diagnosis.findings.fleets import (
    always,
    chats,
    conversations,
    diagnosed,
    documents,
    e2e_ms,
    fleet,
    on_hardware,
    pauses,
    run,
)
from tests.diagnosis.pipeline import request_table
from tests.diagnosis.plain.inputs import Slowdown


@cache
def healthy(seed):
    return run(chats(seed))


@cache
def slowed(seed):
    return run(chats(seed), always(1.7))


def ledger_rows(rows):
    return request_table(rows, AnalysisOptions()).to_pylist()


def claimed(rows, cause):
    return sum(row["causes_ms"][cause] for row in ledger_rows(rows))


def test_like_replicas_have_nothing_wrong_and_a_row_each():
    result = diagnosed(fleet(*map(healthy, range(3))), slo="ttft=500ms")
    assert result.finding.text.startswith("Nothing is wrong")
    assert (result.incidents, result.finding.replicas, result.warnings[1:]) == ((), (), ())
    heat_map = result.fleet.heat_map
    for row, counts, p95s in zip(result.fleet.rows, heat_map.requests, heat_map.e2e_p95_ms, strict=True):
        results = healthy(int(row.replica[-1]))
        assert (row.requests, sum(counts), row.peers, row.fault, row.attainment) == (200, 200, 2, None, 1)
        assert row.slower == pytest.approx(1, abs=0.05)
        assert row.e2e_p99_ms == pytest.approx(np.percentile([*e2e_ms(results).values()], 99) + 3)
        column = counts.index(max(counts))
        since_ms = (heat_map.start_ns + column * heat_map.bucket_ns) / 1e6 - 1_790_000_000_000 + 3
        cell = [each for each in results if 0 <= each.request.arrival - since_ms < heat_map.bucket_ns / 1e6]
        assert p95s[column] == pytest.approx(np.percentile([*e2e_ms(cell).values()], 95) + 3, abs=0.01)


@pytest.mark.slow
def test_a_replica_that_was_always_slow_is_found_and_its_time_is_in_the_ledger():
    rows = fleet(healthy(0), slowed(1), healthy(2))
    result = diagnosed(rows)
    assert (result.finding.cause, result.finding.replicas) == (Cause.SLOW_STEPS, ("pod-1",))
    assert [(each.cause, each.replicas) for each in result.incidents] == [(Cause.SLOW_STEPS, ("pod-1",))]
    worst = result.fleet.rows[0]
    assert (worst.replica, worst.fault) == ("pod-1", Cause.SLOW_STEPS)
    assert worst.slower == pytest.approx(1.7, rel=0.06)
    harm = sum(e2e_ms(slowed(1)).values()) - sum(e2e_ms(healthy(1)).values())
    assert claimed(rows, "slow_steps") == pytest.approx(harm, rel=0.1)


def test_a_filter_on_one_replica_does_not_hide_its_peers():
    result = diagnosed(fleet(healthy(0), slowed(1)), window=Window(replica="pod-1"))
    assert result.finding.cause is Cause.SLOW_STEPS


def test_a_replica_that_only_gets_longer_prompts_is_not_slow():
    result = diagnosed(fleet(healthy(0), healthy(1), run(chats(2, prompt=1500))))
    assert not result.finding.fault
    assert [row.slower for row in result.fleet.rows] == pytest.approx([1, 1, 1], abs=0.1)


@pytest.mark.slow
def test_several_of_one_speed_are_a_fault_only_on_hardware_known_to_be_the_same():
    rows = fleet(healthy(0), healthy(1), slowed(1), slowed(2))
    unknown = diagnosed(rows)
    assert (unknown.finding.fault, unknown.incidents) == (False, ())
    assert "unless their GPUs differ" in unknown.finding.text
    same = diagnosed(on_hardware(rows, {f"pod-{number}": "H100" for number in range(4)}))
    assert (same.finding.cause, set(same.finding.replicas)) == (Cause.SLOW_STEPS, {"pod-2", "pod-3"})


def test_another_gpu_is_no_peer():
    rows = on_hardware(
        fleet(healthy(0), healthy(2), slowed(1)), {"pod-0": "H100", "pod-1": "H100", "pod-2": "A100"}
    )
    assert diagnosed(rows).finding.text.startswith("Nothing is wrong")


def test_a_capped_replica_is_named():
    result = diagnosed(fleet(healthy(0), run(chats(1), slots=3), healthy(2)), slo="ttft=100ms")
    assert (result.finding.cause, result.finding.replicas) == (Cause.SLOT_LIMIT, ("pod-1",))
    assert result.fleet.rows[0].attainment < 0.5


@pytest.mark.slow
def test_a_hot_replica_is_imbalance_and_not_overload():
    requests, rng = chats(0, rate=32, seconds=20, prompt=600), random.Random(0)
    pods = rng.choices(range(4), [85, 5, 5, 5], k=len(requests))
    hot = [run([each for each, pod in zip(requests, pods, strict=True) if pod == k]) for k in range(4)]
    even = {name: ms for k in range(4) for name, ms in e2e_ms(run(requests[k::4])).items()}
    result = diagnosed(fleet(*hot))
    assert (result.finding.cause, result.finding.replicas) == (Cause.IMBALANCE, ("pod-0",))
    assert [each.cause for each in result.incidents] == [Cause.IMBALANCE]
    [remedy] = diagnosed(fleet(*hot), window=Window(replica="pod-0")).remedies
    assert remedy.action.startswith("Spread requests evenly")
    harm = sum(ms - even[name] for name, ms in e2e_ms(hot[0]).items())
    assert claimed(fleet(*hot), "imbalance") == pytest.approx(harm, rel=0.1)


def test_a_replica_that_is_down_for_a_while_makes_no_peer_hot():
    busy, restarted = chats(0, seconds=90), [*chats(1, seconds=20), *chats(2, seconds=20, start_s=70)]
    result = diagnosed(fleet(run(busy), run(restarted)))
    assert [model.times_even_load for model in result.replicas] == [None, None]


@pytest.mark.slow
def test_turns_that_follow_their_session_to_another_replica_are_cache_misses():
    requests = conversations(0, sessions=40)
    # No session ever comes back, so no replica's own requests show what was lost.
    moved = [[replace(each, history=0) for each in requests[turn::6]] for turn in range(6)]
    result = diagnosed(fleet(*map(run, moved), attributes=("session.id",)))
    assert (result.finding.cause, result.finding.replicas) == (Cause.PREFIX_CACHE_MISS, ())


def test_a_replica_whose_cache_never_hits_is_cold_and_not_slow():
    warm = [run(conversations(seed, sessions=12)) for seed in range(2)]
    result = diagnosed(fleet(*warm, run(conversations(2, sessions=12), prefix_caching=False)))
    assert (result.finding.cause, result.finding.replicas) == (Cause.PREFIX_CACHE_MISS, ("pod-2",))


@pytest.mark.slow
def test_a_rank_that_waits_for_its_peers_long_prompts_has_no_stalls():
    first = run([*chats(0, rate=10), *documents(range(4, 37, 5))], budget=20_000)
    held = tuple(Slowdown(each.admitted, each.first) for each in first if each.request.tenant == "archive")
    rows = fleet(first, run(chats(1, rate=10), held))
    result = diagnosed(rows)
    assert {each.cause for each in result.incidents} == {result.finding.cause} == {Cause.MIXED_BATCH}
    assert (result.replicas[1].stalls, result.replicas[1].steps_with) == ((), ("pod-0",))
    for row in ledger_rows(rows):
        assert sum(each["ms"] for each in row["delayed_by"]) == pytest.approx(row["causes_ms"]["mixed_batch"])


def test_stalls_at_other_times_than_a_peers_long_prompts_stay_stalls():
    first = run([*chats(0, rate=10), *documents(range(4, 37, 5))], budget=20_000)
    second = diagnosed(fleet(first, run(chats(1, rate=10), pauses(range(6, 37, 5), 900)))).replicas[1]
    assert len(second.stalls) >= 6
    assert second.steps_with == ()
