"""Pairs a client's requests with the server's by their times and lengths, where they share no id.

The two clocks may differ by any constant. Each request is a point, scaled so that a pair lies within 1.
"""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import Floats, Positions, floats

if TYPE_CHECKING:
    from scipy.spatial import KDTree


_START, _FIRST_TOKEN, _PROMPT, _OUTPUT, _END = range(5)
# The moments that agree, besides the end: for a request that nothing held, for one that was held on its
# way in, and for one whose first token was held on its way out.
_AGREEING = ((_START, _FIRST_TOKEN), (_FIRST_TOKEN,), (_START,))
_JITTER_NS = 50e6  # in a token's way to the client; up to 43 ms in real pairs of files
_LENGTH_ERROR = 0.1  # a client counts with a tokenizer of its own
_TEMPLATE_TOKENS = 1000  # added to both prompts, so that a chat template of up to a tenth of it is allowed
_STOP_TOKENS = 30  # likewise for answers, whose last tokens a client may not see
_SAMPLE = 200  # this many requests each suggest offsets between the two clocks
_VOTES = 50  # each suggests the offset to this many of the most similar requests of the other side
_OFFSETS = 8  # the commonest offsets are all tried, since waves of equal requests also suggest their period
_CONTROL_SHIFT = 3.0  # in jitters; an offset that is this wrong shows how well requests pair by chance
_BETTER_THAN_CHANCE = 3  # pairs must be this many times closer than at that wrong offset
_TIMER_ERROR_NS = 2e6  # by which a request may seem to last longer at the server than at its client
_MAX_IMPOSSIBLE_SHARE = 0.1  # in two runs of one workload, half the pairs last longer at the server
_SAME_LENGTHS_SHARE = 0.9  # if this share of the pairs has equal lengths, the rest are false pairs


def partners(clients: pa.Table, servers: pa.Table) -> Positions:
    """Each client's row among the servers', or -1. All are -1 unless the tables are clearly of one run."""
    ours, theirs = _points(clients), _points(servers)
    known = np.asarray(np.isfinite(ours).any(axis=0) & np.isfinite(theirs).any(axis=0))
    found = np.full(len(ours), -1)
    if not known[_END]:
        return found
    lengths = [axis for axis in (_PROMPT, _OUTPUT) if known[axis]]
    tries = [[*lengths, *moments, _END] for moments in _AGREEING if known[list(moments)].all()]
    gap, offset = min(_best_offset(ours[:, axes], theirs[:, axes], len(lengths)) for axes in tries)
    if np.isinf(gap):
        return found
    ours[:, [_START, _FIRST_TOKEN, _END]] += offset
    for axes in tries:
        _pair_nearest(ours[:, axes], theirs[:, axes], found)
    paired = np.flatnonzero(found >= 0)
    own, other = ours[paired], theirs[found[paired]]
    longer = (other[:, _END] - other[:, _START]) - (own[:, _END] - own[:, _START])
    if np.mean(longer > _TIMER_ERROR_NS / _JITTER_NS) > _MAX_IMPOSSIBLE_SHARE:
        return np.full(len(ours), -1)
    same = (own[:, lengths] == other[:, lengths]).all(axis=1)
    if lengths and same.mean() >= _SAME_LENGTHS_SHARE:
        found[paired[~same]] = -1
        _pair_by_lengths(ours, theirs, lengths, found)
    return found


def _points(requests: pa.Table) -> Floats:
    arrival = pc.subtract(requests["arrival_ns"], pc.min(requests["arrival_ns"]))
    others = requests.select(["ttft_ns", "e2e_ns", "prompt_tokens", "output_tokens"]).columns
    start, ttft, e2e, prompt, output = map(floats, (arrival, *others))
    return np.column_stack(
        [
            start / _JITTER_NS,
            (start + ttft) / _JITTER_NS,
            np.log(prompt + _TEMPLATE_TOKENS) / _LENGTH_ERROR,
            np.log(output + _STOP_TOKENS) / _LENGTH_ERROR,
            (start + e2e) / _JITTER_NS,
        ]
    )


def _best_offset(ours: Floats, theirs: Floats, lengths: int) -> tuple[float, float]:
    """The usual pair's gap in time, infinite if chance explains it; and what to add to our clock.

    The first axes are `lengths`. The rest are moments, and the last is the end.
    """
    ours, theirs = (each[np.isfinite(each).all(axis=1)] for each in (ours, theirs))
    if len(ours) > len(theirs):  # only the smaller side can have a partner for most of its requests
        gap, offset = _best_offset(theirs, ours, lengths)
        return gap, -offset
    if not len(ours):
        return np.inf, 0.0
    ours, on_clock = ours[:: len(ours) // _SAMPLE + 1], np.arange(ours.shape[1]) >= lengths
    own, other = (each - each[:, -1:] * on_clock for each in (ours, theirs))
    distance, alike = _tree(other).query(own, range(1, _VOTES + 1), distance_upper_bound=1)
    voter, rank = np.nonzero(np.isfinite(distance))
    votes = theirs[np.asarray(alike)[voter, rank], -1] - ours[voter, -1]
    cells, counts = np.unique(np.round(votes), return_counts=True)
    tree = _tree(theirs)

    def usual_gap(offset: float) -> float:
        shifted = ours + offset * on_clock
        distance, nearest = tree.query(shifted, distance_upper_bound=1)
        apart = (theirs[np.minimum(nearest, len(theirs) - 1)] - shifted)[:, on_clock]
        return float(np.median(np.where(np.isfinite(distance), np.linalg.norm(apart, axis=1), np.inf)))

    tried = [(np.inf, 0.0)]
    for cell in cells[np.argsort(-counts, kind="stable")[:_OFFSETS]]:
        offset = _mode(votes[np.abs(votes - cell) <= 1])
        tried.append((usual_gap(offset), offset))
    gap, offset = min(tried)
    return gap if _BETTER_THAN_CHANCE * gap < usual_gap(offset + _CONTROL_SHIFT) else np.inf, offset


def _mode(values: Floats) -> float:
    """The half-sample mode, found by repeatedly keeping the densest half of the values."""
    values = np.sort(values)
    while (half := len(values) // 2) > 1:
        first = int(np.argmin(values[half:] - values[:-half]))
        values = values[first : first + half + 1]
    return float(values.mean())


def _pair_nearest(ours: Floats, theirs: Floats, found: Positions) -> None:
    """Adds to `found` the free requests that are each other's nearest, until none are left."""
    own = np.flatnonzero(np.isfinite(ours).all(axis=1) & (found < 0))
    other = np.setdiff1d(np.flatnonzero(np.isfinite(theirs).all(axis=1)), found)
    while len(own) and len(other):
        distance, nearest = _tree(theirs[other]).query(ours[own], distance_upper_bound=1)
        own, nearest = own[np.isfinite(distance)], other[np.asarray(nearest)[np.isfinite(distance)]]
        if not len(own):
            break
        mutual = _tree(ours[own]).query(theirs[nearest])[1] == np.arange(len(own))
        if not mutual.any():
            break
        found[own[mutual]] = nearest[mutual]
        own, other = own[~mutual], np.setdiff1d(other, nearest[mutual])


def _pair_by_lengths(ours: Floats, theirs: Floats, lengths: list[int], found: Positions) -> None:
    """A client that falls behind is late at both ends, but a request with unique lengths can still pair."""
    own, other = np.flatnonzero(found < 0), np.setdiff1d(np.arange(len(theirs)), found)
    _, kind = np.unique(np.r_[ours[own], theirs[other]][:, lengths], axis=0, return_inverse=True)
    kinds = np.split(kind, [len(own)])
    single = [np.bincount(each)[each] == 1 for each in kinds]
    _, first, second = np.intersect1d(kinds[0][single[0]], kinds[1][single[1]], return_indices=True)
    own, other = own[single[0]][first], other[single[1]][second]
    inside = (theirs[other, _START] > ours[own, _START] - 1) & (theirs[other, _END] < ours[own, _END] + 1)
    found[own[inside]] = other[inside]


def _tree(points: Floats) -> "KDTree":
    from scipy.spatial import KDTree  # slow to import, and seldom needed

    return KDTree(points)
