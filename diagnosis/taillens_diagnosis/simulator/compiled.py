"""numba's compiler, with each function's signature kept for the type checker."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

_Function = TypeVar("_Function", bound=Callable[..., object])

_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_SOURCE_HASH = hashlib.sha256(_SOURCE).hexdigest()[:8]


def compiled(function: _Function) -> _Function:
    """For a function that only compiled code calls. It cannot allocate, and so counts no references."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(_Function, numba.njit(error_model="numpy", **options)(function))


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """numba's own first imports its whole compiler, and scipy with it. Cached code needs only the runtime."""

    def load_overload(self, signature: object, context: object) -> object:
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def entry_point(function: _Function) -> _Function:
    """For a function that Python calls. Its machine code is cached on disk."""
    # numba notices a change only in the function's own file, so the cache is named after all of ours.
    function.__qualname__ += f"_{_SOURCE_HASH}"
    machine_code = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # nowhere to write a cache
        machine_code._cache = _QuickCache(function)
    return cast(_Function, machine_code)
