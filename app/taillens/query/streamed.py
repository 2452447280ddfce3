"""A stored window that is too large for memory: only a projection of it is held, and shards are fetched."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from taillens.query.dataset import Dataset, Scan, ShardRows
from taillens.query.executor import Executor, executor_for
from taillens.query.first_pass import JOINED_SLICES, FirstPass, read_first_pass
from taillens.query.slices import Slice
from taillens.query.stored import StoredWindow
from taillens_data import projection
from taillens_data.joins import join_requests
from taillens_data.joins.checks import Checks
from taillens_data.joins.fragments import with_whole_projected_steps, with_whole_steps
from taillens_data.joins.gateways import with_inherited
from taillens_data.joins.misdated import without_misdated_rows
from taillens_data.joins.owners import label_values, with_owner
from taillens_data.joins.stats import JoinStats
from taillens_data.query import EARLIEST, LATEST, Fetched, Query, Table
from taillens_data.store import StoreAccess
from taillens_data.tables import REQUESTS, Rows, Signal
from taillens_data.window import Window
from taillens_diagnosis.measure import summary
from taillens_diagnosis.measure.shards import Shard

LARGE_ROWS = 50_000  # of requests and steps; fewer are quicker to read at once


def dataset_of(stored: StoredWindow, cluster: str | None) -> Dataset:
    large = stored.stats.requests > 0 and stored.stats.requests + stored.stats.steps > LARGE_ROWS
    return StreamedDataset(stored, cluster) if large else Dataset(stored, cluster)


def background_dataset(stored: StoredWindow) -> Dataset:
    """It takes one thread. Even a small one is streamed, so that its stretches are kept."""
    dataset = StreamedDataset(stored, None) if stored.stats.requests else Dataset(stored)
    dataset.most_threads = 1
    return dataset


class StreamedDataset(Dataset):
    def __init__(self, stored: StoredWindow, cluster: str | None) -> None:
        super().__init__(stored, cluster)
        self.stored, self._range = stored, stored.stats.scan_range
        self.first_pass: FirstPass | None = None  # once it has been read
        self._lock = threading.Lock()

    @property
    def conditions(self) -> Mapping[str, str]:
        return self._range.rows().conditions

    @contextmanager
    def scan(self, attributes: Sequence[str] = ()) -> Iterator[Scan]:
        with executor_for(self.cluster, self.most_threads) as executor, self.stored.opened() as store:
            with self._lock:
                first, wanted = self.first_pass, frozenset(attributes) - set(projection.ATTRIBUTES)
                if first is None or not wanted <= first.attributes:
                    self.first_pass = first = read_first_pass(store, self.stored, executor, wanted)
            samples = store.fetch(self._samples_query(summary.SIGNALS)).table()
            rows = replace(
                self._range.rows(first.requests), samples=first.owned(samples), gateway_calls=first.unserved
            )
            has_gaps = bool(self.stored.stats.steps or pc.any(first.requests["chunked"]).as_py())
            yield Scan(
                first.checks.noted(first.stats.noted(rows)),
                partial(self._shard, store, executor, first),
                has_gaps,
                executor,
            )

    def samples(self, signals: Sequence[Signal]) -> pa.Table:
        samples = self.stored.read(self._samples_query(signals))
        if samples.num_rows and self.first_pass is None:
            with self.scan():  # only the requests show whose the samples are
                pass
        return self.first_pass.owned(samples) if self.first_pass else samples

    def steps(self) -> pa.Table:
        return with_whole_projected_steps(self.stored.read(self._range.query(Table.STEPS, projected=True)))

    def requests_at(self, arrivals_ns: Sequence[int]) -> pa.Table:
        found = with_inherited(
            self.stored.read(self._range.query(Table.REQUESTS, times_ns=tuple(arrivals_ns)))
        )
        return self.first_pass.stats.under_engines(found) if self.first_pass else found

    def find(self, text: str) -> pa.Table:
        return self.stored.find(text, self.first_pass.stats if self.first_pass else None)

    def _samples_query(self, signals: Sequence[Signal]) -> Query:
        return self._range.query(Table.SAMPLES, signals=tuple(signal.value for signal in signals))

    def _shard(self, store: StoreAccess, executor: Executor, first: FirstPass, shard: Shard) -> ShardRows:
        start = EARLIEST if shard.start_ns is None else shard.start_ns
        end = LATEST if shard.end_ns is None else shard.end_ns
        own = set(shard.replicas)
        names = (*shard.replicas, *(name for name, engine in first.stats.aliases().items() if engine in own))
        # A pool has no model, so it reads no samples.
        sampled = () if shard.pooled else None if len(first.replicas) == 1 else names
        labels = () if shard.pooled else label_values(shard.replica)
        query = self._range.query(Table.REQUESTS, start, end, replicas=names)
        # A request's parts can lie on other replicas, so those are read too, a slice at a time.
        joined, near = [REQUESTS.empty_table()], []
        for each in first.joined:
            since, until = each.arrivals.since_ns or EARLIEST, each.arrivals.until_ns or LATEST
            if (start, end) == (EARLIEST, LATEST) or (since <= query.until_ns and until > query.since_ns):
                near.append(each)
        for place in range(0, len(near), JOINED_SLICES):
            each = Slice.spanning(near[place : place + JOINED_SLICES])
            fetched = store.fetch(each.with_partners(self._range, first.stats.linked(*shard.replicas)))
            joined.append(executor.run(_own_requests, fetched, each.arrivals, first.stats, shard))
        tables = (
            Fetched(query, pa.concat_tables(joined)) if first.joined else store.fetch(query),
            store.fetch(self._range.query(Table.STEPS, start, end, replicas=shard.replicas)),
            store.fetch(self._range.query(Table.SAMPLES, start, end, replicas=sampled, labelled=labels)),
        )
        return partial(
            _shard_rows, self._range.rows(), tables, shard.replica, first.stats, first.checks, first.replicas
        )


def _shard_rows(
    metadata: Rows,
    tables: Sequence[Fetched],
    replica: str,
    stats: JoinStats,
    checks: Checks,
    replicas: frozenset[str],
) -> Rows:
    requests, steps, samples = (each.table() for each in tables)
    requests = checks.applied(stats.under_engines(with_inherited(requests)))
    samples = with_owner(stats.under_engines(samples), replicas).filter(pc.field("replica") == replica)
    steps, _ = without_misdated_rows(with_whole_steps(steps), "start_ns", "steps")
    samples, _ = without_misdated_rows(samples, "time_ns", "samples")
    return replace(metadata, requests=requests, steps=steps, samples=samples)


def _own_requests(fetched: Fetched, arrivals: Window, stats: JoinStats, shard: Shard) -> pa.Table:
    return shard.own_requests(stats.under_engines(join_requests(fetched.table(), arrivals)[0]))
