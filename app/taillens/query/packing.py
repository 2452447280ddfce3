"""Dataclasses with arrays as typed MessagePack, so that a file from elsewhere can make nothing run."""

from typing import Any, TypeVar

import msgspec
import numpy as np

_Result = TypeVar("_Result")


class DamagedError(Exception):
    pass


def encode(result: object) -> bytes:
    return msgspec.msgpack.encode(result, enc_hook=_plain)


def decode(data: bytes, kind: type[_Result]) -> _Result:
    try:
        return msgspec.msgpack.decode(data, type=kind, dec_hook=_array)
    except (msgspec.DecodeError, ValueError, TypeError) as error:
        raise DamagedError(str(error)) from error


def _plain(value: np.ndarray | np.generic) -> object:
    """An array is its type, the type of its bytes, its shape and its bytes."""
    if isinstance(value, np.generic):
        return value.item()
    numbers = value.astype(np.float64) if value.dtype == object else value
    return numbers.dtype.str, numbers.dtype.str, value.shape, numbers.tobytes()


def _array(_: type, value: Any) -> np.ndarray:
    dtype, stored, shape, items = value
    return np.broadcast_to(np.frombuffer(items, stored), shape).astype(dtype)
