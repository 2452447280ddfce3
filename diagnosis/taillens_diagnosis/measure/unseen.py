"""What one replica's metrics show and its spans do not: waits for an adapter's slot, and aborted attempts."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import SECOND, Floats, Ints
from taillens_diagnosis.core.thresholds import KV_FULL, MAJORITY, MIN_FOR_PATTERN
from taillens_diagnosis.measure.samples import each_series, increase

_PREFILL_S = 10  # a prompt that was looked up in the cache this recently may still get its first token

# One replica's gauges at each scrape, and what its counters gained between two.
Readings = Mapping[Signal, Floats]


class Abandoned(NamedTuple):
    """In each interval between two scrapes, the attempts that were given up before their first token."""

    start_ns: Ints
    end_ns: Ints
    attempts: Floats  # a lower bound: vLLM counts nothing of one that never left the queue
    tokens: Floats  # of their prompts


def adapter_slots(samples: pa.Table) -> int | None:
    """How many there are, if most of the replica's queue waited for one."""
    _, readings = _aligned(samples)
    held = waiting_for_adapters(readings)
    if held is None or held.sum() <= MAJORITY * readings[Signal.WAITING].sum():
        return None
    return int(readings[Signal.ADAPTER_SLOTS].max())


def waiting_for_adapters(readings: Readings) -> Floats | None:
    """At each scrape. Where vLLM lists no adapter, a request that waits for its grammar looks the same."""
    if not {Signal.ADAPTER_SLOTS, Signal.WAITING} <= readings.keys():
        return None
    waiting, adapters = readings[Signal.WAITING], readings.get(Signal.ADAPTERS, np.zeros(1))
    held = waiting * adapters.any() * (readings.get(Signal.KV_USAGE, 0) < KV_FULL)
    if Signal.DEFERRED in readings:
        loads_kv = np.any(readings.get(Signal.LOADED_TOKENS, 0))
        loading = readings.get(Signal.TRANSFERRING, waiting * (loads_kv and not adapters.any()))
        held = np.maximum(readings[Signal.DEFERRED] - loading, 0)
    return np.asarray(held * (adapters > readings[Signal.ADAPTER_SLOTS]) if adapters.any() else held)


def abandoned(samples: pa.Table) -> Abandoned:
    return abandoned_between(*_aligned(samples))


def abandoned_between(time_ns: Ints, readings: Readings) -> Abandoned:
    """vLLM counts a prompt's tokens when it admits it, and again at its first token."""
    none = np.zeros(len(time_ns[1:]))
    queried, prompt, first_tokens = (
        readings.get(each, none) for each in (Signal.PREFIX_QUERIES, Signal.PROMPT_TOKENS, Signal.TTFT_COUNT)
    )
    if not (prompt.any() and first_tokens.any()):
        return Abandoned(time_ns[:-1], time_ns[1:], none, none)
    # Some versions count a prompt at each step at which it does not fit, or again after a preemption.
    usage = readings.get(Signal.KV_USAGE, np.zeros(len(time_ns)))
    full = (np.maximum(usage[:-1], usage[1:]) >= KV_FULL) | (readings.get(Signal.PREEMPTIONS, none) > 0)
    missing = np.r_[0, np.cumsum(np.where(full, np.minimum(queried - prompt, 0), queried - prompt))]
    # Only what stays missing to the end was given up.
    settled = max(int(np.searchsorted(time_ns, time_ns[-1] - _PREFILL_S * SECOND, "right")) - 1, 0)
    missing[settled:] = missing[settled:].min()
    tokens = np.diff(np.maximum(np.minimum.accumulate(missing[::-1])[::-1], 0))
    attempts = tokens * first_tokens.sum() / prompt.sum()
    enough = attempts.sum() >= MIN_FOR_PATTERN
    return Abandoned(time_ns[:-1], time_ns[1:], attempts * enough, tokens * enough)


def _aligned(samples: pa.Table) -> tuple[Ints, Readings]:
    """At the times of the count of waiting requests. A replica with several series of it has no readings."""
    found, readings = list(each_series(samples, Signal.WAITING)), dict[Signal, Floats]()
    if len(found) != 1:
        return np.zeros(1, dtype=np.int64), readings
    time_ns = found[0].time_ns
    for signal in (Signal(each) for each in samples["name"].unique().to_pylist() if each in list(Signal)):
        counts = signal.endswith(("_total", "_count"))
        for each in () if signal.endswith(("_bucket", "_sum")) else each_series(samples, signal):
            values = np.r_[0, np.cumsum(increase(each.values))] if counts else each.values
            values = np.interp(time_ns - time_ns[0], each.time_ns - time_ns[0], values)
            readings[signal] = np.diff(values) if counts else values
    return time_ns, readings
