"""The replicas that serve one model in one role, and what they did at the same times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import SECOND, Floats, Ints
from taillens_diagnosis.scrapes.load import Load, ratio

_PREFILL_OUTPUT = 1.5  # tokens a request: a replica that only prefills gives one
_MOST_MOMENTS = 2000


@dataclass(frozen=True)
class PeerLoads:
    name: str
    loads: Sequence[Load]

    def even_arrivals(self, load: Load) -> Floats:
        """In each of its intervals, had the replicas that were up got the same."""
        origin = self._moments[0]
        total: Floats = np.interp(load.history.time_ns - origin, self._moments - origin, self._even_total)
        return np.diff(total)

    def quickest_half_step(self, load: Load) -> Floats:
        """In each of its intervals, the lower median of the replicas' steps."""
        place = np.searchsorted(self._moments, load.history.time_ns[1:])
        return self._median_step[np.minimum(place, len(self._moments) - 1)]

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
    members = defaultdict[str, list[Load]](list)
    for load in loads:
        history = load.history
        only_prefills = 0 < history.gained(Signal.OUTPUT_TOKENS).sum() < _PREFILL_OUTPUT * load.finished.sum()
        role = history.role or ("prefill" if only_prefills else None)
        members[", ".join(filter(None, (history.model, role)))].append(load)
    return [PeerLoads(name, own) for name, own in members.items()]
