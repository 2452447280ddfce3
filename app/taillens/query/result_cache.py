"""Caches the results of large windows in the store.

They are typed MessagePack, so a store from elsewhere can make nothing run.
"""

import hashlib
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from taillens.query.access import open_now
from taillens.query.code_hash import code_hash
from taillens.query.dataset import Dataset
from taillens.query.packing import DamagedError, decode, encode
from taillens.query.stored import StoredWindow
from taillens.query.streamed import StreamedDataset
from taillens_data.errors import TaillensError
from taillens_data.query import LATEST
from taillens_data.store import StoreAccess
from taillens_data.window import MARGIN_NS
from taillens_diagnosis.core.options import AnalysisOptions

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ResultCache:
    """Its key covers the rows, the options and this version of the code."""

    window: StoredWindow
    key: str

    @classmethod
    def of(cls, dataset: Dataset, options: AnalysisOptions) -> "ResultCache | None":
        """None for a small window, and while the newest requests are provisional and the result changes."""
        if not isinstance(dataset, StreamedDataset):
            return None
        window = dataset.stored
        run, until_ns = window.stats.scan_range.run, options.window.until_ns or LATEST
        settled_ns = min(until_ns, run.last_ns or 0) + run.longest_ns + MARGIN_NS
        if options.now_ns is not None and options.now_ns < settled_ns:
            return None
        asked = repr((code_hash(), window.stats.fingerprint, replace(options, now_ns=None)))
        return cls(window, hashlib.sha256(asked.encode()).hexdigest())

    def get(self, name: str, kind: type[_Result]) -> _Result | None:
        with self.window.opened() as store:
            data = store.cache_get(f"{name} {self.key}")
        try:
            return None if data is None else decode(data, kind)
        except DamagedError:
            return None

    def put(self, **results: object) -> None:
        """If the store is busy or cannot be written, the result is only computed again next time."""
        with suppress(TaillensError):
            with self.window.opened() as store:
                folder, writable = store.folder, not store.read_only
                if writable:
                    return self._put(store, results)
            with closing(open_now(folder, write=True)) as store:
                return self._put(store, results)

    def _put(self, store: StoreAccess, results: dict[str, object]) -> None:
        for name, result in results.items():
            store.cache_put(self.window.stats.scan_range.run.run_id, f"{name} {self.key}", encode(result))
