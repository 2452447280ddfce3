"""Finds the intervals in which a replica got more than an even share of its peers' traffic."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, known
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.thresholds import HOT, MIN_FOR_MEDIAN
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.peer_groups import PeerGroup

_MOST_BINS = 2000  # a long run gets larger bins, to bound the memory
_SILENT_REQUESTS = 50  # for each replica, of which one gets none: it is down, since no router is so uneven
_HYPOTHESIS = 1.6  # times an even share, which is tested against an even one
# The log of the odds that it needs. Chance is wider than for single requests, since sessions come in turns.
_EVIDENCE = 25


class HotInterval(NamedTuple):
    start_ns: int
    end_ns: int
    load: float  # times an even share


def hot_intervals(traffic: Traffic, group: PeerGroup) -> dict[str, tuple[HotInterval, ...]]:
    """It must lead in requests, in tokens and in time in flight.

    So neither a quick replica that a router rightly prefers is hot, nor one that gets the short prompts.
    """
    own_arrivals = [np.sort(known(traffic.arrival[rows])) for rows in group.rows.values()]
    arrivals = np.concatenate(own_arrivals)
    bins = min(len(arrivals) // (MIN_FOR_MEDIAN * len(group.rows)), _MOST_BINS)
    if len(group.rows) < 2 or not bins:
        return {}
    arrivals.sort()
    edge_ranks = np.linspace(0, len(arrivals) - 1, bins + 1).astype(np.int64)
    edges = arrivals[edge_ranks]

    def grid(weights: Floats | None) -> Floats:
        sums = np.zeros((len(group.rows), bins))
        for place, rows in enumerate(group.rows.values()):
            rows = rows[~np.isnan(traffic.arrival[rows])]
            column = np.searchsorted(edges[1:-1], traffic.arrival[rows], "right")
            sums[place] = np.bincount(column, None if weights is None else np.nan_to_num(weights[rows]), bins)
        return sums

    requests = grid(None)
    up = _replicas_up(arrivals, own_arrivals, edge_ranks)
    odds = requests * np.log(_HYPOTHESIS) - (_HYPOTHESIS - 1) * requests.sum(axis=0) / up
    found = {place: ranges for place, own in enumerate(odds) if (ranges := list(_rising(own)))}
    if not found:
        return {}
    measures = [requests, grid(traffic.prompt_tokens), grid(traffic.output_tokens), grid(traffic.e2e)]
    evens = [each.sum(axis=0) / up for each in measures]

    def interval(place: int, first: int, stop: int) -> HotInterval:
        load = min(
            each[place, first:stop].sum() / whole
            for each, even in zip(measures, evens, strict=True)
            if (whole := even[first:stop].sum())
        )
        return HotInterval(traffic.epoch_ns(edges[first]), traffic.epoch_ns(edges[stop]) + 1, float(load))

    names = list(group.rows)
    return {
        names[place]: tuple(hot for each in ranges if (hot := interval(place, *each)).load >= HOT)
        for place, ranges in found.items()
    }


def _replicas_up(arrivals: Floats, own_arrivals: Sequence[Floats], edge_ranks: Ints) -> Floats:
    """For each bin, among how many its requests could be shared: a harmonic mean over them.

    A replica is up from its first request to its last, but not in a long silence, such as a restart.
    """
    ranks = [np.searchsorted(arrivals, own).astype(np.float64) for own in own_arrivals if len(own)]
    usually_up = sum(own[-1] - own[0] for own in ranks) / len(arrivals)
    lives = [
        (life[0], life[-1])
        for own in ranks
        for life in np.split(own, np.flatnonzero(np.diff(own) > _SILENT_REQUESTS * max(usually_up, 1)) + 1)
    ]
    since, until = np.array(lives).T
    steps = np.union1d(edge_ranks, lives)
    shares = np.diff(steps) / np.maximum(concurrency_at(since, until, steps[:-1]), 1)
    return np.asarray(np.diff(edge_ranks) / np.add.reduceat(shares, np.searchsorted(steps, edge_ranks[:-1])))


def _rising(odds: Floats) -> Iterator[tuple[int, int]]:
    """The ranges of bins whose sum is evidence enough: a CUSUM, which starts again after as large a fall."""
    total = peak = 0.0
    first = stop = 0
    for place, each in enumerate([*odds.tolist(), -np.inf]):
        total += each
        if total > peak:
            peak, stop = total, place + 1
        if total <= 0 or total < peak - _EVIDENCE:
            if peak >= _EVIDENCE:
                yield first, stop
            total, peak, first = 0.0, 0.0, place + 1
