"""Arrow operations that the joins share."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def numbered(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """These columns, and each row's position as `row`."""
    return table.select(columns).append_column("row", pa.array(np.arange(table.num_rows)))


def distinct(table: pa.Table, key: Sequence[str]) -> pa.Table:
    """The first row under each key, in order."""
    firsts = numbered(table, key).group_by(key).aggregate([("row", "min")])["row_min"]
    return table if len(firsts) == table.num_rows else table.take(np.sort(firsts.to_numpy()))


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
