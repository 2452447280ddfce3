"""Minimises the loss over the costs: Gauss-Newton steps first, then local regression."""

from functools import lru_cache

import numpy as np
from scipy.optimize import nnls

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.fit.problem import AS_WELL, Problem, Trial
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import Settings

FULL_ROUNDS = 3  # Gauss-Newton steps from a fresh start; each costs two replays per free cost
_DELTA = 0.2  # of a cost, for finite differences: at finer scales a replay is mostly noise
_STEP_SIZES = (0.5, 1, 2, 4)  # for the line search, in Gauss-Newton steps
_DESIGN_POINTS = 24  # replays per regression: a pair for each free cost, and some spare to average noise
_TRUST_RADII = (0.05, 0.05, 0.04, 0.03)  # how far each round's points move a request's times, as a fraction
_FIRST_RADIUS = 0.25  # of the points that a plane is fitted to, in deltas
_MAX_RADIUS = 2.0  # further out, the loss is not a plane
_MAX_MOVE = 3.0  # standard deviations of the points, which bounds extrapolation
_IRLS_ROUNDS = 6
_MIN_RESIDUAL = 0.01  # keeps an exact match from taking all the weight
_RIDGE = 1e-2  # keeps a cost that the trace does not show where it is


def descend(problem: Problem, best: Trial, rounds: int) -> Trial:
    """Gauss-Newton steps on the absolute loss, with no cost below zero."""
    settings, free = best.settings, _free(problem, best.settings)
    for _ in range(rounds):
        costs = np.array(best.costs)
        deltas = _DELTA * (costs + problem.scale)
        slopes = []
        for k in free:
            low, high = costs.copy(), costs.copy()
            low[k] = max(costs[k] - deltas[k], 0)
            high[k] = low[k] + 2 * deltas[k]
            above, below = (problem.trial(Costs(*each), settings).residuals for each in (high, low))
            slopes.append((above - below) / 2)
        move = np.zeros(len(costs))
        move[free] = deltas[free] * _least_absolute(
            np.array(slopes), best.residuals, costs[free] / deltas[free]
        )
        tried = (problem.trial(Costs(*np.maximum(costs + size * move, 0)), settings) for size in _STEP_SIZES)
        nearest = min(tried, key=lambda trial: trial.loss)
        if nearest.loss >= best.loss:
            break
        best = nearest
    return best


def refine(problem: Problem, start: Trial) -> Trial:
    """Local regression: fits a plane to nearby replays, since single ones are noisy, and descends on it.

    Any change moves arrivals into other steps, and some costs are nearly collinear. So each round's
    points are spread further along the directions in which the last round's slopes were smallest.
    """
    free, centre = _free(problem, start.settings), start
    deltas = _DELTA * (np.array(start.costs) + problem.scale)[free]
    _, slopes = _fit_plane(problem, centre, deltas, _design(len(free), 0) * _FIRST_RADIUS)
    for number, radius in enumerate(_TRUST_RADII, 1):
        sizes, axes = np.linalg.eigh(slopes @ slopes.T / slopes.shape[1])
        # Symmetric, because the signs of the axes differ from one processor to the next.
        shape = axes * np.minimum(radius / np.sqrt(np.maximum(sizes, 1e-12)), _MAX_RADIUS) @ axes.T
        residuals, slopes = _fit_plane(problem, centre, deltas, _design(len(free), number) @ shape)
        costs = np.array(centre.costs)
        move = _least_absolute(slopes, residuals, costs[free] / deltas)
        costs[free] += deltas * move / max(float(np.linalg.norm(np.linalg.solve(shape, move))) / _MAX_MOVE, 1)
        centre = problem.trial(Costs(*np.maximum(costs, 0)), start.settings)
    return centre if centre.loss < AS_WELL * start.loss else descend(problem, start, FULL_ROUNDS)


def _free(problem: Problem, settings: Settings) -> list[int]:
    """The indices of the costs that a fit may move."""
    fixed = {
        **dict.fromkeys(("decode_launch", "launch_sequence"), not settings.async_scheduling),
        "eager_launch": np.isinf(settings.max_cudagraph_capture_size),
        **dict.fromkeys(("sequence", "context_token"), not problem.fitted.timeline.decode_steps.any()),
        "experts": np.isinf(settings.experts_half_read_at),
        "frontend_overhead": not problem.fitted.timeline.at_client,
        "prefill_overlap": settings.static,
    }
    return [k for k, name in enumerate(Costs._fields) if not fixed.get(name) and name not in problem.held]


@lru_cache
def _design(dimensions: int, seed: int) -> Floats:
    """Points in opposite pairs, with a variance of 1 in every direction."""
    half = np.linalg.qr(np.random.default_rng(seed).normal(size=(_DESIGN_POINTS // 2, dimensions)))[0]
    return np.asarray(np.r_[half, -half] * np.sqrt(_DESIGN_POINTS // 2))


def _fit_plane(problem: Problem, centre: Trial, deltas: Floats, points: Floats) -> tuple[Floats, Floats]:
    """The residuals at the centre, and their slopes per delta, by least squares."""
    free, costs = _free(problem, centre.settings), np.array(centre.costs)
    tried = np.tile(costs, (len(points), 1))
    tried[:, free] = np.maximum(costs[free] + points * deltas, 0)
    trials = [problem.trial(Costs(*each), centre.settings) for each in tried]
    design = np.c_[
        np.ones(len(trials)), (np.array([each.costs for each in trials]) - costs)[:, free] / deltas
    ]
    normal = design.T @ design + 1e-6 * np.eye(len(free) + 1)
    plane = np.linalg.solve(normal, design.T) @ np.array([each.residuals for each in trials])
    return plane[0], plane[1:]


def _least_absolute(slopes: Floats, residuals: Floats, room: Floats) -> Floats:
    """Minimises `|residuals + move @ slopes|` for `move >= -room`: iteratively reweighted least squares."""
    move = np.zeros(len(room))
    for _ in range(_IRLS_ROUNDS):
        weighted = slopes / np.maximum(np.abs(residuals + move @ slopes), _MIN_RESIDUAL)
        normal = weighted @ slopes.T + _RIDGE * np.eye(len(room))
        factor = np.linalg.cholesky(normal)  # a square system, with the same solution as all the residuals
        move = nnls(factor.T, np.linalg.solve(factor, normal @ room - weighted @ residuals))[0] - room
    return move
