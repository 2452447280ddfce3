"""The columns of a fleet's heat map."""

from typing import NamedTuple

from taillens_diagnosis.core.results import Period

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
