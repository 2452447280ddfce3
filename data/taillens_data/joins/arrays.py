"""Arrow operations that the joins share."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.tables import first_rows
from taillens_data.window import Window

Positions = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]
_SAMPLE_ROWS = 50_000


def distinct(table: pa.Table, key: Sequence[str]) -> pa.Table:
    """The first row under each key, in order."""
    firsts = first_rows(table.select(key))
    return table if len(firsts) == table.num_rows else table.take(firsts)


def paired(ours: Positions, theirs: Positions) -> tuple[Positions, Positions]:
    """The positions of equal numbers, one to one: the first of ours with the first of theirs, and so on."""

    def with_rank(numbers: Positions) -> Positions:
        order = np.argsort(numbers, kind="stable")
        rank = np.empty(len(numbers), np.int64)
        rank[order] = np.arange(len(numbers)) - np.searchsorted(numbers[order], numbers[order])
        return numbers * (len(ours) + len(theirs)) + rank

    return np.intersect1d(with_rank(ours), with_rank(theirs), assume_unique=True, return_indices=True)[1:]


def sampled(table: pa.Table) -> pa.Table:
    """Evenly spaced rows, enough to tell what is usual."""
    step = table.num_rows // _SAMPLE_ROWS + 1
    return table if step == 1 else table.take(np.arange(0, table.num_rows, step))


def with_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    field = table.schema.field(name)
    return table.set_column(table.schema.get_field_index(name), field, values.cast(field.type))


def holds(values: pa.ChunkedArray, wanted: str) -> pa.ChunkedArray:
    return pc.equal(values, wanted).fill_null(False)


def translated(values: pa.Array | pa.ChunkedArray, old: pa.Array, new: pa.Array) -> pa.ChunkedArray:
    """Each value that is in `old` replaced by the one beside it in `new`."""
    return pc.coalesce(pc.take(new, pc.index_in(values, value_set=old, skip_nulls=True)), values)


def joined(*parts: pa.Array | pa.ChunkedArray | str) -> pa.ChunkedArray:
    """Text put end to end, row by row; null where any part is."""
    return pc.binary_join_element_wise(
        *(part if isinstance(part, str) else part.cast(pa.string()) for part in parts), ""
    )


def text_before(values: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    return pc.list_element(pc.split_pattern(values, mark, max_splits=1), 0)


def positions(flags: pa.ChunkedArray) -> Positions:
    return np.flatnonzero(mask(flags))


def without(table: pa.Table, rows: Positions) -> pa.Table:
    kept = np.ones(table.num_rows, bool)
    kept[rows] = False
    return table.filter(kept)


def arriving(requests: pa.Table, window: Window) -> pa.Table:
    """Requests without a time count as the earliest."""
    arrival = pc.field("arrival_ns")
    if window.since_ns is not None:
        requests = requests.filter(arrival >= window.since_ns)
    if window.until_ns is not None:
        requests = requests.filter((arrival < window.until_ns) | arrival.is_null())
    return requests


def distinct_pairs(left: pa.ChunkedArray, right: pa.ChunkedArray) -> frozenset[tuple[str, str]]:
    pairs = pa.table({"left": left, "right": right}).group_by(["left", "right"]).aggregate([])
    return frozenset(zip(pairs["left"].to_pylist(), pairs["right"].to_pylist(), strict=True))


def codes(values: pa.ChunkedArray) -> Positions:
    """A number for each distinct value, and -1 for null."""
    found = pc.index_in(values, value_set=pc.unique(values), skip_nulls=True)
    return np.asarray(found.fill_null(-1).to_numpy(zero_copy_only=False), np.int64)


def unique_keys(keys: pa.ChunkedArray) -> pa.Array:
    """The keys, with null in place of any that repeats."""
    numbers = codes(keys) + 1
    return pc.if_else(np.bincount(numbers)[numbers] == 1, keys, None).combine_chunks()


def with_entry(attributes: pa.ChunkedArray, key: str, values: pa.ChunkedArray) -> pa.Array:
    """Each row's map with one more entry, unless it has that key."""
    offsets = np.arange(len(values) + 1, dtype=np.int32)
    entry = pa.MapArray.from_arrays(offsets, pa.repeat(key, len(values)), values.combine_chunks())
    return merged_maps([attributes, pa.chunked_array([entry])])


def merged_maps(maps: Sequence[pa.ChunkedArray], without: Sequence[str] = ()) -> pa.Array:
    """Row by row, the first value under each key."""
    parts = []
    for each in maps:
        entries = each.cast(pa.list_(pa.struct([each.type.key_field, each.type.item_field])))
        keys, values = pc.list_flatten(entries).flatten()
        parts.append(pa.table({"owner": pc.list_parent_indices(entries), "key": keys, "value": values}))
    every = pa.concat_tables(parts).filter(~pc.field("key").isin(pa.array(without, pa.string())))
    every = distinct(every, ["owner", "key"]).sort_by("owner")
    offsets = np.searchsorted(every["owner"].to_numpy(), np.arange(len(maps[0]) + 1)).astype(np.int32)
    return pa.MapArray.from_arrays(offsets, every["key"].combine_chunks(), every["value"].combine_chunks())


def mask(flags: pa.Array) -> Mask:
    """Null counts as false."""
    return np.asarray((flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False))


def floats(values: pa.Array) -> Floats:
    """Null becomes NaN."""
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
