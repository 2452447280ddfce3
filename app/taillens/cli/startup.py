"""What a command that ends in seconds does to start and stop sooner. benchmarks/startup.py measures it."""

import atexit
import gc

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # Python's 700 searches the modules' own objects over and over


def collect_garbage_rarely() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or the interpreter would search them once more as it exits
