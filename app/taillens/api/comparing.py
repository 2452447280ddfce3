"""Compares two traces: files, stored runs, or windows of one."""

import time
from collections.abc import Mapping
from dataclasses import replace

from taillens.api.diagnosing import Source, as_trace, options_for
from taillens.base.arguments import Filters
from taillens.base.times import SECOND, format_time, parse_duration_s
from taillens.query.loading import Trace, default_run, load_stored, parse_where
from taillens_data.errors import NoDataError
from taillens_data.markers import marker_labelled
from taillens_data.store import StoreAccess
from taillens_data.summaries import what_they_show
from taillens_data.tables import STAGE_KEY, Rows
from taillens_data.window import Window
from taillens_diagnosis import diagnose as diagnosis
from taillens_diagnosis.compare import compare as comparison
from taillens_diagnosis.compare.cells import Stages, pairs_of
from taillens_diagnosis.compare.results import Comparison
from taillens_diagnosis.compare.scraped import ScrapedSide
from taillens_diagnosis.compare.side import SIGNALS, AnySide, Side, SummarySide
from taillens_diagnosis.compare.sweep import compare_cells
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.scrapes import history
from taillens_diagnosis.scrapes.diagnose import diagnose_scrapes
from taillens_diagnosis.scrapes.selection import select_scrapes

SPAN_S = 600.0
_ROLES = ("base", "candidate")


def compare(
    base: Source,
    candidate: Source,
    *,
    min_effect: float = comparison.MIN_CHANGE,
    slo: str | None = None,
    warmup: str | None = None,
    long_prompt: int | None = None,
    long_output: int | None = None,
    base_conditions: Mapping[str, str] | None = None,
    candidate_conditions: Mapping[str, str] | None = None,
) -> Comparison:
    """The result's fields are the keys of `taillens compare --json`. A `min_effect` of 0.2 is 20%."""
    comparison.check_min_effect(min_effect)

    def asked(trace: Trace) -> AnalysisOptions:
        return options_for(trace, slo=slo, warmup=warmup, long_prompt=long_prompt, long_output=long_output)

    traces = as_trace(base), as_trace(candidate)
    asks = list(zip(traces, map(asked, traces), _ROLES, (base_conditions, candidate_conditions), strict=True))
    if any(
        not trace.summaries and diagnosis.scrapes_alone(trace.dataset, options) for trace, options, *_ in asks
    ):
        old, new = (scraped_side(*each) for each in asks)
        return comparison.compare(old, new, min_effect)
    before, after = (_measured_sides(*each) for each in asks)

    def analysed(old: AnySide, new: AnySide, stages: Stages = (None, None)) -> tuple[AnySide, AnySide]:
        if not (isinstance(old, Side) and isinstance(new, Side)):
            return old, new
        of_base, of_candidate = _for_analysis(old.options, stages[0]), _for_analysis(new.options, stages[1])
        first = side_of(traces[0], of_base, "base")
        second = side_of(traces[1], comparison.against(first, of_candidate), "candidate")
        if revised := comparison.options_if_base_misses(first, second, of_base):
            first = side_of(traces[0], revised, "base")
        return replace(first, conditions=old.conditions), replace(second, conditions=new.conditions)

    if pairs := pairs_of(before, after):
        return compare_cells(pairs, min_effect, analysed)
    return comparison.compare(*analysed(before[0], after[0]), min_effect)


def _measured_sides(
    trace: Trace, options: AnalysisOptions, role: str, stated: Mapping[str, str] | None
) -> list[AnySide]:
    """Its requests, without a model yet, and each level that is only a summary."""
    label, stated, shown = trace.origin.label, stated or {}, what_they_show(trace.summaries)
    notes = tuple(each for each in trace.dataset.rows.warnings if each != shown) if shown else ()
    sides: list[AnySide] = [
        SummarySide(label, options, each, conditions=stated, notes=notes) for each in trace.summaries
    ]
    try:
        selection = trace.dataset.select(options)
    except NoDataError as error:
        if sides:
            return sides
        raise NoDataError(f"The {role} ({label}) cannot be compared. {error}") from error
    stated = {**trace.dataset.conditions, **stated}
    return [
        Side(label, options, selection, conditions=stated, notes=notes if shown else selection.rows.warnings),
        *sides,
    ]


def _for_analysis(options: AnalysisOptions, stage: str | None) -> AnalysisOptions:
    """A comparison reads none of what a brief analysis leaves out."""
    options = replace(options, brief=True)
    if stage is None:
        return options
    others = [each for each in options.window.where if each[0] != STAGE_KEY]
    return replace(options, window=replace(options.window, where=(*others, (STAGE_KEY, stage))))


def side_of(trace: Trace, options: AnalysisOptions, role: str) -> Side:
    readings = trace.dataset.samples(SIGNALS)
    try:
        return Side.of(diagnosis.analyze(trace.dataset, options), trace.origin.label, readings)
    except NoDataError:
        side = _measured_sides(replace(trace, summaries=()), options, role, None)[0]
        assert isinstance(side, Side)
        return replace(side, samples=readings)


def scraped_side(
    trace: Trace, options: AnalysisOptions, role: str, stated: Mapping[str, str] | None = None
) -> ScrapedSide:
    """Both sides must be measured alike, so any spans of this one are left aside."""
    label = trace.origin.label
    rows = Rows(
        samples=trace.dataset.samples(history.SIGNALS),
        conditions={**trace.dataset.conditions, **(stated or {})},
    )
    scrapes = select_scrapes(rows.samples, options)
    if scrapes is None or scrapes.single:
        raise NoDataError(
            f"The {role} ({label}) cannot be compared: metrics need two scrapes or more on each side."
        )
    return ScrapedSide(
        label, options, scrapes, diagnose_scrapes(scrapes, rows, options), conditions=rows.conditions
    )


def around_marker(
    store: StoreAccess,
    filters: Filters,
    label: str,
    span: str | None = None,
    cluster: str | None = None,
    as_of_ns: int | None = None,
) -> tuple[Trace, Trace]:
    """The arrivals before a deploy marker and after it. Neither reaches past the next marker."""
    span_ns = round((SPAN_S if span is None else parse_duration_s(span)) * SECOND)
    run = filters.run or default_run(store.runs()).name
    markers = store.markers(run)
    at = marker_labelled(markers, label).time_ns
    if at > time.time_ns():
        raise NoDataError(f"The marker {label!r} lies in the future, at {format_time(at)} UTC; wait for it.")
    since = max([at - span_ns, *(each.time_ns for each in markers if each.time_ns < at)])
    until = min([at + span_ns, *(each.time_ns for each in markers if each.time_ns > at)])

    def side(start: int, end: int, word: str) -> Trace:
        window = Window(start, end, filters.model, filters.replica, parse_where(filters.where))
        trace = load_stored(store, run, window, cluster, as_of_ns)
        return replace(trace, origin=replace(trace.origin, label=f"{trace.origin.label}, {word} {label!r}"))

    return side(since, at, "before"), side(at, until, "after")
