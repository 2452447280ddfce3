"""The words of a finding."""

from collections.abc import Sequence

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Counts, GatewaySide, Goodput, Incident, Period, Split
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import between, count, duration, on_replicas
from taillens_diagnosis.findings.tails import Tail
from taillens_diagnosis.ledger.causes import EXPLANATIONS, OWN_WORK
from taillens_diagnosis.ledger.explanation import TailFacts
from taillens_diagnosis.measure.selection import Selection

_LONG_RATIO = 1.2  # times the median length, for the tail to be called long
_THROUGHOUT = 0.8  # of the window: a longer incident needs no times
_TOOK = {
    Metric.E2E: "took {}",
    Metric.TTFT: "waited {} for their first token",
    Metric.TPOT: "took {} per token",
}


def took(tail: Tail) -> str:
    """As in "the slowest 1% of requests took 2.1 s"."""
    who = f"the {count(tail.group.count, 'request')} over the {tail.metric.upper()} bound"
    if tail.percentile is not None:
        share = 100 - tail.percentile
        who = (
            f"the slowest {share:.2g}% on replica {tail.replica}"
            if tail.replica
            else f"the slowest {share:.6g}% of requests"
        )
    return f"{who} {_TOOK[tail.metric].format(duration(tail.group.mean_ms()))}"


def lost(tail: Tail, cause: Cause) -> str:
    facts = TailFacts(tail.most(cause).model, [each.model for each in tail.shards], tail.culprits)
    to = EXPLANATIONS[cause].lost_to(facts)
    return f"{took(tail)}, and lost {duration(tail.group.mean_ms(cause))} of that {to}"


def unexplained(tail: Tail) -> str:
    unknown = duration(tail.group.mean_ms(Cause.UNEXPLAINED))
    return f"{took(tail)}, and the evidence does not say where {unknown} of that went"


def where_and_when(replicas: Sequence[str], fleet: int, incidents: Sequence[Incident], period: Period) -> str:
    """`incidents` are the fault's own, worst first."""
    parts = [on_replicas(replicas, fleet)] if replicas else []
    if len(incidents) > 1:
        worst = between(incidents[0].start_ns, incidents[0].end_ns)
        parts.append(f"in {len(incidents):,} incidents, the worst {worst}")
    elif incidents:
        start, end = incidents[0].start_ns, incidents[0].end_ns
        whole = end - start >= _THROUGHOUT * ((period.end_ns or 0) - (period.start_ns or 0))
        parts.append("throughout" if whole else between(start, end))
    return f"; this happened {', '.join(parts)}" if parts else ""


def failures(counts: Counts, gateway: GatewaySide | None, tail: float) -> str | None:
    """None unless more than the share `tail` of the requests failed."""
    if gateway and gateway.failed > tail * gateway.calls:
        status = next(
            (f", most often with status {each}" for each in gateway.failed_by_status if each.isdigit()), ""
        )
        return f"{gateway.failed / gateway.calls:.0%} of requests failed at the gateway{status}."
    return f"{counts.failed_share:.0%} of requests failed." if counts.failed_share > tail else None


def attainment(goodput: Goodput) -> str:
    # Rounded down, so that a miss never reads as its target.
    met = np.floor(goodput.attainment * 1000) / 10
    who = f"Only {met:g}% of requests" if goodput.met else "No request"
    return f"{who} met the SLO, against a target of {goodput.target * 100:g}%"


def missed_without_fault(tail: Tail) -> str:
    alone = sum(each.missed_alone for each in tail.impacts)
    sharing = duration(tail.group.mean_ms(Cause.BATCHING))
    return (
        f"{took(tail)}, of which {duration(tail.group.mean_ms(*OWN_WORK))} is their own work and {sharing} "
        f"is sharing steps; {alone:,} of them would miss the bound even alone"
    )


def ordinary(tail: Tail, cause: Cause, selection: Selection, split: Split) -> str:
    """What a tail without a fault is made of."""
    if cause is Cause.BATCHING:
        spent = duration(tail.group.mean_ms(cause))
        return f"{took(tail)}, and {spent} of that went to sharing steps, the price of throughput"
    traffic = selection.traffic
    rows = traffic.metric_ms(split.metric) >= split.value_ms
    if tail.metric is Metric.TPOT:
        what = "the engine's usual pace"
    elif cause is Cause.LONG_OUTPUT:
        what = _lengths("answers", traffic.output_tokens, rows)
    else:
        what = _lengths("prompts", traffic.prompt_tokens, rows)
    alone = duration(tail.group.mean_ms(*OWN_WORK))
    return f"the tail is {what}; {took(tail)}, and would need {alone} even alone"


def _lengths(noun: str, tokens: Floats, rows: Mask) -> str:
    if not len(own := known(tokens[rows])):
        return "the requests' own work"
    usual = np.median(known(tokens[:: len(tokens) // 100_000 + 1]).tolist() or [0])
    kind = f"long {noun}" if np.median(own) > _LONG_RATIO * usual else f"{noun} of the usual length"
    return f"{kind} (median {np.median(own):,.0f} tokens)"


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
