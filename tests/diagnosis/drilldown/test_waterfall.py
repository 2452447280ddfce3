from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.drilldown.one_request import find_row, request_detail
from taillens_diagnosis.drilldown.waterfall import batch_waterfall, placed_phases
from taillens_diagnosis.measure.selection import select
from taillens_diagnosis.table.dataset import Dataset
from tests.data.rows import EPOCH, SECOND, request, rows, step
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import chats, documents, served, together

MS = 10**6


def replica_of(given):
    dataset, options = Dataset(given), AnalysisOptions()
    return next(dataset.replica_ledgers(dataset.ledger(select(given, options), options)))[0]


def laid_out(**columns):
    placed = placed_phases(Traffic.of(rows([request(1, **columns)]).requests))
    return [(name, start[0] / MS, end[0] / MS) for name, start, end in placed if not np.isnan(end[0])]


@pytest.fixture(scope="module")
def mixed():
    given = served(together(chats(seconds=10), documents([5])))
    [batch] = diagnose(given, AnalysisOptions()).mixed_batches
    return replica_of(given), batch


def test_phases_lie_on_both_sides_of_the_first_token():
    assert laid_out(ttft_ns=300 * MS, queue_ns=100 * MS, prefill_ns=150 * MS, decode_ns=680 * MS) == [
        ("outside", 0, 50),
        ("queue", 50, 150),
        ("prefill", 150, 300),
        ("decode", 300, 980),
        ("outside", 980, 1000),
    ]


def test_time_in_no_reported_phase_is_unknown_and_not_outside():
    assert laid_out() == [("unknown", 0, 1000)]
    assert laid_out(boundary="client", ttft_ns=300 * MS) == [
        ("before_first_token", 0, 300),
        ("decode", 300, 1000),
    ]


def test_the_short_requests_stand_still_just_while_the_long_prompt_is_prefilled(mixed):
    replica, batch = mixed
    long, *short = batch_waterfall(replica, batch).lanes
    [(start, end)] = [phase[1:] for phase in long.phases if phase[0] == "prefill"]
    assert (long.long, long.prompt_tokens, long.held) == (True, 16_000, ())
    assert batch.short[0] in [lane.request_id for lane in short]
    assert all(a.arrival_ns <= b.arrival_ns for a, b in pairwise(short))
    for lane in short:
        assert lane.delay_ms == batch.delays_ms[batch.short.index(lane.request_id)]
        under = min(end, lane.phases[-1][2]) - max(start, lane.phases[0][1])
        assert sum(until - since for since, until in lane.held) == pytest.approx(max(under, 0), abs=0.01)


def test_a_victim_s_page_agrees_with_its_batch_and_with_its_culprit_s(mixed):
    replica, batch = mixed
    victim, culprit = (
        request_detail(replica, find_row(replica.traffic, name, None))
        for name in (batch.short[0], batch.long[0])
    )
    causes = victim.causes_ms[Metric.E2E]
    assert sum(causes.values()) == pytest.approx(victim.metrics_ms[Metric.E2E])
    assert victim.delayed_by["request_id"].tolist() == list(batch.long)
    assert causes[Cause.MIXED_BATCH] == pytest.approx(batch.delays_ms[0])
    assert culprit.delayed.iloc[0][["request_id", "delay_ms"]].tolist() == [
        batch.short[0],
        pytest.approx(batch.delays_ms[0]),
    ]


def test_an_id_that_repeats_is_told_apart_by_its_arrival(mixed):
    traffic = Traffic.of(rows([request(n, n, request_id="same") for n in range(3)]).requests)
    assert [find_row(traffic, "same", at) for at in (None, EPOCH + SECOND, EPOCH + 1)] == [2, 1, None]
    replica, batch = mixed
    names = replica.traffic.table["request_id"].to_pylist()
    renamed = [[batch.long[0], *names[1:]]]
    table = replica.traffic.table.set_column(2, "request_id", renamed)
    assert (
        batch_waterfall(replace(replica, traffic=Traffic.of(table)), batch).lanes[0].prompt_tokens == 16_000
    )


def test_steps_give_a_request_its_gaps_and_its_preemption():
    ran = {"request_ids": ["1"], "output_tokens": [1]}
    steps = [
        step(0, 0.1, **ran),
        step(1, 0.2, **ran),
        step(2, 0.3, request_ids=[], preempted=["1"]),
        step(3, 0.9, **ran),
    ]
    detail = request_detail(replica_of(rows([request(1)], steps)), 0)
    assert (detail.gaps.ms.round().tolist(), detail.preempted_ms) == ([100, 700], ((300, 900),))
