"""Resampling by circular shift: in a rerun, recurring slow intervals would hit other requests."""

from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.arrays import true_ranges
from taillens_diagnosis.core.thresholds import MIN_REPEATS
from taillens_diagnosis.simulator.engine import SlowdownProfile
from taillens_diagnosis.whatif.perturbations import Perturbation
from taillens_diagnosis.whatif.replay_case import ReplayCase
from taillens_diagnosis.whatif.scenario import Scenario
from taillens_diagnosis.whatif.stats import KEYS, P99, Runs

_SHIFTS = 8  # enough for a spread


def slow_intervals(scenario: Scenario) -> int:
    """On the engine that has most, or 0 for so few that they are incidents, which stay where they were."""
    most = max(map(_intervals, scenario.cases))
    return most if most >= MIN_REPEATS else 0


def shifted_replays(scenario: Scenario) -> Runs:
    """Replays with the slow intervals where they were, and then elsewhere. None, if they are not frequent."""
    shares = np.arange(_SHIFTS if slow_intervals(scenario) else 0) / _SHIFTS
    shifted = (
        replace(scenario, cases=tuple(_rotate(case, share) for case in scenario.cases)) for share in shares
    )
    return Runs(scenario.requests, [each.run(Perturbation()) for each in shifted])


def spread_between_shifts(shifted: Runs) -> dict[str, float]:
    """For each metric, how far its P99 moves between the `shifted_replays`, as a share."""
    logs = {key: np.log(np.maximum(rows[:, P99], 1e-9)) for key in KEYS if len(rows := shifted.stats(key))}
    return {key: float(np.sqrt(np.mean((each[1:] - each[0]) ** 2))) for key, each in logs.items()}


def _intervals(case: ReplayCase) -> int:
    if not len(case.requests):
        return 0
    since, factor = case.engine.slowdown
    meets = (since[1:] > case.requests.arrival[0]) & (since[:-1] < case.requests.arrival[-1])
    return len(true_ranges(meets & (factor[:-1] > 1) & np.isfinite(factor[:-1]))[0])


def _rotate(case: ReplayCase, share: float) -> ReplayCase:
    """Later by this share of the run; what leaves at its end comes in at its start. Stalls stay."""
    if not share or _intervals(case) < MIN_REPEATS:
        return case
    since, factor = case.engine.slowdown
    start, length = case.requests.arrival[0], np.ptp(case.requests.arrival)
    inside = np.r_[start, since[(since > start) & (since < start + length)]]
    edges = np.unique(np.r_[since, start + (inside - start + share * length) % length])
    middles = np.r_[start, (edges[1:-2] + edges[2:-1]) / 2, edges[-2]]
    here = factor[np.searchsorted(since, edges[:-1], "right") - 1]
    there = factor[np.searchsorted(since, start + (middles - start - share * length) % length, "right") - 1]
    rotated = np.where(np.isinf(here), np.inf, np.where(np.isinf(there), 1.0, there))
    slowdown = SlowdownProfile(edges, np.r_[1.0, rotated[1:-1], 1.0, 1.0])
    return replace(case, engine=replace(case.engine, slowdown=slowdown))
