"""The headline, the incidents and the fleet table, on losses that are small enough to work out by hand."""

from collections import Counter

import numpy as np
import pytest

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.results import (
    Counts,
    Disruption,
    Evidence,
    Finding,
    FleetRow,
    Measurements,
    Period,
)
from taillens_diagnosis.core.slo import parse_slo
from taillens_diagnosis.findings.fleet import fleet
from taillens_diagnosis.findings.headline import finding
from taillens_diagnosis.findings.incidents import Loss
from taillens_diagnosis.findings.losses import Lead, Losses, Misses
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.scrapes.engines import FAULTS, scraped, traced

S = 10**9
NOON_NS = 1_800_014_400 * S  # 12:00:00 UTC on 15 January
PERIOD = Period(NOON_NS, NOON_NS + 600 * S, 600)
MEASURED = Measurements(
    period=PERIOD,
    requests=Counts(900, 0),
    throughput=None,
    tail=None,
    typical=None,
    watermarks={},
    conditions={},
    warnings=(),
)


def loss(replica, struck_at, cause=Cause.OVERLOAD, pauses=None):
    """Sixty intervals of 10 s. In each struck one, ten requests lose 2 s each."""
    start_ns, struck = NOON_NS + 10 * S * np.arange(60), np.isin(np.arange(60), struck_at)
    hurt = 10.0 * struck
    return Loss(replica, cause, start_ns, start_ns + 10 * S, struck, 2000 * hurt, hurt, hurt, 1000, pauses)


def lead(cause, weight, text="requests were slow"):
    return Lead(Finding(text, cause, cause is not Cause.UNEXPLAINED, Evidence.METRICS, None), weight)


def losses(*by_interval, leads=(), attainment=None):
    return Losses(
        by_interval=by_interval,
        leads=leads,
        otherwise=lambda _: Finding("No fault shows.", Cause.LONG_OUTPUT, False, Evidence.METRICS, None),
        requests=MEASURED.requests,
        attainment=attainment,
        replicas=3,
        rows=[FleetRow(name, "", 2, requests) for name, requests in (("a", 225), ("b", 450), ("c", 225))],
        cells=lambda _: {},
        days=lambda _: (),
        misses=lambda: Misses(900, Counter()),
    )


def seconds(incident):
    return (incident.start_ns - NOON_NS) / S, (incident.end_ns - NOON_NS) / S


def test_half_a_minute_of_quiet_does_not_end_an_incident_but_more_does():
    worst, other = losses(loss("b", [6, 7, 11, 16])).incidents
    assert (seconds(worst), worst.requests, worst.lost_ms) == ((60, 120), 30, 60_000)
    assert (seconds(other), other.requests, other.lost_ms) == ((160, 170), 10, 20_000)


@pytest.mark.parametrize(("cause", "incidents"), [(Cause.OVERLOAD, 1), (Cause.SLOW_STEPS, 2)])
def test_an_engine_s_own_fault_is_shared_only_at_the_same_time(cause, incidents):
    found = losses(loss("a", [6, 7, 8], cause), loss("b", [9, 10, 11], cause))
    assert len(found.incidents) == incidents


@pytest.mark.parametrize(("pause_ms", "expected"), [(150, []), (2000, [(64, 70)])])
def test_a_timed_pause_gives_a_stall_its_start_unless_it_is_too_brief(pause_ms, expected):
    pause = Disruption(NOON_NS + 64 * S, NOON_NS + 64 * S + pause_ms * 10**6, None)
    assert list(map(seconds, losses(loss("a", [6], Cause.STALL, [pause])).incidents)) == expected


def test_the_finding_and_the_fleet_name_the_same_replica():
    shown = losses(loss("b", [6, 7]), leads=[lead(Cause.OVERLOAD, 0.5)])
    found = finding(MEASURED, shown, None)
    assert found.text == (
        "Requests were slow; this happened on replica b, from 12:01:00 to 12:01:20 UTC on 15 January."
    )
    assert found.replicas == ("b",)
    rows = [(row.replica, row.fault, row.load_share) for row in fleet(shown, PERIOD).rows]
    assert rows == [("b", Cause.OVERLOAD, 0.5), ("a", None, 0.25), ("c", None, 0.25)]


@pytest.mark.parametrize(("unexplained", "cause"), [(0.9, Cause.OVERLOAD), (1.1, Cause.UNEXPLAINED)])
def test_unexplained_time_must_weigh_twice_a_fault_to_lead(unexplained, cause):
    shown = losses(leads=[lead(Cause.OVERLOAD, 0.5), lead(Cause.UNEXPLAINED, unexplained)])
    assert finding(MEASURED, shown, None).cause is cause


def test_a_loss_that_moves_no_percentile_leads_only_as_an_incident():
    leads = [lead(Cause.OVERLOAD, None, "the queue grew")]
    assert finding(MEASURED, losses(loss("b", []), leads=leads), None).text == "No fault shows."
    assert finding(MEASURED, losses(loss("b", [6]), leads=leads), None).text == (
        "Overload on replica b, from 12:01:00 to 12:01:10 UTC on 15 January (10.0 s): "
        "10 requests lost 20.0 s in all. The queue grew."
    )


@pytest.mark.parametrize(
    ("met", "text"),
    [
        (Bounds(0.95, 0.99), "No fault shows."),
        (Bounds(0.8, 0.8), "Only 80% of requests met the SLO, against a target of 90%. No fault shows."),
        (Bounds(0.5, 0.8), "At most 80% of requests met the SLO, against a target of 90%. No fault shows."),
        (Bounds(0.5, 0.95), "No fault shows. The evidence does not say whether the SLO was met."),
        (None, "No fault shows. The evidence does not say whether the SLO was met."),
    ],
)
def test_the_slo_is_judged_as_far_as_the_evidence_goes(met, text):
    assert finding(MEASURED, losses(attainment=met), parse_slo("ttft=1s,target=90%")).text == text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["slow_steps", "stall"])
def test_spans_and_scrapes_of_one_run_give_the_same_incident(fault):
    asked = AnalysisOptions(any_metric=True, predicts=False)
    [exact] = diagnose(traced(FAULTS[fault](), lambda *_: True), asked).incidents
    [estimated] = diagnose(scraped(fault), asked).incidents
    assert exact.cause == estimated.cause == fault
    assert abs(exact.start_ns - estimated.start_ns) < 10 * S
    assert 0.5 < estimated.lost_ms / exact.lost_ms < 2
