"""Reads an interval of Prometheus's history, in queries of a size that it can answer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from os.path import commonprefix

from taillens_collectors.core.signals import is_known
from taillens_collectors.prometheus.client import (
    Client,
    Grid,
    PrometheusError,
    StoredSeries,
    TimedOutError,
    TooLargeError,
)
from taillens_collectors.prometheus.selectors import one_of, selector_of
from taillens_collectors.prometheus.targets import TARGET_LABELS, Marks, Targets
from taillens_data.errors import listed
from taillens_data.tables import Rows

Progress = Callable[[str, int, int], None]

MAX_DAYS = 31
MAX_VALUES = 20_000_000  # this many take about 2 GB as rows
# A window with more values is read on one of these grids, which are multiples of the usual scrape intervals.
_STEPS_MIN = (1, 2, 3, 5, 10, 15, 30)
_LOOKBACK_SCRAPES = 1.5  # so a value on a grid is never stamped much later than it was scraped
_VALUES_A_QUERY = 250_000  # a reply of about 6 MB, and far below Prometheus's default limit of 50 million
_FIRST_MS = 300_000  # the time that the first query covers; later ones adapt to the size of the reply
_SHORTEST_MS = 1000
_LONGEST_MS = 6 * 3_600_000
_RESIZE = 4
_MOST_TIMEOUTS = 4  # in a row
_MOST_LISTED = 6
_NARROW = "choose fewer engines with --selector"


class TooManyValuesError(PrometheusError):
    def __init__(self, message: str, grid: Grid | None) -> None:
        super().__init__(message)
        self.grid = grid  # on which they would be few enough


@dataclass(frozen=True)
class History:
    rows: Rows
    marks: Marks  # empty if Prometheus has no scrape in the interval
    warned: str | None  # the first warning of its replies, any of which may then lack series


def read_window(
    client: Client, matchers: Sequence[str], start_ms: int, end_ms: int, progress: Progress | None
) -> Rows:
    """Every scrape if they are few enough, else those on the finest grid that fits."""
    grid = None
    while True:
        try:
            rows = read_history(client, matchers, start_ms, end_ms, progress, grid=grid).rows
            break
        except TooManyValuesError as error:
            if not (grid := error.grid):
                raise
            end_ms = min(end_ms, client.now_ms())  # VictoriaMetrics fills later points with its last value
    if not grid:
        return rows
    thinned = (
        f"The window holds too many scrapes, so one every {grid.step_ms // 60_000} min was read. Shorter "
        "incidents and peaks may not show; give a shorter window to see them."
    )
    return replace(rows, warnings=(thinned, *rows.warnings))


def read_history(
    client: Client,
    matchers: Sequence[str],
    start_ms: int,
    end_ms: int,
    progress: Progress | None = None,
    read_before: Marks | None = None,
    grid: Grid | None = None,
) -> History:
    """The scrapes after `start_ms` and up to `end_ms`, of every metric that maps to a signal."""
    if end_ms - start_ms > (MAX_DAYS * 24 + 1) * 3_600_000:  # the hour is for a window's margins
        raise PrometheusError(f"At most {MAX_DAYS} days are read from Prometheus; give a shorter window.")
    client.warnings.clear()
    stored = client.metric_names(start_ms, end_ms)
    targets, jobs, target_labels = Targets(read_before or {}), set[str](), set(TARGET_LABELS)
    names, values, bytes_before = list(filter(is_known, stored)), 0, client.bytes_read
    for found, since_ms, until_ms in (
        _queries(client, names, matchers, start_ms, end_ms, grid) if names else ()
    ):
        values += (count := _count(found))
        if (expected := values + count * (end_ms - until_ms) // (until_ms - since_ms)) > MAX_VALUES:
            raise TooManyValuesError(
                f"The window holds about {expected / 1e6:,.0f} million values, and at most "
                f"{MAX_VALUES / 1e6:,.0f} million are read at once; give a shorter window, or {_NARROW}.",
                _coarser(grid, found, end_ms - start_ms),
            )
        if new_jobs := {each.metric["job"] for each in found if "job" in each.metric} - jobs:
            # `up` has a target's labels, and none of the engine's own.
            target_labels.update(*client.series(["up"], [one_of("job", new_jobs)], start_ms, end_ms))
            jobs |= new_jobs
        try:
            targets.add(found, target_labels)
        except ValueError:
            raise client.not_prometheus() from None
        if progress:
            done = client.bytes_read - bytes_before
            progress("Prometheus", done, done * (end_ms - start_ms) // (until_ms - start_ms))
    rows = targets.rows()
    warnings = [f"Prometheus warned, so scrapes may be missing: {text}." for text in client.warnings]
    warnings = [*warnings[:_MOST_LISTED], *_native_histograms(stored), *rows.warnings]
    return History(replace(rows, warnings=tuple(warnings)), targets.marks, next(iter(client.warnings), None))


def _coarser(grid: Grid | None, found: Sequence[StoredSeries], window_ms: int) -> Grid | None:
    """It aims at half of the limit, since a fleet may grow later in the window."""
    least_ms = max(2 * len(found) * window_ms // MAX_VALUES, grid.step_ms + 1 if grid else 0)
    if not (step_ms := next((each * 60_000 for each in _STEPS_MIN if each * 60_000 >= least_ms), None)):
        return None
    spacings_s = [min(b - a for (a, _), (b, _) in pairwise(e.values)) for e in found if len(e.values) > 1]
    lookback_ms = grid.lookback_ms if grid else round(max(spacings_s, default=60) * _LOOKBACK_SCRAPES * 1000)
    return Grid(step_ms, lookback_ms)


def _queries(
    client: Client,
    names: Sequence[str],
    matchers: Sequence[str],
    start_ms: int,
    end_ms: int,
    grid: Grid | None,
) -> Iterator[tuple[list[StoredSeries], int, int]]:
    """Each reply, with the times that it covers. The queries grow while their replies are small."""
    length_ms, longest_ms, timeouts = _FIRST_MS, _LONGEST_MS, 0
    shortest_ms = grid.step_ms if grid else _SHORTEST_MS
    while start_ms < end_ms:
        length_ms = min(max(length_ms - length_ms % shortest_ms, shortest_ms), end_ms - start_ms)
        try:
            found = client.scrapes(names, matchers, start_ms, start_ms + length_ms, grid)
        except TooLargeError as error:
            timeouts += isinstance(error, TimedOutError)
            if length_ms <= shortest_ms or timeouts >= _MOST_TIMEOUTS:
                raise PrometheusError(
                    f"{error} It asked for only {length_ms / 1000:.0f} s of scrapes; {_NARROW}."
                ) from None
            length_ms = longest_ms = length_ms // _RESIZE
            continue
        growth = min(_VALUES_A_QUERY / max(_count(found), 1), _RESIZE)
        yield found, start_ms, start_ms + length_ms
        start_ms, timeouts = start_ms + length_ms, 0
        length_ms = min(round(length_ms * growth), longest_ms)


def _count(found: Sequence[StoredSeries]) -> int:
    return sum(len(each.values) for each in found)


def _native_histograms(names: Sequence[str]) -> list[str]:
    """A native histogram has no series of buckets, only one under its own name."""
    native = [name for name in names if is_known(f"{name}_bucket") and f"{name}_bucket" not in names]
    advice = "which are not read; set always_scrape_classic_histograms for its job"
    return [f"Prometheus keeps {listed(native)} as native histograms, {advice}."] if native else []


def why_empty(client: Client, matchers: Sequence[str], start_ms: int, end_ms: int) -> str:
    """For an interval that gave no scrapes: what was looked for, and what is there."""
    if client.warnings:
        return "Its replies were partial; try again."
    names = client.metric_names(start_ms, end_ms)
    if known := list(filter(is_known, names)):
        if matchers and not client.series(known, matchers, start_ms, end_ms):
            labels = _labels_of(client.series(known, (), start_ms, end_ms), matchers)
            return f"No engine's series matches {selector_of(*matchers)}. They have {labels}."
    else:
        names = client.metric_names(0, max(client.now_ms(), end_ms))
        known = list(filter(is_known, names))
    if known:
        return f"It has {listed(known)}, but at other times; check the window, which is in UTC."
    wanted = "It has no metric of vLLM, SGLang, TensorRT-LLM, TGI, llama.cpp or DCGM"
    families = defaultdict[str, list[str]](list)
    for name in names:
        families[name.replace(":", "_").partition("_")[0]].append(name)
    largest = sorted(families.values(), key=len, reverse=True)
    held = listed([f"{commonprefix(family)}*" if len(family) > 1 else family[0] for family in largest])  # noqa: RUF071
    there = f"only {held}" if names else "nor any other"
    return f"{wanted}, such as vllm:num_requests_running, {there}; have it scrape the engines' /metrics."


def _labels_of(series: Sequence[dict[str, str]], matchers: Sequence[str]) -> str:
    """The values of the labels that the user asked about, and of those that usually choose engines."""
    values = defaultdict[str, set[str]](set)
    for labels in series:
        for key, value in labels.items():
            values[key].add(value)
    asked = [matcher.partition("=")[0].partition("!")[0].strip('"') for matcher in matchers]
    usual = [key for key in ("job", "namespace", "model_name", "pod", "instance") if key in values]
    return "; ".join(
        f"{key} = {listed(sorted(value[:80] for value in values[key]), _MOST_LISTED)}"
        if values[key]
        else f"no label {key}"
        for key in dict.fromkeys([*asked, *usual])
    )
