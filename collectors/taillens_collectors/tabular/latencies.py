"""Each row's latencies, from the durations and times that its table gives."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_collectors.core.options import TIME_FIELDS
from taillens_collectors.core.records import LONGEST_NS
from taillens_collectors.core.sink import Sink
from taillens_collectors.tabular.table import Mask, known, mask
from taillens_data.clocks import FIRST_DATE_NS

_SAME_MOMENT_NS = 10**6


@dataclass(frozen=True)
class Durations:
    """A column of them. One that is known but NaN is impossible, and is reported as that later."""

    ns: NDArray[np.float64]  # NaN where it is unknown, so that no comparison holds
    known: Mask
    exact: Mask  # an integer, from two times. A row's key hashes an integer and a float differently.

    @classmethod
    def of(cls, values: pa.Array) -> "Durations":
        ns = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return cls(ns, known(values), np.full(len(values), pa.types.is_integer(values.type)))

    @classmethod
    def between(cls, start: pa.Array, end: pa.Array) -> "Durations":
        return cls.of(pc.subtract(end, start))

    def __add__(self, other: "Durations") -> "Durations":
        return Durations(self.ns + other.ns, self.known & other.known, self.exact & other.exact)

    def __sub__(self, other: "Durations") -> "Durations":
        return Durations(self.ns - other.ns, self.known & other.known, self.exact & other.exact)

    def replaced(self, where: Mask, other: "Durations") -> "Durations":
        if not where.any():
            return self
        pairs = zip((other.ns, other.known, other.exact), (self.ns, self.known, self.exact), strict=True)
        return Durations(*(np.where(where, new, old) for new, old in pairs))

    def or_else(self, other: "Durations", where: Mask | bool = True) -> "Durations":
        return self.replaced(~self.known & other.known & where, other)

    def impossible(self, where: Mask) -> "Durations":
        return Durations(np.where(where, np.nan, self.ns), self.known | where, self.exact & ~where)

    def rows(self, kept: Mask) -> "Durations":
        return Durations(self.ns[kept], self.known[kept], self.exact[kept])

    def array(self) -> pa.Array:
        return pa.array(self.ns, mask=~self.known)


@np.errstate(invalid="ignore", over="ignore")
def timings(
    values: Mapping[str, pa.Array], stated: Mapping[str, Durations], rows: int, sink: Sink
) -> tuple[pa.Array, dict[str, Durations]]:
    """The arrivals, and the durations by their column in `REQUESTS`."""
    unknown = pa.nulls(rows, pa.int64())
    arrival, queued, admitted, first, finish = (values.get(field, unknown) for field in TIME_FIELDS)
    # Stamps are subtracted only within one clock: an engine's are often monotonic.
    later = pc.if_else(mask(pc.not_equal(finish, 0)), finish, first)
    one_clock = pc.equal(pc.less(arrival, FIRST_DATE_NS), pc.less(later, FIRST_DATE_NS))
    start = pc.if_else(mask(one_clock) | ~known(later), arrival, queued)
    if mask(pc.invert(one_clock)).any():
        sink.note("arrival and the later times are on different clocks, so latencies count from queueing.")
    measured = {
        "e2e": Durations.between(start, finish),
        "ttft": Durations.between(start, first),
        "queue": Durations.between(pc.coalesce(queued, start), admitted),
        "prefill": Durations.between(admitted, first),
        "decode": Durations.between(first, finish),
    }
    e2e, ttft, queue, prefill, decode = (
        stated[field].or_else(value) if field in stated else value for field, value in measured.items()
    )
    tokens = Durations.of(values.get("output_tokens", unknown)).ns
    if (tpot := stated.get("tpot")) and (from_tpot := tpot.known & (tokens > 0)).any():
        decode = decode.replaced(from_tpot, Durations(tpot.ns * (tokens - 1), tpot.known, tpot.exact))
        sink.note("it has no end-to-end latency, which is taken as TTFT + TPOT × (output tokens − 1).")
    if "ttft" not in stated:
        ttft = ttft.or_else(e2e - decode, prefill.known)
    if "e2e" not in stated:
        ttft = ttft.or_else(queue + prefill, ~e2e.known & decode.known)
        e2e = e2e.or_else(ttft + decode)
    if tpot:
        e2e = e2e.or_else(ttft, tokens == 1)  # one token has no TPOT
    if (
        "output_tokens" not in values
    ):  # it was stamped at the end. Where tokens are counted, the joins decide.
        at_end = np.abs(e2e.ns - ttft.ns) <= np.minimum(_SAME_MOMENT_NS, e2e.ns / 100)
        ttft = ttft.impossible(at_end & (ttft.ns != 0))
    has_phases = (ttft.ns > 0) & (queue.known | prefill.known)
    prefill = prefill.or_else(ttft - queue, has_phases & (queue.ns >= 0))
    decode = decode.or_else(e2e - ttft, has_phases)
    arrival = pc.coalesce(arrival, queued, _start_of(finish, e2e))
    if mask(pc.less(arrival, FIRST_DATE_NS)).any():
        sink.conditions["clock"] = "relative"
    return arrival, {
        "e2e_ns": e2e,
        "ttft_ns": ttft,
        "queue_ns": queue,
        "prefill_ns": prefill,
        "decode_ns": decode,
    }


def _start_of(finish: pa.Array, e2e: Durations) -> pa.Array:
    fits = (e2e.ns > 0) & (e2e.ns <= np.minimum(Durations.of(finish).ns, LONGEST_NS))
    return pc.subtract(finish, pa.array(np.rint(np.where(fits, e2e.ns, 0)).astype(np.int64), mask=~fits))
