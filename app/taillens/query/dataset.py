"""A window of a source, as the diagnosis reads it. A large one is diagnosed in partitions."""

import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from taillens.base.times import format_range
from taillens.query import layout
from taillens.query.earlier import earlier_speeds
from taillens.query.executor import in_threads, workers
from taillens.query.partitions import Partitions, Stored
from taillens.query.slim import read_slim
from taillens.query.source import InMemory, Source, reach
from taillens_data.joins import assemble, join_requests, joined
from taillens_data.joins.arrays import distinct
from taillens_data.joins.fragments import with_whole_projected_steps, with_whole_steps
from taillens_data.joins.gateways import GATEWAY_COLUMNS
from taillens_data.joins.misdated import with_dates_checked
from taillens_data.joins.owners import replicas_of, with_owner
from taillens_data.joins.stats import JoinStats
from taillens_data.query import EARLIEST, LATEST, Table
from taillens_data.tables import (
    CONCURRENCY_KEY,
    PREFILL_REPLICA_KEY,
    REQUEST_RATE_KEY,
    STAGE_KEY,
    Rows,
    Signal,
)
from taillens_data.window import MARGIN_NS, Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.ledger.peers import Peers
from taillens_diagnosis.measure import summary
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.measure.selection import Selection, select
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.table.ledger import Ledger, LedgerGoneError
from taillens_diagnosis.table.partition import Builder, Partition
from taillens_diagnosis.table.past import Served, against_past, misses_cache
from taillens_diagnosis.table.survey import Map

LARGE_ROWS = 50_000  # of requests and steps; fewer are quicker to diagnose at once

_ALL = Window()
_STEPS_AT_ONCE = 50_000


class WindowDataset(Dataset):
    def __init__(self, source: Source, window: Window, cluster: str | None, counts: pa.Table | None) -> None:
        """`counts` are those of the window's requests. `cluster` is the address of a Dask scheduler."""
        self.source, self.window, self.cluster = source, window, cluster
        self.reach = (EARLIEST, LATEST) if counts is None else reach(window, counts)
        self.most_threads: int | None = None
        # It is called between shards, so that other work can go first.
        self.pause: Callable[[], None] = lambda: None
        self._notes = source.notes(window)
        first_ns, last_ns, *_ = source.extent
        if counts is not None and not counts.num_rows and first_ns is not None and last_ns is not None:
            held = f"The run has arrivals from {format_range(first_ns, last_ns)}, none of them"
            self._notes = replace(
                self._notes, warnings=(f"{held} in the window asked for; widen it.", *self._notes.warnings)
            )

    @cached_property
    def _joined(self) -> tuple[Rows, JoinStats]:
        rows, joins = joined(self.unjoined(), _ALL, self.window.replica)
        return with_dates_checked(joins.noted(rows)), joins

    @property
    def rows(self) -> Rows:
        return self._joined[0]

    @property
    def joins(self) -> JoinStats:
        return self._joined[1]

    @cached_property
    def loaded(self) -> Rows:
        """All the rows that were read. Files are read whole, whatever the window."""
        if isinstance(self.source, InMemory) and self.reach != (EARLIEST, LATEST):
            return assemble(self.source.rows, self.window.replica)
        return self.rows

    def unjoined(self) -> Rows:
        return replace(
            self._notes, **{each.value: self.source.in_flight(each, *self.reach) for each in Table}
        )

    @property
    def conditions(self) -> Mapping[str, str]:
        return self._notes.conditions

    def workers(self) -> AbstractContextManager[Map]:
        return workers(self.cluster, self.most_threads, self.pause)

    def earlier_speeds(
        self, paces_ms: Mapping[Served, float], options: AnalysisOptions, spread: Map
    ) -> Mapping[Served, Speed]:
        return earlier_speeds(self.source, self.window, paces_ms, options, spread)

    def whole_steps(self) -> Iterator[pa.Table]:
        yield self.rows.steps

    def steps(self) -> pa.Table:
        """With a count of `members` in place of their ids and tokens."""
        return with_whole_projected_steps(self.source.in_flight(Table.STEPS, *self.reach, projected=True))

    def find(self, text: str) -> pa.Table:
        """The requests with this request id or trace id, in the window or out of it."""
        found = self.rows.requests.filter((pc.field("request_id") == text) | (pc.field("trace_id") == text))
        # The window's own come first: their replicas are merged.
        return distinct(pa.concat_tables([found, self._find_anywhere(text)]), ["trace_id", "span_id"])

    def _find_anywhere(self, text: str) -> pa.Table:
        """A plug-in's record has a trace of its own, so it is found by its request's id."""
        found = self.source.fetch(Table.REQUESTS, request=text)
        if len(ids := pc.unique(found["request_id"]).to_pylist()) == 1 and ids != [text]:
            found = self.source.fetch(Table.REQUESTS, request=ids[0])
        requests, joins, _ = join_requests(found, Window())
        return joins.under_engines(requests)


def dataset_of(source: Source, window: Window = _ALL, cluster: str | None = None) -> WindowDataset:
    if source.extent.rows <= LARGE_ROWS and window.since_ns is None and window.until_ns is None:
        return WindowDataset(source, window, cluster, None)
    requests, steps = (source.count(table, window) for table in (Table.REQUESTS, Table.STEPS))
    rows = sum(pc.sum(each["rows"], min_count=0).as_py() for each in (requests, steps))
    kind = PartitionedDataset if requests and rows > LARGE_ROWS else WindowDataset
    return kind(source, window, cluster, requests)


class PartitionedDataset(WindowDataset):
    """It holds only its requests' numbers and labels, unless `rows` is asked for."""

    is_large = True

    def __init__(self, source: Source, window: Window, cluster: str | None, counts: pa.Table) -> None:
        super().__init__(source, window, cluster, counts)
        self._scratch = TemporaryDirectory(prefix="taillens-")
        self._partitions = Partitions(source, self.conditions, Path(self._scratch.name))
        self._intervals = layout.intervals(source, window, counts)
        self._lock = threading.RLock()
        self._stored: dict[str, list[Stored]] = {}  # by the options of their fits
        self._slim: tuple[tuple[str, ...], Rows] | None = None  # with the attributes that it has

    def select(self, options: AnalysisOptions) -> Selection:
        return select(self._slim_rows(options), options)

    def ledger(self, selection: Selection, options: AnalysisOptions) -> Ledger:
        stored = self._built(options)
        partitions, folders = [each.partition for each in stored], [each.folder for each in stored]
        return Ledger(selection, options.slo, partitions, folders, self.joins.aliases(), keeps=self._scratch)

    def discard_ledger(self) -> None:
        with self._lock:
            for each in (each for stored in self._stored.values() for each in stored):
                shutil.rmtree(each.folder, ignore_errors=True)
            self._stored, self._slim = {}, None

    def gaps(self, selection: Selection, options: AnalysisOptions) -> Gaps:
        recorded = any(each.partition.has_gaps for each in self._built(options))
        return self.ledger(selection, options).gaps() if recorded else Gaps()

    def builder_of(self, partition: Partition, spread: Map) -> Builder:
        interval = next(each for each in self._intervals if each.window == partition.interval)
        return self._partitions.builder(interval, partition.options, partition.past, spread)[0]

    def samples(self, signals: Sequence[Signal]) -> pa.Table:
        return self._samples(signals, lambda: self._slim_rows().requests)

    def whole_steps(self) -> Iterator[pa.Table]:
        yield Table.STEPS.schema.empty_table()
        starts = pc.unique(self.steps()["start_ns"]).sort()
        for first in range(0, len(starts), _STEPS_AT_ONCE):
            some = starts[first : first + _STEPS_AT_ONCE]
            yield with_whole_steps(self.source.in_flight(Table.STEPS, some[0].as_py(), some[-1].as_py()))

    def find(self, text: str) -> pa.Table:
        return self.joins.under_engines(self._find_anywhere(text))

    @property
    def joins(self) -> JoinStats:
        stored = next(iter(self._stored.values()), None) or self._built(AnalysisOptions())
        return sum((each.joins for each in stored), JoinStats()).preferring(self.window.replica)

    def _slim_rows(self, options: AnalysisOptions | None = None) -> Rows:
        """The figures of a request do not depend on how it was fitted, so any options' files will do."""
        asked = options.attributes if options else ()
        keys = (STAGE_KEY, CONCURRENCY_KEY, REQUEST_RATE_KEY, PREFILL_REPLICA_KEY, *asked)
        with self._lock:
            if self._slim and set(keys) <= set(self._slim[0]):
                return self._slim[1]
            stored, joins = self._built(options or AnalysisOptions()), self.joins
            try:
                requests = read_slim(
                    stored, self.window, Window(*self.reach), keys, joins.aliases(), self._in_pairs
                )
                refused = pa.concat_tables(
                    pq.ParquetFile(each.folder / "refused.parquet").read() for each in stored
                )
            except (OSError, pa.ArrowException) as error:
                raise LedgerGoneError(f"The ledger cannot be read ({error}); ask again.") from error
            samples = self._samples(summary.SIGNALS, lambda: requests)
            if requests[GATEWAY_COLUMNS[0]].null_count == len(requests) and not refused:
                requests = requests.drop_columns(list(GATEWAY_COLUMNS))
            rows = replace(self._notes, requests=requests, samples=samples, gateway_calls=refused)
            self._slim = keys, with_dates_checked(joins.noted(rows))
            return self._slim[1]

    def _samples(self, signals: Sequence[Signal], requests: Callable[[], pa.Table]) -> pa.Table:
        """Only the requests show whose the samples are."""
        samples = self.source.in_flight(Table.SAMPLES, *self.reach, signals=tuple(map(str, signals)))
        return with_owner(self.joins.under_engines(samples), replicas_of(requests())) if samples else samples

    def _built(self, options: AnalysisOptions) -> list[Stored]:
        """A partition is built again if the others or the past show slow steps or cache misses in it."""
        key = repr((options.for_fit(), options.usual_cached_tokens))
        with self._lock:
            if key not in self._stored:
                with self.workers() as spread:
                    self._stored[key] = self._build(options, spread)
            return self._stored[key]

    def _build(self, options: AnalysisOptions, spread: Map) -> list[Stored]:
        def first(interval: layout.Interval) -> Stored:
            return self._partitions.get(interval, self._for_fit(options, interval), {}, spread)

        def again(stored: Stored, past: Mapping[str, Peers]) -> Stored:
            misses = misses_cache(stored.partition, options.usual_cached_tokens)
            fitted = self._for_fit(options, stored.interval, options.usual_cached_tokens if misses else 0)
            return self._partitions.get(stored.interval, fitted, past, spread) if past or misses else stored

        stored = list(self._in_pairs(first, self._intervals))
        pasts = against_past(
            [each.partition for each in stored], lambda paces: self.earlier_speeds(paces, options, spread)
        )
        return list(self._in_pairs(lambda both: again(*both), zip(stored, pasts, strict=True)))

    def _for_fit(
        self, options: AnalysisOptions, interval: layout.Interval, usual: float = 0
    ) -> AnalysisOptions:
        """The newest rows of a live run are fitted as if read just now, so that a snapshot has one ledger."""
        extent = self.source.extent
        last_ns = min(interval.end_ns, (extent.last_ns or 0) + extent.longest_ns + MARGIN_NS)
        is_open = extent.written_ns is not None and extent.written_ns < last_ns
        return replace(options.for_fit(), now_ns=0 if is_open else None, usual_cached_tokens=usual)

    @property
    def _in_pairs(self) -> Map:
        """Two at a time: one partition is read or written while the other is fitted."""
        return partial(in_threads, min(2, self.most_threads or 2))
