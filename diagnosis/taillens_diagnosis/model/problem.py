"""What a fit minimises, and where it starts."""

import math
from dataclasses import dataclass

import numpy as np

from taillens_diagnosis.arrays import Floats, Ints, lower_quantile
from taillens_diagnosis.intervals import level
from taillens_diagnosis.model.sampling import sample
from taillens_diagnosis.model.scene import Scene
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Costs, Settings, Times

_DECODE_WEIGHT = 4.0  # a decode averages many steps, so it is the steadiest witness
_GRID = 2**13
_EXACT = 5e-4  # a smaller loss is rounding, which must not choose among equal models
_NARROWEST = 500  # tokens: in no transformer does attention cost as much as the rest at a shorter context


@dataclass(frozen=True)
class Trial:
    costs: Costs
    settings: Settings
    residuals: Floats
    loss: float


@dataclass(frozen=True)
class Problem:
    scene: Scene
    scored: Ints
    observed: Floats
    scale: Floats  # for each cost, a value that would just matter in this trace

    @classmethod
    def of(cls, whole: Scene) -> "Problem":
        rows, flags = sample(whole.trace)
        scene, scored = whole.take(rows), np.flatnonzero(flags)
        trace = scene.trace
        observed = _log_times(scene, scene.observed, scored)
        step, tokens = trace.step, trace.prompt - trace.cached
        per_token = max(first_guess(trace).prefill_token, step / tokens.max() / 10)
        per_sequence = step / max(lower_quantile(_together(trace), 0.9), 1) / 2
        scale = Costs(
            step=step / 10,
            sequence=per_sequence,
            context_token=per_sequence / float((trace.prompt + trace.output / 2).mean()),
            prefill_token=per_token / 4,
            attention=per_token / float(trace.prompt.max()),
            decode_launch=step,
            prefill_launch=step,
            eager_launch=2 * step,
            door=step,
        )
        return cls(scene, scored, observed, np.array(scale))

    def trial(self, costs: Costs, settings: Settings) -> Trial:
        costs = Costs(*map(_rounded, costs))._replace(door=costs.door)
        # Small prefills wait for their launch, so a trace cannot show what they hide. Half is assumed.
        hidden = costs.step / 2 * settings.overlapped
        attention = min(costs.attention, costs.prefill_token / _NARROWEST)
        costs = costs._replace(
            decode_launch=min(costs.decode_launch, costs.step), hidden=hidden, attention=attention
        )
        times = self.scene.retrace_with(costs, settings)
        residuals = _log_times(self.scene, times, self.scored)
        residuals -= self.observed
        return Trial(costs, settings, residuals, max(float(np.abs(residuals).sum()) / len(residuals), _EXACT))


def _rounded(cost: float) -> float:
    """Processors differ in the last bit of a sum, and a search would grow that into another model."""
    fraction, exponent = math.frexp(cost)
    return math.ldexp(round(fraction * _GRID) / _GRID, exponent)


def _log_times(scene: Scene, times: Times, scored: Ints) -> Floats:
    """Each request's TTFT, queue, prefill and decode. Logs make errors relative."""
    queued, admitted, first, finish = (each[scored] for each in times[:4])
    logs = np.concatenate([first - scene.start[scored], admitted - queued, first - admitted, finish - first])
    np.log(np.maximum(logs, 0) + scene.trace.step, out=logs)
    logs[3 * len(scored) :] *= _DECODE_WEIGHT
    return logs


def first_guess(trace: Trace, overlapped: bool = False) -> Costs:
    step = trace.step
    prefill, tokens = trace.first - trace.admitted, trace.prompt - trace.cached
    # Prompts whose first tokens came out together were computed in that same time.
    tokens = level(trace.first - step / 4, trace.first + step / 4, trace.first, tokens)
    longer = tokens >= lower_quantile(tokens, 0.9)
    per_token = lower_quantile(np.maximum(prefill - step, prefill / 4)[longer] / tokens[longer], 0.25) * 0.7
    quick = min(lower_quantile(prefill, 0.25), 2 * lower_quantile(prefill, 0.03))
    launch = min(max(quick - step, 0.0), 4 * step) * (1 if overlapped else 0.2)
    # A run that is saturated throughout shows a step without its batch only as it starts and drains.
    lasting = trace.timed & (trace.output > 4)
    bare = np.sort(((trace.finish - trace.first) / np.maximum(trace.output - 1, 1))[lasting])[:3]
    alone = float(np.clip(0.8 * bare[-1], 0.2 * step, 0.8 * step)) if len(bare) else 0.8 * step
    sequence = (0.8 * step - alone) / max(float(np.median(_together(trace))), 1)
    launch = min(launch, 4 * alone)
    return Costs(alone, sequence, 0.0, per_token, 0.0, alone * 0.6 * overlapped, launch, 0.0, trace.door)


def _together(trace: Trace) -> Floats:
    """How many requests decoded beside each, half-way through its answer."""
    return level(trace.first, trace.finish, (trace.first + trace.finish) / 2)
