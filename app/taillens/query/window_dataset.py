"""A window of a source, read into memory and diagnosed at once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from taillens.base.times import format_range
from taillens.query.earlier import earlier_speeds
from taillens.query.executor import workers
from taillens.query.source import InMemory, Source, reach
from taillens_data.joins import assemble, join_requests, joined
from taillens_data.joins.arrays import distinct
from taillens_data.joins.fragments import with_whole_projected_steps
from taillens_data.joins.misdated import with_dates_checked
from taillens_data.joins.stats import JoinStats
from taillens_data.query import EARLIEST, LATEST, Table
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.table.past import Served
from taillens_diagnosis.table.survey import Map

_ALL = Window()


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
        """All that was read, which of files is more than the window."""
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
