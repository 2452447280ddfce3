"""Tail-latency diagnosis for LLM inference.

import taillens

result = taillens.diagnose("spans.jsonl.gz", slo="ttft=200ms")
result.metrics.e2e_ms.p99
taillens.tables(result)["phases"]
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from taillens_data.errors import InputError, NoDataError, TaillensError

if TYPE_CHECKING:
    from taillens.api import diagnose, import_files, requests, runs, timeline
    from taillens.comparing import compare
    from taillens.frames import tables
    from taillens.loading import ReadOptions, Trace, load
    from taillens.predicting import tune, whatif

__all__ = [
    "InputError",
    "NoDataError",
    "ReadOptions",
    "TaillensError",
    "Trace",
    "compare",
    "diagnose",
    "import_files",
    "load",
    "requests",
    "runs",
    "tables",
    "timeline",
    "tune",
    "whatif",
]

# Imported on first use, so that `taillens --help` starts without pandas or DuckDB.
_HOMES = {"ReadOptions": "loading", "Trace": "loading", "load": "loading", "tables": "frames"}
_HOMES |= {"compare": "comparing", "tune": "predicting", "whatif": "predicting"}


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"taillens.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'taillens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
