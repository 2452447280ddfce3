"""What the ledger's tails say, in words: a fault, unexplained time, or that nothing is wrong."""

from collections.abc import Iterator
from dataclasses import replace
from math import log

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Evidence, Finding
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import FEW, MATERIAL, MIN_EFFECT, MIN_FOR_P99
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.findings.impact import FAULT_SHARE
from taillens_diagnosis.findings.losses import Lead
from taillens_diagnosis.findings.tails import Spans, Tail, noticed
from taillens_diagnosis.ledger.causes import EXPLANATIONS, FAULTS, OWN_WORK
from taillens_diagnosis.ledger.explanation import TailFacts
from taillens_diagnosis.measure.metrics import leaves_out_queue

_MAX_UNEXPLAINED = 0.25  # of a tail's time, from which no cause is named
_TIMES_THE_MISSES = 2  # a fault explains a missed SLO only if it at least doubled the misses
_TIMES_BY_UNEXPLAINED = 2  # unexplained time holds the fit's error, so it must double a percentile to lead
_ONE_REPLICA = 0.5  # times the weight, as a replica's own tail holds fewer requests than the run's
_BOUND_MISSED = 3  # times the weight, as the user has said that this latency matters
_RECORD_STEPS = "Record steps with the taillens probe, or its vLLM plug-in, and scrape /metrics."
_SEND_SPANS = "A client cannot see inside the engine. Send the engine's spans (--otlp-traces-endpoint)."
_TOOK = {
    Metric.E2E: "took {} on average",
    Metric.TTFT: "waited {} on average for their first token",
    Metric.TPOT: "took {} per token on average",
}


def leads(spans: Spans) -> Iterator[Lead]:
    """The tail that faults raised most, and the one that unexplained time did."""
    if faulty := [tail for tail in spans.tails if _shows_a_fault(spans, tail)]:
        tail = max(faulty, key=lambda each: _weight(spans, each, each.by_faults))
        yield Lead(_found(tail, _lost(tail), tail.fault), _weight(spans, tail, tail.by_faults))
    if unknown := [tail for tail in spans.tails if _is_unknown(spans, tail) and tail not in faulty]:
        tail = max(unknown, key=lambda each: _weight(spans, each, each.by_unexplained))
        found = _found(tail, _unexplained(tail), Cause.UNEXPLAINED)
        yield Lead(found, _weight(spans, tail, tail.by_unexplained))
    for cause in dict.fromkeys(cause for shard in spans.shards for cause in noticed(shard)):
        yield Lead(_found(max(spans.weighed, key=lambda each: each.group.share(cause)), "", cause), None)


def _shows_a_fault(spans: Spans, tail: Tail) -> bool:
    if not tail.names_a_fault:
        return False
    material = tail.group.robust_share(tail.fault) >= MATERIAL
    if tail.percentile is None:
        return tail.by_faults >= _TIMES_THE_MISSES and material
    # The tail that is shown counts even where a fault struck too few requests to move its percentile.
    return (tail is spans.run_tails[0] and material) or tail.by_faults >= MIN_EFFECT


def _is_unknown(spans: Spans, tail: Tail) -> bool:
    """Unexplained time holds the model's own error, so a tail that is not shown needs more of it."""
    unexplained, main = tail.group.robust_share(Cause.UNEXPLAINED), tail.most()
    if tail is spans.run_tails[0]:
        return unexplained >= (MATERIAL if main.unmodelled or main.undecided else _MAX_UNEXPLAINED)
    return unexplained >= _MAX_UNEXPLAINED and (
        tail.percentile is None or tail.by_unexplained >= _TIMES_BY_UNEXPLAINED
    )


def _weight(spans: Spans, tail: Tail, ratio: float) -> float:
    if tail.percentile is None:
        return 0.0
    missed = bool(spans.missed) and tail.metric is spans.missed[0].metric
    return (
        log(max(ratio, MIN_EFFECT)) * (_ONE_REPLICA if tail.replica else 1) * (_BOUND_MISSED if missed else 1)
    )


def _found(tail: Tail, text: str, cause: Cause) -> Finding:
    main = tail.most(cause if tail.group.causes_ms[cause] else None)
    evidence, replicas = main.model.evidence, (tail.replica,) if tail.replica else ()
    needs_steps = tail.group.share(Cause.UNEXPLAINED) >= MATERIAL and evidence is not Evidence.RECORDED
    finer = _SEND_SPANS if evidence is Evidence.CLIENT_ONLY else _RECORD_STEPS
    record_next = main.unmodelled or main.undecided or (finer if needs_steps else None)
    return Finding(text, cause, cause in FAULTS, evidence, record_next, tail.metric, replicas)


def without_a_fault(spans: Spans, in_doubt: bool) -> Finding:
    tail = (spans.missed or spans.run_tails)[0]
    share, alone = tail.group.share, duration(tail.group.mean_ms(*OWN_WORK))
    cause = Cause.BATCHING if share(Cause.BATCHING) > share(*OWN_WORK) else max(OWN_WORK, key=share)
    if tail.most().unmodelled:
        text = f"{_took(tail)}, not much more than the {alone} that the quickest of their length would need"
        return _found(tail, f"The evidence shows no cause: {text}.", cause)
    if spans.missed:
        sharing = duration(tail.group.mean_ms(Cause.BATCHING))
        text = (
            f"No fault explains that: {_took(tail)}, of which {alone} is their own work and {sharing} is "
            f"sharing steps; {sum(each.missed_alone for each in tail.impacts):,} of them would miss the "
            "bound even alone."
        )
        return _found(tail, text, cause)
    doubt, unsure = _doubt(spans)
    sure = not (doubt or in_doubt) and _could_show_a_fault(spans)
    verdict = "Nothing is wrong" if sure else "No fault shows in the latencies"
    text = f"{verdict}: {_ordinary(spans, tail, cause)}."
    found = _found(tail, f"{text} But {doubt}." if doubt else text, cause)
    return replace(found, record_next=_found(unsure, "", Cause.UNEXPLAINED).record_next) if unsure else found


def _could_show_a_fault(spans: Spans) -> bool:
    modelled = sum(shard.total.count for shard in spans.shards if not shard.unmodelled)
    enough = modelled >= max(MIN_FOR_P99, (1 - FEW) * sum(shard.total.count for shard in spans.shards))
    goodput = spans.summary.goodput
    met = goodput.attainment >= goodput.target if goodput else spans.options.slo is None
    return enough and met and not leaves_out_queue(spans.ledger.selection.traffic).any()


def _doubt(spans: Spans) -> tuple[str | None, Tail | None]:
    """What is too little to lead with, but too much for "Nothing is wrong". And its tail, if unexplained."""
    for tail in spans.tails:
        matters = tail is spans.run_tails[0] or tail.by_unexplained >= MIN_EFFECT
        if matters and tail.group.share(Cause.UNEXPLAINED) >= _MAX_UNEXPLAINED:
            return _unexplained(tail), tail
    for tail in spans.tails:
        lost_ms, noise_ms = tail.group.mean_ms(*FAULTS), tail.most().impacts[tail.metric].noise_ms
        if not tail.replica and tail.group.share(*FAULTS) >= FAULT_SHARE and lost_ms > noise_ms:
            return _lost(tail), None
    return None, None


def _took(tail: Tail) -> str:
    """As in "the slowest 1% of requests took 2.1 s"."""
    if tail.percentile is None:
        who = f"the {count(tail.group.count, 'request')} over the {tail.metric.upper()} bound"
    elif tail.replica:
        who = f"the slowest {100 - tail.percentile:.2g}% on replica {tail.replica}"
    else:
        who = f"the slowest {100 - tail.percentile:.6g}% of requests"
    return f"{who} {_TOOK[tail.metric].format(duration(tail.group.mean_ms()))}"


def _lost(tail: Tail) -> str:
    facts = TailFacts(tail.holder.model, [each.model for each in tail.shards], tail.culprits)
    where = f", in the {tail.holder.pool} pool" if tail.holder.pool else ""
    to = EXPLANATIONS[tail.fault].lost_to(facts)
    return f"{_took(tail)}, and lost {duration(tail.group.mean_ms(tail.fault))} of that {to}{where}"


def _unexplained(tail: Tail) -> str:
    unknown = duration(tail.group.mean_ms(Cause.UNEXPLAINED))
    return f"{_took(tail)}, and the evidence does not say where {unknown} of that went"


def _ordinary(spans: Spans, tail: Tail, cause: Cause) -> str:
    """What a tail without a fault is made of."""
    if cause is Cause.BATCHING:
        spent = duration(tail.group.mean_ms(cause))
        return f"{_took(tail)}, and {spent} of that went to sharing steps, the price of throughput"
    traffic, split = spans.ledger.selection.traffic, spans.summary.tail
    rows = traffic.metric_ms(split.metric) >= split.value_ms
    if tail.metric is Metric.TPOT:
        what = "the engine's usual pace"
    elif cause is Cause.LONG_OUTPUT:
        what = _lengths("answers", traffic.output_tokens, rows)
    else:
        what = _lengths("prompts", traffic.prompt_tokens, rows)
    alone = duration(tail.group.mean_ms(*OWN_WORK))
    return f"the tail is {what}; {_took(tail)}, and would need {alone} even alone"


def _lengths(noun: str, tokens: Floats, rows: Mask) -> str:
    if not len(own := known(tokens[rows])):
        return "the requests' own work"
    usual = np.median(known(tokens[:: len(tokens) // 100_000 + 1]).tolist() or [0])
    kind = f"long {noun}" if np.median(own) > MIN_EFFECT * usual else f"{noun} of the usual length"
    return f"{kind} (median {np.median(own):,.0f} tokens)"
