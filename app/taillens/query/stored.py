"""A window of a stored run, at the snapshot at which it was loaded."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens.query.access import reopened
from taillens_data.joins import assemble, join_requests
from taillens_data.joins.stats import JoinStats
from taillens_data.query import Query, Table
from taillens_data.store import StoreAccess
from taillens_data.store.derived import Derived
from taillens_data.store.window_stats import WindowStats
from taillens_data.tables import Rows
from taillens_data.window import Window


@dataclass(frozen=True)
class StoredWindow:
    store: StoreAccess  # its owner may have closed it since
    stats: WindowStats
    window: Window

    @property
    def derived(self) -> Derived:
        return Derived(self.store.folder, self.stats.scan_range.run)

    def opened(self) -> AbstractContextManager[StoreAccess]:
        return reopened(self.store)

    def read_all(self) -> Rows:
        scan_range = self.stats.scan_range
        with self.opened() as store:
            rows = scan_range.rows(*(store.fetch(scan_range.query(each)).table() for each in Table))
        return assemble(rows, self.window.replica)

    def read(self, query: Query) -> pa.Table:
        with self.opened() as store:
            return store.fetch(query).table()

    def find(self, text: str, joins: JoinStats | None = None) -> pa.Table:
        """In the whole run. A plug-in's record has a trace of its own, so it is found by its request's id."""
        run = self.stats.scan_range.run
        query = Query(Table.REQUESTS, run.run_id, run.updated_ns, request=text)
        found = self.read(query)
        ids = pc.unique(found["request_id"]).to_pylist()
        if len(ids) == 1 and ids != [text]:
            found = self.read(replace(query, request=ids[0]))
        requests, own_joins = join_requests(found, Window())
        return (own_joins if joins is None else joins).under_engines(requests)
