"""Predictions and remedies for a fleet, against reruns of the plain simulator."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from taillens_data.errors import InputError
from taillens_data.tables import Rows
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric, parse_slo
from taillens_diagnosis.findings.remedies import remedies
from taillens_diagnosis.findings.shard import baseline_of
from taillens_diagnosis.whatif.changes import parse_changes
from taillens_diagnosis.whatif.predict import predict
from tests.diagnosis.pipeline import analyze
from tests.diagnosis.plain.inputs import Slowdown
from tests.diagnosis.plain.spans import to_rows
from tests.diagnosis.plain.workloads import draw_workload

REPLICAS = 3
SLO = parse_slo("ttft=300ms,tpot=30ms")


@cache
def traffic(kind):
    """Enough for three replicas: one replica's draw, three times over at other moments."""
    one = draw_workload(random.Random(5), "vllm", kind, speculation=False)
    rng, requests = random.Random(1), []
    for copy in range(REPLICAS):
        shifts = {}
        for each in one.requests:
            shift = shifts.setdefault(each.session or each.id, rng.uniform(0, 30_000))
            session = each.session and f"{each.session}-{copy}"
            requests.append(
                replace(each, id=f"{each.id}-{copy}", arrival=each.arrival + shift, session=session)
            )
    return one.with_requests(requests)


def in_turn(requests, replicas=REPLICAS):
    return [number % replicas for number in range(len(requests))]


def by_session(requests, replicas=REPLICAS):
    homes = {}
    return [homes.setdefault(each.session, len(homes) % replicas) for each in requests]


def hot(requests):
    return random.Random(2).choices(range(REPLICAS), [0.6, 0.2, 0.2], k=len(requests))


def two_in_turn(requests):
    return in_turn(requests, 2)


def four_by_session(requests):
    return by_session(requests, 4)


@cache
def run(kind, router, slow=False):
    """With `slow`, the last replica's steps take twice as long for a third of the run."""
    workload, parts = traffic(kind), []
    chosen = router(workload.requests)
    for replica in sorted(set(chosen)):
        own, reached = [], Counter()
        for each in (each for each, k in zip(workload.requests, chosen, strict=True) if k == replica):
            own.append(replace(each, history=min(each.history, reached[each.session])))
            reached[each.session] = each.prompt + each.output - each.system_tokens
        stretch = (Slowdown(workload.duration / 3, workload.duration * 2 / 3, 2),) * (slow and replica == 2)
        results = workload.with_requests(own).with_engine(slowdowns=stretch).run().results
        parts.append(to_rows(results, attributes=["session.id"], replica=f"vllm/Pod-{replica}"))
    return analyze(Rows.concat(parts), AnalysisOptions(Metric.TPOT, slo=SLO))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "routing", "changes", "after"),
    [
        (("rag", hot), "random", {"routing": "round_robin"}, ("rag", in_turn)),
        (("rag", in_turn, True), "round_robin", {"drain": "Pod-2"}, ("rag", two_in_turn)),
        (("rag", in_turn, True), "round_robin", {"slow_steps": False}, ("rag", in_turn)),
        (("conversations", in_turn), "round_robin", {"routing": "session"}, ("conversations", by_session)),
        (("conversations", by_session), "session", {"routing": "round_robin"}, ("conversations", in_turn)),
        (("conversations", by_session), "session", {"replicas": 4}, ("conversations", four_by_session)),
    ],
)
def test_a_prediction_is_near_the_rerun(before, routing, changes, after):
    baseline, real = baseline_of(run(*before).shards), run(*after).diagnosis.metrics
    assert baseline.routing == routing
    predicted = predict(baseline, parse_changes(changes)).predicted
    for key in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert getattr(predicted, key).p99 == pytest.approx(getattr(real, key).p99, rel=0.25), key


@pytest.mark.slow
def test_the_least_loaded_router_spares_a_slow_replica():
    baseline = baseline_of(run("rag", in_turn, True).shards)
    cases = baseline.under({"routing": "least_loaded"}).cases
    assert min(cases, key=lambda case: len(case.requests)).replica == "vllm/Pod-2"


@pytest.mark.slow
def test_rebalancing_comes_before_buying_and_starts_from_the_reports_figures():
    found = run("rag", hot)
    advice = remedies([Cause.OVERLOAD, Cause.IMBALANCE], found.shards, found.options, found.selection.traffic)
    assert [next(iter(each.gain.changes)) for each in advice if each.gain] == ["routing", "replicas"]
    gain = advice[0].gain
    assert gain.before_ms == found.diagnosis.tail.value_ms
    assert gain.attainment_before == found.diagnosis.goodput.attainment
    assert gain.attainment_after == pytest.approx(run("rag", in_turn).diagnosis.goodput.attainment, abs=0.08)


@pytest.mark.slow
def test_a_large_fleet_is_replayed_over_one_stretch_of_all_its_replicas(monkeypatch):
    found = run("rag", hot)
    monkeypatch.setattr("taillens_diagnosis.whatif.replay_case.MOST_REQUESTS", 800)
    baseline = baseline_of(found.shards)
    assert (len(baseline.cases), len(baseline.requests)) == (REPLICAS, 800)
    [remedy] = remedies([Cause.IMBALANCE], found.shards, found.options, found.selection.traffic)
    assert remedy.gain.before_ms == found.diagnosis.tail.value_ms
    assert remedy.gain.after_ms == pytest.approx(run("rag", in_turn).diagnosis.tail.value_ms, rel=0.25)


def test_a_cap_on_answers_says_how_many_it_cuts():
    found = run("rag", in_turn)
    options = replace(found.options, metric=Metric.E2E)
    gain = remedies([Cause.LONG_OUTPUT], found.shards, options, found.selection.traffic)[0].gain
    cut = [each.output > int(gain.changes["max_output_tokens"]) for each in traffic("rag").requests]
    assert (gain.answers_cut, gain.prompts_cut) == (pytest.approx(np.mean(cut)), 0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"routing": "session"}, "needs session.id"),
        ({"routing": "random"}, "round_robin, least_loaded, session"),
        ({"drain": "Pod-9"}, "choose from vllm/Pod-0, "),
        ({"drain": "Pod-0,Pod-1,Pod-2"}, "No replica would be left"),
        ({"kv_cache_tokens": 100}, "would never fit"),
        ({"rate_scale": 100, "prompt_scale": 10, "max_num_batched_tokens": 1}, "a replay takes at most"),
    ],
)
def test_what_cannot_be_replayed_is_refused(changes, words):
    with pytest.raises(InputError, match=words):
        predict(baseline_of(run("rag", in_turn).shards), parse_changes(changes))
