"""Fits one engine to the scrapes of peers: to their step times, and by replay to their latencies.

Scrapes show less than spans do, so each cost has a prior, and keeps it where they do not show that cost.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import approx_fprime, least_squares

from taillens_diagnosis.core.arrays import MS, Floats, Mask, known, true_ranges
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.intervals import Intervals, concurrency_at
from taillens_diagnosis.scrapes.account import Delay
from taillens_diagnosis.scrapes.figures import mean_ms
from taillens_diagnosis.scrapes.history import Histogram
from taillens_diagnosis.scrapes.load import MOST_INTERVALS, Load, quantile
from taillens_diagnosis.scrapes.selection import Scrapes
from taillens_diagnosis.scrapes.speed import NEXT_EDGE, longest_gaps
from taillens_diagnosis.simulator.costs import Costs, gpu_time, launch_time, step_time
from taillens_diagnosis.simulator.engine import Engine, Settings, SlowdownProfile
from taillens_diagnosis.simulator.replay import replay
from taillens_diagnosis.simulator.workload import Workload

# What is usual, and the spread of its logarithm. The GPU's costs are in base steps, and the CPU's in ms.
_PRIORS = {
    "step": (1, 0.5),
    "sequence": (1 / 300, 0.6),
    "context_token": (3e-6, 0.8),
    "prefill_token": (1 / 220, 0.8),
    "attention": (1e-7, 0.8),
    "prefill_overlap": (0.6, 0.3),
    "experts": (1.5, 0.7),
    "prefill_launch": (12, 0.6),
    "frontend_overhead": (5, 1),
}
_USUAL, _SPREADS = np.array(list(_PRIORS.values())).T
_DELTAS = np.r_[0.03, np.full(len(_PRIORS) - 1, 0.15)] / _SPREADS  # at finer scales a replay is mostly noise
_STEP_ERROR = 0.02  # of an interval's mean step
_REPLAY_ERROR = 0.03  # of a figure, beyond what chance does
_ROUNDS = 5  # of the least squares; each takes ten replays
_NOISE_DRAWS = 6  # of the synthetic requests, whose replays show how far chance moves a figure
_SYNC_LAUNCH = 0.2  # of a launch: without async scheduling, only so much adds to the GPU's time


class Fit(NamedTuple):
    loss: float
    point: Floats  # each cost's distance from its prior, in spreads
    settings: Settings


@dataclass(frozen=True)
class Problem:
    """Times are in ms from the start of the scrapes' period."""

    scrapes: Scrapes
    faults: Sequence[Delay]  # of the whole window, since finding them again is slow
    histograms: Mapping[str, Histogram]  # of the latencies
    draws: Sequence[Sequence[Workload]]  # each has a workload for every replica

    def fit(self, settings: Settings, draw: Sequence[Workload]) -> Fit:
        """The step times need no replay, so they give the start."""

        def of_steps(point: Floats) -> Floats:
            costs = self.costs(point, settings)
            errors = np.log(self._slowness(costs, settings, self._fitted_steps)) / _STEP_ERROR
            return np.concatenate([point, _robust(errors)])

        start = least_squares(of_steps, np.zeros(len(_PRIORS)), ftol=1e-3).x
        noise = self.noise(Fit(0, start, settings))

        def residuals(point: Floats) -> Floats:
            errors = self.errors(Fit(0, point, settings), draw) / noise
            return np.concatenate([of_steps(point), _robust(errors)])

        slopes = partial(approx_fprime, f=residuals, epsilon=_DELTAS)
        found = least_squares(residuals, start, slopes, max_nfev=_ROUNDS)
        # The second term keeps a noisy model from winning by its wide tolerances.
        return Fit(found.cost + np.log(noise).sum(), found.x, settings)

    def costs(self, point: Floats, settings: Settings) -> Costs:
        shares = dict(zip(_PRIORS, _USUAL * np.exp(point * _SPREADS), strict=True))
        has_experts = np.isfinite(settings.experts_half_read_at)
        step = shares["step"] * self._empty_step_ms / (1 + has_experts)
        shares |= {"step": 1, "experts": shares["experts"] * has_experts}
        shares["prefill_overlap"] = min(shares["prefill_overlap"], 1) * (1 + shares["experts"] / 2)
        return Costs(*(step * shares.get(name, 0) for name in Costs._fields))._replace(
            prefill_launch=shares["prefill_launch"] * (1 if settings.async_scheduling else _SYNC_LAUNCH),
            frontend_overhead=shares["frontend_overhead"],
        )

    def engines(self, fit: Fit) -> Iterator[Engine]:
        """Where the diagnosis found slow steps or a stall, the time that the costs leave over is theirs."""
        costs = self.costs(fit.point, fit.settings)
        for load, (steps, slow, gaps) in zip(self.scrapes.loads, self._steps, strict=True):
            time = self._time_ms(load)
            factor = np.fmax(self._slowness(costs, fit.settings, steps[slow]), 1)
            first, stop = true_ranges(gaps > 0)
            missing = np.zeros(len(gaps))
            missing[gaps > 0] = 1 - 1 / self._slowness(costs, fit.settings, steps[gaps > 0])
            total = np.r_[0, np.cumsum(np.nan_to_num(missing, nan=1) * np.diff(time))]
            half = np.clip(total[stop] - total[first], gaps[first], NEXT_EDGE * gaps[first]) / 2
            stalls = Intervals((middle := (time[first] + time[stop]) / 2) - half, middle + half)
            slowdown = SlowdownProfile.of(stalls, Intervals(time[:-1][slow], time[1:][slow]), factor)
            yield Engine(costs, fit.settings, slowdown)

    def noise(self, fit: Fit) -> Floats:
        """How far each figure moves by chance, as a logarithm."""
        errors = [self.errors(fit, each) for each in self.draws[:_NOISE_DRAWS]]
        return np.asarray(np.hypot(np.std(errors, axis=0), _REPLAY_ERROR))

    def errors(self, fit: Fit, draw: Sequence[Workload]) -> Floats:
        """The logarithm of each replayed figure over the scraped one: the `means`, and then the edges."""
        replicas = list(map(self._replayed, self.scrapes.loads, draw, self.engines(fit)))
        values = {kind: known(np.concatenate([each[kind] for each in replicas])) for kind in replicas[0]}
        found = [np.array([values[kind].mean() / mean for kind, mean in self.means.items()])]
        found += [
            np.quantile(values[kind], below) / edges_ms for kind, (edges_ms, below) in self.edges.items()
        ]
        return np.asarray(np.log(np.maximum(np.concatenate(found), 1e-9)))

    @cached_property
    def edges(self) -> dict[str, tuple[Floats, Floats]]:
        return {kind: inner_edges(each) for kind, each in self.histograms.items()}

    @cached_property
    def means(self) -> dict[str, float]:
        scrapes = self.scrapes
        found = {
            kind: mean_ms(scrapes, kind) for kind in ("ttft", "tpot", "e2e", "prefill", "decode", "queue")
        }
        if (queue := found.pop("queue")) is not None and found["ttft"]:
            found["unqueued"] = max(found["ttft"] - queue, 0)
        found["in_flight"] = 1 + scrapes.total(lambda load: load.in_flight[1:]) / scrapes.intervals
        return {kind: mean for kind, mean in found.items() if mean}

    def _time_ms(self, load: Load) -> Floats:
        return (load.history.time_ns - (self.scrapes.period.start_ns or 0)) / MS

    def _replayed(self, load: Load, work: Workload, engine: Engine) -> dict[str, Floats]:
        """Each request is counted when the engine would count it."""
        times = replay(work, engine)
        scraped = self._time_ms(load)[1:][self.scrapes.chosen(load)]
        began, ended = ((each >= 0) & (each <= scraped[-1]) for each in (times.first, times.finish))
        arrival, decode = work.entry - engine.costs.frontend_overhead, times.finish - times.first
        return {
            "ttft": (times.first - arrival)[began],
            "tpot": (decode / np.maximum(work.output - 1, 1))[ended],
            "e2e": (times.finish - arrival)[ended],
            "prefill": (times.first - times.admitted)[ended],
            "decode": decode[ended],
            "unqueued": (times.first - times.admitted + times.queued - arrival)[began],
            "in_flight": 1.0 + concurrency_at(times.queued, times.finish, scraped),
        }

    @cached_property
    def _empty_step_ms(self) -> float:
        return 1000 * quantile(np.array([load.empty_step for load in self.scrapes.loads]), 0.25)

    @cached_property
    def _steps(self) -> list[tuple[Floats, Mask, Floats]]:
        """Of each replica: the mean step of each interval, whether it was slow, and its stall in ms."""
        found = []
        for load, work in zip(self.scrapes.loads, self.draws[0], strict=True):
            running = np.maximum(load.rate(load.running_s), 1e-3)
            batch = running / -np.expm1(-running)  # while the engine is not idle
            with_prefill = np.maximum(-np.expm1(-load.rate(load.admitted) * load.step), 1e-9)
            tokens = load.rate(load.computed) * load.step / with_prefill
            context = batch * np.average(work.prompt + work.output / 2, weights=work.output)
            pairs = tokens * np.average(work.cached + work.computed / 2, weights=work.computed)
            own = [each for each in self.faults if each.load is load]
            slow, stalled = (
                sum((each.lost_s for each in own if each.cause is cause), 0 * running) > 0
                for cause in (Cause.SLOW_STEPS, Cause.STALL)
            )
            steps = np.c_[1000 * load.step, batch, context, with_prefill, tokens, pairs]
            chosen = self.scrapes.chosen(load)
            found.append((steps, slow & chosen, 1000 * longest_gaps(load) * (stalled & chosen)))
        return found

    @cached_property
    def _fitted_steps(self) -> Floats:
        healthy = [
            steps[self.scrapes.chosen(load) & ~slow & (gaps == 0) & (load.step > 0)]
            for load, (steps, slow, gaps) in zip(self.scrapes.loads, self._steps, strict=True)
        ]
        rows = np.concatenate(healthy)
        return rows[:: len(rows) // MOST_INTERVALS + 1]

    def _slowness(self, costs: Costs, settings: Settings, steps: Floats) -> Floats:
        """Each mean step over what the costs give for its work."""
        half, overlaps, found = settings.experts_half_read_at, settings.async_scheduling, []
        for seen, batch, context, with_prefill, tokens, pairs in steps.tolist():
            plain = gpu_time(costs, half, batch, context, 0.0, 0.0)
            mixes = settings.scheduler != "prefill_first"
            gpu = gpu_time(costs, half, batch * mixes + 1, context * mixes, tokens, pairs)
            prefill = step_time(launch_time(costs, tokens, False), gpu, overlaps)
            found.append(seen / (plain + with_prefill * (prefill - plain * mixes)))
        return np.array(found)


def inner_edges(histogram: Histogram) -> tuple[Floats, Floats]:
    """Those with requests on both sides, in ms, and the share below each."""
    counts = histogram.counts[0]
    below = np.cumsum(counts)
    inner = (counts >= 1) & (below <= below[-1] - 1)
    return 1000 * histogram.edges[inner], below[inner] / below[-1]


def _robust(errors: Floats) -> Floats:
    """Cauchy's loss, so that a figure which the model cannot reach does not distort the costs."""
    return np.asarray(2 * np.sign(errors) * np.sqrt(np.log1p((errors / 2) ** 2)))
