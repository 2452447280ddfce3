"""Drift over two weeks, and the error budget."""

import random
from dataclasses import replace
from datetime import timedelta, timezone
from functools import cache

import pytest

from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Day
from taillens_diagnosis.core.slo import parse_slo
from taillens_diagnosis.findings.trend import DAY_NS, trend
from tests.diagnosis.findings.fortnight import as_scrapes, as_spans, fortnight
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain import spans
from tests.diagnosis.scrapes.engines import FAULTS, chats, scraped

OPTIONS = AnalysisOptions(any_metric=True, predicts=False)
WEEK = (1.0, 1.1, 1.2, 1.3, 1.1, 1.8, 1.9)
either = pytest.mark.parametrize("evidence", [as_spans, as_scrapes])


@either
def test_a_drift_leads_when_it_costs_more_than_the_incident(evidence):
    found = diagnose(evidence(fortnight(answers=1.5, stall_s=3)), OPTIONS)
    assert found.finding.text.startswith("Latency drifted")
    assert "answers grew" in found.trend.text
    assert (found.finding.cause, [each.cause for each in found.incidents]) == ("long_output", ["stall"])
    assert found.finding.fault  # the stall still fails a gate


@either
def test_a_weekly_cycle_is_no_drift(evidence):
    days = fortnight()
    found = diagnose(evidence(days), replace(OPTIONS, zone=timezone(timedelta(hours=9, minutes=30))))
    assert [day.requests for day in found.days] == [len(each.requests) for each in days]
    assert {day.start_ns % DAY_NS for day in found.days} == {14.5 * 3600e9}
    assert found.days[-1].e2e_mean_ms > 1.3 * found.days[0].e2e_mean_ms
    assert not found.trend.drift
    assert not found.finding.fault
    assert "drift" not in found.finding.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planted", "from_spans", "from_scrapes"),
    [
        ({"slower": 1.5}, "slow_steps", "slow_steps"),
        ({"load": 2.6}, "batching", "batching"),
        ({"prompts": 2.5}, "long_input", "long_input"),
        ({"hits": 0.2}, "unexplained", "prefix_cache_miss"),  # stock vLLM's spans count no hits
    ],
)
def test_what_drifted_is_named_only_where_the_evidence_shows_it(planted, from_spans, from_scrapes):
    days = fortnight(**planted)
    causes = [diagnose(each(days), OPTIONS).finding.cause for each in (as_spans, as_scrapes)]
    assert causes == [from_spans, from_scrapes]


def days_of(times, noise=0.02, seed=0):
    rng = random.Random(seed)
    means = (1000 * each * WEEK[at % 7] * rng.lognormvariate(0, noise) for at, each in enumerate(times))
    return [Day(at * DAY_NS, 1000, 86_400, e2e_mean_ms=ms) for at, ms in enumerate(means)]


@pytest.mark.parametrize(
    ("times", "drift"),
    [
        ([1] * 11 + [1.5] * 3, True),
        ([1 + at / 54 for at in range(28)], True),
        ([1] * 13 + [3], False),
        ([1] * 8 + [1.5] * 4 + [1] * 2, False),
        ([1] * 11 + [1.5] * 2 + [1], False),
        ([1.5] * 7 + [1] * 7, False),
    ],
)
def test_only_a_rise_that_lasts_is_a_drift(times, drift):
    found = trend(days_of(times), [])
    assert found.drift is drift
    assert found.text.endswith("The evidence does not say why, and counts no cache hits.") is drift


@pytest.mark.slow
def test_days_that_differ_by_chance_seldom_drift():
    assert sum(trend(days_of([1] * 14, 0.1, seed), []).drift for seed in range(1000)) <= 10


def test_one_week_cannot_tell_a_drift_from_its_cycle():
    found = trend(days_of([1] * 7), [])
    assert not found.drift
    assert "It takes 12 whole days" in found.text


def test_a_part_of_a_day_is_not_compared():
    days = days_of([1, 1, 1, 1], noise=0)
    days[0], days[-1] = (replace(days[at], replica_s=20_000, e2e_mean_ms=5000) for at in (0, -1))
    assert trend(days, []).ratio == pytest.approx(WEEK[2] / WEEK[1])


@cache
def with_tenants(fault):
    workload = FAULTS[fault]()
    named = (replace(e, tenant="batch" if e.id.startswith("more") else "chat") for e in workload.requests)
    results = workload.with_requests(named).run().results
    return spans.to_rows(results, attributes=["tenant.id"]), results


@pytest.mark.parametrize("fault", ["mixed_batch", "overload"])
def test_the_budget_names_its_cause_who_suffered_and_who_caused_it(fault):
    rows, results = with_tenants(fault)
    found = diagnose(rows, replace(OPTIONS, slo=parse_slo("ttft=750ms,target=99%")))
    budget, tenants = found.error_budget, {each.value: each for each in found.tenants}
    missed = [each.request.tenant for each in results if each.first - each.request.arrival + 3 > 750]
    assert budget.spent == pytest.approx(len(missed) / (0.01 * len(results)))
    assert budget.left == pytest.approx(1 - budget.spent)
    assert sum(budget.spent_by_cause.values()) == pytest.approx(budget.spent)
    assert budget.spent_by_cause[fault] > 0.8 * budget.spent
    assert tenants["chat"].budget_spent == pytest.approx(missed.count("chat") / budget.allowed)
    assert tenants["batch"].budget_caused > tenants["chat"].budget_caused
    assert sum(each.budget_caused for each in found.tenants) <= budget.spent * 1.001


@pytest.mark.parametrize("fault", ["stall", "overload"])
def test_scrapes_bound_the_budget_and_name_its_cause(fault):
    budget = diagnose(scraped(fault), replace(OPTIONS, slo=parse_slo("ttft=900ms,target=99%"))).error_budget
    results = with_tenants(fault)[1]
    spent = sum(each.first - each.request.arrival > 900 for each in results) / (0.01 * len(results))
    assert 0 < budget.spent <= spent + 1e-9 <= budget.spent_at_most + 2e-9
    assert budget.spent_by_cause[fault] > 0.8 * budget.spent


def test_a_short_run_has_no_days_and_a_met_slo_leaves_its_budget():
    rows = spans.to_rows(chats(seconds=30).run().results)
    found = diagnose(rows, replace(OPTIONS, slo=parse_slo("e2e=60s")))
    assert (found.days, found.trend) == ((), None)
    assert (found.error_budget.left, found.error_budget.spent_by_cause) == (1, {})
    assert diagnose(rows, replace(OPTIONS, slo=parse_slo("e2e=60s,target=100%"))).error_budget is None
