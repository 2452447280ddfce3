"""numba's compiler, with each function's signature kept for the type checker."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable
from numpy.typing import NDArray

_Function = TypeVar("_Function", bound=Callable[..., object])

_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_SOURCE_HASH = hashlib.sha256(_SOURCE).hexdigest()[:8]


def compiled(function: _Function) -> _Function:
    """Compiled code can then call the function, and inlines it. For Python it stays as it is."""
    return cast(_Function, register_jitable(error_model="numpy", forceinline=True)(function))


@numba.njit(forceinline=True, locals={"address": numba.types.voidptr})  # type: ignore[untyped-decorator]
def borrowed(array: NDArray[Any]) -> Any:
    """A view whose references are not counted, which would double the time of some replays.

    Nothing keeps its memory alive, so use it only on an array that the Python caller holds.
    """
    address = array.ctypes.data
    return numba.carray(address, array.shape, array.dtype)


def entry_point(function: _Function) -> _Function:
    """For a function that Python calls. Its machine code is cached on disk."""
    # numba notices a change only in the function's own file, so the cache is named after all of ours.
    function.__qualname__ += f"_{_SOURCE_HASH}"
    try:
        return cast(_Function, numba.njit(function, error_model="numpy", nogil=True, cache=True))
    except RuntimeError:  # no folder can be written, so every process compiles
        return cast(_Function, numba.njit(function, error_model="numpy", nogil=True))
