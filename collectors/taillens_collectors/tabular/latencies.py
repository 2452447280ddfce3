"""Each row's latencies, from the durations and times that its table gives.

Durations are nanoseconds, as floats. An unknown one is NaN, so that no comparison holds.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.core.options import TIME_FIELDS
from taillens_collectors.core.records import LONGEST_NS
from taillens_collectors.core.sink import Sink
from taillens_collectors.tabular.table import known
from taillens_data.clocks import FIRST_DATE_NS
from taillens_data.joins.arrays import Floats, Mask, floats, mask

IMPOSSIBLE = -np.inf  # a duration that is known to be wrong, as is any sum with it; it is reported later
_SAME_MOMENT_NS = 10**6


@np.errstate(invalid="ignore", over="ignore")
def timings(
    values: Mapping[str, pa.Array], stated: Mapping[str, Floats], rows: int, sink: Sink
) -> dict[str, pa.Array]:
    """The arrivals and the durations, by their column in `REQUESTS`."""
    unknown = pa.nulls(rows, pa.int64())
    arrival, queued, admitted, first, finish = (values.get(field, unknown) for field in TIME_FIELDS)
    # Stamps are subtracted only within one clock: an engine's are often monotonic.
    later = pc.if_else(mask(pc.not_equal(finish, 0)), finish, first)
    one_clock = pc.equal(pc.less(arrival, FIRST_DATE_NS), pc.less(later, FIRST_DATE_NS))
    start = pc.if_else(mask(one_clock) | ~known(later), arrival, queued)
    if mask(pc.invert(one_clock)).any():
        sink.note("arrival and the later times are on different clocks, so latencies count from queueing.")
    measured = {
        "e2e": elapsed(start, finish),
        "ttft": elapsed(start, first),
        "queue": elapsed(pc.coalesce(queued, start), admitted),
        "prefill": elapsed(admitted, first),
        "decode": elapsed(first, finish),
    }
    e2e, ttft, queue, prefill, decode = (
        _or_else(stated.get(field, ns), ns) for field, ns in measured.items()
    )
    tokens = floats(values.get("output_tokens", unknown))
    if "tpot" in stated and (from_tpot := ~np.isnan(stated["tpot"]) & (tokens > 0)).any():
        decode = np.where(from_tpot, stated["tpot"] * (tokens - 1), decode)
        sink.note("it has no end-to-end latency, which is taken as TTFT + TPOT × (output tokens − 1).")
    if "ttft" not in stated:
        ttft = _or_else(ttft, e2e - decode, ~np.isnan(prefill))
    if "e2e" not in stated:
        ttft = _or_else(ttft, queue + prefill, np.isnan(e2e) & ~np.isnan(decode))
        e2e = _or_else(e2e, ttft + decode)
    if "tpot" in stated:
        e2e = _or_else(e2e, ttft, tokens == 1)  # one token has no TPOT
    if "output_tokens" not in values:  # where tokens are counted, the joins decide
        stamped_at_end = np.abs(e2e - ttft) <= np.minimum(_SAME_MOMENT_NS, e2e / 100)
        ttft = np.where(stamped_at_end & (ttft != 0), IMPOSSIBLE, ttft)
    has_phases = (ttft > 0) & ~(np.isnan(queue) & np.isnan(prefill))
    prefill = _or_else(prefill, ttft - queue, has_phases & (queue >= 0))
    decode = _or_else(decode, e2e - ttft, has_phases)
    arrival = pc.coalesce(arrival, queued, _start_of(finish, e2e))
    if mask(pc.less(arrival, FIRST_DATE_NS)).any():
        sink.conditions["clock"] = "relative"
    durations = zip(measured, (e2e, ttft, queue, prefill, decode), strict=True)
    return {"arrival_ns": arrival} | {
        f"{field}_ns": pa.array(ns, from_pandas=True) for field, ns in durations
    }


def elapsed(start: pa.Array, end: pa.Array) -> Floats:
    return floats(pc.subtract(end, start))


def _or_else(own: Floats, other: Floats, where: Mask | bool = True) -> Floats:
    return np.where(np.isnan(own) & where, other, own)


def _start_of(finish: pa.Array, e2e: Floats) -> pa.Array:
    fits = (e2e > 0) & (e2e <= np.minimum(floats(finish), LONGEST_NS))
    return pc.subtract(finish, pa.array(np.rint(np.where(fits, e2e, 0)).astype(np.int64), mask=~fits))
