"""The slots of every scope that some rule watches."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Boundary
from taillens_diagnosis.alerts.rules import GAUGES, SELF_CHECKS, Kind, Rule, Scope
from taillens_diagnosis.alerts.slots import SLOT_NS, Column, Series, Slots, slots_in
from taillens_diagnosis.alerts.tally import Grouping, RecentLengths, Tally, end_slots
from taillens_diagnosis.core.traffic import Traffic

MOST_SCOPES = 2000  # of one grouping: labels come from the network, and latencies take 2 MB a scope
MOST_WITH_LATENCIES = 250


def grouping_of(rule: Rule) -> Grouping:
    return Grouping(rule.labels, rule.kind is Kind.REGRESSION, rule.slo, rule.where)


def memory_s(rules: Iterable[Rule]) -> float:
    """How far back any of them looks."""
    return max((rule.baseline_s + max(rule.long_window_s, rule.window_s) for rule in rules), default=0)


class History:
    def __init__(self, rules: Iterable[Rule]) -> None:
        rules = [rule for rule in rules if rule.kind not in (*GAUGES, *SELF_CHECKS, Kind.CLOCK_SKEW)]
        self._series: dict[Grouping, dict[Scope, Series]] = {grouping_of(rule): {} for rule in rules}
        self._keep = slots_in(memory_s(rules))
        self._lengths = RecentLengths()
        self._learned = 0  # up to this slot
        self._server_seen = False
        self.engines: set[str | None] = set()  # that have sent requests
        self.crowded: set[Grouping] = set()  # those that had to leave scopes out

    def of(self, rule: Rule) -> Mapping[Scope, Series]:
        return self._series[grouping_of(rule)]

    def add(
        self, requests: pa.Table, first: int, stop: int, now_ns: int | None, static: bool = False
    ) -> None:
        """Replaces the slots `[first, stop)`. Without `now_ns` a request was received when it ended."""
        traffic = self._usable(requests)
        if not len(traffic):
            return
        self.engines.update(pc.unique(traffic.table["engine"]).to_pylist())
        if stop > self._learned:
            slots = end_slots(traffic)
            self._lengths.learn(traffic, (slots >= max(first, self._learned)) & (slots < stop))
            self._learned = stop
        tally = Tally(traffic, first, stop, self._lengths, static)
        for grouping, every in self._series.items():
            most = MOST_WITH_LATENCIES if grouping.latencies else MOST_SCOPES
            for scope, new in tally.by(grouping):
                if scope in every or len(every) < most:
                    self._write(every, scope, new, now_ns)
                else:
                    self.crowded.add(grouping)

    def forget(self, now_ns: int) -> None:
        for every in self._series.values():
            for scope in [
                scope for scope, series in every.items() if series.newest < now_ns // SLOT_NS - self._keep
            ]:
                del every[scope]

    def drop_replicas(self, replicas: set[str]) -> None:
        for every in self._series.values():
            for scope in [scope for scope in every if dict(scope).get("replica") in replicas]:
                del every[scope]

    def _write(self, every: dict[Scope, Series], scope: Scope, new: Slots, now_ns: int | None) -> None:
        newest = new.first + int(np.flatnonzero(new.column(Column.REQUESTS))[-1]) + 1
        series = every.setdefault(scope, Series(new.between(new.first, new.first), 0))
        known = series.slots.between(series.newest - 1, series.newest).column(Column.REQUESTS).sum()
        grew = newest == series.newest and new.counts[newest - 1 - new.first, Column.REQUESTS] > known
        if newest > series.newest or grew:
            series.newest, series.heard_ns = newest, (newest - 1) * SLOT_NS if now_ns is None else now_ns
        series.write(new, min(new.first, series.newest - self._keep))

    def _usable(self, requests: pa.Table) -> Traffic:
        """Once a server has reported, the clients' rows would count its requests again."""
        served = pc.equal(requests["boundary"], Boundary.SERVER)
        self._server_seen |= bool(pc.any(served).as_py())
        usable = pc.is_valid(requests["arrival_ns"])
        usable = pc.and_(usable, served) if self._server_seen else usable
        return Traffic.of(requests if pc.all(usable).as_py() else requests.filter(usable))
