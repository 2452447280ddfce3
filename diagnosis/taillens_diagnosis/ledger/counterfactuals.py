"""Replays a replica's requests with one cause after another taken away."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask, lower_quantile, rolling_median
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.fit.cache_misses import Misses
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.model import Model
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.ledger.blame import Exposure
from taillens_diagnosis.ledger.peers import AgainstPeers
from taillens_diagnosis.simulator.replay import alone, replay
from taillens_diagnosis.simulator.workload import Times

_CAUGHT_UP = 9  # arrivals in a row, of which most must have lost under a step for a backlog to be over
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread most evenly between 0 and 1


class EngineTime(NamedTuple):
    """Each request's time from reaching the engine core to its first token, and to its last."""

    first: Floats
    last: Floats


def with_cached(requests: RequestTimeline, cached: Floats) -> RequestTimeline:
    """Where that is more than they had."""
    return replace(requests, cached=np.maximum(requests.cached, cached))


class Counterfactuals:
    """What one cause takes away stays away for those after it."""

    def __init__(self, model: Model, long: Mask, misses: Misses, peers: AgainstPeers) -> None:
        self.model, self.long, self.misses, self.peers = model, long, misses, peers
        self.current = fitted = model.fitted
        self.own = alone(with_cached(fitted.workload, misses.usually_cached), fitted)
        missed = (misses.usually_cached > fitted.workload.cached).any()
        self.recomputing = (
            alone(fitted.workload, fitted).prefill - self.own.prefill if missed else 0 * self.own.prefill
        )
        self.modelled = self._engine_time(fitted.times)
        self.quickest = self.modelled.last  # in any replay so far
        self.prefill_work = self.own.prefill + self.recomputing
        self.exposure = Exposure.of(model, long, self.prefill_work, self.prefill_work + self.own.decode)

    def with_fault_removed(self, fitted: FittedReplay) -> EngineTime:
        self.current = fitted
        # Static batches regroup at the slightest change, so they keep their real members.
        return self._as_change(self._engine_time(fitted.times) if fitted.settings.static else self._free())

    def in_backlog(self, pauses: Intervals, without: EngineTime) -> Mask:
        """Who was in flight in a pause, or before arrivals were again served as quickly as without it.

        After that, two replays differ only in how their steps fall.
        """
        timeline = self.model.fitted.timeline
        saved = rolling_median(self.modelled.last - without.last, _CAUGHT_UP)
        calm = np.r_[timeline.arrival[(saved <= timeline.step) & (self.model.held.earlier_by == 0)], np.inf]
        until = np.minimum(calm[np.searchsorted(calm, pauses.end)], timeline.end.max())
        return union(pauses.start, until).covered(timeline.arrival, timeline.finish) > 0

    def without_long_requests(self) -> EngineTime:
        """Behind a cap they keep their slots, with ordinary prompts: any request less shortens a queue."""
        if not self.model.behind_cap.any() or self.model.batches:
            return self._as_change(self._free(~self.long))
        before, requests = self.current, self.current.timeline
        usual = lower_quantile(requests.computed[~self.long], 0.5)
        self.current = replace(before, timeline=with_cached(requests, (requests.prompt - usual) * self.long))
        time, self.current = self._free(), before
        return self._as_change(EngineTime(*np.where(self.long, np.nan, time)))

    def with_limits_lifted(self, *limits: str) -> EngineTime:
        """The short requests are replayed without the long ones, which have had their turn as a cause."""
        self.current = self.current.with_limits(**dict.fromkeys(limits, np.inf))
        everyone = self._free()
        short = self._free(~self.long) if self.long.any() else everyone
        return self._noted(EngineTime(*np.where(self.long, everyone, short)))

    def with_even_routing(self) -> EngineTime:
        """Each request is replayed among an even share of the others, as if peers had taken the rest."""
        parts, phase = int(np.ceil(self.peers.load.max())), np.arange(len(self.long)) * _GOLDEN % 1
        times = np.full((2, len(self.long)), np.nan)
        for part in range(parts):
            wanted = (phase * parts).astype(np.int64) == part
            kept = wanted | ((phase - part / parts) % 1 < 1 / self.peers.load)
            for who, among in ((wanted & ~self.long, kept & ~self.long), (wanted & self.long, kept)):
                if who.any():
                    times[:, who] = np.array(self._free(among))[:, who]
        return self._noted(EngineTime(*times))

    def _as_change(self, time: EngineTime) -> EngineTime:
        """A free replay drifts from the pinned one, so only the difference between two free ones is used."""
        return self._noted(EngineTime(*(np.add(self.modelled, time) - self._as_it_was)))

    @cached_property
    def _as_it_was(self) -> EngineTime:
        fitted = self.model.fitted
        drifts = fitted.pinned.any() and not fitted.settings.static
        return self._engine_time(replay(fitted.workload, fitted)) if drifts else self.modelled

    def _noted(self, time: EngineTime) -> EngineTime:
        self.quickest = np.fmin(self.quickest, time.last)
        return time

    def _free(self, who: Mask | slice = slice(None)) -> EngineTime:
        """With admission left to the scheduler. Those outside `who` are absent, and get NaN."""
        workload = self.current.workload.take(who)
        times = replay(workload, self.current)
        first, last = np.full((2, len(self.long)), np.nan)
        first[who], last[who] = times.first - workload.entry, times.finish - workload.entry
        return EngineTime(first, last)

    def _engine_time(self, times: Times) -> EngineTime:
        entry = self.model.fitted.timeline.entry
        return EngineTime(times.first - entry, times.finish - entry)
