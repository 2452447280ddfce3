"""The part of some requests' time that no cause has claimed yet.

Each counterfactual replay is a lower level than the one before. A cause gets the drop at its level,
and no level may rise, so the parts add up and none is negative:

    observed ┐ the residual, which is unexplained
    modelled └┐ stalls, slow steps, cache misses
              └┐ long requests
               └┐ limits, uneven routing
                └┐ overload or batching
    floor        └─ own prompt and output
"""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.ledger.counterfactuals import Counterfactuals, EngineTime

NOISE_STEPS = 3  # two replays differ by about this much merely because their steps fall differently


class Remainder:
    """In the timeline's unit. For TPOT, of all the time after the first token."""

    def __init__(self, replays: Counterfactuals, metric: Metric, rows: Ints) -> None:
        fitted, own = replays.model.fitted, replays.own
        self.metric, self.rows, self.noise = metric, rows, NOISE_STEPS * fitted.timeline.step
        self.requests = requests = fitted.timeline.take(rows)
        self.has_prefill, self.has_decode = metric is not Metric.TPOT, metric is not Metric.TTFT
        self.entry, self.finish = np.minimum(requests.entry, requests.queued), fitted.finish[rows]
        if replays.model.is_rough_at_client:  # where all waited, the way in may be the shortest queue
            self.entry = requests.arrival
        self.since = self.entry if self.has_prefill else requests.first
        self.until = self.finish if self.has_decode else requests.first
        self.observed = np.maximum(self.until - self.since, 0)
        self.own_prompt = self.has_prefill * np.minimum(own.prefill[rows], requests.first - self.entry)
        self.own_output = self.has_decode * np.minimum(own.decode[rows], self.finish - requests.first)
        self.floor = np.minimum(self.own_prompt + self.own_output, self.observed)
        self.level = np.clip(self._part(replays.modelled), self.floor, self.observed)
        self.residual = self.observed - self.level
        self.to_peers = np.zeros(len(rows))  # the part of `mixed_batch` whose culprits are on another replica

    @property
    def left(self) -> Floats:
        """Of the modelled time."""
        return np.asarray(np.maximum(self.level - self.floor, 0))

    @property
    def unclaimed_wait(self) -> Floats:
        """Of the time in the queue, what the causes so far can not have claimed."""
        claimed = self.observed - self.floor - self.left
        wait = self.requests.admitted - self.requests.queued
        return np.asarray(self.has_prefill * np.maximum(wait - claimed, 0))

    def saved_by(self, time: EngineTime) -> Floats:
        return np.clip(np.nan_to_num(self.level - self._part(time)), 0, self.left)

    def take(self, time: Floats) -> Floats:
        """From the modelled time, as far as it goes."""
        time = np.minimum(time, self.left)
        self.level = self.level - time
        return time

    def take_from_floor(self, time: Floats) -> Floats:
        """For time that every counterfactual replay still holds."""
        time = np.minimum(time, self.left)
        self.floor = self.floor + time
        return time

    def leave_unexplained(self, time: Floats) -> None:
        """For modelled time that either of two causes could have."""
        self.residual = self.residual + self.take(time)

    def take_residual(self, time: Floats) -> Floats:
        time = np.minimum(time, self.residual)
        self.residual = self.residual - time
        return time

    def _part(self, time: EngineTime) -> Floats:
        first, last = time.first[self.rows], time.last[self.rows]
        return {Metric.E2E: last, Metric.TTFT: first, Metric.TPOT: last - first}[self.metric]
