"""Fits the cost model to whole requests.

Step by step the costs cannot be seen, and with two steps in flight they show in the wrong step.
So the trace is replayed, and the costs are moved until each request's modelled times match its own.
The loss is absolute, so an incident in a minority of requests does not bend the model.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from taillens_diagnosis.model.descent import descend, settle
from taillens_diagnosis.model.problem import Problem, Trial, first_guess
from taillens_diagnosis.model.rivals import RIVALS
from taillens_diagnosis.model.scene import Scene
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Times

_CLEARLY = 0.98  # a more elaborate engine must cut the loss to this share
_CLEARLY_CAPPED = 0.92  # a cap changes the budget too, and a longer search alone can gain 4%


def fit(scene: Scene, given: Collection[str]) -> Scene:
    """Fits the costs, and those settings that shape a step and are not among the `given`."""
    problem = Problem.of(scene)
    unknown = [] if scene.settings.static else [name for name in RIVALS if name not in given]
    starts = []
    for overlapped in (False,) if scene.settings.static else (False, True):
        trial = problem.trial(
            first_guess(problem.scene.trace, overlapped)._replace(door=scene.costs.door),
            scene.settings._replace(overlapped=overlapped),
        )
        starts.append(_search(problem, descend(problem, trial, 3), unknown[:1], given))
    best = starts[-1] if starts[-1].loss < starts[0].loss else starts[0]
    best = _search(problem, best, [*unknown[1:], *unknown[:1]], given)
    if "max_num_batched_tokens" in unknown and "graph_tokens" in unknown:
        best = _without_budget(problem, best)
    best = settle(problem, best)
    return replace(scene, costs=best.costs, settings=best.settings)


def refit(scene: Scene) -> Scene:
    problem = Problem.of(scene)
    best = descend(problem, problem.trial(scene.costs, scene.settings), 2)
    return replace(scene, costs=settle(problem, best).costs)


def fit_error(trace: Trace, times: Times) -> float:
    """The median error of a request's modelled time in the engine, as a share of that time."""
    observed, modelled = trace.finish - trace.admitted, times.finish - times.admitted
    return float(np.median((np.abs(modelled - observed) / np.maximum(observed, trace.step))[trace.timed]))


def _search(problem: Problem, best: Trial, names: list[str], given: Collection[str]) -> Trial:
    for name in names:
        rivals = [
            problem.trial(costs, settings)
            for costs, settings in RIVALS[name](problem.scene.trace, best.costs, best.settings)
            if settings != best.settings
            and all(getattr(settings, key) == getattr(best.settings, key) for key in given)
        ]
        rival = min(rivals, key=lambda trial: trial.loss, default=None)
        if (
            rival is not None
            and rival.loss < 1.1 * best.loss
            and not np.array_equal(rival.residuals, best.residuals)
        ):
            rival, best = descend(problem, rival, 2), descend(problem, best, 1)
            clearly = _CLEARLY_CAPPED if name == "long_prefill_token_threshold" else _CLEARLY
            best = rival if rival.loss < clearly * best.loss else best
    return best


def _without_budget(problem: Problem, best: Trial) -> Trial:
    """A second launch looks much like a slower one. A budget is reported, so it must be clearly better."""
    budget = best.settings.max_num_batched_tokens
    if (
        np.isinf(budget)
        or np.isfinite(min(best.settings.graph_tokens, best.settings.long_prefill_token_threshold))
        or budget >= problem.scene.trace.prompt.max()
    ):
        return best
    costs = best.costs._replace(eager_launch=best.costs.prefill_launch)
    rival = problem.trial(costs, best.settings._replace(max_num_batched_tokens=np.inf, graph_tokens=budget))
    rival = descend(problem, rival, 3) if rival.loss < 1.15 * best.loss else rival
    return best if best.loss < _CLEARLY * rival.loss else rival
