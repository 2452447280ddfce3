"""The finding, from any evidence: the cause that leads, where and when it struck, and what else is wrong."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.results import Counts, Finding, Incident, Measurements, Period, Trend
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.core.thresholds import MIN_EFFECT, MOST, NEARLY_ALL
from taillens_diagnosis.core.words import between, duration, on_replicas, sentence, share
from taillens_diagnosis.findings.losses import Losses
from taillens_diagnosis.findings.outside import time_outside
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.metrics import standstill_above


def finding(measured: Measurements, losses: Losses, slo: Slo | None, trend: Trend | None = None) -> Finding:
    """Failures come first where there are more of them than the tail holds, then time outside the server."""
    failures = _failures(measured, losses.requests)
    held, standstills = time_outside(measured), _standstills(measured)
    rise = trend if trend and (trend.drift or trend.ratio >= MIN_EFFECT) else None
    if not (lead := losses.lead):
        found = losses.otherwise(bool(failures or held or standstills or rise or losses.doubt))
        found = replace(found, text=f"{found.text} But {losses.doubt}") if losses.doubt else found
    elif lead.weight is None:
        found = _of_an_incident(lead.found, losses)
    else:
        found = _with_where_and_when(lead.found, losses, measured.period)
    unsaid = [each for each in losses.quoted(found.cause, None) if each not in found.text]
    found = replace(found, text=" ".join([found.text, *unsaid]))
    found = _with_rise(found, rise, losses) if rise else found
    weight = (lead.weight or 0) if lead and found.fault else 0
    if slo:
        found = _with_slo(found, losses.attainment, slo, found.fault or bool(rise and rise.drift))
    if standstills and not found.fault:
        found = replace(found, text=f"{standstills} {found.text}")
    if held and held.weight >= weight:
        found = Finding(f"{held.text} {found.text}", Cause.FRONTEND, True, found.evidence, None, held.metric)
    elif held:
        found = replace(found, text=f"{found.text} {held.text}")
    return replace(found, text=f"{failures} {found.text}") if failures else found


def _with_rise(found: Finding, rise: Trend, losses: Losses) -> Finding:
    """A drift leads if it cost more than any incident."""
    if not rise.cause or any(each.lost_ms > (rise.lost_ms or 0) for each in losses.incidents):
        return replace(found, text=f"{found.text} {rise.text}")
    if found.fault and found.cause is rise.cause:
        return replace(found, text=f"{rise.text} {found.text}")
    text = f"{rise.text} {found.text}" if losses.lead else rise.text
    fault = found.fault or rise.cause in FAULTS
    return replace(found, text=text, cause=rise.cause, fault=fault, metric=rise.metric, replicas=())


def _with_where_and_when(found: Finding, losses: Losses, period: Period) -> Finding:
    replicas = _holders(losses, found.cause) or found.replicas
    incidents = [each for each in losses.incidents if each.cause is found.cause]
    incidents = [each for each in incidents if not replicas or set(each.replicas) & set(replicas)]
    parts = [on_replicas(replicas, losses.replicas)] if replicas != found.replicas else []
    if incidents:
        found = replace(found, start_ns=incidents[0].start_ns, end_ns=incidents[0].end_ns)
        parts.append(_when(incidents, period))
    text = f"{found.text}; this happened {', '.join(parts)}" if parts else found.text
    return replace(found, text=sentence(text), replicas=replicas)


def _holders(losses: Losses, cause: Cause) -> tuple[str, ...]:
    """The fewest replicas that hold nearly all of a cause's time. Empty if they are over half the fleet."""
    lost: Counter[str] = Counter()
    for loss in losses.by_interval:
        lost[loss.replica] += round(loss.lost_ms.sum()) if loss.cause is cause else 0
    found, rest = [], NEARLY_ALL * lost.total()
    for name, ms in lost.most_common():
        if rest > 0:
            found.append(name)
        rest -= ms
    return tuple(found) if 2 * len(found) <= losses.replicas else ()


def _when(incidents: Sequence[Incident], period: Period) -> str:
    start, end = incidents[0].start_ns, incidents[0].end_ns
    if len(incidents) > 1:
        return f"in {len(incidents):,} incidents, the worst {between(start, end)}"
    whole = end - start >= MOST * ((period.end_ns or 0) - (period.start_ns or 0))
    return "throughout" if whole else between(start, end)


def _of_an_incident(found: Finding, losses: Losses) -> Finding:
    """One that is too brief to move a percentile of the whole window."""
    worst, *others = losses.incidents
    more = f" It is the worst of {len(losses.incidents):,} incidents." if others else ""
    return replace(
        found,
        text=worst.text + more + (f" {sentence(found.text)}" if found.text else ""),
        replicas=worst.replicas if len(worst.replicas) < losses.replicas else (),
        start_ns=worst.start_ns,
        end_ns=worst.end_ns,
    )


def _with_slo(found: Finding, met: Bounds | None, slo: Slo, explained: bool) -> Finding:
    """A missed SLO comes first, unless a fault or a drift does."""
    if met and met.low >= slo.target:
        return found
    if not met or met.high is None or met.high >= slo.target:
        return replace(found, text=f"{found.text} The evidence does not say whether the SLO was met.")
    most = f"{'Only' if met.low == met.high else 'At most'} {share(met.high)} of requests"
    missed = f"{most if met.high else 'No request'} met the SLO, against a target of {share(slo.target)}."
    return replace(found, text=f"{found.text} {missed}" if explained else f"{missed} {found.text}")


def _failures(measured: Measurements, counts: Counts) -> str | None:
    gateway, tail = measured.gateway, max(100 - measured.tail.percentile if measured.tail else 1, 1) / 100
    if gateway and gateway.failed > tail * gateway.calls:
        status = next((each for each in gateway.failed_by_status if each.isdigit()), None)
        mostly = f", most often with status {status}" if status else ""
        return f"{gateway.failed / gateway.calls:.0%} of requests failed at the gateway{mostly}."
    return f"{counts.failed_share:.0%} of requests failed." if counts.failed_share > tail else None


def _standstills(summary: Measurements) -> str | None:
    """A client's chunk times show these, though not their cause."""
    worst, gaps = summary.metrics.worst_gap_ms, summary.metrics.itl_ms
    if worst and gaps:
        for who, ms in (("Half", worst.p50), ("5%", worst.p95)):
            if ms > standstill_above(gaps.p50):
                return (
                    f"{who} of the requests stood still for {duration(ms)} or more in the middle of their "
                    f"answer; the usual gap is {duration(gaps.p50)}."
                )
    return None
