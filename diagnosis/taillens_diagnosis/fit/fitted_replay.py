"""An engine together with the requests that it is fitted to."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.fit.streams import StreamedSteps
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import Engine, Settings
from taillens_diagnosis.simulator.replay import NO_NOISE, replay
from taillens_diagnosis.simulator.workload import Times


@dataclass(frozen=True, kw_only=True)
class FittedReplay(Engine):
    timeline: RequestTimeline
    pinned: Mask  # held back by a limit or a static batch
    streamed: StreamedSteps = field(default_factory=StreamedSteps)
    loss: float = np.inf  # that the search for its settings reached

    def take(self, rows: Ints) -> "FittedReplay":
        return replace(self, timeline=self.timeline.take(rows), pinned=self.pinned[rows])

    def with_requests(self, **columns: np.ndarray) -> "FittedReplay":
        return replace(self, timeline=self.timeline.with_columns(**columns))

    @cached_property
    def start(self) -> Floats:
        """From when each request's time is modelled."""
        timeline = self.timeline
        return np.where(self.pinned, timeline.admitted, timeline.entry - self.costs.frontend_overhead)

    @property
    def finish(self) -> Floats:
        """When the engine let each request go. A static batch may hold it past its last token."""
        return self.timeline.end if self.settings.return_with_batch else self.timeline.finish

    @property
    def observed(self) -> Times:
        timeline = self.timeline
        return Times(
            timeline.queued,
            timeline.admitted,
            timeline.first,
            self.finish,
            timeline.worst_gap,
            timeline.entry,
        )

    @cached_property
    def times(self) -> Times:
        return self.replay_pinned()

    @cached_property
    def workload(self) -> RequestTimeline:
        return _with_prefix(self.timeline, self.settings)

    def replay_pinned(self, noise: Floats = NO_NOISE) -> Times:
        """The replay that stays closest to what happened.

        Near saturation a 1% error in step time moves a wait by a quarter. So pinned requests are
        admitted when they really were, and only their time in the engine is modelled.
        """
        return self.replay_with(self.costs, self.settings, noise)

    def replay_with(self, costs: Costs, settings: Settings, noise: Floats = NO_NOISE) -> Times:
        timeline = self.timeline
        if not self.pinned.any():
            return replay(_with_prefix(timeline, settings), Engine(costs, settings, self.slowdown), noise)
        settings = settings._replace(max_num_seqs=np.inf, kv_cache_tokens=np.inf, max_wait=0.0)
        engine = Engine(costs, settings, self.slowdown)
        times = replay(_with_prefix(self._as_admitted, settings), engine, noise)
        times = Times(*(each[: len(timeline)] for each in times))
        shift = np.where(self.pinned, timeline.admitted - times.admitted, 0)
        queued = np.where(self.pinned, timeline.queued, times.queued)
        admitted, first, finish = (each + shift for each in (times.admitted, times.first, times.finish))
        return Times(queued, admitted, first, finish, times.worst_gap, timeline.entry)

    @cached_property
    def _as_admitted(self) -> RequestTimeline:
        timeline = self.timeline
        if not self.settings.static:
            just_before = timeline.admitted - timeline.step / 2
            admitted = replace(timeline, entry=np.where(self.pinned, just_before, timeline.entry))
            # This replay preempts nobody, so each recomputation runs as a request of its own.
            again = admitted.take(np.arange(len(self.streamed.resumed)) % len(admitted))
            again = replace(
                again, entry=self.streamed.resumed, cached=np.maximum(again.cached, again.prompt // 2)
            )
            return RequestTimeline.concat([admitted, again.with_output(np.ones(len(again)))])
        starts = np.full(timeline.batch.max() + 1, np.inf)
        np.minimum.at(starts, timeline.batch, timeline.admitted)
        alike = np.zeros_like(timeline.priority)
        return replace(timeline, entry=starts[timeline.batch], bucket=timeline.batch, priority=alike)


def _with_prefix(timeline: RequestTimeline, settings: Settings) -> RequestTimeline:
    if not settings.shared_prefix_tokens:
        return timeline
    cached = np.clip(settings.shared_prefix_tokens, timeline.cached, timeline.prompt - 1)
    return replace(timeline, cached=cached, shared=cached, reusable=cached)
