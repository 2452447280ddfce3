"""Other engines that fit a trace about as well. A small fit error does not pin every cost down.

A profile of the loss: one cost is moved and held there, and the others are fitted again.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from taillens_diagnosis.fit.candidates import CANDIDATES
from taillens_diagnosis.fit.descent import FULL_ROUNDS, descend
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.problem import SEARCH_GAIN, Problem, Trial, first_guess
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import Engine, Settings

_MOVES = {"step": (0.6, 1.6), "prefill_token": (0.5, 2.0)}  # each is repeated while the fit stays as good
_MOST_REPEATS = 4


def alternatives(fitted: FittedReplay) -> list[Engine]:
    """The first is `fitted` itself, after the same search as the others."""
    problem = Problem.of(fitted)
    best = descend(problem, problem.trial(fitted.costs, fitted.settings), 1)
    found = [best]
    for name, factors in _MOVES.items():
        for factor in factors:
            found += _furthest(replace(problem, held=(name,)), best, name, factor)
    if not fitted.settings.static:
        found += (
            descend(problem, problem.trial(*start), FULL_ROUNDS) for start in _other_shapes(problem, best)
        )
    return [
        replace(fitted, costs=each.costs, settings=each.settings)
        for each in found
        if SEARCH_GAIN * each.loss <= best.loss
    ]


def _furthest(problem: Problem, best: Trial, name: str, factor: float) -> list[Trial]:
    found = [best]
    for _ in range(_MOST_REPEATS):
        costs = found[-1].costs
        moved = costs._replace(**{name: getattr(costs, name) * factor})
        # A dearer token changes nothing while the step hides it.
        moved = moved._replace(prefill_overlap=moved.prefill_overlap * max(factor, 1))
        trial = descend(problem, problem.trial(moved, best.settings), 2)
        if SEARCH_GAIN * trial.loss > best.loss:
            break
        found.append(trial)
    return found[1:][-1:]


def _other_shapes(problem: Problem, best: Trial) -> Iterator[tuple[Costs, Settings]]:
    timeline, costs, settings = problem.fitted.timeline, best.costs, best.settings
    other = not settings.async_scheduling
    launches = first_guess(timeline, other)
    yield (
        costs._replace(
            decode_launch=launches.decode_launch, prefill_launch=launches.prefill_launch, eager_launch=0.0
        ),
        settings._replace(async_scheduling=other),
    )
    if np.isinf(settings.experts_half_read_at):
        # Large batches read nearly all the experts, which then pass for part of the base step.
        for bent, half_read in CANDIDATES["experts_half_read_at"](timeline, costs, settings):
            yield bent._replace(step=costs.step / 2, experts=bent.experts + costs.step / 2), half_read
