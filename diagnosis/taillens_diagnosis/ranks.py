"""Exact percentiles, from one sort. They equal numpy's and DuckDB's `quantile_cont`."""

from dataclasses import dataclass

import numpy as np

from taillens_diagnosis.arrays import Floats, Ints
from taillens_diagnosis.results import Distribution


@dataclass(frozen=True)
class Ranked:
    values: Floats  # rising
    up_to: Ints | None = None  # where each value stands for many: how many there are up to and with it

    @classmethod
    def of(cls, values: Floats) -> "Ranked":
        """Unknown values are left out."""
        rising = np.sort(values)
        return cls(rising[: np.searchsorted(rising, np.nan)])

    def __len__(self) -> int:
        return len(self.values) if self.up_to is None or not len(self.values) else int(self.up_to[-1])

    def at(self, rank: int) -> float:
        return float(self.values[rank if self.up_to is None else np.searchsorted(self.up_to, rank, "right")])

    def percentile(self, level: float) -> float:
        below, beyond = divmod((len(self) - 1) * (level / 100), 1)
        low, high = self.at(int(below)), self.at(min(int(below) + 1, len(self) - 1))
        return high - (high - low) * (1 - beyond) if beyond >= 0.5 else low + (high - low) * beyond

    def middle_tenth(self) -> tuple[float, float]:
        last = len(self) - 1
        return self.at(int(np.floor(0.45 * last))), self.at(int(np.ceil(0.55 * last)))

    def distribution(self) -> Distribution | None:
        if not len(self):
            return None
        weights = None if self.up_to is None else np.diff(self.up_to, prepend=0)
        mean = float(np.average(self.values, weights=weights))
        p50, p95, p99 = map(self.percentile, (50, 95, 99))
        return Distribution(len(self), mean, p50, p95, p99, float(self.values[-1]))
