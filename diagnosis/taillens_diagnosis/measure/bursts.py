"""Tells a stream whose chunks reach the client in bursts. Its gaps are not the engine's steps."""

import numpy as np
import pyarrow.compute as pc

from taillens_diagnosis.core.arrays import MS, floats
from taillens_diagnosis.core.results import Bursts
from taillens_diagnosis.core.thresholds import EXAMPLES, MAJORITY, MOST
from taillens_diagnosis.core.traffic import Traffic

_TOGETHER_NS = 0.5 * MS  # chunks that are closer came in one read; no engine's step is so short
_FEWEST_GAPS = 200  # fewer say little of a stream
_FEWEST_HELD = 3  # chunks in a burst; one or two are what speculation with a single draft token gives
_MOST_DRAFTED = 16  # tokens that a step of speculative decoding may give


def chunk_bursts(traffic: Traffic) -> Bursts | None:
    """None where chunks come one by one, or their times are unknown."""
    if "chunk_gaps_ns" not in traffic.table.column_names:
        return None
    rows = np.flatnonzero(traffic.completed)
    streams = traffic.table["chunk_gaps_ns"].take(rows[:: len(rows) // EXAMPLES + 1])
    gaps, request = floats(pc.list_flatten(streams)), floats(pc.list_parent_indices(streams))
    together = gaps < _TOGETHER_NS
    if len(gaps) < _FEWEST_GAPS or together.mean() < MAJORITY:
        return None
    opens_stream = np.diff(request, prepend=-1) > 0
    burst = np.cumsum(~together | opens_stream) - 1
    sizes = (np.bincount(burst, together) + 1)[burst]  # of each chunk's burst
    usual = float(np.median(sizes))
    # A timer or a buffer cuts bursts of about one size.
    even = usual >= _FEWEST_HELD and np.mean(np.abs(sizes - usual) <= max(1, usual / 4)) >= MOST
    whole = np.count_nonzero(~together) < np.count_nonzero(opens_stream) / 2
    every_ms = None if whole else float(np.median(gaps[~together])) / MS
    return Bursts(round(usual), every_ms, bool(even or whole or usual > _MOST_DRAFTED))
