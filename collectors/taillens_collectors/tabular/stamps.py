"""A table's latency columns, checked against the start and end times in the same rows."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from taillens_collectors.core.options import NS_PER_UNIT
from taillens_collectors.core.records import LONGEST_NS
from taillens_collectors.core.sink import Sink
from taillens_collectors.tabular.columns import Column
from taillens_collectors.tabular.latencies import Durations
from taillens_collectors.tabular.table import Table

_ENDS = {"e2e": "finish", "ttft": "first_token"}
_TOLERANCE = 0.1  # a program may take its times a little before and after what it measures
_SLACK_NS = 20e6
_ZONE_STEP_NS = 900e9  # times that are off by this much may be in different zones
_FEW = 0.05


class Stamps:
    """The time from each row's arrival to the end of one latency."""

    def __init__(self, field: str, values: Mapping[str, pa.Array], table: Table) -> None:
        self._field, self._table = field, table
        unknown = pa.nulls(len(table), pa.int64())
        ends = values.get("arrival", unknown), values.get(_ENDS.get(field, ""), unknown)
        self._elapsed = Durations.between(*ends)
        self._usable = (self._elapsed.ns >= 0) & (self._elapsed.ns < LONGEST_NS)
        times = [[60 * 10**9], *(end.filter(self._usable).to_numpy() for end in ends)]
        self._resolution = int(np.gcd.reduce(np.concatenate(times)))

    def unit_of(self, amounts: pa.Array) -> str | None:
        """The largest unit in which the amounts fit between the times, if those are exact enough to tell."""
        elapsed, given = self._elapsed.ns[self._usable], Durations.of(amounts).ns[self._usable]
        ratios = elapsed[np.abs(given) > 0] / given[np.abs(given) > 0]
        if not ratios.size or not max(10 * self._resolution, 1e6) < np.median(elapsed) < _ZONE_STEP_NS:
            return None
        largest = np.median(ratios) * (1 + _TOLERANCE)
        return next((unit for unit, size in NS_PER_UNIT.items() if size <= largest), None)

    def checked(self, stated: Durations, columns: Mapping[str, Column], sink: Sink) -> Durations:
        """The stated latencies, without those that their own row contradicts."""
        excess = self._elapsed.ns - stated.ns
        allowed = _TOLERANCE * np.maximum(self._elapsed.ns, stated.ns) + self._resolution + _SLACK_NS
        if not (wrong := self._usable & (np.abs(excess) > allowed)).any():
            return stated
        start, end = columns["arrival"].name, columns[_ENDS[self._field]].name
        name, is_free = columns[self._field].name, self._field not in sink.options.columns
        problem = (
            f"in {wrong.sum():,} of {len(wrong):,} rows (first at {self._table.place(wrong.argmax())}), "
            f"column {name!r} is not the time from {start!r} to {end!r}"
        )
        insist = f"to keep the column, give --column '{self._field}={name}'"
        if is_free and wrong.sum() <= _FEW * len(wrong):
            sink.note(f"{problem}, so it counts as unknown there; {insist}.")
            return stated.impossible(wrong)
        if is_free and 0 < np.median(excess[wrong]) < _ZONE_STEP_NS:  # it measures only a part
            sink.note(f"{problem}, so that time was used; {insist}.")
            return stated.replaced(wrong, self._elapsed)
        sink.note(f"{problem}; the column was used, so check its meaning and its unit.")
        return stated
