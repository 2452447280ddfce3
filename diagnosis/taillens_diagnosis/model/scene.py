"""A trace together with all that is known of the engine behind it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from taillens_diagnosis.arrays import Floats, Ints, Mask
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Costs, Load, Pace, Settings, Times
from taillens_diagnosis.replay.run import NO_NOISE, USUAL_PACE, replay


@dataclass(frozen=True)
class Scene:
    trace: Trace
    costs: Costs
    settings: Settings
    lag: Floats  # in the front end, beyond the usual
    pinned: Mask  # held back by a limit or a static batch
    batch: Ints  # which static batch each request ran in
    pace: Pace = USUAL_PACE

    def take(self, rows: Ints) -> "Scene":
        return replace(
            self,
            trace=self.trace.take(rows),
            lag=self.lag[rows],
            pinned=self.pinned[rows],
            batch=self.batch[rows],
        )

    @cached_property
    def start(self) -> Floats:
        """From when each request's time is modelled."""
        return np.where(self.pinned, self.trace.admitted, self.trace.arrival + self.lag)

    @property
    def finish(self) -> Floats:
        """When the engine let each request go. A static batch may hold it past its last token."""
        return self.trace.end if self.settings.held else self.trace.finish

    @property
    def observed(self) -> Times:
        trace = self.trace
        return Times(trace.queued, trace.admitted, trace.first, self.finish, self.finish)

    @cached_property
    def times(self) -> Times:
        return self.retrace()

    def load(self) -> Load:
        return self._load(self.costs, self.settings)

    def retrace(self, noise: Floats = NO_NOISE) -> Times:
        """The replay that stays closest to what happened.

        Near saturation a 1% error in step time moves a wait by a quarter. So pinned requests are
        admitted when they really were, and only their time in the engine is modelled.
        """
        return self.retrace_with(self.costs, self.settings, noise)

    def retrace_with(self, costs: Costs, settings: Settings, noise: Floats = NO_NOISE) -> Times:
        trace, load = self.trace, self._load(costs, settings)
        if not self.pinned.any():
            return replay(load, costs, settings, self.pace, noise)
        entry = trace.admitted - trace.step / 2
        if settings.static:
            starts = np.full(self.batch.max() + 1, np.inf)
            np.minimum.at(starts, self.batch, trace.admitted)
            entry, load = starts[self.batch], load._replace(bucket=self.batch)
        settings = settings._replace(max_num_seqs=np.inf, kv_cache_tokens=np.inf, max_wait=0.0)
        settings = settings._replace(offline_from=np.inf) if settings.static else settings
        load = load._replace(entry=np.where(self.pinned, entry, load.entry))
        times = replay(load, costs, settings, self.pace, noise)
        shift = np.where(self.pinned, trace.admitted - times.admitted, 0)
        queued = np.where(self.pinned, trace.queued, times.queued)
        return Times(
            queued, times.admitted + shift, times.first + shift, times.finish + shift, times.worst_gap
        )

    def _load(self, costs: Costs, settings: Settings) -> Load:
        trace, cached = self.trace, self.trace.cached
        if settings.shared_prefix_tokens:
            cached = np.clip(settings.shared_prefix_tokens, cached, trace.prompt - 1)
        return Load(trace.arrival + self.lag + costs.door, trace.prompt, cached, trace.output, trace.bucket)
