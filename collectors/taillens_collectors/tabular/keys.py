"""The keys of a table's rows: those that `Sink.add_request` derives, so stored ones stay valid."""

from collections.abc import Iterable, Mapping
from itertools import repeat

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from taillens_collectors.core.records import Request
from taillens_collectors.core.sink import TRACE_ID_BYTES, Sink
from taillens_collectors.tabular.latencies import Durations
from taillens_collectors.tabular.table import known

# It is encoded as a `Request` is, and takes its fields by position.
_Row = msgspec.defstruct("_Row", Request.__struct_fields__, gc=False)
_SLICE_ROWS = 4096  # few enough for their Python objects to stay in the CPU's cache


def derived_keys(
    columns: Mapping[str, pa.Array],
    constants: Mapping[str, object],
    durations: Mapping[str, Durations],
    labels: Mapping[str, pa.Array],
    sink: Sink,
) -> tuple[pa.Array, pa.Array]:
    """The trace ids and span ids. `columns` and `constants` are fields of `Request`."""
    ids, encode = columns["request_id"], msgspec.msgpack.Encoder().encode
    defaults = msgspec.structs.asdict(Request()) | dict(constants)
    given = {name: _objects(each) for name, each in columns.items() if name != "request_id"}
    given["request_id"] = ids.fill_null("").to_numpy(zero_copy_only=False)
    given |= {name: _numbers(each) for name, each in durations.items() if each.known.any()}
    pairs = [_objects(cells, name) for name, cells in labels.items()]
    has_gaps = any(cells.null_count for cells in labels.values())
    unique, digests = known(ids) & known(columns["arrival_ns"]), []
    for start in range(0, len(ids), _SLICE_ROWS):
        part = slice(start, start + _SLICE_ROWS)
        fields: dict[str, Iterable[object]] = {name: repeat(value) for name, value in defaults.items()}
        fields |= {name: values[part].tolist() for name, values in given.items()}
        if pairs:
            attributes = zip(*(each[part].tolist() for each in pairs), strict=True)
            fields["attributes"] = (list(filter(None, row)) for row in attributes) if has_gaps else attributes
        digests.append(
            b"".join(sink.digests(map(encode, map(_Row, *fields.values())), unique[part].tolist()))
        )
    table = np.frombuffer(b"".join(digests), np.uint8).reshape(len(ids), -1)
    return _hex(table[:, :TRACE_ID_BYTES]), _hex(table[:, TRACE_ID_BYTES:])


def _objects(values: pa.Array, key: str | None = None) -> NDArray[np.generic]:
    """An array whose `tolist` gives the values, each after `key` if there is one, and None for null."""
    if pa.types.is_integer(values.type) and not values.null_count:
        return np.asarray(values)
    encoded = values.dictionary_encode()
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False).tolist()
    objects = np.fromiter([*(distinct if key is None else zip(repeat(key), distinct)), None], object)
    return np.asarray(objects[encoded.indices.fill_null(-1).to_numpy()])


def _numbers(durations: Durations) -> NDArray[np.generic]:
    if durations.known.all() and not durations.exact.any():
        return durations.ns
    numbers, exact = durations.ns.astype(object), durations.exact & durations.known
    numbers[exact] = durations.ns[exact].astype(np.int64)
    numbers[~durations.known] = None
    return numbers


def _hex(rows: NDArray[np.uint8]) -> pa.Array:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * 2 * rows.shape[1]
    text = np.ascontiguousarray(rows).data.hex().encode()
    return pa.StringArray.from_buffers(len(rows), pa.py_buffer(offsets), pa.py_buffer(text))
