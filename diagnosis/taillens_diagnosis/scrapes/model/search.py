"""Finds the settings that scrapes do not state, and checks the fitted engine against them."""

from collections.abc import Mapping, Sequence

import numpy as np

from taillens_diagnosis.core.thresholds import KV_ROOMY
from taillens_diagnosis.fit.stated import with_values
from taillens_diagnosis.scrapes.history import GAUGES
from taillens_diagnosis.scrapes.model.fit import Fit, Problem
from taillens_diagnosis.simulator.engine import LIMITS, Settings
from taillens_diagnosis.simulator.workload import Workload

BUDGETS = (8192, 2048, 512)  # the first is the engines' default on a large GPU
_CAPS = np.array([1, 1.05, 1.1, 1.2, 1.35])  # times the most that a scrape saw running
_MISSING_QUEUE = -0.2  # the logarithm of the replay's mean TTFT over the real one, from which a cap is sought
_BETTER = 2  # in log likelihood, for other settings to be preferred
_BETTER_LIMIT = 6  # and for a limit, which can stand in for any wait that the model lacks
# The ratios by which a replay may miss the scrapes' figures, beyond chance, and still predict.
_MEANS = {"ttft": 1.3, "tpot": 1.15, "e2e": 1.15, "in_flight": 1.4}
_TAIL = 1.8  # a latency at the last edge of its histogram, beyond which lie few requests
_NOISE = 2  # standard deviations between draws, which count as chance


def search(problem: Problem, usual: Mapping[str, object], stated: Mapping[str, object]) -> list[Fit]:
    """Tries each setting in turn. The best fit is first, and then those that are nearly as good."""
    scrapes, draw = problem.scrapes, problem.draws[0]
    running, waiting, usage = map(scrapes.readings, GAUGES)
    most, longest = max(running.max(), 1), max(each.computed.max() for each in draw)
    fullest = (running == most) & (usage < KV_ROOMY)
    start = Settings(
        async_scheduling=True,
        max_num_seqs=most if (waiting[fullest] >= 1).sum() > 1 else np.inf,
        max_num_batched_tokens=BUDGETS[0] if longest > BUDGETS[0] else np.inf,
    )
    fits = [best := problem.fit(start := with_values(start, {**usual, **stated}), draw)]
    # Scrapes can miss every moment of a queue, but the sum of its histogram does not.
    missed = dict(zip(problem.means, problem.errors(best, draw), strict=False))
    unseen = "unqueued" in missed and missed["ttft"] - missed["unqueued"] < _MISSING_QUEUE and fullest.any()
    caps = np.unique(np.ceil(most * _CAPS)).tolist() if unseen and np.isinf(start.max_num_seqs) else []
    others: dict[str, Sequence[object]] = {
        "max_num_batched_tokens": [each for each in BUDGETS[1:] if longest > 2 * each],
        "max_num_seqs": caps,
        "experts_half_read_at": (11, 22, 5),
        "async_scheduling": (False,),
        "scheduler": ("mixed_chunks",) if start.scheduler == "prefill_first" else (),
    }
    for name in (each for each in others if each not in stated):
        for value in others[name]:
            fits.append(fit := problem.fit(with_values(best.settings, {name: value}), draw))
            margin = _BETTER_LIMIT if name in LIMITS else _BETTER
            if problem.histograms and fit.loss < best.loss - margin:  # step times alone cannot tell
                best = fit
    return [best, *(each for each in fits if each is not best and each.loss < best.loss + _BETTER)]


def worst_miss(problem: Problem, fit: Fit, draw: Sequence[Workload]) -> str | None:
    """In words, if the replay is further from a figure of the scrapes than a prediction can bear."""
    limits = {kind: (f"mean {kind.upper()}", _MEANS.get(kind, np.inf)) for kind in problem.means}
    limits["in_flight"] = "number of requests in flight", _MEANS["in_flight"]
    figures = list(limits.values())
    for kind, (edges_ms, _) in problem.edges.items():
        # Behind a cap, priorities decide who waits longest.
        judged = kind != "ttft" or np.isinf(fit.settings.max_num_seqs)
        figures += [
            (f"{kind.upper()} tail", _TAIL if judged and e == edges_ms[-1] else np.inf) for e in edges_ms
        ]
    errors = problem.errors(fit, draw)
    beyond = np.abs(errors) - _NOISE * problem.noise(fit) - np.log([limit for _, limit in figures])
    worst = int(np.argmax(beyond))
    return f"its {figures[worst][0]} is {np.expm1(errors[worst]):+.0%} off" if beyond[worst] > 0 else None
