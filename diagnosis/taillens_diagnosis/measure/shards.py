"""Cuts a run into shards of bounded size: one replica's traffic over one stretch of time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Boundary, Rows
from taillens_data.window import MARGIN_NS, Window
from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.measure.short_lived import pools

MOST_REQUESTS = 64_000  # diagnosing one takes about 1.3 kB
FEWEST_FITTED = 2000  # with fewer, a stretch's costs would differ from its neighbours' by chance
MOST_GAPS = 2_000_000  # where steps or chunks are recorded, there is an entry for each token


@dataclass(frozen=True)
class Shard:
    replica: str
    stretch: Window  # the arrivals that it answers for
    start_ns: int | None  # with the margins, within which all traffic is read
    end_ns: int | None
    pooled: tuple[str, ...] = ()  # short-lived replicas, in place of one; `replica` is then their pool's name

    @property
    def replicas(self) -> tuple[str, ...]:
        return self.pooled or (self.replica,)

    def own(self, rows: Rows) -> Rows:
        return replace(
            rows,
            requests=self.own_requests(rows.requests),
            steps=self._between(rows.steps, pc.field("start_ns"), pc.field("start_ns")),
            samples=self._between(rows.samples, pc.field("time_ns"), pc.field("time_ns")),
        )

    def own_requests(self, requests: pa.Table) -> pa.Table:
        arrival = pc.field("arrival_ns")
        return self._between(requests, arrival, arrival + pc.coalesce(pc.field("e2e_ns"), 0))

    def _between(self, table: pa.Table, start: pc.Expression, end: pc.Expression) -> pa.Table:
        wanted = pc.field("replica").isin(self.replicas)
        if self.start_ns is not None:
            wanted &= (end >= self.start_ns) | start.is_null()
        if self.end_ns is not None:
            wanted &= (start <= self.end_ns) | start.is_null()
        return table.filter(wanted)


@dataclass(frozen=True)
class Arrivals:
    """One replica's requests, in order of arrival. All have a time."""

    replica: str
    rows: Ints
    time_ns: Ints
    e2e: Floats  # of the whole traffic

    @classmethod
    def of(cls, replica: str, rows: Ints, traffic: Traffic) -> "Arrivals":
        times = traffic.table["arrival_ns"].take(rows).to_numpy()
        order = np.argsort(times, kind="stable")
        return cls(replica, rows[order], times[order], traffic.e2e)

    def _e2e_ns(self, own: slice) -> Ints:
        e2e = self.e2e[self.rows[own]]
        return np.where(np.isnan(e2e), 0, e2e).astype(np.int64)

    def between(self, window: Window) -> slice:
        first, stop = (
            edge if time_ns is None else int(np.searchsorted(self.time_ns, time_ns))
            for time_ns, edge in ((window.since_ns, 0), (window.until_ns, len(self.rows)))
        )
        return slice(first, max(first, stop))

    def digest(self, since_ns: int, until_ns: int) -> int:
        """It changes when a request comes or goes, or its times change. The sum may wrap around."""
        own = self.between(Window(since_ns, until_ns))
        return int(self.time_ns[own].sum()) ^ int(self._e2e_ns(own).sum())

    def shards(self, gap: Window, traffic: Traffic, has_gaps: bool, chosen: Mask | None) -> Iterator[Shard]:
        """For the arrivals in `gap`: all, or those with a `chosen` request."""
        inside = self.between(gap)
        if not len(times := self.time_ns[inside]):
            return
        tokens = np.nansum(traffic.output_tokens[self.rows[inside]]) if has_gaps else 0
        size = max(len(times) / MOST_REQUESTS, tokens / MOST_GAPS)
        cuts = np.unique(
            times[np.linspace(0, len(times), int(np.ceil(size)), endpoint=False).astype(int)[1:]]
        )
        # A few are fitted together with their neighbours in time, as far as a shard has room.
        fewest = 0 if len(cuts) else int(min(FEWEST_FITTED, len(times) / size))
        for stretch in map(Window, [gap.since_ns, *cuts.tolist()], [*cuts.tolist(), gap.until_ns]):
            own = self.between(stretch)
            if own.start == own.stop or (chosen is not None and not chosen[self.rows[own]].any()):
                continue
            first = max(min(own.start, own.stop - fewest), 0)
            last = min(max(own.stop, first + fewest), len(self.rows)) - 1
            end = max(int((self.time_ns[own] + self._e2e_ns(own)).max()) + MARGIN_NS, int(self.time_ns[last]))
            start = stretch.since_ns and min(stretch.since_ns - MARGIN_NS, int(self.time_ns[first]))
            yield Shard(self.replica, stretch, start, stretch.until_ns and end)


def shards_of(selection: Selection, has_gaps: bool) -> list[Shard]:
    """Those with a selected request, the earliest first."""
    traffic = selection.everything
    rows, shards = apart_and_pooled(selection)
    for name, own in rows.items():
        shards += stretches_of(name, own, traffic, has_gaps, selection.chosen)
    return sorted(shards, key=lambda shard: (shard.stretch.since_ns or 0, shard.replica))


def apart_and_pooled(selection: Selection) -> tuple[dict[str, Ints], list[Shard]]:
    """Of the replicas with a selected request: the rows of those that are fitted, and the others' shards."""
    every = selection.everything.rows_by_replica
    rows = {name: own for name, own in every.items() if selection.chosen[own].any()}
    if len(every) < 2 or selection.boundary is not Boundary.SERVER:
        return rows, []
    found = pools(selection.everything, rows)
    pooled = {name for names in found.values() for name in names}
    shards = [Shard(pool, Window(), None, None, names) for pool, names in found.items()]
    return {name: own for name, own in rows.items() if name not in pooled}, shards


def stretches_of(
    name: str, rows: Ints, traffic: Traffic, has_gaps: bool, chosen: Mask | None = None
) -> Iterator[Shard]:
    """One replica's shards: all, or those with a `chosen` request."""
    if np.isnan(traffic.arrival[rows]).any():
        return iter([Shard(name, Window(), None, None)])
    return Arrivals.of(name, rows, traffic).shards(Window(), traffic, has_gaps, chosen)
