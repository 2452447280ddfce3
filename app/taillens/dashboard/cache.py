"""Answers kept between page views, shared by everyone who looks at the same thing."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

REFRESH_S = 10

_MOST_ENTRIES = 32
_MOST_REQUESTS = 3_000_000  # held by all entries but the newest
_REST = 4  # a refresh waits so many times as long as the last one took, which leaves the CPU to ingest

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

    def get(self, key: Hashable, version: Hashable, make: Callable[[], T], *, live: bool = False) -> T:
        """Made again when `version` has changed. A live one always has, so it is made at a measured pace."""
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
        with entry.lock:  # two people on one incident wait for one diagnosis
            resting = live and self._clock() - entry.made_s < max(REFRESH_S - 1, _REST * entry.cost_s)
            if entry.value is None or (entry.version != version and not resting):
                started = self._clock()
                entry.value, entry.version = make(), version
                entry.made_s = self._clock()
                entry.cost_s = entry.made_s - started
            value: T = entry.value
        self._evict()
        return value

    def _evict(self) -> None:
        with self._lock:
            held = 0
            for age, (key, entry) in enumerate(reversed(list(self._entries.items()))):
                size: int = getattr(entry.value, "size", 0) if age else 0
                held += size
                if age >= _MOST_ENTRIES or (size and held > _MOST_REQUESTS):
                    del self._entries[key]
