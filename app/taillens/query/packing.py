"""Results as typed MessagePack, so that a file from elsewhere can make nothing run."""

from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

_Result = TypeVar("_Result")

_NARROW = (np.uint8, np.int16, np.int32)


class DamagedError(Exception):
    pass


def encode(result: object) -> bytes:
    return msgspec.msgpack.encode(result, enc_hook=_plain)


def decode(data: bytes | None, kind: type[_Result]) -> _Result:
    if data is None:
        raise DamagedError("it is missing")
    try:
        return msgspec.msgpack.decode(data, type=kind, dec_hook=_restored)
    except (msgspec.DecodeError, ValueError, TypeError, OSError, pa.ArrowException) as error:
        raise DamagedError(str(error)) from error


def _plain(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, pa.Table):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), value.schema) as writer:
            writer.write_table(value)
        return memoryview(sink.getvalue())
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"{type(value)} cannot be kept")
    if value.dtype == object:
        return "text", "text", value.shape, value.ravel().tolist()
    stored = _narrowest(value.ravel())
    return value.dtype.str, stored.dtype.str, value.shape, np.ascontiguousarray(stored).data


def _narrowest(values: np.ndarray) -> np.ndarray:
    """Without loss: one value if all are the same, and small integers where they are that."""
    if len(values) < 2:
        return values
    low, high = values.min(), values.max()
    if low == high or (low != low and np.isnan(values).all()):
        return values[:1]
    for kind in _NARROW:
        if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max and low % 1 == high % 1 == 0:
            return narrow if np.array_equal(narrow := values.astype(kind), values) else values
    return values


def _restored(kind: type, value: Any) -> object:
    if kind is pa.Table:
        table = pa.ipc.open_stream(value).read_all()
        table.validate(full=True)
        return table
    dtype, stored, shape, items = value
    if dtype == "text":
        return np.array(items, dtype=object).reshape(shape)
    flat = np.frombuffer(items, dtype=stored)
    return np.full(shape, flat[0], dtype) if len(flat) == 1 else flat.astype(dtype).reshape(shape)
