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
    from taillens.api.comparing import compare
    from taillens.api.diagnosing import diagnose, requests, runs, timeline
    from taillens.api.predicting import tune, whatif
    from taillens.api.sizing import capacity
    from taillens.api.sql import sql
    from taillens.query.importing import import_files
    from taillens.query.loading import ReadOptions, Trace, load
    from taillens.render.frames import tables

__all__ = [
    "InputError",
    "NoDataError",
    "ReadOptions",
    "TaillensError",
    "Trace",
    "capacity",
    "compare",
    "diagnose",
    "import_files",
    "load",
    "requests",
    "runs",
    "sql",
    "tables",
    "timeline",
    "tune",
    "whatif",
]

# Imported on first use, so that `taillens --help` starts without pandas or DuckDB.
_MODULES = dict.fromkeys(["ReadOptions", "Trace", "load"], "query.loading") | {"tables": "render.frames"}
_MODULES |= {"compare": "api.comparing", "tune": "api.predicting", "whatif": "api.predicting"}
_MODULES |= {"capacity": "api.sizing", "import_files": "query.importing", "sql": "api.sql"}


def __getattr__(name: str) -> Any:
    if name in __all__:
        import_module("taillens.render.notebook").add_views()
        return getattr(import_module(f"taillens.{_MODULES.get(name, 'api.diagnosing')}"), name)
    raise AttributeError(f"module 'taillens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
