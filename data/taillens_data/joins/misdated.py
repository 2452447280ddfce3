"""Finds rows whose time is far from the rest, as from a faulty clock. One such row would lengthen the run."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.clocks import DAY_NS, FIRST_DATE_NS, last_date_ns
from taillens_data.joins.arrays import arriving, floats, holds, sampled
from taillens_data.joins.stats import JoinStats
from taillens_data.tables import Boundary, Rows
from taillens_data.window import Window

_MIN_DATED_SHARE = 0.1  # if fewer rows have a real date, the times count from the run's start
_OUTER_SHARE = 0.02  # of the rows, at each end, that are left out of the main range
# A time is a clock fault if its distance from the main range exceeds both of these:
_FAULT_NS = 30 * DAY_NS
_FAULT_SPANS = 10  # times the length of that range
# A request is an outlier, which is kept and warned about, if that distance exceeds all of these:
_OUTLIER_NS = 10 * 10**9
_OUTLIER_SHARE = 0.25  # of the length of that range
_OUTLIER_GAPS = 10  # times the mean gap between arrivals
_MIN_ROWS = 10  # with fewer, no row is left out of the main range, and none is an outlier
_HOUR_NS = 3600 * 10**9


@dataclass(frozen=True)
class MainRange:
    """The main time range of one clock, which holds nearly all its rows."""

    first_ns: int
    last_ns: int
    rows: int
    longest_gap_ns: int

    @classmethod
    def of(cls, times: pa.ChunkedArray) -> "MainRange | None":
        known = np.sort(times.drop_null().to_numpy())
        if not known.size:
            return None
        dated = known[(known >= FIRST_DATE_NS) & (known <= last_date_ns())]
        if dated.size >= _MIN_DATED_SHARE * known.size:
            known = dated
        outer = max(int(_OUTER_SHARE * known.size), int(known.size >= _MIN_ROWS))
        inner = known[outer : known.size - outer]
        return cls(int(inner[0]), int(inner[-1]), known.size, int(np.diff(inner).max(initial=0)))

    def excludes(self, times: pa.ChunkedArray) -> pa.ChunkedArray:
        reach = max(_FAULT_NS, _FAULT_SPANS * (self.last_ns - self.first_ns))
        low, high = max(self.first_ns - reach, -(2**62)), min(self.last_ns + reach, 2**63 - 1)
        if self.first_ns >= FIRST_DATE_NS and self.last_ns <= (latest := last_date_ns()):
            low, high = max(low, FIRST_DATE_NS), min(high, latest)
        return pc.or_(pc.less(times, low), pc.greater(times, high)).fill_null(False)


MainRanges = dict[str, MainRange]  # by boundary: a client's file may count from its own start


def main_ranges(requests: pa.Table) -> MainRanges:
    sample = sampled(requests.select(["boundary", "arrival_ns"]))
    found = {
        side: MainRange.of(sample["arrival_ns"].filter(holds(sample["boundary"], side)))
        for side in map(str, Boundary)
    }
    return {side: main for side, main in found.items() if main}


def with_dates_checked(rows: Rows) -> Rows:
    """Removes the misdated rows, and warns of requests that lie far from the rest."""
    requests, found = without_misdated(rows.requests, Window())
    steps, of_steps = without_misdated_rows(rows.steps, "start_ns", "steps")
    samples, of_samples = without_misdated_rows(rows.samples, "time_ns", "samples")
    found += _outlier_warnings(requests) + JoinStats(warnings=(*of_steps, *of_samples))
    return found.noted(replace(rows, requests=requests, steps=steps, samples=samples))


def without_misdated(requests: pa.Table, counted: Window) -> tuple[pa.Table, JoinStats]:
    found = JoinStats()
    for side, main in main_ranges(requests).items():
        far = main.excludes(requests["arrival_ns"])
        if pc.any(far).as_py() and pc.any(far := pc.and_(far, holds(requests["boundary"], side))).as_py():
            misdated, requests = requests.filter(far), requests.filter(pc.invert(far))
            warning = (
                f"Set aside {{}} dated {_day(misdated['arrival_ns'][0].as_py())}, "
                f"far from the rest ({_day(main.last_ns)}). That is a clock fault; check the sender's clock."
            )
            own = arriving(misdated, counted)
            found += JoinStats.about(own, warning) + JoinStats(set_aside=own.num_rows)
    return requests, found


def without_misdated_rows(table: pa.Table, clock: str, what: str) -> tuple[pa.Table, list[str]]:
    """For steps and samples."""
    main = MainRange.of(sampled(table.select([clock]))[clock])
    if main is None or not pc.any(far := main.excludes(table[clock])).as_py():
        return table, []
    times = table[clock].filter(far)
    warning = f"Set aside {len(times):,} of the {what}, dated {_day(times[0].as_py())}: a clock fault."
    return table.filter(pc.invert(far)), [warning]


def _outlier_warnings(requests: pa.Table) -> JoinStats:
    """Names the requests that may be real, but make the run much longer than its traffic."""
    ranges, found = main_ranges(requests), JoinStats()
    side = next((side for side in map(str, Boundary) if side in ranges), None)
    if side is None or (main := ranges[side]).rows < _MIN_ROWS:
        return found
    latencies = sampled(requests.select(["e2e_ns"]))["e2e_ns"]
    longest_ns = pc.quantile(latencies, 1 - _OUTER_SHARE, interpolation="lower")[0].as_py() or 0
    span_ns = main.last_ns - main.first_ns
    if main.longest_gap_ns > max(_HOUR_NS, span_ns / 2):
        warning = (
            f"No request arrived for {main.longest_gap_ns / _HOUR_NS:,.0f} h, most of the run, so the "
            "throughput is too low. Check the senders' clocks, or narrow it with --since and --until."
        )
        found = JoinStats(warnings=(warning,))
    reach = int(max(_OUTLIER_NS, _OUTLIER_SHARE * span_ns, _OUTLIER_GAPS * span_ns / main.rows, longest_ns))
    times, low, high = requests["arrival_ns"], main.first_ns - reach, min(main.last_ns + reach, 2**63 - 1)
    far = pc.or_(pc.less(times, low), pc.greater(times, high))
    suspects = requests.filter(pc.or_kleene(far, pc.greater(requests["e2e_ns"], min(reach, 2**53))))
    suspects = suspects.filter(holds(suspects["boundary"], side))
    starts = floats(suspects["arrival_ns"])
    ends = starts + np.nan_to_num(floats(suspects["e2e_ns"]))
    outliers = suspects.filter((starts < low) | (ends > high + longest_ns))
    return found + JoinStats.about(
        outliers,
        "The run is stretched by {} that began or ended far from the rest, "
        "so the throughput is too low. Check the sender's clock, or narrow it with --since and --until.",
    )


def _day(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns // 10**9, UTC):%Y-%m-%d}"
