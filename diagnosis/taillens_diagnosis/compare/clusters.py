"""Shares of requests, with variances that allow for clustering.

Slow requests come in clusters: one burst or one long prompt delays dozens. So the unit of evidence
is a block of time, and neighbouring blocks that move together count as one. A share that rests on
k clusters is then about sqrt(k) standard errors from zero, however many requests each cluster holds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask, known
from taillens_diagnosis.scrapes.load import MIN_INTERVALS

MOST_BLOCKS = 64  # longer blocks are closer to independent, and more add little
_PER_BLOCK = 10  # requests on average, so that few blocks are empty
_MOST_CELLS = 1e6  # intervals in which idle time is looked for, to bound the memory
BURST_WEIGHT = 1.5  # times the usual block's requests: the most that a burst counts for


@dataclass(frozen=True)
class Shares:
    """Several shares of the same requests, such as those slower than each of many thresholds."""

    share: Floats
    variance: Floats
    requests: float
    independent: float  # a bound on the effective sample size

    @classmethod
    def of(cls, hits: Floats, totals: Floats) -> "Shares":
        """`hits` has a row for each block, in order of time, and a column for each share."""
        hits, totals = hits[totals > 0], totals[totals > 0]  # an empty block does not end a cluster
        requests = float(totals.sum())
        share = hits.sum(axis=0) / requests
        variance = long_run_sum(hits - np.outer(totals, share)) / requests**2
        blocks = requests**2 / float(totals @ totals)
        # Inside a single cluster nothing shows how clusters vary.
        return cls(share, variance, requests, blocks if blocks < MIN_INTERVALS else requests)

    @classmethod
    def of_flags(cls, flags: Mask, block: Ints) -> "Shares":
        hits, totals = (np.bincount(block, each).astype(np.float64) for each in (flags, None))
        return cls.of(hits[:, None], totals)

    @classmethod
    def of_counts(cls, hits: float, requests: float) -> "Shares":
        share = np.array([hits / requests])
        return cls(share, share * (1 - share) / requests, requests, requests)

    def at(self, columns: Ints) -> "Shares":
        inside = np.clip(columns, 0, len(self.share) - 1)
        return Shares(self.share[inside], self.variance[inside], self.requests, self.independent)


class Mean(NamedTuple):
    value: float
    error: float  # standard, as a share of it
    blocks: int

    @classmethod
    def of(cls, sums: Floats, counts: Floats | Ints) -> "Mean | None":
        """Each has a value for each block."""
        if not (sums.sum() and counts.sum()):
            return None
        mean, used = sums.sum() / counts.sum(), int((counts > 0).sum())
        error = np.sqrt(((sums - mean * counts) ** 2).sum() * used / max(used - 1, 1)) / sums.sum()
        return cls(float(mean), float(error), used)


def standard_error(base: Shares, candidate: Shares) -> Floats:
    """Of the difference. A small side that happens to hold no cluster is not taken to be free of them."""
    sides = (base, candidate)
    requests = base.requests + candidate.requests
    share = sum(side.share * side.requests for side in sides) / requests
    pooled = sum(side.variance * side.requests**2 for side in sides) / (base.requests * candidate.requests)
    binomial = share * (1 - share) * (1 / base.independent + 1 / candidate.independent)
    return np.sqrt(np.maximum(np.maximum(base.variance + candidate.variance, pooled), binomial))


def z_score(base: Shares, candidate: Shares) -> Floats:
    return (candidate.share - base.share) / np.maximum(standard_error(base, candidate), 1e-12)


def long_run_sum(residuals: Floats) -> Floats:
    """The variance of each column's sum, adding the autocovariance at each lag while it is positive."""
    blocks = len(residuals)
    total = np.einsum("ij,ij->j", residuals, residuals)
    going, lags = total > 0, np.ones(len(total))
    for lag in range(1, blocks // 3 + 1):
        products = np.einsum("ij,ij->j", residuals[lag:], residuals[:-lag])
        going &= products > 0
        if not going.any():
            break
        total += 2 * products * going
        lags += going
    return np.asarray(total * blocks / np.maximum(blocks - lags, 1))  # the mean was taken from the same data


def blocks_of(arrival: Floats, e2e: Floats) -> Ints:
    """Each request's block: equal intervals of the time in which requests came, or else of their order."""
    requests = len(arrival)
    blocks = int(np.clip(requests // _PER_BLOCK, 2 * MIN_INTERVALS, MOST_BLOCKS))
    latencies = known(e2e[:: requests // 10_000 + 1])
    span = np.ptp(arrival)
    usual = np.median(latencies) if len(latencies) else span / blocks
    if not span > usual > 0:  # no start times, or all were sent at once
        return np.arange(requests) * blocks // requests
    place = (arrival - arrival.min()) / max(usual, span / _MOST_CELLS)
    cell = place.astype(np.int64)
    place -= np.cumsum(np.bincount(cell) == 0)[cell]  # idle time holds no evidence
    return np.asarray(np.minimum(place * (blocks / place.max()), blocks - 1), dtype=np.int64)
