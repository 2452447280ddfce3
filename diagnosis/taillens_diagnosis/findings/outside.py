"""What the finding says of time lost outside the server. Where the caller waited far longer, that leads."""

from dataclasses import dataclass
from math import inf, log

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Bursts, Finding, Measurements, Outside, Remedy
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.ledger.explanation import COSTS_NOTHING

_LONG_WAIT = 0.25  # of the usual E2E: a P99 TTFT above it may hide a queue, which matters more than bursts


@dataclass(frozen=True)
class Said:
    text: str
    weight: float  # as a fault's: the log of how many times as high it makes a percentile
    metric: Metric
    remedy: Remedy


def time_outside(found: Measurements) -> Said | None:
    if found.outside:
        return _held_requests(found.outside)
    if found.bursts and found.bursts.held_back:
        ttft, e2e = found.metrics.ttft_ms, found.metrics.e2e_ms
        minor = ttft and e2e and found.bursts.every_ms and ttft.p99 > _LONG_WAIT * e2e.p50
        return _held_chunks(found.bursts, -inf if minor else 0)
    return None


def with_outside(found: Measurements, finding: Finding, remedies: tuple[Remedy, ...]) -> tuple[Remedy, ...]:
    """The remedy for the time outside comes first if the finding leads with it, and else last."""
    if not (said := time_outside(found)):
        return remedies
    if finding.cause is not Cause.FRONTEND:
        return (*remedies, said.remedy)
    return (said.remedy, *(each for each in remedies if each.cause is not Cause.FRONTEND))


def _held_requests(held: Outside) -> Said:
    took = "took {} on average" if held.metric is Metric.E2E else "waited {} on average for their first token"
    text = (
        f"At the {held.caller} the slowest requests {took.format(duration(held.tail_mean_ms))}, and spent "
        f"{duration(held.tail_held_ms)} of that outside the model server"
    )
    action = f"Check the {held.caller}, and every proxy and link between it and the server."
    cost = COSTS_NOTHING
    if held.limit:
        whose = " for each replica" if held.limit_per_replica else ""
        text += f": something before the engine lets only {held.limit:,} through at a time{whose}"
        action = (
            f"Raise the limit of {held.limit:,} requests{whose}: look at the connection pool of the "
            f"{held.caller} and of each proxy, router or autoscaler on the way."
        )
        cost = "The engine gets more requests at once, so each token takes longer."
    return Said(f"{text}.", log(held.ratio), held.metric, Remedy(Cause.FRONTEND, action, None, cost))


def _held_chunks(bursts: Bursts, weight: float) -> Said:
    how = "each answer reaches the client all at once"
    if bursts.every_ms:
        how = f"they reach the client about {bursts.chunks:,} at a time, every {duration(bursts.every_ms)}"
    action = "Turn off response buffering and compression in every proxy (nginx: proxy_buffering off)."
    return Said(
        f"Chunks are held back outside the engine: {how}.",
        weight,
        Metric.TPOT if bursts.every_ms else Metric.TTFT,
        Remedy(Cause.FRONTEND, action, None, COSTS_NOTHING),
    )
