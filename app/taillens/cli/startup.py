"""What a command that ends in seconds does to start and stop sooner. benchmarks/startup.py measures it."""

import atexit
import gc
import sys
from importlib.abc import MetaPathFinder

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # Python's 700 searches the modules' own objects over and over


def collect_garbage_rarely() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or the interpreter would search them once more as it exits


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def keep_arrow_from_importing_pandas() -> None:
    """Arrow imports pandas with its first array, only to recognise its types.

    Told once that there is none, it does not look again until something is converted to pandas.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
