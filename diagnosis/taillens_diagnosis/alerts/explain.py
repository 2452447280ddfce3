"""Why an alert fired: the analysis of its window, set against that of its baseline."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from taillens_diagnosis.alerts.results import Explanation
from taillens_diagnosis.alerts.rules import Kind, Rule
from taillens_diagnosis.compare.compare import compare
from taillens_diagnosis.compare.results import Origin, Verdict
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.arrays import Mask, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis, Summary
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.measure.selection import Selection

_MOST_REPLICAS = 3  # of more, only the worst is modelled, so that the notice does not wait for a whole fleet
_MOST_CULPRITS = 3
_LEAST_GROUP_SHARE = 0.5  # of the delay, for an attribute's value to be named
_LEAST_EXCESS = 1.5  # a replica is named if its share of the slow requests is this many times that of all
_LEAST_REPLICA_SHARE = 0.2  # and at least this large
_KNOWN_CAUSE = {
    Kind.MIXED_BATCH: Cause.MIXED_BATCH,
    Kind.KV_CACHE: Cause.KV_PRESSURE,
    Kind.STALLS: Cause.STALL,
}
_REMEDIES = {
    Kind.ERRORS: "Read the engine's log from the window's start, and roll back if a deploy came just before.",
    Kind.SILENT: "Check that the engine runs, still gets traffic, and can reach taillens.",
    Kind.CLOCK_SKEW: "Set that machine's clock (NTP), or look for a Collector that holds its spans back.",
    Kind.GPU_MEMORY: "Look for a second process on the GPU, or give the KV cache less memory.",
    Kind.KV_CACHE: "Give the KV cache more memory, or run fewer sequences at once.",
}
_OTHERWISE = "Open the window, and compare it with a calm one."


def explain_rule(rule: Rule) -> Explanation:
    """What can be said without reading any request."""
    return Explanation(cause=_KNOWN_CAUSE.get(rule.kind), remedy=_REMEDIES.get(rule.kind, _OTHERWISE))


def explain_failures(rule: Rule, selection: Selection) -> Explanation:
    traffic = selection.traffic
    failed = ~traffic.completed
    if not failed.any():
        why = "Only the engine's counters see these failures: it sends no span for them."
        return replace(explain_rule(rule), why=why)
    kinds = Counter(traffic.table["outcome"].filter(failed).to_pylist()).most_common()
    why = f"Of the window's arrivals, {', '.join(f'{number:,} {outcome}' for outcome, number in kinds)}."
    prompts, usual = (known(traffic.prompt_tokens[rows]) for rows in (failed, ~failed))
    if len(prompts) and len(usual):
        why += (
            f" Their median prompt has {np.median(prompts):,.0f} tokens, the others' {np.median(usual):,.0f}."
        )
    return replace(explain_rule(rule), why=why, culprits=tuple(_places(selection, failed, "of the failures")))


def replica_to_model(summary: Summary, selection: Selection) -> str | None:
    """The one with most of the tail, or None if there are few enough to model them all."""
    if len(selection.traffic.rows_by_replica) <= _MOST_REPLICAS:
        return None
    return _replicas(selection, _tail(summary, selection))[0][0]


def explain_latency(
    rule: Rule, summary: Summary, selection: Selection, before: Side | None, now: Side
) -> Explanation:
    """`summary` and `selection` cover the alert's whole scope; the sides may be of one replica in it."""
    assert now.analysis is not None
    found, tail = now.analysis.diagnosis, _tail(summary, selection)
    cause, origin, why = _cause(rule, found, before, now)
    culprits = (*_culprits(cause, found, selection), *_places(selection, tail, "of the slowest 1%"))
    return replace(explain_rule(rule), cause=cause, origin=origin, why=why, culprits=culprits)


def _tail(summary: Summary, selection: Selection) -> Mask:
    return selection.traffic.metric_ms(summary.tail.metric) >= summary.tail.value_ms


def _cause(
    rule: Rule, found: Diagnosis, before: Side | None, now: Side
) -> tuple[Cause | None, Origin | None, str]:
    """The window's own model takes its speed for the usual, so only a comparison can see a slower engine."""
    finding, known_cause = found.finding, _KNOWN_CAUSE.get(rule.kind)
    result = compare(before, now) if before else None
    if (
        result
        and result.verdict in (Verdict.REGRESSION, Verdict.TRADE_OFF)
        and result.cause
        and known_cause in (None, result.cause)
    ):
        told = f"{finding.text} " if finding.fault and finding.cause is result.cause else ""
        first = (
            f" First to move: {result.onsets[0].signal}."
            if result.onsets and result.onsets[0].after_s
            else ""
        )
        return result.cause, result.origin, f"{told}{result.origin_reason}{first}"
    if known_cause and finding.cause is not known_cause:
        lost = now.analysis.total_causes()[known_cause] if now.analysis else 0
        return known_cause, None, f"The mean request lost {duration(lost)} to {NAMES[known_cause]}."
    if rule.kind is Kind.GPU_MEMORY and not finding.fault:
        return None, None, "The requests show no fault so far."
    if not finding.fault and finding.cause is not Cause.UNEXPLAINED:
        why = f"No fault shows; the slowest requests' time is mostly {NAMES[finding.cause]}."
        return finding.cause, None, why
    return finding.cause, None, finding.text


def _culprits(cause: Cause | None, found: Diagnosis, selection: Selection) -> Iterator[str]:
    if cause is Cause.MIXED_BATCH:
        for group in [each for each in found.culprits if each.share_of_delay >= _LEAST_GROUP_SHARE][:1]:
            yield (
                f"{group.attribute}={group.value}: {group.share_of_delay:.0%} of the delay, "
                f"from {group.share_of_requests:.0%} of the requests"
            )
        for batch in found.mixed_batches[:_MOST_CULPRITS]:
            others = f" and {len(batch.long) - 1} more" if len(batch.long) > 1 else ""
            yield (
                f"{batch.long[0]}{others} (up to {batch.longest_prompt_tokens:,} prompt tokens) delayed "
                f"{count(len(batch.short), 'request')} by {duration(batch.delay_ms)} in all"
            )
    elif cause in (Cause.LONG_INPUT, Cause.LONG_OUTPUT, Cause.KV_PRESSURE):
        traffic = selection.traffic
        tokens = np.nan_to_num(traffic.prompt_tokens * (cause is not Cause.LONG_OUTPUT))
        tokens += np.nan_to_num(traffic.output_tokens * (cause is not Cause.LONG_INPUT))
        ids = traffic.table["request_id"] if "request_id" in traffic.table.column_names else None
        for row in np.argsort(-tokens)[:_MOST_CULPRITS].tolist():
            name = (ids is not None and ids[row].as_py()) or "One request"
            prompt, output = traffic.prompt_tokens[row], traffic.output_tokens[row]
            yield f"{name}: {prompt:,.0f} prompt and {output:,.0f} output tokens"


def _replicas(selection: Selection, who: Mask) -> list[tuple[str, int]]:
    return Counter(selection.traffic.take(who).tally("replica")).most_common()


def _places(selection: Selection, who: Mask, what: str) -> Iterator[str]:
    """The replicas with clearly more than their share."""
    served = selection.traffic.tally("replica")
    for name, number in _replicas(selection, who)[:_MOST_CULPRITS]:
        share, due = number / who.sum(), served[name] / len(who)
        if share >= max(_LEAST_EXCESS * due, _LEAST_REPLICA_SHARE):
            yield f"replica {name}: {share:.0%} {what}, from {due:.0%} of the requests"
