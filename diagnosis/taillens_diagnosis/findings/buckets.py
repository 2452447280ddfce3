"""The columns of a fleet's heat map, which every shard must agree on."""

from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints
from taillens_diagnosis.core.results import Period
from taillens_diagnosis.core.traffic import Traffic

_MOST = 60
_WIDTHS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_DAY_S = 86_400


class Buckets(NamedTuple):
    start_ns: int
    width_ns: int
    columns: int

    @classmethod
    def of(cls, period: Period) -> "Buckets | None":
        if period.start_ns is None or period.end_ns is None:
            return None
        least_s = (period.end_ns - period.start_ns) / 1e9 / (_MOST - 1)
        width_ns = 10**9 * next((s for s in _WIDTHS_S if s >= least_s), _DAY_S * int(least_s // _DAY_S + 1))
        start_ns = period.start_ns // width_ns * width_ns
        return cls(start_ns, width_ns, (period.end_ns - start_ns) // width_ns + 1)

    def holding(self, traffic: Traffic, rows: Ints) -> Ints:
        """The column of each one's arrival, or -1."""
        column = np.floor((traffic.arrival[rows] + (traffic.origin_ns - self.start_ns)) / self.width_ns)
        return np.where(np.isnan(column), -1, np.clip(column, 0, self.columns - 1)).astype(np.int64)

    def sums(self, column: Ints, weights: Floats | None = None) -> Floats:
        return np.bincount(column + 1, weights, self.columns + 1)[1:].astype(np.float64)
