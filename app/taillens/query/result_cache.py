"""Keeps the answer to a question about a large window, so that asking it again reads no request."""

import hashlib
from dataclasses import dataclass, replace

from taillens.query.code_hash import code_hash
from taillens.query.dataset import Dataset
from taillens.query.packing import DamagedError, decode, encode
from taillens.query.streamed import StreamedDataset
from taillens_data.query import LATEST
from taillens_data.store import derived
from taillens_data.store.derived import Derived
from taillens_data.window import MARGIN_NS
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis


@dataclass(frozen=True)
class ResultCache:
    """Its name covers the rows, the options and this version of the code."""

    files: Derived
    name: str

    @classmethod
    def of(cls, dataset: Dataset, options: AnalysisOptions) -> "ResultCache | None":
        """None for a small window, and while the newest requests are provisional and the result changes."""
        if not isinstance(dataset, StreamedDataset):
            return None
        stats, until_ns = dataset.stored.stats, options.window.until_ns or LATEST
        run = stats.scan_range.run
        settled_ns = min(until_ns, run.last_ns or 0) + run.longest_ns + MARGIN_NS
        if options.now_ns is not None and options.now_ns < settled_ns:
            return None
        asked = repr((code_hash(), stats.fingerprint, replace(options, now_ns=None)))
        since_ns = max(stats.scan_range.start_ns, run.first_ns or 0)
        return cls(dataset.stored.derived, f"{since_ns}_{hashlib.sha256(asked.encode()).hexdigest()}")

    def get(self) -> Diagnosis | None:
        try:
            return decode(self.files.read(self.name, 0), Diagnosis)
        except DamagedError:
            return None

    def put(self, found: Diagnosis) -> None:
        self.files.write(self.name, encode(found))
        derived.trim(self.files.home)
