"""Reads the window and the baseline of an alert, has them explained, and words the result."""

import logging
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import pyarrow as pa

from taillens.api.comparing import side_of
from taillens.query.dataset import dataset_of
from taillens.query.loading import Trace
from taillens.query.source import InMemory
from taillens.render import phrases
from taillens.render.tables.comparison import advice
from taillens_data.errors import NoDataError, TaillensError
from taillens_data.joins.arrays import with_column
from taillens_data.window import Window
from taillens_diagnosis import diagnose as diagnosis
from taillens_diagnosis.alerts.explain import (
    explain_failures,
    explain_latency,
    explain_rule,
    replica_to_model,
)
from taillens_diagnosis.alerts.results import Explanation
from taillens_diagnosis.alerts.rounds import Fault
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.rules import DIAGNOSING, GAUGES, NO_VALUE, SELF_CHECKS, Kind, Rule
from taillens_diagnosis.alerts.scraped import KINDS, SEEN_IN_METRICS
from taillens_diagnosis.alerts.states import Alert
from taillens_diagnosis.compare.compare import against, remedies_for
from taillens_diagnosis.compare.latencies import METRICS
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.options import AnalysisOptions, Lengths
from taillens_diagnosis.core.results import Remedy, Summary
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.findings.remedies import unpredicted

_log = logging.getLogger(__name__)
_MOST_NAMED = 3
Reader = Callable[[Window, str | None], Trace]  # a window of the named baseline, or else of the watched run


def explain(engine: RuleEngine, read: Reader, rule: Rule, alert: Alert) -> Explanation:
    """A failure here must not cost the notice."""
    if rule.kind in SELF_CHECKS:
        return Explanation(why=f"The fault is in the monitoring on {socket.gethostname()}, not in an engine.")
    plain = explain_rule(rule)
    try:
        if rule.kind in DIAGNOSING or (rule.kind in KINDS and SEEN_IN_METRICS in alert.scope):
            return _of_fault(plain, engine.rounds.fault(alert))
        return plain if rule.kind in (Kind.SILENT, Kind.CLOCK_SKEW) else _explain(engine, read, rule, alert)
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
    remedy = _advice(remedies, found.finding.metric) or plain.remedy
    return Explanation(fault.figures, fault.cause, why=fault.text, remedy=remedy)


def _advice(remedies: Sequence[Remedy], metric: Metric) -> str:
    return " Or: ".join(f"{advice(each, metric)} Cost: {each.cost}" for each in remedies[:2])


def _explain(engine: RuleEngine, read: Reader, rule: Rule, alert: Alert) -> Explanation:
    reading, labels = alert.reading, dict(alert.scope)
    # Beside requests that have a label, those that lack it are a scope of their own.
    others = (
        {label for scope in engine.history.of(rule) for label, _ in scope} if rule.kind not in GAUGES else ()
    )
    lacking = [label for label in rule.lacking(alert.scope) if label in others]
    if lacking:
        read = partial(_read_labelled, read, lacking)
        labels |= dict.fromkeys(lacking, NO_VALUE)
    where = rule.where_of(tuple(labels.items()))
    window = Window(reading.since_ns, reading.until_ns, labels.get("model"), labels.get("replica"), where)
    length = Lengths(labels["length"]) if "length" in labels else None
    options = AnalysisOptions(reading.metric or Metric.E2E, slo=rule.slo, window=window, length_class=length)
    trace = read(window, None)
    if alone := rule.kind is not Kind.ERRORS and diagnosis.of_scrapes_alone(trace.dataset, options):
        seen = Fault(alone.finding.cause, alone.finding.text, alone)
        return _of_fault(explain_rule(rule), seen) if alone.finding.fault else explain_rule(rule)
    if rule.kind is Kind.ERRORS:
        with suppress(NoDataError):
            return explain_failures(rule, trace.dataset.select(options))
        return replace(explain_rule(rule), why="Only the engine's counters see these failures: no span came.")

    summary, selection = diagnosis.summary(trace.dataset, options)
    if (replica := replica_to_model(summary, selection)) is not None:
        options = replace(options, window=replace(window, replica=replica))
    before = _baseline(engine, read, rule, alert, options)
    now = side_of(trace, against(before, options) if before else options, "window")
    found = explain_latency(rule, summary, selection, before, now)
    figures = tuple(_figures(summary, before))
    best = _advice(remedies_for(found.cause, now, options.metric), options.metric)
    culprits = found.culprits
    if "model" in lacking:
        replicas = ", ".join(list(selection.traffic.tally("replica"))[:_MOST_NAMED])
        culprits += (f"the requests that name no model, of {replicas}",)
    return replace(found, figures=figures, culprits=culprits, remedy=best or found.remedy)


def _read_labelled(read: Reader, lacking: Sequence[str], window: Window, run: str | None) -> Trace:
    """Gives `NO_VALUE` to the requests that lack these labels, so that a window can select them."""
    trace = read(Window(window.since_ns, window.until_ns), run)
    requests = (rows := trace.dataset.rows).requests
    if "model" in lacking:
        requests = with_column(requests, "model", requests["model"].fill_null(NO_VALUE))
    if defaults := {label: NO_VALUE for label in lacking if label != "model"}:
        filled = [
            list((defaults | dict(pairs or ())).items()) for pairs in requests["attributes"].to_pylist()
        ]
        requests = with_column(requests, "attributes", pa.array(filled, requests["attributes"].type))
    dataset = dataset_of(InMemory(replace(rows, requests=requests)), window, trace.dataset.cluster)
    return replace(trace, dataset=dataset, origin=replace(trace.origin, window=window))


def _baseline(
    engine: RuleEngine, read: Reader, rule: Rule, alert: Alert, options: AnalysisOptions
) -> Side | None:
    """The rule's pinned run, else the last calm range, else another rule's pinned run."""
    calm = engine.calm_ranges(alert)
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
