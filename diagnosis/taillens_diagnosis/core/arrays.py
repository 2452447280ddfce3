"""Array types and the few conversions that every analysis needs."""

from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

MS = 1e6
SECOND = 1e9


def floats(column: pa.ChunkedArray | pa.Array) -> Floats:
    """A numeric column, with NaN for unknown."""
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray(values, dtype=np.float64)


def mask(column: pa.ChunkedArray | pa.Array) -> Mask:
    """A boolean column, with False for unknown."""
    return np.asarray(column.fill_null(False).to_numpy(zero_copy_only=False), dtype=np.bool_)


def known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def lower_quantile(values: Floats, share: float) -> float:
    """A quantile that is one of the values, so that it scales exactly with them."""
    return float(np.quantile(values, share, method="lower"))


def true_ranges(flags: Mask) -> tuple[Ints, Ints]:
    """The first index of each stretch of True, and the index after its last."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]


def ranges(first: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Every `(k, i)` with `first[k] <= i < stop[k]`, as two arrays."""
    counts = np.maximum(stop - first, 0)
    owner = np.repeat(np.arange(len(first)), counts)
    return owner, np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts - first, counts)


def hashed(names: pa.ChunkedArray) -> NDArray[np.uint64]:
    """The same on every machine. 0 for unknown."""
    encoded = names.combine_chunks().dictionary_encode()
    digests = b"".join(
        blake2b(name.encode(), digest_size=8).digest() for name in encoded.dictionary.to_pylist()
    )
    return np.asarray(np.frombuffer(digests + bytes(8), "<u8")[encoded.indices.fill_null(-1).to_numpy()])


def rolling_mean(values: Floats, size: int) -> Floats:
    """Over a centred window of an odd size, which shrinks at either end."""
    sums, index = np.r_[0, np.cumsum(values)], np.arange(len(values))
    low, high = np.maximum(index - size // 2, 0), np.minimum(index + size // 2 + 1, len(values))
    return np.asarray((sums[high] - sums[low]) / (high - low))


def rolling_median(values: Floats, size: int) -> Floats:
    """Over the same window, which must be small. What is not finite is left out."""
    if not len(values):
        return values
    padded = np.pad(np.where(np.isfinite(values), values, np.nan), size // 2, constant_values=np.nan)
    windows = np.sort(sliding_window_view(padded, size), axis=1)  # NaN goes last
    counts, index = (~np.isnan(windows)).sum(axis=1), np.arange(len(values))
    return np.asarray((windows[index, (counts - 1) // 2] + windows[index, counts // 2]) / 2)


def group_medians(groups: Ints, values: Floats) -> tuple[Ints, Floats]:
    """The groups in order, and the median of each."""
    rank = np.empty(len(values), np.int64)
    rank[by_value := np.argsort(values)] = np.arange(len(values))
    # One sort of plain numbers is over twice as quick as `lexsort`.
    in_order, ranks = np.divmod(np.sort(groups * len(values) + rank), max(len(values), 1))
    order, first = by_value[ranks], np.flatnonzero(np.diff(in_order, prepend=in_order[:1] - 1))
    each, counts = in_order[first], np.diff(first, append=len(values))
    return each, (values[order[first + (counts - 1) // 2]] + values[order[first + counts // 2]]) / 2


def ranks(values: Floats) -> Floats:
    """Equal values share the mean of their ranks."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[place])
