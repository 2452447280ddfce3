"""Fits the cost model to whole requests.

Step by step the costs cannot be seen, and with two steps in flight they show in the wrong step.
So the trace is replayed, and the costs are moved until each request's modelled times match its own.
The loss is absolute, so an incident in a minority of requests does not bias the model.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.thresholds import SAME
from taillens_diagnosis.fit.candidates import CANDIDATES
from taillens_diagnosis.fit.descent import FULL_ROUNDS, descend, refine
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.problem import AS_WELL, MIN_LAUNCHES, Problem, Trial, first_guess
from taillens_diagnosis.fit.sampling import WHOLE
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import Settings
from taillens_diagnosis.simulator.workload import Times

_NEW_COSTS = ("scheduler", "experts_half_read_at")  # with these, the old costs say little of the loss
_MIN_EAGER_JUMP = 0.5  # of a launch: how much slower the prompts above a capture size must be
_WARM_ROUNDS = 2  # Gauss-Newton steps from costs that are fitted already
_UNCHANGED = 1.25  # times a start's own loss, with no descent: a simulated fleet's healthy shards reach 1.22
_LONGER_PROMPT = 2  # times the longest that a fit saw: beyond it, attention or a budget may show
_LIMITS = (
    "long_prefill_token_threshold",
    "max_num_batched_tokens",
    "max_cudagraph_capture_size",
    "shared_prefix_tokens",
)


class Start(NamedTuple):
    """An engine that was fitted to other requests: this replica's earlier ones, or a peer's."""

    costs_ms: Costs
    settings: Settings
    loss: float  # on those requests
    longest_prompt: float = 0.0  # that it computed; it says nothing of much longer ones


def fit(fitted: FittedReplay, starts: Sequence[Start] = ()) -> FittedReplay:
    """Fits the costs, and those settings that shape a step and are not stated."""
    problem = Problem.of(fitted)
    unknown = [] if fitted.settings.static else [name for name in CANDIDATES if name not in fitted.stated]
    if len(fitted.timeline) > WHOLE and (same := _unchanged(problem, starts, unknown)):
        return replace(fitted, costs=same.costs, settings=same.settings, loss=same.loss)
    best = _from_starts(problem, starts, unknown) or _from_a_guess(problem, unknown)
    loss, best = best.loss, _with_rare_eager_steps(problem, refine(problem, best), unknown)
    return replace(fitted, costs=best.costs, settings=best.settings, loss=loss)


def refit(fitted: FittedReplay, rounds: int = _WARM_ROUNDS) -> FittedReplay:
    problem = Problem.of(fitted)
    best = descend(problem, problem.trial(fitted.costs, fitted.settings), rounds)
    return replace(fitted, costs=refine(problem, best).costs)


def fit_error(timeline: RequestTimeline, times: Times) -> float:
    """The median error of a request's modelled time in the engine, as a share of that time."""
    observed, modelled = timeline.finish - timeline.admitted, times.finish - times.admitted
    errors = np.abs(modelled - observed) / np.maximum(observed, timeline.step)
    return float(np.median(errors[timeline.timed]))


def _from_a_guess(problem: Problem, unknown: list[str]) -> Trial:
    fitted, starts = problem.fitted, []
    known = fitted.settings.static or "async_scheduling" in fitted.stated
    for async_scheduling in (fitted.settings.async_scheduling,) if known else (False, True):
        guess = first_guess(fitted.timeline, async_scheduling)
        guess = guess._replace(frontend_overhead=fitted.costs.frontend_overhead)
        trial = problem.trial(guess, fitted.settings._replace(async_scheduling=async_scheduling))
        starts.append(_search(problem, descend(problem, trial, FULL_ROUNDS), unknown[:2]))
    # GPU engines overlap their steps by default, and a light load hardly shows whether they do.
    plain, overlapped = starts[0], starts[-1]
    best = plain if plain.beats(overlapped) else overlapped
    if overlapped.settings.scheduler not in (fitted.settings.scheduler, plain.settings.scheduler):
        best = min(starts, key=lambda trial: trial.loss)  # each is unusual in one way, so neither wins a tie
    return _search(problem, best, [*unknown[2:], *unknown[:1]])


def _unchanged(problem: Problem, starts: Sequence[Start], unknown: list[str]) -> Trial | None:
    """A start that one replay shows to fit these requests as well as it did its own. It needs no search."""
    longest = problem.fitted.timeline.computed.max()
    for start in starts if not problem.fitted.settings.static else ():
        if not start.settings.static and longest <= _LONGER_PROMPT * start.longest_prompt:
            trial = _borrowed(problem, start, unknown)
            if trial.loss <= _UNCHANGED * start.loss:
                return trial
    return None


def _from_starts(problem: Problem, starts: Sequence[Start], unknown: list[str]) -> Trial | None:
    """None unless it fits these requests as well as it did its own, and no other setting fits them better.

    A replica that is set up unlike its peers is a fault to find, so any doubt means a search from nothing.
    """
    tried = [(_borrowed(problem, each, unknown), each.loss) for each in starts if not each.settings.static]
    if not tried or problem.fitted.settings.static:
        return None
    best, usual_loss = min(tried, key=lambda each: each[0].loss)
    best = descend(problem, best, _WARM_ROUNDS)
    if best.loss > AS_WELL * usual_loss:
        return None
    for name in _LIMITS:
        if name in unknown:
            # What the other requests showed is reported of these only if they show it too.
            default = {name: getattr(problem.fitted.settings, name)}
            without = problem.trial(best.costs, best.settings._replace(**default))
            best = best if best.beats(without) else without
    others = (_best_candidate(problem, best, name) for name in unknown)
    return None if any(each and each.beats(best) for each in others) else best


def _borrowed(problem: Problem, start: Start, unknown: list[str]) -> Trial:
    fitted = problem.fitted
    names = {*unknown, "async_scheduling", "chunked_prefill"} - fitted.stated
    if fitted.timeline.cached.any():
        names.discard("shared_prefix_tokens")
    settings = fitted.settings._replace(**{name: getattr(start.settings, name) for name in names})
    costs = start.costs_ms.scaled(1 / fitted.timeline.clock.unit_ms)
    return problem.trial(costs._replace(frontend_overhead=fitted.costs.frontend_overhead), settings)


def _best_candidate(problem: Problem, best: Trial, name: str) -> Trial | None:
    candidates = (
        problem.trial(costs, settings)
        for costs, settings in CANDIDATES[name](problem.fitted.timeline, best.costs, best.settings)
        if settings != best.settings
        and all(getattr(settings, key) == getattr(best.settings, key) for key in problem.fitted.stated)
    )
    return min(candidates, key=lambda trial: trial.loss, default=None)


def _search(problem: Problem, best: Trial, names: list[str]) -> Trial:
    for name in names:
        candidate = _best_candidate(problem, best, name)
        if candidate is None or np.array_equal(candidate.residuals, best.residuals):
            continue
        if candidate.loss < SAME * best.loss or name in _NEW_COSTS:  # else it is not worth a descent
            candidate, best = descend(problem, candidate, _WARM_ROUNDS), descend(problem, best, 1)
            best = candidate if candidate.beats(best) else best
    return best


def _with_rare_eager_steps(problem: Problem, best: Trial, unknown: list[str]) -> Trial:
    """A few prompts too long for a CUDA graph barely move the loss, yet they are the tail of the TTFT.

    So a capture size is also taken if the prompts over it are late by a launch, and those under it are not.
    """
    if "max_cudagraph_capture_size" not in unknown or np.isfinite(best.settings.max_cudagraph_capture_size):
        return best
    fitted = replace(problem.fitted, costs=best.costs, settings=best.settings)
    timeline, times = fitted.timeline, fitted.times
    late = timeline.first - times.first
    late = (late if timeline.at_client else late - timeline.admitted + times.admitted)[problem.scored]
    tokens = timeline.computed[problem.scored]
    for _, settings in CANDIDATES["max_cudagraph_capture_size"](timeline, best.costs, best.settings):
        size = settings.max_cudagraph_capture_size
        over, under = (
            late[(tokens > size) & (tokens <= 2 * size)],
            late[(tokens <= size) & (tokens > size / 2)],
        )
        if min(len(over), len(under)) >= MIN_LAUNCHES:
            jump = float(np.median(over) - np.median(under))
            if jump > _MIN_EAGER_JUMP * max(best.costs.prefill_launch, timeline.step):
                return descend(problem, problem.trial(best.costs._replace(eager_launch=jump), settings), 1)
    return best
