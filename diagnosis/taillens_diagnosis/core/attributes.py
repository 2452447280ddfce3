"""Looks up requests' attributes. Arrow's own `map_lookup` takes ten times as long for each key."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_ENTRIES = pa.list_(pa.struct([("key", pa.string()), ("value", pa.string())]))


class Attributes:
    def __init__(self, maps: pa.ChunkedArray) -> None:
        entries = maps.cast(_ENTRIES).combine_chunks()
        keys, self._values = pc.list_flatten(entries).flatten()
        encoded = keys.dictionary_encode()
        self._codes, self._keys = encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
        self._request, self._requests = pc.list_parent_indices(entries).to_numpy(), len(entries)

    def commonest_first(self) -> list[str]:
        return [self._keys[code] for code in np.argsort(-np.bincount(self._codes), kind="stable")]

    def of(self, key: str) -> pa.Array:
        """Each request's value, or null."""
        if key not in self._keys:
            return pa.nulls(self._requests, pa.string())
        own, places = np.flatnonzero(self._codes == self._keys.index(key)), np.full(self._requests, -1)
        places[self._request[own[::-1]]] = own[::-1]  # of a repeated key, the first is written last
        return self._values.take(pa.array(places, mask=places < 0))
