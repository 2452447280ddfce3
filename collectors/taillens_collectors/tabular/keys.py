"""The keys of a table's rows: those that `Sink.add_request` derives, so stored ones stay valid.

A key is a hash of the `Request` in MessagePack. Here those bytes are made from whole columns.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.msgpack import encode
from numpy.typing import NDArray

from taillens_collectors.core.records import Request
from taillens_collectors.core.sink import TRACE_ID_BYTES, Sink
from taillens_collectors.tabular.latencies import Durations
from taillens_collectors.tabular.table import by_spelling, known, only

Piece: TypeAlias = bytes | pa.Array  # of an encoded request: the same for all rows, or each row's own

_FLOAT64, _UINT64 = 0xCB, 0xCF  # MessagePack's marks
_SLICE_ROWS = 1024  # hashing them holds the GIL, for which the thread that reads must wait


class Unkeyed(NamedTuple):
    """Requests, by the fields of `Request`."""

    columns: Mapping[str, pa.Array]
    constants: Mapping[str, object]
    durations: Mapping[str, Durations]
    labels: Mapping[str, pa.Array]  # they stand for the attributes in a key
    unhashed: Mapping[
        str, pa.Array
    ]  # columns that replace those above, and leave the keys as they were stored


def derived_keys(requests: Unkeyed, sink: Sink) -> tuple[pa.Array, pa.Array]:
    """The trace ids and span ids."""
    ids, pieces = requests.columns["request_id"], list[Piece]()
    for piece in _pieces(requests):
        joins = pieces and isinstance(pieces[-1], bytes) and isinstance(piece, bytes)
        pieces.append(pieces.pop() + piece if joins else piece)
    unique, digests = known(ids) & known(requests.columns["arrival_ns"]), []
    for start in range(0, len(ids), _SLICE_ROWS):
        part = slice(start, start + _SLICE_ROWS)
        sliced = (piece if isinstance(piece, bytes) else piece[part] for piece in pieces)
        contents = pc.binary_join_element_wise(*sliced, b"").to_numpy(zero_copy_only=False)
        digests.append(b"".join(sink.digests(contents.tolist(), unique[part].tolist())))
    table = np.frombuffer(b"".join(digests), np.uint8).reshape(len(ids), -1)
    return _hex(table[:, :TRACE_ID_BYTES]), _hex(table[:, TRACE_ID_BYTES:])


def _pieces(requests: Unkeyed) -> Iterator[Piece]:
    columns, constants, durations, labels, _ = requests
    yield encode(Request()).partition(encode("trace_id"))[0]  # the number of fields
    for name, constant in (msgspec.structs.asdict(Request()) | dict(constants)).items():
        yield encode(name)
        if name == "request_id":
            ids = columns[name].fill_null("").cast(pa.binary())
            yield by_spelling(pc.binary_length(ids), _text_header, pa.binary())
            yield ids
        elif name == "attributes" and labels:
            counts = pa.array(sum(known(cells).astype(np.int64) for cells in labels.values()))
            yield by_spelling(counts, _list_header, pa.binary())
            yield from (_label(key, cells) for key, cells in labels.items())
        elif name in durations:
            yield _duration(durations[name])
        else:
            yield _values(columns[name]) if name in columns else encode(constant)


def _text_header(size: int) -> bytes:
    return encode(" " * size)[: -size or None]


def _list_header(size: int) -> bytes:
    return encode([None] * size)[: -size or None]


def _label(key: str, cells: pa.Array) -> Piece:
    return by_spelling(cells, lambda cell: encode((key, cell)), pa.binary()).fill_null(b"")


def _values(values: pa.Array) -> Piece:
    least, most = pc.min_max(values).as_py().values()
    if least is None or (least == most and not values.null_count):
        return encode(least)
    if isinstance(least, int) and least >= 2**32:  # dates, which are nearly all distinct
        encoded = only(_marked(_UINT64, values.fill_null(0).to_numpy().astype(">u8")), known(values))
    else:
        encoded = by_spelling(values, encode, pa.binary())
    return encoded.fill_null(encode(None))


def _duration(durations: Durations) -> Piece:
    floats = durations.known & ~durations.exact
    whole = np.where(exact := durations.known & durations.exact, durations.ns, 0).astype(np.int64)
    others = _values(pa.array(whole, mask=~exact))
    return (
        pc.if_else(floats, _marked(_FLOAT64, durations.ns.astype(">f8")), others) if floats.any() else others
    )


def _marked(mark: int, numbers: NDArray[np.generic]) -> pa.Array:
    """Each number's bytes, after the mark."""
    rows = np.rec.fromarrays([np.full(len(numbers), mark, np.uint8), numbers])
    kind = pa.binary(rows.itemsize)
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(rows.tobytes())]).cast(pa.binary())


def _hex(rows: NDArray[np.uint8]) -> pa.Array:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * 2 * rows.shape[1]
    text = np.ascontiguousarray(rows).data.hex().encode()
    return pa.StringArray.from_buffers(len(rows), pa.py_buffer(offsets), pa.py_buffer(text))
