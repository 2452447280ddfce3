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
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis import diagnose as diagnosis
from taillens_diagnosis.compare import compare as comparison
from taillens_diagnosis.compare.cache_baseline import options_if_base_misses
from taillens_diagnosis.compare.results import Comparison
from taillens_diagnosis.compare.scraped import ScrapedSide, compare_scrapes
from taillens_diagnosis.compare.side import SIGNALS, Side
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.scrapes import history
from taillens_diagnosis.scrapes.diagnose import diagnose_scrapes
from taillens_diagnosis.scrapes.selection import select_scrapes

SPAN_S = 600.0


def compare(
    base: Source,
    candidate: Source,
    *,
    min_effect: float = comparison.MIN_EFFECT,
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

    old, new = as_trace(base), as_trace(candidate)
    if any(diagnosis.scrapes_alone(each.dataset, asked(each)) for each in (old, new)):
        return compare_scrapes(
            scraped_side(old, asked(old), "base", base_conditions),
            scraped_side(new, asked(new), "candidate", candidate_conditions),
            asked(new).slo,
            min_effect,
        )
    before = side_of(old, asked(old), "base", base_conditions)
    after = side_of(new, comparison.against(before, asked(new)), "candidate", candidate_conditions)
    if revised := options_if_base_misses(before, after, asked(old)):
        before = side_of(old, revised, "base", base_conditions)
    return comparison.compare(before, after, min_effect)


def side_of(
    trace: Trace, options: AnalysisOptions, role: str, stated: Mapping[str, str] | None = None
) -> Side:
    label = trace.origin.label
    try:
        side = Side.of(diagnosis.analyze(trace.dataset, options), label, trace.dataset.samples(SIGNALS))
    except NoDataError:
        try:
            selection = trace.dataset.select(options)
        except NoDataError as error:
            raise NoDataError(f"The {role} ({label}) cannot be compared. {error}") from error
        side = Side(label, options, selection, None, trace.dataset.conditions, trace.dataset.samples(SIGNALS))
    return replace(side, conditions={**side.conditions, **(stated or {})})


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
    return ScrapedSide(label, scrapes, diagnose_scrapes(scrapes, rows, options))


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
