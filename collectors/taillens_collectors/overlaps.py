"""Requests that are in two tables, as when a log was exported twice over ranges of time that overlap."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_collectors.core.parts import Batch, Hold, joined
from taillens_data.joins.arrays import codes, paired, without

# Two clients may log an equal row by chance. In a real overlap nearly every row is equal: all but those
# that were still running at the first export.
_REPEATED_SHARE = 0.5
_COMPARED = ["arrival_ns", "e2e_ns", "ttft_ns", "outcome", "boundary", "replica"]


def without_repeats(parts: list[Batch], earlier: Sequence[list[Batch]], hold: Hold) -> list[Batch]:
    """Leaves out the requests that an earlier table has too. Only those of the overlap are read at once."""
    for other in earlier:
        (ours, places), (theirs, _) = _during(parts, other), _during(other, parts)
        if not ours or not theirs:
            continue
        repeated = _repeated(pa.concat_tables(ours), pa.concat_tables(theirs))
        if repeated.sum() > _REPEATED_SHARE * min(len(repeated), sum(map(len, theirs))):
            parts = list(parts)
            cuts = np.cumsum([len(rows) for rows in places.values()])[:-1]
            for (index, rows), dropped in zip(places.items(), np.split(repeated, cuts), strict=True):
                whole = parts[index].read()
                parts[index] = Batch.of(replace(whole, requests=without(whole.requests, rows[dropped])), hold)
    return parts


def _during(parts: list[Batch], other: list[Batch]) -> tuple[list[pa.Table], dict[int, NDArray[np.int64]]]:
    """The requests that arrived between the other table's first and last, and their rows in each part."""
    found, places, bounds = [], {}, joined(part.arrivals for part in other)
    for index, part in enumerate(parts):
        if bounds and part.arrivals and part.arrivals[0] <= bounds[1] and bounds[0] <= part.arrivals[1]:
            requests = part.read().requests.select([*_COMPARED, "request_id", "span_id", "attributes"])
            arrivals = requests["arrival_ns"].fill_null(-1).to_numpy()
            if (rows := np.flatnonzero((arrivals >= bounds[0]) & (arrivals <= bounds[1]))).size:
                found.append(requests.take(rows))
                places[index] = rows
    return found, places


def _repeated(ours: pa.Table, theirs: pa.Table) -> NDArray[np.bool_]:
    """Which rows of `ours` have an equal row in `theirs`. Each row there matches at most one."""
    both = pa.concat_tables([ours, theirs])
    # A row without an id of its own was given its span id, which depends on its place in the file.
    columns = [pc.if_else(pc.equal(both["request_id"], both["span_id"]), None, both["request_id"])]
    columns += both.select(_COMPARED).columns
    columns += [
        pc.map_lookup(both["attributes"], label, "first") for label in _labels(ours) & _labels(theirs)
    ]
    kinds = np.zeros(len(both), np.int64)  # equal for equal rows
    for column in columns:
        kinds = codes(pa.array(kinds * (len(both) + 1) + codes(column) + 1))
    return np.isin(np.arange(len(ours)), paired(kinds[: len(ours)], kinds[len(ours) :])[0])


def _labels(requests: pa.Table) -> set[str]:
    return {key for chunk in requests["attributes"].chunks for key in pc.unique(chunk.keys).to_pylist()}
