"""The replicas that serve one model in one role, and what they did at the same times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from taillens_diagnosis.core.arrays import SECOND, Floats, Ints
from taillens_diagnosis.scrapes.history import ratio
from taillens_diagnosis.scrapes.load import Load

MOST_PEERS = 8  # that are compared or replayed: more add little, and each takes time
_MOST_MOMENTS = 2000  # beyond one replica's scrapes, to bound the time that a fleet with many restarts takes


@dataclass(frozen=True)
class PeerLoads:
    name: str
    loads: Sequence[Load]
    prefills: Sequence[Load] = ()  # the prefill pool, if this is the decode pool

    def even_arrivals(self, load: Load) -> Floats:
        """In each of its intervals, had the replicas that were up got the same."""
        return self._gained(load, self._even_total)

    def prefill_s(self, load: Load) -> Floats:
        """In each of its intervals, the time that the mean request spent in the prefill pool."""
        return ratio(*(self._gained(load, each) for each in self._prefill_totals))

    def quickest_half_step(self, load: Load) -> Floats:
        """In each of its intervals, the lower median of the replicas' steps."""
        place = np.searchsorted(self._moments, load.history.time_ns[1:])
        return self._median_step[np.minimum(place, len(self._moments) - 1)]

    def _gained(self, load: Load, total: Floats) -> Floats:
        origin = self._moments[0]
        at_scrapes: Floats = np.interp(load.history.time_ns - origin, self._moments - origin, total)
        return np.diff(at_scrapes)

    @cached_property
    def _prefill_totals(self) -> Floats:
        """Of the time spent and the requests, at each moment."""
        totals = [
            [load.history.total_at(each, self._moments) for each in (load.spent_s, load.finished)]
            for load in self.prefills
        ]
        return np.asarray(np.sum(totals, axis=0))

    @cached_property
    def _moments(self) -> Ints:
        """Of the replica with most scrapes, and of the others before and after its time."""
        longest = max((each.history.time_ns for each in self.loads), key=len)
        every = np.concatenate([each.history.time_ns for each in self.loads])
        beyond = np.unique(every[(every < longest[0]) | (every > longest[-1])])
        return np.union1d(longest, beyond[:: len(beyond) // _MOST_MOMENTS + 1])

    @cached_property
    def _even_total(self) -> Floats:
        """Cumulative, at each moment. The replicas are scraped at different times."""
        arrived, up_s = np.zeros((2, len(self._moments)))
        for load in self.loads:
            history = load.history
            arrived += history.total_at(load.arrived * history.unbroken, self._moments)
            up_s += history.total_at(history.seconds * history.unbroken, self._moments)
        even = np.nan_to_num(ratio(np.diff(arrived), np.diff(up_s))) * np.diff(self._moments) / SECOND
        return np.concatenate([[0.0], np.cumsum(even)])

    @cached_property
    def _median_step(self) -> Floats:
        steps = np.full((len(self.loads), len(self._moments)), np.nan)
        for row, load in zip(steps, self.loads, strict=True):
            place = np.searchsorted(load.history.time_ns, self._moments) - 1
            up = (place >= 0) & (place < len(load.step))
            row[up] = load.step[place[up]]
        timed = (~np.isnan(steps)).sum(axis=0)
        return np.asarray(np.sort(steps, axis=0)[np.maximum(timed - 1, 0) // 2, np.arange(len(timed))])


def groups_of(loads: Sequence[Load]) -> list[PeerLoads]:
    """They are named as the groups of spans are."""
    members = defaultdict[tuple[str | None, str | None, bool], list[Load]](list)
    for load in loads:
        members[load.history.model, load.history.role, load.only_prefills].append(load)
    several, found = len({model for model, _, _ in members}) > 1, []
    for (model, role, one_token), own in members.items():
        kind = f"{role} pool" if role else "one token" if one_token else None
        name = ", ".join(filter(None, (kind, model if several or not role else None)))
        prefills = members.get((model, "prefill", True), ()) if role == "decode" else ()
        found.append(PeerLoads(name, own, prefills))
    return found
