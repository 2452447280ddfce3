"""Weighs every latency, replica and incident, and leads with what matters most."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Evidence, Finding, Fleet, Incident, Summary
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.findings import sentences, tails
from taillens_diagnosis.findings.fleet import names_a_fault, unlike_peers
from taillens_diagnosis.findings.impact import FAULT_SHARE, MIN_EFFECT
from taillens_diagnosis.findings.sentences import sentence
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.findings.tails import Tail
from taillens_diagnosis.ledger.causes import FAULTS, OWN_WORK
from taillens_diagnosis.measure.metrics import leaves_out_queue, standstill_above
from taillens_diagnosis.measure.selection import Selection

MATERIAL = 0.15  # of a tail's time
_SURE_UNEXPLAINED = 0.25  # of it, up to which nothing is wrong
_MAX_UNEXPLAINED = 0.4  # of it, from which no cause is named
MIN_REQUESTS = 100  # to say that nothing is wrong; fewer have no P99
_MIN_MODELLED = 0.95  # of the requests must have a model for that, or a fault could hide among the rest
_TIMES_THE_MISSES = 2  # a fault explains a missed SLO only if it at least doubled the misses
_TIMES_BY_UNEXPLAINED = (
    2  # unexplained time leads only if it doubled a percentile, as it holds the fit's error
)
# What matters most is what raised a percentile most. These weigh the log of that ratio.
_ONE_REPLICA = 0.5  # its own tail holds fewer requests than the run's
UNEXPLAINED_WEIGHT = 0.5  # a named cause is of more use than unexplained time
_BOUND_MISSED = 3  # the user has said that this latency matters
_HELD = 0.9  # of a fault's time: the fewest replicas with this much hold it, if they are at most half
_RECORD_STEPS = "Record steps with the taillens probe, or its vLLM plug-in, and scrape /metrics."


@dataclass(frozen=True)
class Facts:
    options: AnalysisOptions
    selection: Selection
    summary: Summary
    shards: Sequence[ShardResult]  # in the order of their replicas
    incidents: Sequence[Incident]
    fleet: Fleet | None
    run_tails: Sequence[Tail]  # of the metrics that the finding weighs, the chosen one first

    @cached_property
    def missed(self) -> list[Tail]:
        """For each bound of an SLO that is not met, the requests over it. The most come first."""
        goodput = self.summary.goodput
        if goodput is None or goodput.attainment >= goodput.target:
            return []
        found = [each for each in map(tails.that_missed, self.run_tails) if each.group.count]
        return sorted(found, key=lambda each: -each.group.count)

    @cached_property
    def tails(self) -> list[Tail]:
        on_replicas = [each for run in self.run_tails for each in tails.of_slow_replicas(run)]
        return [*self.run_tails, *on_replicas, *self.missed]

    @property
    def replicas(self) -> int:
        return len(self.fleet.rows) if self.fleet else 1


def finding(facts: Facts) -> Finding:
    """Failures come first where there are more of them than the tail holds, then time at a gateway."""
    summary = facts.summary
    failures = sentences.failures(
        summary.requests, summary.gateway, max(100 - summary.tail.percentile, 1) / 100
    )
    held, standstills = _held_at_gateway(summary), _standstills(summary)
    found, weight = _of_the_latencies(facts, in_doubt=bool(failures or held or standstills))
    if standstills and not found.fault:
        found = replace(found, text=f"{standstills} {found.text}")
    if held:
        text, ratio = held
        found = replace(
            found, text=f"{text} {found.text}" if log(ratio) >= weight else f"{found.text} {text}"
        )
        if log(ratio) >= weight:
            found = Finding(found.text, Cause.FRONTEND, True, found.evidence, found.record_next)
    return replace(found, text=f"{failures} {found.text}") if failures else found


def _standstills(summary: Summary) -> str | None:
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


def _held_at_gateway(summary: Summary) -> tuple[str, float] | None:
    """The sentence, and how many times as high the gateway's P99 is."""
    gateway, served = summary.gateway, summary.metrics.e2e_ms
    if not (gateway and gateway.e2e_ms and gateway.tail_mean_ms and gateway.tail_held_ms and served):
        return None
    if gateway.e2e_ms.p99 < MIN_EFFECT * served.p99 or not served.p99:
        return None
    text = (
        f"At the gateway the slowest requests took {duration(gateway.tail_mean_ms)}, and spent "
        f"{duration(gateway.tail_held_ms)} of that outside the model server."
    )
    return text, gateway.e2e_ms.p99 / served.p99


def _of_the_latencies(facts: Facts, in_doubt: bool) -> tuple[Finding, float]:
    """With the weight of the fault that it names, or 0."""
    faulty = [tail for tail in facts.tails if _shows_a_fault(facts, tail)]
    unknown = [tail for tail in facts.tails if _is_unknown(facts, tail) and tail not in faulty]
    worst = max(faulty, key=lambda tail: _weight(facts, tail, tail.by_faults), default=None)
    least_explained = max(unknown, key=lambda tail: _weight(facts, tail, tail.by_unexplained), default=None)
    weight = _weight(facts, worst, worst.by_faults) if worst else 0.0
    if least_explained and (
        not worst
        or UNEXPLAINED_WEIGHT * _weight(facts, least_explained, least_explained.by_unexplained) > weight
    ):
        return _found(
            least_explained, sentence(sentences.unexplained(least_explained)), Cause.UNEXPLAINED
        ), 0.0
    if worst:
        return _of_a_fault(facts, worst), weight
    if facts.incidents:
        return _of_an_incident(facts, facts.incidents[0]), 0.0
    return _without_a_fault(facts, in_doubt), 0.0


def _shows_a_fault(facts: Facts, tail: Tail) -> bool:
    share = tail.group.robust_share
    if not names_a_fault(tail):
        return False
    if tail.percentile is None:
        return tail.by_faults >= _TIMES_THE_MISSES and share(tail.fault) >= MATERIAL
    # The tail that is shown counts even where a fault struck too few requests to move its percentile.
    shown = tail is facts.run_tails[0] and share(tail.fault) >= MATERIAL
    return shown or tail.by_faults >= MIN_EFFECT


def _is_unknown(facts: Facts, tail: Tail) -> bool:
    """Unexplained time holds the model's own error, so a tail that is not shown needs more of it."""
    unexplained, main = tail.group.robust_share(Cause.UNEXPLAINED), tail.most()
    if tail is facts.run_tails[0]:
        return unexplained >= (MATERIAL if main.unmodelled or main.undecided else _MAX_UNEXPLAINED)
    return unexplained >= _MAX_UNEXPLAINED and (
        tail.percentile is None or tail.by_unexplained >= _TIMES_BY_UNEXPLAINED
    )


def _weight(facts: Facts, tail: Tail, ratio: float) -> float:
    if tail.percentile is None:
        return 0.0
    missed = bool(facts.missed) and tail.metric is facts.missed[0].metric
    return (
        log(max(ratio, MIN_EFFECT)) * (_ONE_REPLICA if tail.replica else 1) * (_BOUND_MISSED if missed else 1)
    )


def _found(tail: Tail, text: str, cause: Cause) -> Finding:
    main = tail.most(cause if tail.group.causes_ms[cause] else None)
    evidence = main.model.evidence
    needs_steps = tail.group.share(Cause.UNEXPLAINED) >= MATERIAL and evidence is not Evidence.RECORDED
    record_next = main.unmodelled or main.undecided or (_RECORD_STEPS if needs_steps else None)
    return Finding(text, cause, cause in FAULTS, evidence, record_next, tail.metric)


def _of_a_fault(facts: Facts, tail: Tail) -> Finding:
    cause = tail.fault
    replicas = _holders(facts, tail.metric, cause) or ((tail.replica,) if tail.replica else ())
    incidents = [each for each in facts.incidents if each.cause is cause]
    incidents = [each for each in incidents if not replicas or set(each.replicas) & set(replicas)]
    unsaid = () if replicas == (tail.replica,) else replicas
    text = sentences.lost(tail, cause) + sentences.where_and_when(
        unsaid, facts.replicas, incidents, facts.summary.period
    )
    found = replace(_found(tail, _with_slo(facts, sentence(text)), cause), replicas=replicas)
    return replace(found, start_ns=incidents[0].start_ns, end_ns=incidents[0].end_ns) if incidents else found


def _holders(facts: Facts, metric: Metric, cause: Cause) -> tuple[str, ...]:
    lost: Counter[str] = Counter()
    for shard in facts.shards:
        lost[shard.model.replica] += round(shard.impacts[metric].noticed_ms[cause])
    return holders(lost)


def holders(lost: Counter[str]) -> tuple[str, ...]:
    """Of all the replicas, each with its loss. Empty if the fault is the whole fleet's."""
    found, rest = [], _HELD * lost.total()
    for name, ms in lost.most_common():
        if rest > 0:
            found.append(name)
        rest -= ms
    return tuple(found) if 2 * len(found) <= len(lost) else ()


def _of_an_incident(facts: Facts, incident: Incident) -> Finding:
    """One that is too brief to move a percentile of the whole window."""
    tail = max(facts.run_tails, key=lambda each: each.group.share(incident.cause))
    more = f" It is the worst of {len(facts.incidents):,} incidents." if len(facts.incidents) > 1 else ""
    return replace(
        _found(tail, _with_slo(facts, incident.text + more), incident.cause),
        replicas=incident.replicas if len(incident.replicas) < facts.replicas else (),
        start_ns=incident.start_ns,
        end_ns=incident.end_ns,
    )


def _with_slo(facts: Facts, text: str) -> str:
    goodput = facts.summary.goodput
    missed = goodput and goodput.attainment < goodput.target
    return f"{text} {sentences.attainment(goodput)}." if goodput and missed else text


def _without_a_fault(facts: Facts, in_doubt: bool) -> Finding:
    goodput, tail = facts.summary.goodput, (facts.missed or facts.run_tails)[0]
    share = tail.group.share
    cause = Cause.BATCHING if share(Cause.BATCHING) > share(*OWN_WORK) else max(OWN_WORK, key=share)
    if tail.most().unmodelled:
        text = (
            f"The evidence shows no cause: {sentences.took(tail)}, not much more than the "
            f"{duration(tail.group.mean_ms(*OWN_WORK))} that the quickest of their length would need."
        )
        return _found(tail, _with_slo(facts, text), cause)
    if goodput and facts.missed:
        text = f"{sentences.attainment(goodput)}, though no fault explains it"
        return _found(tail, f"{text}: {sentences.missed_without_fault(tail)}.", cause)
    doubt, unsure = _doubt(facts)
    modelled = sum(shard.total.count for shard in facts.shards if not shard.unmodelled)
    sure = modelled >= max(MIN_REQUESTS, _MIN_MODELLED * sum(shard.total.count for shard in facts.shards))
    unmet = goodput.attainment < goodput.target if goodput else facts.options.slo is not None
    sure &= not (doubt or in_doubt or unmet or leaves_out_queue(facts.selection.traffic).any())
    verdict = "Nothing is wrong" if sure else "No fault shows in the latencies"
    text = f"{verdict}: {sentences.ordinary(tail, cause, facts.selection, facts.summary.tail)}."
    found = replace(
        _found(tail, _with_slo(facts, f"{text} But {doubt}." if doubt else text), cause), doubt=doubt
    )
    return replace(found, record_next=_found(unsure, "", Cause.UNEXPLAINED).record_next) if unsure else found


def _doubt(facts: Facts) -> tuple[str | None, Tail | None]:
    """What is too little to lead with, but too much for "Nothing is wrong". And its tail, if unexplained."""
    shown = facts.run_tails[0]
    for tail in facts.tails:
        matters = tail is shown or tail.by_unexplained >= MIN_EFFECT
        if matters and tail.group.share(Cause.UNEXPLAINED) >= _SURE_UNEXPLAINED:
            return sentences.unexplained(tail), tail
    for tail in facts.tails:
        lost_ms, noise_ms = tail.group.mean_ms(*FAULTS), tail.most().impacts[tail.metric].noise_ms
        if not tail.replica and tail.group.share(*FAULTS) >= FAULT_SHARE and lost_ms > noise_ms:
            return sentences.lost(tail, tail.fault), None
    return unlike_peers(facts.fleet), None
