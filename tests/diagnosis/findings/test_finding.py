"""What a diagnosis says first, and its incidents, on the plain simulator."""

import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from taillens_data.joins.arrays import with_column
from taillens_data.tables import GATEWAY_CALLS
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import between
from tests.diagnosis.findings.fleets import chats, diagnosed, documents, e2e_ms, fleet, pauses, run, seconds
from tests.diagnosis.plain.inputs import Slowdown


def test_many_short_pauses_are_stalls_though_they_hardly_move_e2e():
    rng = random.Random(0)
    paused = pauses([at + rng.random() for at in range(2, 38, 2)], 250)
    result = diagnosed(fleet(run(chats(0, rate=15), paused)))
    assert (result.finding.cause, result.finding.fault) == (Cause.STALL, True)
    assert (result.finding.metric, result.tail.metric) == (Metric.TTFT, Metric.E2E)
    assert [each.cause for each in result.incidents] == [Cause.STALL]


@pytest.mark.slow
def test_a_metric_that_is_given_is_the_findings():
    rows = fleet(run(chats(0, rate=10), pauses([20], 2000)))
    assert [diagnosed(rows, metric=metric).finding.metric for metric in Metric] == list(Metric)


def test_a_healthy_engine_that_misses_its_slo_gets_that_said():
    rows = fleet(run(chats(0, rate=10)))
    missed = diagnosed(rows, slo="ttft=500ms,tpot=10ms,target=99%").finding
    assert missed.text.startswith("No request met the SLO, against a target of 99%")
    assert "400 of them would miss the bound even alone" in missed.text
    assert (missed.cause, missed.fault, missed.metric) == (Cause.LONG_OUTPUT, False, Metric.TPOT)
    assert diagnosed(rows, slo="ttft=500ms,tpot=50ms").finding.text.startswith("Nothing is wrong")


def test_a_fault_that_is_too_brief_for_any_percentile_is_still_the_finding():
    rows = fleet(run(chats(0, rate=10, seconds=60), pauses([30], 1200)))
    result = diagnosed(rows, percentile=80)
    assert (result.finding.cause, result.finding.fault) == (Cause.STALL, True)
    assert seconds(result.finding.start_ns) == pytest.approx(30, abs=0.3)


def test_an_answers_length_limit_is_never_named_as_the_sender():
    rows = fleet(run([*chats(0, rate=10), *documents(range(5, 35, 4))]))
    limits = [
        [("max_tokens", "3" if each > 5000 else "60")] for each in rows.requests["prompt_tokens"].to_pylist()
    ]
    requests = with_column(rows.requests, "attributes", pa.array(limits, rows.requests["attributes"].type))
    result = diagnosed(replace(rows, requests=requests))
    assert (result.finding.cause, result.culprits) == (Cause.MIXED_BATCH, ())


@pytest.mark.slow
def test_incidents_have_their_own_times_replicas_and_culprits_even_where_they_overlap():
    usual = [chats(seed, seconds=150) for seed in range(2)]
    archive = [documents(range(95 + seed, 125, 4)) for seed in range(2)]
    stalled = run([*usual[0], *archive[0]], pauses([30], 3000))
    slow = run([*usual[1], *archive[1]], (Slowdown(85_000, 120_000, 1.8),))
    result = diagnosed(fleet(stalled, slow))
    found = {each.cause: each for each in result.incidents}
    expected = {
        Cause.STALL: (30, 33, {"pod-0"}),
        Cause.SLOW_STEPS: (85, 120, {"pod-1"}),
        Cause.MIXED_BATCH: (95, 125, {"pod-0", "pod-1"}),
    }
    assert sorted(each.cause for each in result.incidents) == sorted(expected)
    for cause, (start, end, replicas) in expected.items():
        assert (seconds(found[cause].start_ns), seconds(found[cause].end_ns)) == pytest.approx(
            (start, end), abs=3
        )
        assert set(found[cause].replicas) == replicas
    assert [each.lost_ms for each in result.incidents] == sorted(
        (each.lost_ms for each in found.values()), reverse=True
    )
    harm = sum(e2e_ms(stalled).values()) - sum(e2e_ms(run([*usual[0], *archive[0]])).values())
    assert found[Cause.STALL].lost_ms == pytest.approx(harm, rel=0.15)
    assert found[Cause.MIXED_BATCH].culprits[0].value == "archive"
    assert "tenant.id=archive" in found[Cause.MIXED_BATCH].text


def test_ups_and_downs_of_load_are_no_incident_and_get_no_warning():
    levels = [chats(seed, rate, 15, start_s=15 * seed) for seed, rate in enumerate([2, 8, 20, 4])]
    result = diagnosed(fleet(run([each for level in levels for each in level])))
    assert result.finding.text.startswith("Nothing is wrong")
    assert (result.incidents, result.warnings[1:]) == ((), ())


def with_gateway(rows, held_ms):
    ids, start = rows.requests["span_id"], rows.requests["arrival_ns"].to_numpy()
    end = start + rows.requests["e2e_ns"].to_numpy() + np.array(held_ms) * 10**6
    calls = {"trace_id": ids, "span_id": ids, "request_id": ids, "start_ns": start, "end_ns": end}
    calls |= {
        "outcome": ["completed"] * len(ids),
        "status": ["200"] * len(ids),
        "attributes": [[]] * len(ids),
    }
    return replace(rows, gateway_calls=pa.table(calls, GATEWAY_CALLS))


def test_time_at_a_gateway_leads_when_it_is_the_problem():
    rows = fleet(run(chats(0)))
    behind = with_gateway(rows, held_ms=[5000 * (number % 10 == 0) + 2 for number in range(200)])
    finding = diagnosed(behind).finding
    assert (finding.cause, finding.fault) == (Cause.FRONTEND, True)
    assert "spent 5.0 s of that outside the model server" in finding.text
    assert "Nothing is wrong" not in finding.text
    assert diagnosed(with_gateway(rows, held_ms=[2] * 200)).finding.text.startswith("Nothing is wrong")


def test_times_name_their_day():
    noon, hour = 1_790_078_400 * 10**9, 3600 * 10**9
    assert between(noon, noon + hour) == "from 12:00:00 to 13:00:00 UTC on 22 September"
    assert between(noon, noon + 13 * hour) == "from 12:00:00 on 22 September to 01:00:00 UTC on 23 September"
