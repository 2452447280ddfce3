"""Routers: which of a fleet's replicas gets each request, and which router a trace shows.

Requests are in order of arrival, and replicas are counted from 0.
"""

import heapq

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.thresholds import MIN_FOR_PATTERN
from taillens_diagnosis.simulator.workload import Workload, last_turns

ROUTINGS = ROUND_ROBIN, LEAST_LOADED, SESSION = ("round_robin", "least_loaded", "session")
RANDOM = "random"  # any other router: each replica keeps its share of the requests

_CLEAR = 0.6  # a pattern names the router if it holds this often, where chance is 0 and always is 1


def route(routing: str, workload: Workload, durations: Floats, slowness: Floats) -> Ints:
    """`durations` are the requests' own, and `slowness` has a factor on them for each replica."""
    if routing == LEAST_LOADED:
        return _least_loaded(workload.entry, durations, slowness)
    return (_conversations(workload) if routing == SESSION else np.arange(len(workload))) % len(slowness)


def reassign(routing: str, workload: Workload, replica: Ints, kept: int, wanted: int) -> Ints:
    """Moves as few as consistent hashing would. `replica` is -1 where that replica is gone.

    The first `kept` replicas had requests before. Each of the others takes an even share from them.
    """
    unit = _conversations(workload) if routing == SESSION else np.arange(len(workload))
    draw, spare = np.random.default_rng(0).integers(0, wanted, (2, len(workload)))[:, unit]
    return np.where(draw >= kept, draw, np.where(replica < 0, spare, replica))


def infer_routing(workload: Workload, finish: Floats, replica: Ints) -> str:
    replicas, last = int(replica.max()) + 1, last_turns(workload.session)
    later = last >= 0
    if replicas == 1:
        return SESSION if later.sum() >= MIN_FOR_PATTERN else ROUND_ROBIN
    shares = np.bincount(replica) / len(replica)
    if later.sum() >= MIN_FOR_PATTERN and _clear((replica == replica[last])[later].mean(), (shares**2).sum()):
        return SESSION
    # In turns, a replica gets its next request after about one of each other's. Arrivals may swap places.
    gaps = np.concatenate([np.diff(np.flatnonzero(replica == k)) for k in range(replicas)])
    if len(gaps) and _clear(1 - np.mean((gaps - replicas) ** 2) / (replicas * (replicas - 1)), _CLEAR):
        return ROUND_ROBIN
    entry = workload.entry
    before = np.nextafter(entry, -np.inf)
    load = np.array(
        [concurrency_at(entry[replica == k], finish[replica == k], before) for k in range(replicas)]
    )
    least = load == load.min(axis=0)
    chosen = least[replica, np.arange(len(replica))].mean()
    return LEAST_LOADED if _clear(chosen, least.mean()) else RANDOM


def _clear(share: float, by_chance: float) -> bool:
    return bool(share > by_chance + _CLEAR * (1 - by_chance))


def _conversations(workload: Workload) -> Ints:
    """Numbered in order of their first turn. A request without a session is a conversation by itself."""
    key = np.where(workload.session > 0, workload.session, -np.arange(len(workload)))
    _, first, place = np.unique(key, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[place]


def _least_loaded(entry: Floats, durations: Floats, slowness: Floats) -> Ints:
    """The one with the fewest requests in flight; of those, the one that has waited longest for a request."""
    chosen, factors = [], slowness.tolist()
    rank = np.arange(len(slowness)) - len(slowness)  # in flight, times `scale`, plus its last request
    scale = len(entry) + len(slowness)
    running: list[tuple[float, int]] = []
    last = rank.tolist()
    for i, (now, duration) in enumerate(zip(entry.tolist(), durations.tolist(), strict=True)):
        while running and running[0][0] <= now:
            rank[heapq.heappop(running)[1]] -= scale
        k = int(rank.argmin())
        rank[k] += scale + i - last[k]
        last[k] = i
        heapq.heappush(running, (now + duration * factors[k], k))
        chosen.append(k)
    return np.array(chosen, dtype=np.int64)
