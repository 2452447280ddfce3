"""Where rows come from: a snapshot of a stored run, or files that are in memory. One SQL reads both."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from taillens.query.access import reopened
from taillens_data.query import EARLIEST, LATEST, Query, Table, clamp, select_in_memory
from taillens_data.runs import Run, RunKind
from taillens_data.store import StoreAccess
from taillens_data.store.derived import folder_of
from taillens_data.tables import Rows
from taillens_data.window import MARGIN_NS, Window


class Extent(NamedTuple):
    first_ns: int | None  # of the arrivals
    last_ns: int | None
    longest_ns: int
    rows: int  # requests and steps
    written_ns: int | None = None  # of a live run, its last write
    accepted_ns: int | None = None  # when a user last accepted the engines' speed as normal


class Source(ABC):
    """Its rows are as they were stored or read, not yet joined."""

    @abstractmethod
    def fetch(self, table: Table, since_ns: int = EARLIEST, until_ns: int = LATEST, **more: Any) -> pa.Table:
        """`more` are the fields of a `Query`."""

    @abstractmethod
    def notes(self, window: Window) -> Rows:
        """The warnings and conditions, without any rows."""

    @property
    @abstractmethod
    def extent(self) -> Extent: ...

    @property
    def derived(self) -> Path | None:
        """The folder in which its ledger is kept."""
        return None

    def in_flight(self, table: Table, start_ns: int, end_ns: int, **more: Any) -> pa.Table:
        if table is Table.REQUESTS:
            return self.fetch(
                table, clamp(start_ns - self.extent.longest_ns), end_ns, finish_ns=start_ns, **more
            )
        return self.fetch(table, start_ns, end_ns, untimed=table is Table.SAMPLES, **more)

    def count(self, table: Table, window: Window, **more: Any) -> pa.Table:
        """The rows of each minute and replica, as `Query.counted` gives them."""
        since, until = window.since_ns, window.until_ns
        edges = EARLIEST if since is None else clamp(since), LATEST if until is None else clamp(until - 1)
        return self.fetch(table, *edges, untimed=since is None and until is None, counted=True, **more)


def reach(window: Window, requests: pa.Table) -> tuple[int, int]:
    """The times between which other traffic can affect the window's requests. `requests` counts those."""
    start_ns = EARLIEST if window.since_ns is None else clamp(window.since_ns - MARGIN_NS)
    if window.until_ns is None:
        return start_ns, LATEST
    return start_ns, clamp(max(pc.max(requests["end_ns"]).as_py() or EARLIEST, window.until_ns) + MARGIN_NS)


@dataclass(frozen=True)
class StoredRun(Source):
    store: StoreAccess  # its owner may have closed it since
    run: Run  # what was stored after its `updated_ns` is left out
    accepted_ns: int | None = None

    def fetch(self, table: Table, since_ns: int = EARLIEST, until_ns: int = LATEST, **more: Any) -> pa.Table:
        with reopened(self.store) as store:
            return store.fetch(
                Query(table, self.run.run_id, self.run.updated_ns, since_ns, until_ns, **more)
            ).table()

    def notes(self, window: Window) -> Rows:
        with reopened(self.store) as store:
            return store.notes(self.run, window)

    @property
    def extent(self) -> Extent:
        run = self.run
        written_ns = run.updated_ns if run.kind is RunKind.LIVE else None
        return Extent(
            run.first_ns, run.last_ns, run.longest_ns, run.requests + run.steps, written_ns, self.accepted_ns
        )

    @property
    def derived(self) -> Path | None:
        return folder_of(self.store.folder, self.run)


@dataclass(frozen=True)
class InMemory(Source):
    rows: Rows

    def fetch(self, table: Table, since_ns: int = EARLIEST, until_ns: int = LATEST, **more: Any) -> pa.Table:
        rows: pa.Table = getattr(self.rows, table)
        if table is Table.SAMPLES and not self.rows.requests.num_rows:
            since_ns, until_ns = EARLIEST, LATEST  # scrapes are judged against their own past
        if (since_ns, until_ns) == (EARLIEST, LATEST) and more.keys() <= {"untimed", "finish_ns"}:
            return rows
        return select_in_memory(rows, Query(table, 0, LATEST, since_ns, until_ns, **more))

    def notes(self, window: Window) -> Rows:
        return replace(self.rows, **{table.value: table.schema.empty_table() for table in Table})

    @cached_property
    def extent(self) -> Extent:
        requests = self.rows.requests
        first_ns, last_ns = pc.min_max(requests["arrival_ns"]).as_py().values()
        return Extent(
            first_ns, last_ns, pc.max(requests["e2e_ns"]).as_py() or 0, len(requests) + len(self.rows.steps)
        )
