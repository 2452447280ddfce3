"""Cuts a partition into shards of bounded size, each of which is one replica's traffic over one interval."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.query import EARLIEST, LATEST
from taillens_data.tables import Boundary, Rows
from taillens_data.window import MARGIN_NS, Window
from taillens_diagnosis.core.arrays import Ints, Mask
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.selection import arriving
from taillens_diagnosis.measure.short_lived import pools

MOST_REQUESTS = 64_000  # diagnosing one takes about 1.3 kB
MOST_GAPS = 2_000_000  # where steps or chunks are recorded, there is an entry for each token


@dataclass(frozen=True)
class Shard:
    replica: str
    interval: Window = field(default_factory=Window)  # the arrivals that it answers for
    start_ns: int | None = None  # with the margins, within which all traffic is read
    end_ns: int | None = None
    requests: int = 0
    pooled: tuple[str, ...] = ()  # short-lived replicas, in place of one; `replica` is then their pool's name

    @property
    def replicas(self) -> tuple[str, ...]:
        return self.pooled or (self.replica,)

    def own(self, traffic: Traffic, rows: Rows) -> Rows:
        """Of the requests in `traffic`, and of the steps and samples in `rows`."""
        places = np.sort(np.concatenate([traffic.rows_by_replica[name] for name in self.replicas]))
        since, until = (
            (self.start_ns or -np.inf) - traffic.origin_ns,
            (self.end_ns or np.inf) - traffic.origin_ns,
        )
        arrival = traffic.arrival[places]
        outside = (arrival + np.nan_to_num(traffic.e2e[places]) < since) | (arrival > until)
        failed = rows.gateway_calls.filter(rows.gateway_calls["span_id"].is_null())
        return replace(
            rows,
            requests=traffic.table.take(places[~outside]),
            prefill_halves=rows.prefill_halves[:0],
            steps=self._between(rows.steps, pc.field("start_ns")),
            samples=self._between(rows.samples, pc.field("time_ns")),
            # A failed call does not say who had it, so each replica gets an even share.
            gateway_calls=failed.take(np.arange(0, len(failed), len(traffic.rows_by_replica))),
        )

    def _between(self, table: pa.Table, time: pc.Expression) -> pa.Table:
        inside = (time >= (self.start_ns or EARLIEST)) & (time <= (self.end_ns or LATEST)) | time.is_null()
        return table.filter(pc.field("replica").isin(self.replicas) & inside) if table.num_rows else table


def shards_of(traffic: Traffic, interval: Window, wanted: Mask, by_token: bool) -> list[Shard]:
    """Those that hold a wanted request, by replica and then by time. `by_token` bounds their tokens too."""
    every = traffic.rows_by_replica
    rows = {name: own for name, own in every.items() if wanted[own].any()}
    pooled = (
        pools(traffic, rows) if len(every) > 1 and traffic.where("boundary", Boundary.SERVER).any() else {}
    )
    shards = [Shard(pool, interval, pooled=names) for pool, names in pooled.items()]
    inside = arriving(traffic, interval.since_ns, interval.until_ns)
    for name in sorted(rows.keys() - {name for names in pooled.values() for name in names}):
        shards += _of_replica(name, rows[name][inside[rows[name]]], traffic, interval, wanted, by_token)
    return sorted(shards, key=lambda shard: shard.replica)


def _of_replica(
    name: str, rows: Ints, traffic: Traffic, interval: Window, wanted: Mask, by_token: bool
) -> Iterator[Shard]:
    tokens = np.nansum(traffic.output_tokens[rows]) if by_token else 0
    parts = int(np.ceil(max(len(rows) / MOST_REQUESTS, tokens / MOST_GAPS)))
    if parts <= 1 or np.isnan(traffic.arrival[rows]).any():
        yield Shard(name, interval, requests=len(rows))
        return
    times = traffic.table["arrival_ns"].take(rows).to_numpy()
    ends = times + np.nan_to_num(traffic.e2e[rows]).astype(np.int64)
    cuts = np.unique(np.sort(times)[np.linspace(0, len(times), parts, endpoint=False).astype(int)[1:]])
    part = np.searchsorted(cuts, times, "right")
    edges = [interval.since_ns, *cuts.tolist(), interval.until_ns]
    for place in np.unique(part[wanted[rows]]):
        since, until, own = edges[place], edges[place + 1], part == place
        end = until and int(ends[own].max()) + MARGIN_NS
        yield Shard(name, Window(since, until), since and since - MARGIN_NS, end, int(own.sum()))
