"""Why an alert fired: the analysis of its window, set against that of its baseline."""

import logging
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa

from taillens.alerts.status import Explanation
from taillens.api.comparing import side_of
from taillens.query.loading import Trace
from taillens.render import phrases
from taillens.render.tables.comparison import advice
from taillens_data.errors import NoDataError, TaillensError
from taillens_data.joins.arrays import with_column
from taillens_data.window import Window
from taillens_diagnosis import diagnose as diagnosis
from taillens_diagnosis.alerts.rounds import Fault
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.rules import DIAGNOSING, GAUGES, NO_VALUE, SELF_CHECKS, Kind, Rule
from taillens_diagnosis.alerts.states import Alert
from taillens_diagnosis.compare.compare import against, compare
from taillens_diagnosis.compare.latencies import METRICS
from taillens_diagnosis.compare.requests import remedies_for
from taillens_diagnosis.compare.results import Origin, Verdict
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.arrays import Mask, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions, Lengths
from taillens_diagnosis.core.results import Diagnosis, Remedy, Summary
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.findings.remedies import unpredicted
from taillens_diagnosis.ledger.causes import NAMES

Reader = Callable[[Window, str | None], Trace]  # a window of the named baseline, or else of the watched run

_log = logging.getLogger(__name__)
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
_DEFAULT_REMEDY = "Open the window, and compare it with a calm one."


def explain(engine: RuleEngine, read: Reader, rule: Rule, alert: Alert) -> Explanation:
    """Never raises, so that the notice is sent even if the diagnosis fails."""
    if rule.kind in SELF_CHECKS:
        return Explanation(why=f"The fault is in the monitoring on {socket.gethostname()}, not in an engine.")
    plain = Explanation(cause=_KNOWN_CAUSE.get(rule.kind), remedy=_REMEDIES.get(rule.kind, _DEFAULT_REMEDY))
    if rule.kind in (Kind.SILENT, Kind.CLOCK_SKEW):
        return plain
    try:
        if rule.kind in DIAGNOSING or rule.reads_scrapes(alert.scope):
            return _of_fault(plain, engine.rounds.fault(alert))
        return _of_window(plain, engine, read, rule, alert)
    except TaillensError as error:
        return replace(plain, why=f"The window's requests say no more. {error}")
    except Exception:
        _log.exception("The alert %s could not be explained.", rule.name)
        return replace(plain, why="The diagnosis failed; the server's log says why.")


def _of_fault(plain: Explanation, fault: Fault | None) -> Explanation:
    if fault is None:
        why = None if plain.cause else "The metrics show no cause; the engine's spans would."
        return replace(plain, why=why)
    found = fault.diagnosis
    predicted = [each for each in found.remedies if each.cause is fault.cause]
    remedies = predicted or unpredicted(fault.cause, found.conditions, bool(found.fleet))
    remedy = _advice(remedies) or plain.remedy
    return Explanation(fault.figures, fault.cause, why=fault.text, remedy=remedy)


def _advice(remedies: Sequence[Remedy]) -> str:
    return " Or: ".join(f"{advice(each)} Cost: {each.cost}" for each in remedies[:2])


def _of_window(plain: Explanation, engine: RuleEngine, read: Reader, rule: Rule, alert: Alert) -> Explanation:
    reading, labels = alert.reading, dict(alert.scope)
    # Beside requests that have a label, those that lack it are a scope of their own.
    scopes = () if rule.kind in GAUGES else engine.history.of(rule, alert.since_ns)
    if lacking := [label for label in rule.lacking(alert.scope) if any(label in dict(s) for s in scopes)]:
        read = partial(_read_labelled, read, lacking)
        labels |= dict.fromkeys(lacking, NO_VALUE)
    where = rule.where_of(tuple(labels.items()))
    window = Window(reading.since_ns, reading.until_ns, labels.get("model"), labels.get("replica"), where)
    length = Lengths(labels["length"]) if "length" in labels else None
    options = AnalysisOptions(reading.metric or Metric.E2E, slo=rule.slo, window=window, length_class=length)
    trace = read(window, None)
    if rule.kind is Kind.ERRORS:
        with suppress(NoDataError):
            if not (traffic := trace.dataset.select(options).traffic).completed.all():
                return _of_failures(plain, traffic)
        return replace(plain, why="Only the engine's counters see these failures: it sends no span for them.")
    if alone := diagnosis.of_scrapes_alone(trace.dataset, options):
        finding = alone.finding
        return _of_fault(plain, Fault(finding.cause, finding.text, alone)) if finding.fault else plain

    summary, selection = diagnosis.summary(trace.dataset, options)
    traffic = selection.traffic
    tail = traffic.metric_ms(summary.tail.metric) >= summary.tail.value_ms
    if len(traffic.rows_by_replica) > _MOST_REPLICAS:
        options = replace(options, window=replace(window, replica=_replicas(traffic, tail)[0][0]))
    before = _baseline(engine, read, rule, alert, options)
    now = side_of(trace, against(before, options) if before else options, "window")
    assert now.analysis is not None
    cause, origin, why = _cause(rule, now.analysis.diagnosis, before, now)
    culprits = [
        *_culprits(cause, now.analysis.diagnosis, traffic),
        *_places(traffic, tail, "of the slowest 1%"),
    ]
    if "model" in lacking:
        replicas = ", ".join(list(traffic.tally("replica"))[:_MOST_CULPRITS])
        culprits.append(f"the requests that name no model, of {replicas}")
    remedy = _advice(remedies_for(cause, now, options.metric)) or plain.remedy
    return Explanation(tuple(_figures(summary, before)), cause, origin, why, tuple(culprits), remedy)


def _of_failures(plain: Explanation, traffic: Traffic) -> Explanation:
    failed = ~traffic.completed
    kinds = Counter(traffic.table["outcome"].filter(failed).to_pylist()).most_common()
    why = f"Of the window's arrivals, {', '.join(f'{number:,} {outcome}' for outcome, number in kinds)}."
    if all(map(len, prompts := [known(traffic.prompt_tokens[rows]) for rows in (failed, ~failed)])):
        theirs, usual = map(np.median, prompts)
        why += f" Their median prompt has {theirs:,.0f} tokens, the others' {usual:,.0f}."
    return replace(plain, why=why, culprits=tuple(_places(traffic, failed, "of the failures")))


def _read_labelled(read: Reader, lacking: Sequence[str], window: Window, run: str | None) -> Trace:
    """Gives `NO_VALUE` to the requests that lack these labels, so that a window can select them."""
    trace = read(Window(window.since_ns, window.until_ns), run)
    requests = (rows := trace.dataset.rows).requests
    if "model" in lacking:
        requests = with_column(requests, "model", requests["model"].fill_null(NO_VALUE))
    if defaults := {label: NO_VALUE for label in lacking if label != "model"}:
        filled = [defaults | dict(pairs or ()) for pairs in requests["attributes"].to_pylist()]
        requests = with_column(requests, "attributes", pa.array(filled, requests["attributes"].type))
    return trace.over(window, replace(rows, requests=requests))


def _baseline(
    engine: RuleEngine, read: Reader, rule: Rule, alert: Alert, options: AnalysisOptions
) -> Side | None:
    """The rule's pinned run, else the last calm range, else another rule's pinned run."""
    calm = engine.baselines.calm_ranges(alert, engine.alerts.values())
    run = rule.baseline or (None if calm else next((r.baseline for r in engine.rules if r.baseline), None))
    ranges: Sequence[tuple[int | None, int | None]] = calm if run is None else [(None, None)]
    # A range before a restart may not know this replica, and a pinned run not even this model.
    own = options.window
    windows = dict.fromkeys([own, replace(own, replica=None), Window(where=own.where) if run else own])
    for (since_ns, until_ns), window in product(ranges, windows):
        with suppress(TaillensError):
            trace = read(replace(window, since_ns=since_ns, until_ns=until_ns), run)
            return side_of(trace, replace(options, window=trace.origin.window), "baseline")
    return None


def _figures(summary: Summary, before: Side | None) -> Iterator[str]:
    usual = before.analysis.diagnosis.metrics if before and before.analysis else None
    for metric in METRICS:
        now, then = (getattr(side, f"{metric}_ms", None) for side in (summary.metrics, usual))
        for level in ("p50", "p99") if now else ():
            was = f" (was {duration(getattr(then, level))})" if then else ""
            yield f"{level.upper()} {metric.upper()} {duration(getattr(now, level))}{was}"
    yield phrases.outcomes(summary.requests)
    if summary.goodput:
        yield phrases.attainment(summary.goodput)


def _cause(
    rule: Rule, found: Diagnosis, before: Side | None, now: Side
) -> tuple[Cause | None, Origin | None, str]:
    """A model fitted to the window learns the slow speed, so only a comparison shows a slower engine."""
    finding, known_cause = found.finding, _KNOWN_CAUSE.get(rule.kind)
    result = compare(before, now) if before else None
    is_worse = result and result.verdict in (Verdict.REGRESSION, Verdict.TRADE_OFF)
    if result and is_worse and result.cause and known_cause in (None, result.cause):
        told = f"{finding.text} " if finding.fault and finding.cause is result.cause else ""
        first = "".join(f" First to move: {each.signal}." for each in result.onsets[:1] if each.after_s)
        reason = (result.origin_reason or "").replace("the base's", "the baseline's")
        return result.cause, result.origin, f"{told}{reason.replace('the candidate', 'this window')}{first}"
    if known_cause and finding.cause is not known_cause:
        lost = now.analysis.total_causes()[known_cause] if now.analysis else 0
        return known_cause, None, f"The mean request lost {duration(lost)} to {NAMES[known_cause]}."
    if rule.kind is Kind.GPU_MEMORY and not finding.fault:
        return None, None, "The requests show no fault so far."
    if not finding.fault and finding.cause is not Cause.UNEXPLAINED:
        why = f"No fault shows; the slowest requests' time is mostly {NAMES[finding.cause]}."
        return finding.cause, None, why
    return finding.cause, None, finding.text


def _culprits(cause: Cause | None, found: Diagnosis, traffic: Traffic) -> Iterator[str]:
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
        lengths = {Cause.LONG_INPUT: traffic.prompt_tokens, Cause.LONG_OUTPUT: traffic.output_tokens}
        tokens = np.nansum(
            [own for its_cause, own in lengths.items() if cause in (its_cause, Cause.KV_PRESSURE)], axis=0
        )
        ids = traffic.table["request_id"] if "request_id" in traffic.table.column_names else None
        for row in np.argsort(-tokens)[:_MOST_CULPRITS].tolist():
            name = (ids is not None and ids[row].as_py()) or "One request"
            prompt, output = traffic.prompt_tokens[row], traffic.output_tokens[row]
            yield f"{name}: {prompt:,.0f} prompt and {output:,.0f} output tokens"


def _replicas(traffic: Traffic, who: Mask) -> list[tuple[str, int]]:
    return Counter(traffic.take(who).tally("replica")).most_common()


def _places(traffic: Traffic, who: Mask, what: str) -> Iterator[str]:
    """The replicas with clearly more than their share."""
    served = traffic.tally("replica")
    for name, number in _replicas(traffic, who)[:_MOST_CULPRITS]:
        share, due = number / who.sum(), served[name] / len(who)
        if share >= max(_LEAST_EXCESS * due, _LEAST_REPLICA_SHARE):
            yield f"replica {name}: {share:.0%} {what}, from {due:.0%} of the requests"
