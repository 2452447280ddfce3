"""Moves the costs towards the least loss."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from taillens_diagnosis.arrays import Floats
from taillens_diagnosis.model.problem import Problem, Trial, together
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Costs

_PROBE = 0.2  # of a cost, for slopes: a replay is rough at finer scales
_SCAN, _SURELY = 9, 0.995


def descend(problem: Problem, best: Trial, rounds: int) -> Trial:
    """Gauss-Newton steps on the absolute loss, with no cost below zero."""
    settings = best.settings
    idle = {
        "decode_launch": not settings.overlapped,
        "eager_launch": np.isinf(settings.graph_tokens),
        "door": True,
        "hidden": True,
    }
    free = [k for k, name in enumerate(Costs._fields) if not idle.get(name)]
    for _ in range(rounds):
        costs = np.array(best.costs)
        probes = _PROBE * (costs + problem.scale)
        slopes = []
        for k in free:
            low, high = costs.copy(), costs.copy()
            low[k] = max(costs[k] - probes[k], 0)
            high[k] = low[k] + 2 * probes[k]
            slopes.append(
                (
                    problem.trial(Costs(*high), settings).residuals
                    - problem.trial(Costs(*low), settings).residuals
                )
                / 2
            )
        move = np.zeros(len(costs))
        move[free] = probes[free] * _least_absolute(
            np.array(slopes), best.residuals, costs[free] / probes[free]
        )
        tried = (
            problem.trial(Costs(*np.maximum(costs + reach * move, 0)), settings) for reach in (0.5, 1, 2, 4)
        )
        nearest = min(tried, key=lambda trial: trial.loss)
        if nearest.loss >= best.loss:
            break
        best = nearest
    return best


def _least_absolute(slopes: Floats, residuals: Floats, room: Floats) -> Floats:
    """The move, no lower than `-room`, that minimises `|residuals + move @ slopes|`, by reweighting."""
    move = np.zeros(len(room))
    for _ in range(6):
        weighted = slopes / np.maximum(np.abs(residuals + move @ slopes), 0.01)
        normal = weighted @ slopes.T + 1e-2 * np.eye(len(room))
        root = np.linalg.cholesky(normal)
        move = nnls(root.T, np.linalg.solve(root, normal @ room - weighted @ residuals))[0] - room
    return move


class _Valley(NamedTuple):
    more: str
    less: str
    worth: float  # how much of `less` stands in for one of `more`
    share: float  # of `less`, that may go

    def along(self, costs: Costs, by: float) -> Costs:
        values = {
            self.more: getattr(costs, self.more) + by,
            self.less: getattr(costs, self.less) - by * self.worth,
        }
        return costs._replace(**{name: max(value, 0.0) for name, value in values.items()})


def follow_valleys(problem: Problem, best: Trial) -> Trial:
    """Some costs can nearly stand in for each other.

    Along those valleys the slope is lost in the roughness of a replay, so each is scanned from end to end.
    """
    for valley in _valleys(problem.scene.trace, best.settings.overlapped):
        costs = best.costs
        lowest, highest = (
            -getattr(costs, valley.more),
            getattr(costs, valley.less) * valley.share / valley.worth,
        )
        if valley.more == "decode_launch":
            highest = min(highest, costs.step + lowest)
        if highest <= lowest:
            continue
        moves = np.linspace(lowest, highest, _SCAN)
        trials = [problem.trial(valley.along(costs, by), best.settings) for by in moves]
        losses = np.pad([trial.loss for trial in trials], 1, mode="edge")
        smooth = np.convolve(losses, [0.25, 0.5, 0.25], mode="valid")
        if smooth.min() < _SURELY * np.interp(0, moves, smooth):
            best = trials[int(smooth.argmin())]
    return best


def _valleys(trace: Trace, overlapped: bool) -> list[_Valley]:
    tokens, batch = trace.prompt - trace.cached, max(float(np.median(together(trace))), 1)
    before = float(np.average(trace.cached + tokens / 2, weights=tokens**2))
    return [
        _Valley("attention", "prefill_token", before, 0.5),
        _Valley("sequence", "step", batch, 0.85),
        _Valley("context_token", "sequence", float((trace.prompt + trace.output / 2).mean()), 1.0),
        _Valley("sequence", "step", batch, 0.12),
        _Valley("decode_launch", "prefill_launch", 1.0, 0.4)
        if overlapped
        else _Valley("prefill_token", "prefill_launch", float(np.median(tokens)), 1.0),
    ]
