"""Array types and the few conversions that every analysis needs."""

from hashlib import blake2b

import numpy as np
import pandas as pd
import pyarrow as pa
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


def exactly_summable(ms: Floats) -> Floats:
    """Rounded to about a nanosecond, as a binary fraction: their sum is then the same in any order."""
    return np.round(ms * 2**20) / 2**20


def lower_quantile(values: Floats, share: float) -> float:
    """A quantile that is one of the values, so that it scales exactly with them."""
    rank = int((len(values) - 1) * share)
    return float(np.partition(values, rank)[rank])


def true_ranges(flags: Mask) -> tuple[Ints, Ints]:
    """The first index of each run of True, and the index after its last."""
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
    return np.array(pd.Series(values).rolling(size, center=True, min_periods=1).mean())


def rolling_median(values: Floats, size: int) -> Floats:
    """Over the same window. What is not finite is left out."""
    return np.array(pd.Series(values).rolling(size, center=True, min_periods=1).median())


def group_medians(groups: Ints, values: Floats) -> tuple[Ints, Floats]:
    """The groups in order, and the median of each."""
    medians = pd.Series(values).groupby(groups).median()
    return np.array(medians.index), np.array(medians)


def ranks(values: Floats) -> Floats:
    """Equal values share the mean of their ranks."""
    return np.array(pd.Series(values).rank())


def change_point(values: Floats | Mask, rise: bool = False) -> int:
    """How many of the values come before the likeliest step in their mean, or the likeliest `rise`.

    CUSUM always finds one, so the caller must test whether the two sides differ.
    """
    shortfall = np.cumsum(np.mean(values) - values)
    return int((shortfall if rise else np.abs(shortfall)).argmax()) + 1
