"""What a fit minimises, and where it starts."""

import math
from dataclasses import dataclass

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, lower_quantile
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.thresholds import (
    FEWEST_TOKENS_A_STEP,
    MATERIAL,
    MIN_REPEATS,
    MOST_TOKENS_A_STEP,
    NEARLY_ALL,
    PEAK,
    UNDISTURBED,
    USUAL_TOKENS_A_STEP,
)
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.sampling import sample
from taillens_diagnosis.fit.timeline import MIN_OUTPUT_TOKENS, RequestTimeline, uncontended
from taillens_diagnosis.simulator.costs import Costs, gpu_time, step_time
from taillens_diagnosis.simulator.engine import Settings
from taillens_diagnosis.simulator.workload import Times

_DECODE_WEIGHT = 4.0  # a decode averages many steps, so its time is the least noisy
_STEP_WEIGHT = 2.0  # of all the steps that a client saw, for each request
_CLOSER = 0.98  # times another engine's loss, to be preferred to it: less is the replay's noise
SEARCH_GAIN = 0.94  # the same for another kind of engine, whose longer search alone can gain 4%
AS_WELL = 1.15  # times a loss that was the least of many: other parts of one healthy run differ by this much
_GRID = 2**13  # costs keep 13 bits: finer than a fit can tell, and far coarser than rounding errors
_MIN_LOSS = 5e-4  # a smaller loss is rounding, which must not choose among equal models
_SMALL_BATCH = 16  # a run that hardly ever decodes in a smaller batch hides the base step
_LAUNCH_BOUND_STEPS = 1.5  # a launch this long outlasts the GPU's work on a small prefill
MIN_LAUNCHES = 10  # on each side of a CUDA graph's capture size, to tell the two kinds apart
_MOST_PER_SEQUENCE = 0.01  # of a launch; step logs show 0.2 to 1%
# For the first guess only. Empirical: descent corrects them, but from far off it may find a local minimum.
_TOKEN_FRACTION = 0.7  # of a prefill, due to its tokens
_MIN_PREFILL_FRACTION = 0.25  # of a prefill, left after one step
_MAX_LAUNCH_STEPS = 4  # the longest that a launch can take, in base steps
_SYNC_LAUNCH_FRACTION = 0.2  # of a launch, without async scheduling
_BASE_FRACTION = 0.8  # of the fastest TPOT, taken as the base cost
_MIN_BASE_FRACTION = 0.2  # of the usual step, at least
_DECODE_LAUNCH_FRACTION = 0.6  # of the base cost
_KINDS = ("async_scheduling", "scheduler", "experts_half_read_at", "long_prefill_token_threshold")


@dataclass(frozen=True)
class Trial:
    costs: Costs
    settings: Settings
    residuals: Floats
    loss: float

    def beats(self, other: "Trial") -> bool:
        """The rule by which a fit chooses. `other` is the simpler or more usual engine, and wins a tie."""
        other_kind = any(getattr(self.settings, name) != getattr(other.settings, name) for name in _KINDS)
        return self.loss < (SEARCH_GAIN if other_kind else _CLOSER) * other.loss


@dataclass(frozen=True)
class Problem:
    fitted: FittedReplay
    scored: Ints
    observed: Floats
    scale: Floats  # for each cost, a value that would just matter in this trace; only its magnitude counts

    saturated: bool
    short_prompts: bool  # none outlasts a slow launch
    held: tuple[str, ...] = ()  # costs that a descent must leave as they are

    @classmethod
    def of(cls, whole: FittedReplay) -> "Problem":
        rows, flags = sample(whole.timeline)
        fitted, scored = whole.take(rows), np.flatnonzero(flags)
        timeline = fitted.timeline
        observed = _log_times(fitted, fitted.observed, scored)
        step, tokens = timeline.step, timeline.computed
        per_token = max(first_guess(timeline).prefill_token, step / tokens.max() / 10)
        per_sequence = step / max(lower_quantile(batch_sizes(timeline), NEARLY_ALL), 1) / 2
        scale = Costs(
            step=step / 10,
            sequence=per_sequence,
            context_token=per_sequence / float((timeline.prompt + timeline.output / 2).mean()),
            prefill_token=per_token / 4,
            attention=per_token / float(timeline.prompt.max()),
            decode_launch=step,
            prefill_launch=step,
            eager_launch=2 * step,
            frontend_overhead=step,
            prefill_overlap=step / 2,
            experts=step / 2,
            launch_sequence=per_sequence,
        )
        return cls(
            fitted,
            scored,
            observed,
            np.array(scale),
            is_saturated(timeline),
            bool(tokens.max() < 2 * MOST_TOKENS_A_STEP),
        )

    def trial(self, costs: Costs, settings: Settings) -> Trial:
        costs = Costs(*map(_rounded, costs))._replace(frontend_overhead=costs.frontend_overhead)
        # Where a trace cannot show one of these two, the other bounds it.
        step = max(costs.step, self.saturated * FEWEST_TOKENS_A_STEP * costs.prefill_token - costs.experts)
        costs = costs._replace(step=step)
        if self.saturated:  # every step is full, so a slow launch could stand in for its tokens
            most = _MAX_LAUNCH_STEPS * (step + costs.experts)
            costs = costs._replace(prefill_launch=min(costs.prefill_launch, most))
        timeline = self.fitted.timeline
        costs = _with_usual_launches(costs, settings, timeline.computed)
        # Where small prefills wait for their launch, a trace cannot show the overlap, and half is assumed.
        launch_bound = settings.async_scheduling and costs.prefill_launch > _LAUNCH_BOUND_STEPS * (
            costs.step + costs.experts
        )
        most_tokens = USUAL_TOKENS_A_STEP if launch_bound and self.short_prompts else MOST_TOKENS_A_STEP
        costs = costs._replace(prefill_token=max(costs.prefill_token, step / most_tokens))
        overlap = (
            costs.step / 2
            if launch_bound and _outlasting_launches(costs, settings, timeline.computed) < MATERIAL
            else min(costs.prefill_overlap, costs.step + costs.experts) * (not settings.static)
        )
        attention = min(costs.attention, costs.prefill_token / settings.min_attention_context)
        launch = min(costs.decode_launch, costs.step)
        costs = costs._replace(decode_launch=launch, prefill_overlap=overlap, attention=attention)
        if timeline.at_client:
            # Where all requests wait, only the quickest bounds the time on the way.
            rest = (
                timeline.first
                - timeline.arrival
                - np.maximum(costs.prefill_token * timeline.computed, max(step, costs.prefill_launch))
            )
            costs = costs._replace(frontend_overhead=min(costs.frontend_overhead, max(rest.min(), 0.0)))
        times = self.fitted.replay_with(costs, settings)
        later = costs.frontend_overhead - self.fitted.costs.frontend_overhead
        residuals = _log_times(self.fitted, times, self.scored, later)
        residuals = np.r_[residuals - self.observed, self._step_errors(costs, settings)]
        return Trial(
            costs, settings, residuals, max(float(np.abs(residuals).sum()) / len(residuals), _MIN_LOSS)
        )

    def _step_errors(self, costs: Costs, settings: Settings) -> Floats:
        """Against the plain steps that a client saw, which whole requests may not tell from prefills."""
        moment, sequences, context, seen, share = self.fitted.streamed.decodes.T
        if not len(seen):
            return np.empty(0)
        half, slower = settings.experts_half_read_at, np.nan_to_num(self.fitted.slowdown.at(moment), posinf=1)
        gpu = slower * [
            gpu_time(costs, half, *each, 0.0, 0.0) for each in zip(sequences, context, strict=True)
        ]
        modelled = [step_time(costs.decode_launch, each, settings.async_scheduling) for each in gpu]
        weight = share * len(self.scored) * _STEP_WEIGHT
        return np.asarray(weight * np.log(np.maximum(modelled, 1e-12) / np.maximum(seen, 1e-12)))


def _with_usual_launches(costs: Costs, settings: Settings, computed: Floats) -> Costs:
    """vLLM's step logs on an H200 stand in for what a trace cannot show, and a change may depend on."""
    size, launch = settings.max_cudagraph_capture_size, costs.prefill_launch
    largest = min(settings.max_num_batched_tokens, settings.long_prefill_token_threshold)
    eager = np.count_nonzero(computed - settings.shared_prefix_tokens > size) if largest > size else 0
    if min(eager, len(computed) - eager) < MIN_LAUNCHES:
        costs = costs._replace(eager_launch=launch if np.isfinite(size) else 0.0)  # which doubles a launch
    return costs._replace(launch_sequence=min(costs.launch_sequence, _MOST_PER_SEQUENCE * launch))


def _outlasting_launches(costs: Costs, settings: Settings, computed: Floats) -> float:
    """The share of the prompts that take the GPU a little longer than their launch takes the CPU."""
    tokens = np.minimum(computed - settings.shared_prefix_tokens, settings.max_num_batched_tokens)
    launch = costs.prefill_launch + costs.eager_launch * (tokens > settings.max_cudagraph_capture_size)
    gpu = costs.step / 2 + costs.prefill_token * tokens
    return float(np.mean((gpu > launch) & (gpu < 2 * launch)))


def request_losses(fitted: FittedReplay) -> Floats:
    """Each request's part of the loss."""
    everyone = np.arange(len(fitted.timeline))
    residuals = _log_times(fitted, fitted.times, everyone) - _log_times(fitted, fitted.observed, everyone)
    return np.asarray(np.abs(residuals).reshape(-1, len(everyone)).sum(axis=0) * fitted.timeline.timed)


def _rounded(cost: float) -> float:
    """Processors differ in the last bit of a sum, and a search would grow that into another model."""
    fraction, exponent = math.frexp(cost)
    return math.ldexp(round(fraction * _GRID) / _GRID, exponent)


def _log_times(fitted: FittedReplay, times: Times, scored: Ints, later: float = 0.0) -> Floats:
    """Each request's TTFT, queue, prefill and decode. Logs make errors relative."""
    queued, admitted, first, finish = (each[scored] for each in times[:4])
    parts = [first - fitted.start[scored] + later, admitted - queued, first - admitted]
    if fitted.timeline.at_client:  # only the TTFT was seen, and only a cap shows when a wait ended
        parts = [parts[0] * (~fitted.pinned[scored] | np.isfinite(fitted.settings.max_num_seqs))]
    logs = np.concatenate([*parts, finish - first])
    np.log(np.maximum(logs, 0) + fitted.timeline.step, out=logs)
    logs[-len(scored) :] *= _DECODE_WEIGHT
    return logs


def first_guess(timeline: RequestTimeline, async_scheduling: bool = False) -> Costs:
    step = timeline.step
    prefill, tokens = timeline.first - timeline.admitted, timeline.computed
    # Prompts whose first tokens came out together were computed in that same time.
    tokens = concurrency_at(timeline.first - step / 4, timeline.first + step / 4, timeline.first, tokens)
    longer = timeline.computed >= lower_quantile(timeline.computed, NEARLY_ALL)
    net_prefill = np.maximum(prefill - step, prefill * _MIN_PREFILL_FRACTION)
    # By tokens, since a short prompt that ends beside a long one seems to have computed both in one step.
    weights = timeline.computed * longer
    per_token = float(np.quantile(net_prefill / tokens, UNDISTURBED, weights=weights, method="inverted_cdf"))
    launch = min(max(uncontended(prefill, prefill) - step, 0.0), _MAX_LAUNCH_STEPS * step)
    launch *= 1 if async_scheduling else _SYNC_LAUNCH_FRACTION
    # A run that is saturated throughout shows a step without its batch only as it starts and drains.
    # The slowest of a few counts as the fastest, in case one is mistimed.
    tpot = (timeline.finish - timeline.first) / np.maximum(timeline.decode_steps, 1)
    fastest = np.sort(tpot[timeline.timed & (timeline.output > MIN_OUTPUT_TOKENS)])[:MIN_REPEATS]
    most = _BASE_FRACTION * step
    base = float(np.clip(_BASE_FRACTION * max(fastest, default=step), _MIN_BASE_FRACTION * step, most))
    return Costs(*[0.0] * len(Costs._fields))._replace(
        step=base,
        sequence=(most - base) * bool(len(fastest)) / max(float(np.median(batch_sizes(timeline))), 1),
        prefill_token=per_token * _TOKEN_FRACTION,
        prefill_overlap=base / 2 * async_scheduling,
        decode_launch=base * _DECODE_LAUNCH_FRACTION * async_scheduling,
        prefill_launch=min(launch, _MAX_LAUNCH_STEPS * base),
        eager_launch=min(launch, _MAX_LAUNCH_STEPS * base),
        frontend_overhead=timeline.frontend_overhead,
    )


def is_saturated(timeline: RequestTimeline) -> bool:
    return lower_quantile(batch_sizes(timeline), 1 - PEAK) > _SMALL_BATCH


def batch_sizes(timeline: RequestTimeline) -> Floats:
    """How many requests decoded beside each, half-way through its answer."""
    return concurrency_at(timeline.first, timeline.finish, (timeline.first + timeline.finish) / 2)
