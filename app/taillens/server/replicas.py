"""A bound on distinct replicas, against a sender whose replica name changes with every request."""

import math
import threading
import time
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Rows

# A restarted engine comes back under a new name, so only the recent ones count.
_ACTIVE_S = 3600
_REFUSING_S = 300  # the problem lasts this long after a refusal, so that a quiet replica is one alert


class ReplicaLimit:
    def __init__(self, limit: int) -> None:
        self.message = (
            f"More than {limit:,} replicas reported within an hour, and further ones were left out; "
            "set --replica-from to an attribute that names the engine, or raise limits.max_replicas."
        )
        self._limit = limit
        self._last_seen: dict[str, float] = {}
        self._lock = threading.Lock()
        self._refused_at = -math.inf

    def problem(self) -> str | None:
        return self.message if time.monotonic() - self._refused_at < _REFUSING_S else None

    def admit(self, rows: Rows) -> tuple[Rows, int]:
        """The rows of the replicas that fit, and how many rows are left out."""
        tables = {"requests": rows.requests, "steps": rows.steps, "samples": rows.samples}
        names = [
            name for table in tables.values() for name in pc.unique(table["replica"]).drop_null().to_pylist()
        ]
        refused = self._refuse(names)
        if not refused:
            return rows, 0
        self._refused_at = time.monotonic()
        fits = ~pc.field("replica").isin(pa.array(refused, pa.string()))
        kept = {name: table.filter(fits) for name, table in tables.items()}
        lost = {name: tables[name].num_rows - kept[name].num_rows for name in tables}
        skipped, warnings = rows.skipped + lost["requests"], (*rows.warnings, self.message)
        return replace(rows, **kept, skipped=skipped, warnings=warnings), sum(lost.values())

    def _refuse(self, names: list[str]) -> list[str]:
        now = time.monotonic()
        with self._lock:
            if len(self._last_seen) + len(names) > self._limit:
                self._last_seen = {name: at for name, at in self._last_seen.items() if now - at < _ACTIVE_S}
            for name in names:
                if name in self._last_seen or len(self._last_seen) < self._limit:
                    self._last_seen[name] = now
            return [name for name in names if name not in self._last_seen]
