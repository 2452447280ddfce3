"""An LRU cache of results, shared by all visitors, that limits how often a live view is recomputed."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

REFRESH_S = 10
# A result is reused for this many times as long as it took to compute.
REFRESH_COOLDOWN = 4
PAGE_COOLDOWN = 12  # longer, so that the timer recomputes a live view before a click has to

_MOST_ENTRIES = 32
_MOST_BYTES = 400 * 2**20  # held by all entries but the newest

T = TypeVar("T")


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None
    version: Hashable = None
    made_s: float = 0
    cost_s: float = 0


class Cache:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def get(
        self, key: Hashable, version: Hashable, make: Callable[[], T], cooldown: float = PAGE_COOLDOWN
    ) -> T:
        """Made again when `version` has changed, but not within `cooldown` times as long as it last took.

        A live run changes all the time, and its diagnoses must leave the CPU to ingest.
        """
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
        # Everyone waits for a view's first diagnosis, and nobody for someone else's refresh.
        if entry.lock.acquire(blocking=entry.value is None):
            try:
                cooled_down = self._clock() - entry.made_s >= max(REFRESH_S - 1, cooldown * entry.cost_s)
                if entry.value is None or (entry.version != version and cooled_down):
                    started = self._clock()
                    entry.value, entry.version = make(), version
                    entry.made_s = self._clock()
                    entry.cost_s = entry.made_s - started
            finally:
                entry.lock.release()
        self._evict()
        return cast(T, entry.value)

    def _evict(self) -> None:
        with self._lock:
            held = 0
            for age, (key, entry) in enumerate(reversed(list(self._entries.items()))):
                size: int = getattr(entry.value, "size", 0) if age else 0
                held += size
                if age >= _MOST_ENTRIES or (size and held > _MOST_BYTES):
                    del self._entries[key]
