"""Passes or fails one run, with no baseline: by its SLO, or by whether it shows a fault."""

from dataclasses import dataclass
from enum import StrEnum

from taillens_diagnosis.compare.faults import FAULT_FRACTION
from taillens_diagnosis.compare.verdict import share_between
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.partial_results import Bounds, SamplingKind
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.core.thresholds import FEW, MANY_FAILED, MIN_FOR_P99
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count, share


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Gate:
    status: Status
    reason: str

    def __str__(self) -> str:
        return f"Gate {self.status}: {self.reason}"


def on_slo(found: Diagnosis, slo: Slo) -> Gate:
    met, requests = _attainment(found), (found.requests.completed or 0) + _failed(found)
    if met is None:
        why = "the spans are not a random sample" if found.goodput else "a bounded latency is unknown"
        return Gate(Status.UNDECIDED, f"the SLO cannot be judged, since {why}.")
    figures = f"{share_between(met)} of requests met the SLO; the target is {share(slo.target)}."
    if (met.high or 0) < slo.target:
        return Gate(Status.FAILED, figures)
    if met.low < slo.target:
        why = "Some lack a latency that it bounds." if found.goodput else "The histograms tell no more."
        return Gate(Status.UNDECIDED, f"{figures} {why}")
    # A target of 99.9% means one miss in a thousand, which fewer requests cannot show.
    needed = max(MIN_FOR_P99, round(1 / (1 - slo.target)) if slo.target < 1 else 0)
    if requests < needed:
        return Gate(
            Status.UNDECIDED, f"the SLO needs {needed:,} requests to judge, and there are {requests:,}."
        )
    return Gate(Status.PASSED, figures)


def on_fault(found: Diagnosis) -> Gate:
    finding, failed, completed = found.finding, _failed(found), found.requests.completed or 0
    if finding.fault:
        return Gate(Status.FAILED, finding.text)
    if failed > MANY_FAILED * (failed + completed):
        return Gate(Status.FAILED, f"{failed:,} of {count(failed + completed, 'request')} failed.")
    if finding.cause is Cause.UNEXPLAINED:
        return Gate(Status.UNDECIDED, finding.text)
    if not found.scraped:  # whose finding is unexplained wherever it could miss a fault
        if completed < MIN_FOR_P99:
            return Gate(Status.UNDECIDED, f"a fault could go unseen in {count(completed, 'request')}.")
        modelled = sum(each.requests for each in found.replicas if each.fit_error is not None)
        tail = found.tail
        unclear = tail is not None and tail.causes_ms[Cause.UNEXPLAINED] >= FAULT_FRACTION * tail.mean_ms
        if unclear or modelled < (1 - FEW) * sum(each.requests for each in found.replicas):
            reason = f"no fault shows, but this evidence could miss one. {finding.record_next or ''}"
            return Gate(Status.UNDECIDED, reason.strip())
    return Gate(Status.PASSED, "no fault shows.")


def if_all_failed(traffic: Traffic) -> Gate | None:
    """Such a run has no diagnosis, and fails either gate."""
    if len(traffic) and not traffic.completed.any():
        return Gate(Status.FAILED, f"none of {count(len(traffic), 'request')} completed.")
    return None


def _attainment(found: Diagnosis) -> Bounds | None:
    """A request that lacks a bounded latency may have met the SLO or not. A failed one missed it."""
    goodput, completed = found.goodput, found.requests.completed or 0
    if goodput is None or (found.sampling and found.sampling.kind is not SamplingKind.HEAD):
        return found.scraped.attainment if found.scraped else None
    unjudged = max(completed + (found.requests.failed or 0) - goodput.judged, 0)
    requests = completed + _failed(found)
    return Bounds(goodput.met / requests, (goodput.met + unjudged) / requests)


def _failed(found: Diagnosis) -> int:
    """Failures that have no span of the engine's count too, unless the spans are only a sample."""
    counts = found.requests
    elsewhere = (counts.failed_in_scrapes or 0, found.gateway.failed if found.gateway else 0)
    return max(counts.failed or 0, 0 if found.sampling else max(elsewhere))
