"""Fits the cost model to whole requests.

Step by step the costs cannot be seen, and with two steps in flight they show in the wrong step.
So the trace is replayed, and the costs are moved until each request's modelled times match its own.
The loss is absolute, so an incident in a minority of requests does not bend the model.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from taillens_diagnosis.arrays import Floats, Mask, lower_quantile
from taillens_diagnosis.intervals import level
from taillens_diagnosis.model.rivals import RIVALS
from taillens_diagnosis.model.sampling import sample
from taillens_diagnosis.model.scene import Scene
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Costs, Settings, Times

_DECODE_WEIGHT = 4.0  # a decode averages many steps, so it is the steadiest witness
_PROBE = 0.2  # of a cost, for slopes: a replay is rough at finer scales
_NARROWEST = 500  # tokens: in no transformer does attention cost as much as the rest at a shorter context
_SCAN, _SURELY = 9, 0.995
_CLEARLY = 0.98  # a more elaborate engine must cut the loss to this share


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


def fit(scene: Scene, given: Collection[str]) -> Scene:
    """Fits the costs, and those settings that shape a step and are not among the `given`."""
    problem = _Problem.of(scene)
    unknown = [] if scene.settings.static else [name for name in RIVALS if name not in given]
    starts = []
    for overlapped in (False,) if scene.settings.static else (False, True):
        trial = problem.trial(
            first_guess(problem.scene.trace, overlapped)._replace(door=scene.costs.door),
            scene.settings._replace(overlapped=overlapped),
        )
        starts.append(_search(problem, _descend(problem, trial, 3), unknown[:1], given))
    best = starts[-1] if starts[-1].loss < starts[0].loss else starts[0]
    best = _search(problem, _follow_valleys(problem, best), [*unknown[1:], *unknown[:1]], given)
    for _ in range(2):
        best = _descend(problem, _follow_valleys(problem, best), 3)
    if "max_num_batched_tokens" in unknown and "graph_tokens" in unknown:
        best = _without_budget(problem, best)
    return replace(scene, costs=best.costs, settings=best.settings)


def refit(scene: Scene) -> Scene:
    problem = _Problem.of(scene)
    best = _descend(problem, problem.trial(scene.costs, scene.settings), 3)
    return replace(scene, costs=_descend(problem, _follow_valleys(problem, best), 2).costs)


def fit_error(trace: Trace, times: Times) -> float:
    """The median error of a request's modelled time in the engine, as a share of that time."""
    observed, modelled = trace.finish - trace.admitted, times.finish - times.admitted
    return float(np.median((np.abs(modelled - observed) / np.maximum(observed, trace.step))[trace.timed]))


@dataclass(frozen=True)
class _Trial:
    costs: Costs
    settings: Settings
    residuals: Floats
    loss: float


@dataclass(frozen=True)
class _Problem:
    scene: Scene
    scored: Mask
    observed: Floats
    scale: Floats  # for each cost, a value that would just matter in this trace

    @classmethod
    def of(cls, whole: Scene) -> "_Problem":
        rows, scored = sample(whole.trace)
        scene = whole.take(rows)
        trace = scene.trace
        finish = trace.end if scene.settings.held else trace.finish
        observed = _log_times(scene, Times(trace.queued, trace.admitted, trace.first, finish, finish), scored)
        step, tokens = trace.step, trace.prompt - trace.cached
        per_token = max(first_guess(trace).prefill_token, step / tokens.max() / 10)
        together = _together(trace)
        per_sequence = step / max(lower_quantile(together, 0.9), 1) / 2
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

    def trial(self, costs: Costs, settings: Settings) -> _Trial:
        # Small prefills wait for their launch, so a trace cannot show what they hide. Half is assumed.
        hidden = costs.step / 2 * settings.overlapped
        attention = min(costs.attention, costs.prefill_token / _NARROWEST)
        costs = costs._replace(
            decode_launch=min(costs.decode_launch, costs.step), hidden=hidden, attention=attention
        )
        times = replace(self.scene, costs=costs, settings=settings).retrace()
        residuals = _log_times(self.scene, times, self.scored) - self.observed
        return _Trial(costs, settings, residuals, float(np.abs(residuals).mean()))


def _log_times(scene: Scene, times: Times, scored: Mask) -> Floats:
    """Each request's TTFT, queue, prefill and decode. Logs make errors relative."""
    trace = scene.trace
    start = np.where(scene.pinned, trace.admitted, trace.arrival + scene.lag)
    lengths = np.stack(
        [
            times.first - start,
            times.admitted - times.queued,
            times.first - times.admitted,
            times.finish - times.first,
        ]
    )
    logs = np.log(np.maximum(lengths[:, scored], 0) + trace.step)
    logs[-1] *= _DECODE_WEIGHT
    return logs.ravel()


def _search(problem: _Problem, best: _Trial, names: list[str], given: Collection[str]) -> _Trial:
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
            rival, best = _descend(problem, rival, 2), _descend(problem, best, 1)
            best = rival if rival.loss < _CLEARLY * best.loss else best
    return best


def _without_budget(problem: _Problem, best: _Trial) -> _Trial:
    """A second launch looks much like a slower one. A budget is reported, so it must be clearly better."""
    budget = best.settings.max_num_batched_tokens
    if (
        np.isinf(budget)
        or np.isfinite(best.settings.graph_tokens)
        or budget >= problem.scene.trace.prompt.max()
    ):
        return best
    costs = best.costs._replace(eager_launch=best.costs.prefill_launch)
    rival = problem.trial(costs, best.settings._replace(max_num_batched_tokens=np.inf, graph_tokens=budget))
    rival = _descend(problem, rival, 3) if rival.loss < 1.15 * best.loss else rival
    return best if best.loss < _CLEARLY * rival.loss else rival


def _follow_valleys(problem: _Problem, best: _Trial) -> _Trial:
    """Some costs can nearly stand in for each other. Along those valleys the slope is lost in the roughness
    of a replay, so each is scanned from end to end."""
    trace = problem.scene.trace
    tokens = trace.prompt - trace.cached
    together = _together(trace)
    valleys = [  # one more of the first is worth so many of the second, of which this share may go
        ("attention", "prefill_token", np.average(trace.cached + tokens / 2, weights=tokens**2), 0.5),
        ("sequence", "step", max(np.median(together), 1), 0.85),
        ("context_token", "sequence", (trace.prompt + trace.output / 2).mean(), 1.0),
        ("sequence", "step", max(np.median(together), 1), 0.12),
        ("decode_launch", "prefill_launch", 1.0, 0.4)
        if best.settings.overlapped
        else ("prefill_token", "prefill_launch", np.median(tokens), 1.0),
    ]
    for more, less, worth, share in valleys:
        first, second = getattr(best.costs, more), getattr(best.costs, less)
        highest = min(second * share / worth, best.costs.step - first if more == "decode_launch" else np.inf)
        if first + highest <= 0:
            continue
        moves = np.linspace(-first, highest, _SCAN)

        def moved(
            by: float, at: _Trial = best, names: tuple[str, str] = (more, less), rate: float = worth
        ) -> _Trial:
            values = np.maximum(
                [getattr(at.costs, names[0]) + by, getattr(at.costs, names[1]) - by * rate], 0
            )
            return problem.trial(at.costs._replace(**dict(zip(names, values, strict=True))), at.settings)

        trials = [moved(by) for by in moves]
        losses = np.pad([trial.loss for trial in trials], 1, mode="edge")
        smooth = np.convolve(losses, [0.25, 0.5, 0.25], mode="valid")
        if smooth.min() < _SURELY * np.interp(0, moves, smooth):
            best = trials[int(smooth.argmin())]
    return best


def _descend(problem: _Problem, best: _Trial, rounds: int) -> _Trial:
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
