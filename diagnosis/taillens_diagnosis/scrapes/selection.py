"""The replicas and intervals that a question is about. Causes are found before any filter applies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from taillens_data.errors import NoDataError
from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import SECOND, Floats, Ints, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Period
from taillens_diagnosis.scrapes.account import Delay
from taillens_diagnosis.scrapes.attribution import delays_of
from taillens_diagnosis.scrapes.history import Histogram, histories
from taillens_diagnosis.scrapes.load import Load
from taillens_diagnosis.scrapes.peers import PeerLoads, groups_of
from taillens_diagnosis.scrapes.pools import counts_in_whole, loads_of, of_both_halves

_LATEST = 2**63 - 1


@dataclass(frozen=True)
class Scrapes:
    groups: Sequence[PeerLoads]  # of all the replicas read
    loads: Sequence[Load]  # of the selected ones
    since_ns: int
    until_ns: int

    def chosen(self, load: Load) -> Mask:
        """The intervals whose middle lies in the window."""
        middle = load.history.time_ns[:-1] + np.diff(load.history.time_ns) // 2
        return np.asarray((middle >= self.since_ns) & (middle <= self.until_ns))

    def total(self, values: Callable[[Load], Floats | Mask]) -> float:
        return float(sum(values(load)[self.chosen(load)].sum() for load in self.loads))

    @property
    def intervals(self) -> float:
        return self.total(lambda load: np.ones(len(load.arrived)))

    @property
    def most_scrapes(self) -> int:
        """Of any one replica."""
        return max(int(self.chosen(load).sum()) for load in self.loads) + 1

    def readings(self, signal: Signal) -> Floats:
        """Of a gauge, on all the replicas."""
        return np.concatenate([load.history.gauge(signal)[1:][self.chosen(load)] for load in self.loads])

    def between_edges(self, load: Load, values: Floats, edges_ns: Ints) -> Floats:
        """The sums of a value for each interval, over other intervals."""
        return np.diff(load.history.total_at(values * self.chosen(load), edges_ns))

    def gained(self, *signals: Signal) -> float | None:
        """Of the first of these counters that each replica has. None if none has any."""
        if not any(each in load.history.counters for load in self.loads for each in signals):
            return None
        return self.total(lambda load: load.history.gained(*signals) * self.adds(load, signals[0]))

    @cached_property
    def first_halves(self) -> dict[str, Load]:
        """By name, the prefill replicas whose requests go on to a selected decode replica."""
        models = {each.history.model for each in self.loads if each.history.role == "decode"}
        prefills = (each for each in self.loads if each.history.role == "prefill")
        return {each.history.replica: each for each in prefills if each.history.model in models}

    def adds(self, load: Load, signal: Signal) -> bool:
        """Whether this replica's counter belongs in the total, in which each request counts once."""
        return load.history.replica not in self.first_halves or counts_in_whole(load, signal)

    @property
    def finished(self) -> float:
        return self.total(lambda load: load.finished * self.adds(load, Signal.COMPLETED))

    @property
    def lacks_prefills(self) -> bool:
        """Whether the latencies are those of a decode pool, without the prefill that came before."""
        decodes = (e for e in self.loads if e.history.role == "decode" and not e.waits_through_prefill)
        return not self.first_halves and any(decodes)

    def histogram(self, signal: Signal) -> Histogram | None:
        """With one row. Where the replicas' buckets differ, it has the edges that they share."""
        last = self._pooled(signal, [e for e in self.loads if e.history.replica not in self.first_halves])
        first = self._pooled(signal, [e for e in self.first_halves.values() if counts_in_whole(e, signal)])
        return of_both_halves(first, last) if first and last else last

    def latencies(self, kind: str) -> Histogram | None:
        return self.histogram(Signal(f"{kind}_bucket"))

    def _pooled(self, signal: Signal, loads: Sequence[Load]) -> Histogram | None:
        own = [(found, load) for load in loads if (found := load.history.histograms.get(signal))]
        if not own:
            return None
        edges = np.array(sorted(set.intersection(*(set(each.edges.tolist()) for each, _ in own))))
        below = sum(
            np.cumsum(each.counts[self.chosen(load)].sum(axis=0))[np.searchsorted(each.edges, edges)]
            for each, load in own
        )
        counts = np.diff(below, prepend=0.0)
        return Histogram(edges, counts[None, :]) if counts.any() else None

    def between(self, since_ns: int, until_ns: int) -> "Scrapes | None":
        """With the replicas that were scraped then, if any."""
        found = replace(self, since_ns=since_ns, until_ns=until_ns)
        loads = [each for each in self.loads if found.chosen(each).any()]
        return replace(found, loads=loads) if loads else None

    def of(self, load: Load) -> "Scrapes":
        return replace(self, loads=[load])

    @property
    def single(self) -> bool:
        """Whether there is only one interval, of unknown length."""
        return not any(load.history.timed for load in self.loads)

    @property
    def counted(self) -> bool:
        return all(load.counted for load in self.loads)

    @property
    def from_logs(self) -> bool:
        return all(load.history.from_log for load in self.loads)

    @cached_property
    def spacing_s(self) -> float:
        return float(np.median([load.history.spacing_s for load in self.loads]))

    @cached_property
    def period(self) -> Period:
        start = min(int(load.history.time_ns[:-1][self.chosen(load)][0]) for load in self.loads)
        end = max(int(load.history.time_ns[1:][self.chosen(load)][-1]) for load in self.loads)
        return Period(start, end, (end - start) / SECOND or None) if end else Period(None, None, None)

    @cached_property
    def requests(self) -> float:
        """The requests that were served in the window, as far as the counters know."""
        return max(self.finished, self.total(lambda load: load.arrived * self.adds(load, Signal.COMPLETED)))

    @cached_property
    def delays(self) -> list[Delay]:
        selected = {id(load) for load in self.loads}
        groups = [e for e in self.groups if any(id(load) in selected for load in e.loads) and not self.single]
        return [
            replace(each, lost_s=each.lost_s * chosen, hurt=each.hurt * chosen)
            for each in delays_of(groups)
            if id(each.load) in selected and (each.lost_s * (chosen := self.chosen(each.load))).any()
        ]

    @property
    def faults(self) -> list[Delay]:
        return [each for each in self.delays if each.cause is not Cause.UNEXPLAINED]


def select_scrapes(samples: pa.Table, options: AnalysisOptions) -> Scrapes | None:
    """None if the samples hold no metric of an engine."""
    loads = loads_of(histories(samples))
    loads = [each for each in loads if each.history.timed] or loads
    if not loads:
        return None
    window, first_ns = options.window, min(int(each.history.time_ns[0]) for each in loads)
    since_ns = max(window.since_ns or 0, first_ns + round(options.warmup_s * SECOND))
    groups = groups_of(loads)
    for field, wanted in (("model", window.model), ("replica", window.replica)):
        names = sorted({name for each in loads if (name := getattr(each.history, field))})
        if wanted is not None and wanted not in names:
            there = f"there is {', '.join(map(repr, names[:10]))}" if names else f"none names its {field}"
            raise NoDataError(f"No scrape has the {field} {wanted!r}; {there}.")
        loads = [each for each in loads if wanted in (None, getattr(each.history, field))]
    if not (found := Scrapes(groups, loads, 0, 0).between(since_ns, window.until_ns or _LATEST)):
        raise NoDataError("No two scrapes of one engine lie in the selection; widen it.")
    return found
