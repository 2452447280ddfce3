"""Files, a stored run or Prometheus's scrapes, loaded as a `Trace`."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from taillens.base.config import data_folder
from taillens.base.frames import to_frame
from taillens.base.times import SECOND, format_time, parse_time_ns
from taillens.query.access import open_store
from taillens.query.dataset import WindowDataset, dataset_of
from taillens.query.prometheus import Headers, Prometheus, merged, prometheus_source
from taillens.query.source import InMemory, StoredRun
from taillens_collectors.core.options import DEFAULTS
from taillens_collectors.core.options import ReadOptions as ReadOptions
from taillens_collectors.files import Progress, read_paths
from taillens_data.errors import InputError, NoDataError, listed
from taillens_data.markers import ACCEPTED, Marker
from taillens_data.query import LATEST
from taillens_data.runs import Run, RunKind, run_named
from taillens_data.store import StoreAccess
from taillens_data.summaries import LoadSummary
from taillens_data.tables import Boundary, Rows
from taillens_data.window import Window

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
# Attributes with a value or a list of values, or texts such as "tenant.id=archive".
Where = Mapping[str, object] | Sequence[str] | None

RUN_PREFIX = "run:"
LIVE_WINDOW_NS = 3600 * SECOND
MOST_FOUND = 20


@dataclass(frozen=True)
class Origin:
    """What was read: the `source` of a JSON report."""

    label: str
    paths: tuple[str, ...]
    run: str | None
    window: Window


@dataclass(frozen=True)
class Trace:
    """The frames hold everything read, which includes the traffic around the window.

    A stored run is read when it is needed, as it was when it was loaded.
    """

    dataset: WindowDataset = field(repr=False)
    origin: Origin
    now_ns: int | None = None  # when a live run was read
    markers: tuple[Marker, ...] = ()
    as_of_ns: int | None = None  # of a stored run: its last write that was read
    summaries: tuple[LoadSummary, ...] = ()  # of the levels of a load test whose requests were not saved

    @property
    def rows(self) -> Rows:
        """All of it, in memory. An analysis of a large window needs less."""
        return self.dataset.loaded

    def over(self, window: Window, rows: Rows | None = None) -> "Trace":
        """The same trace with another window, and with `rows` in place of its own if they are given."""
        source = self.dataset.source if rows is None else InMemory(rows)
        dataset = dataset_of(source, window, self.dataset.cluster)
        return replace(self, dataset=dataset, origin=replace(self.origin, window=window))

    def find(self, text: str) -> pa.Table:
        """The latest requests with this request id or trace id, in the window or out of it."""
        found = self.dataset.find(text)
        columns = ["request_id", "trace_id", "replica", "arrival_ns"]
        served = found.filter(pc.field("boundary") == Boundary.SERVER.value)
        return (served or found).select(columns).sort_by([("arrival_ns", "descending")])[:MOST_FOUND]

    @property
    def requests(self) -> "pd.DataFrame":
        return to_frame(self.rows.requests)

    @property
    def steps(self) -> "pd.DataFrame":
        return to_frame(self.rows.steps)

    @property
    def samples(self) -> "pd.DataFrame":
        return to_frame(self.rows.samples)


def load(
    *paths: PathLike,
    run: str | None = None,
    data_dir: PathLike | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    model: str | None = None,
    replica: str | None = None,
    where: Where = None,
    cluster: str | None = None,
    prometheus: str | None = None,
    selector: str | None = None,
    prometheus_headers: Headers = None,
    options: ReadOptions = DEFAULTS,
    progress: Progress | None = None,
) -> Trace:
    """Reads files and folders as one run. With no path, reads `run`, or else the run written last.

    The scrapes of `prometheus`, a URL, are added to those. With no path and no `run`, they are read alone.
    """
    window = make_window(since, until, model, replica, where)
    source = prometheus_source(prometheus, selector, prometheus_headers)
    names = [os.fspath(path) for path in paths]
    if len(names) == 1 and run is None and names[0].startswith(RUN_PREFIX) and not Path(names[0]).exists():
        names, run = [], names[0].removeprefix(RUN_PREFIX)
    if names and run is not None:
        raise InputError("Give either a PATH or --run, not both; `taillens import` puts files in a run.")
    if names:
        reading = read_paths(names, options, progress)
        origin = Origin(listed(names, 3) + _filters(window), tuple(names), None, window)
        trace = Trace(
            dataset_of(InMemory(reading.rows), window, cluster), origin, summaries=reading.summaries
        )
    elif run is None and source is not None:
        if options != DEFAULTS:
            raise InputError("Options for reading files do not apply to Prometheus; leave them out.")
        dataset = dataset_of(InMemory(source.read(window, Rows(), progress)), window, cluster)
        return Trace(dataset, Origin(source.label + _filters(window), (), None, window))
    elif options != DEFAULTS:
        raise InputError("Options for reading files do not apply to a stored run; give them when importing.")
    else:
        with open_store(data_folder(data_dir)) as store:
            trace = load_stored(store, run, window, cluster)
    return with_scrapes(trace, source, progress)


def with_scrapes(trace: Trace, source: Prometheus | None, progress: Progress | None = None) -> Trace:
    """The trace's rows are then held in memory."""
    if source is None:
        return trace
    rows, origin = trace.dataset.unjoined(), trace.origin
    rows = merged(rows, source.read(origin.window, trace.dataset.rows, progress))
    origin = replace(origin, label=f"{origin.label}, with {source.label}")
    return replace(trace, origin=origin).over(origin.window, rows)


def load_stored(
    store: StoreAccess,
    name: str | None,
    window: Window,
    cluster: str | None = None,
    as_of_ns: int | None = None,
) -> Trace:
    """With `as_of_ns`, the run as it was then: what was stored later is left out."""
    runs = store.runs()
    run = default_run(runs) if name is None else run_named(runs, name)
    label = f"run {run.name!r}" + (f" (the latest of {len(runs)})" if name is None and len(runs) > 1 else "")
    live = run.kind is RunKind.LIVE
    if live and window.since_ns is None:
        end_ns = min(each for each in (window.until_ns, run.last_ns, run.updated_ns) if each is not None)
        window = replace(window, since_ns=end_ns - LIVE_WINDOW_NS)
        label += (
            ", its last hour" if window.until_ns is None else f", the hour before {format_time(end_ns)} UTC"
        )
    run, markers = (
        replace(run, updated_ns=min(as_of_ns or LATEST, run.updated_ns)),
        tuple(store.markers(run.name)),
    )
    accepted = [
        each.time_ns
        for each in markers
        if each.label == ACCEPTED and each.time_ns < (window.until_ns or LATEST)
    ]
    return Trace(
        dataset_of(StoredRun(store, run, max(accepted, default=None)), window, cluster),
        Origin(label + _filters(window), (), run.name, window),
        (as_of_ns or time.time_ns()) if live else None,
        markers,
        run.updated_ns,
    )


def default_run(runs: Sequence[Run]) -> Run:
    """The run written last, among those with requests if there are any."""
    if not runs:
        raise NoDataError(
            "The store holds no runs; give a PATH, run `taillens import`, or connect an engine."
        )
    return max(runs, key=lambda run: (run.requests > 0, run.updated_ns))


def make_window(
    since: str | datetime | None,
    until: str | datetime | None,
    model: str | None,
    replica: str | None,
    where: Where = None,
) -> Window:
    since_ns, until_ns = parse_time_ns(since), parse_time_ns(until)
    if since_ns is not None and until_ns is not None and since_ns >= until_ns:
        raise InputError(
            f"The window would start at {format_time(since_ns)} UTC and end at {format_time(until_ns)} UTC; "
            "give a start that is before the end."
        )
    return Window(since_ns, until_ns, model, replica, parse_where(where))


def parse_where(where: Where) -> tuple[tuple[str, str], ...]:
    if isinstance(where, Mapping):
        lists = {key: each if isinstance(each, list | tuple | set) else [each] for key, each in where.items()}
        pairs = [(key, str(value)) for key, values in lists.items() for value in values or [""]]
    else:
        items = [where] if isinstance(where, str) else where or ()
        pairs = [(key.strip(), value.strip()) for key, _, value in (item.partition("=") for item in items)]
    for key, value in pairs:
        if not key or not value:
            raise InputError(f"The filter {key or value!r} needs a key and a value: tenant.id=archive.")
    return tuple(sorted(set(pairs)))


def _filters(window: Window) -> str:
    named = [("model", window.model), ("replica", window.replica), *window.where]
    return "".join(f", {what} {name!r}" for what, name in named if name is not None)
