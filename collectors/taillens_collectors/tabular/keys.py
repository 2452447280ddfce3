"""The keys of a table's rows: hashes of their values, so that importing a file again adds nothing."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pandas.util import hash_array

from taillens_data.joins.arrays import Mask

Hashes = NDArray[np.uint64]


class Keys:
    """Makes the keys of one file's chunks, which must come in order."""

    def __init__(self) -> None:
        self._sum_before = np.uint64(0)

    def of(self, columns: Iterable[pa.Array], unique: Mask) -> tuple[pa.Array, pa.Array]:
        """The trace ids and span ids. A row that is not `unique` is told apart by all the rows before it."""
        own = np.zeros(len(unique), np.uint64)
        for column in columns:
            own = np.where(column.is_valid(), hash_array(own + _hashes(column)), hash_array(own))
        sums = own.cumsum() + self._sum_before
        self._sum_before = sums[-1]
        span = hash_array(np.where(unique, own, sums))
        return _hex(np.column_stack([own, span])), _hex(span)


def _hashes(column: pa.Array) -> Hashes:
    if not pa.types.is_string(column.type):
        return hash_array(column.fill_null(0).to_numpy())
    encoded = column.fill_null("").dictionary_encode()
    distinct = hash_array(encoded.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    return np.asarray(distinct[encoded.indices])


def _hex(rows: Hashes) -> pa.Array:
    text = rows.astype(">u8").tobytes().hex().encode()
    return pa.array(np.frombuffer(text, f"S{len(text) // len(rows)}")).cast(pa.string())
