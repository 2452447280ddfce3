"""Fills numba's cache while the server starts, so that the first page does not wait for the compiler."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SCRIPT = "from taillens_diagnosis.replay.run import warm_up; warm_up()"


@contextmanager
def compiling_replay() -> Iterator["subprocess.Popen[bytes]"]:
    """In a process of its own, since the compiler holds the GIL. If it fails, the first use compiles."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen([sys.executable, "-P", "-c", _SCRIPT], stdin=quiet, stderr=quiet) as compiler:
        try:
            yield compiler
        finally:
            compiler.kill()
