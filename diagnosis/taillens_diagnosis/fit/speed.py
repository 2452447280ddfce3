"""Compares fitted engines on the same work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import known
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import (
    EXAMPLES,
    MIN_EFFECT,
    MIN_FOR_MEDIAN,
    POOR_FIT,
    SAME,
    UNDISTURBED,
)
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.model import Model
from taillens_diagnosis.fit.search import Start
from taillens_diagnosis.simulator.costs import Costs, gpu_time, launch_time, step_time
from taillens_diagnosis.simulator.engine import Settings, SlowdownProfile

_LIKE_BATCHES = 2  # fits of one engine agree while their batches are within this ratio
_EXTRAPOLATION = 0.1  # and past that, differ by up to this power of the ratio


class Work(NamedTuple):
    """A replica's usual step."""

    sequences: float
    context: float  # 0 on a replica that only prefills
    prefills: float  # that start in it
    computed: float  # tokens of each
    cached: float


@dataclass(frozen=True)
class Speed:
    costs_ms: Costs
    settings: Settings
    steps_per_token: float
    work: Work
    loss: float = 0.0  # of its fit
    longest_prompt: float = 0.0

    @classmethod
    def of(cls, model: Model) -> "Speed | None":
        fitted, requests = model.fitted, model.fitted.workload
        if requests.timed.sum() < MIN_FOR_MEDIAN or model.error > POOR_FIT:
            return None
        moments = ((requests.first + requests.finish) / 2)[:: len(requests) // EXAMPLES + 1]
        sequences = max(float(np.median(concurrency_at(requests.first, requests.finish, moments))), 1.0)
        steps = requests.decode_steps + 1
        work = Work(
            sequences,
            sequences * float(np.average(requests.prompt + requests.output / 2, weights=steps))
            if requests.decode_steps.any()
            else 0.0,
            sequences / float(steps.mean()),
            float(requests.computed.mean()),
            float(requests.cached.mean()),
        )
        costs_ms = fitted.in_units_of(requests.clock.unit_ms).costs
        per_token, longest = float(steps.sum() / requests.output.sum()), float(requests.computed.max())
        return cls(costs_ms, fitted.settings, per_token, work, fitted.loss, longest)

    @property
    def start(self) -> Start:
        return Start(self.costs_ms, self.settings, self.loss, self.longest_prompt)

    def slower_than(self, other: "Speed") -> float:
        """How many times as long it takes. A fit is sure only near its own work, so this is the ratio
        nearest to 1 of those on its own work and on the other's, for a step and for a token.
        """
        ratios = []
        for work in (self.work, other.work):
            whole = self.mean_step_ms(work) / other.mean_step_ms(work)
            decode = self._step_ms(work, 0) / other._step_ms(work, 0) if work.context else whole
            # Cached tokens are often inferred, so a prefill's cost counts only a little beyond a decode's.
            ratio = float(np.clip(whole, decode / SAME, decode * SAME))
            ratios += [ratio, ratio * self.steps_per_token / other.steps_per_token]
        return float(np.clip(1, min(ratios), max(ratios)))

    def comparable(self, other: "Speed") -> bool:
        """False if their difference may come from how unlike their work is, as when one is saturated."""
        apart = np.exp(
            np.abs(np.log(np.divide(np.fmax(self.work[:2], 1), np.fmax(other.work[:2], 1)))).max()
        )  # sequences and context
        ratio = np.exp(abs(np.log(self.slower_than(other))))
        return not MIN_EFFECT <= ratio < MIN_EFFECT * max(apart / _LIKE_BATCHES, 1) ** _EXTRAPOLATION

    def mean_step_ms(self, work: Work) -> float:
        decode = self._step_ms(work, 0)
        return decode + work.prefills * (self._step_ms(work, work.computed) - decode)

    def _step_ms(self, work: Work, tokens: float) -> float:
        launch = launch_time(self.costs_ms, tokens, False)
        gpu = _gpu_time(self.costs_ms, self.settings, work, tokens)
        return max(float(step_time(launch, gpu, self.settings.async_scheduling)), 1e-9)


def pace_ms(traffic: Traffic, fewest: int = 1) -> float | None:
    """About the time of a step, without a fit. None unless so many requests show it."""
    tpot = known(traffic.metric_ms(Metric.TPOT))
    return float(np.quantile(tpot, UNDISTURBED)) if len(tpot) >= fewest else None


def quickest_first(speeds: Sequence[Speed]) -> list[Speed]:
    return sorted(speeds, key=lambda each: each.mean_step_ms(speeds[(len(speeds) - 1) // 2].work))


def as_slowed(fitted: FittedReplay, work: Work, factor: float) -> FittedReplay:
    """The same replay, as that of an engine `factor` times as quick which is slowed throughout."""
    costs = fitted.costs
    # A slowdown stretches GPU time only, so the launch time that a decode step waits for becomes that.
    waited = costs.decode_launch
    if fitted.settings.async_scheduling:
        waited = max(waited - _gpu_time(costs, fitted.settings, work, 0.0), 0.0)
    else:
        costs = costs._replace(decode_launch=0.0, prefill_launch=max(costs.prefill_launch - waited, 0.0))
    costs = costs._replace(step=costs.step + waited).scaled(1 / factor)
    since = np.union1d(fitted.slowdown.since, fitted.timeline.arrival[:1])
    return replace(fitted, costs=costs, slowdown=SlowdownProfile(since, fitted.slowdown.at(since) * factor))


def _gpu_time(costs: Costs, settings: Settings, work: Work, tokens: float) -> float:
    pairs = tokens * (work.cached + tokens / 2)
    return float(gpu_time(costs, settings.experts_half_read_at, work.sequences, work.context, tokens, pairs))
