"""Kept stretches: the ledger of one replica's arrivals between two times, in a file beside the store."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from taillens.query.code_hash import code_hash
from taillens.query.packing import DamagedError, decode, encode
from taillens.query.stored import StoredWindow
from taillens_data.store.derived import Derived
from taillens_data.tables import Boundary
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.findings.record import LedgerRecord
from taillens_diagnosis.findings.shard import Recorded
from taillens_diagnosis.findings.survey import StandsOut, stands_out
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.fit.stated import stated_queues, stated_settings
from taillens_diagnosis.ledger.peers import Peers
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.whatif.replay_case import ReplayCase

_HEADER, _RECORDS, _CASES = range(3)  # the sections of a file


class Stretch(NamedTuple):
    replica: str
    since_ns: int
    until_ns: int

    @property
    def arrivals(self) -> Window:
        return Window(self.since_ns, self.until_ns)


@dataclass(frozen=True)
class Header:
    """All that is needed to tell whether it still holds."""

    stretch: Stretch
    digest: int  # of its requests' times
    as_of_ns: int  # the run's last write that it saw
    speed: Speed | None = None
    stood_out: StandsOut = StandsOut()  # noqa: RUF009 (a tuple)


class Packed(NamedTuple):
    stretch: Stretch
    sections: tuple[bytes, bytes, bytes]


def pack(header: Header, recorded: Sequence[Recorded], gaps: Gaps, peers: Peers) -> Packed | None:
    """`recorded` may reach beyond the stretch."""
    cut = [
        Recorded(own, case) for record, case in recorded if (own := record.within(header.stretch.arrivals))
    ]
    if not cut:
        return None
    speed = max((each.record for each in cut), key=lambda each: each.model.requests).speed
    header = replace(header, speed=speed, stood_out=stands_out(speed, peers))
    records, cases = [each.record.in_single_precision() for each in cut], [_small(each.case) for each in cut]
    return Packed(header.stretch, (encode(header), encode((records, gaps)), encode(cases)))


def _small(case: ReplayCase | None) -> ReplayCase | None:
    """Each question sets the SLO classes anew."""
    if case is None:
        return None
    return replace(case, requests=replace(case.requests, slo_class=np.zeros(len(case.requests), np.bool_)))


@dataclass(frozen=True)
class KeptStretches:
    """Those of one run that this code made, with these settings. Reading raises `DamagedError`."""

    files: Derived
    key: str

    @classmethod
    def of(cls, stored: StoredWindow, options: AnalysisOptions, boundary: Boundary) -> "KeptStretches":
        conditions = {**stored.stats.scan_range.run.known_conditions, **options.settings}
        stated = sorted(stated_settings(conditions, 1.0).items()), stated_queues(conditions)
        lengths = options.long_prompt_tokens, options.long_output_tokens, options.usual_cached_tokens
        return cls(stored.derived, _short_hash(repr((code_hash(), boundary, stated, lengths))))

    def headers(self, replicas: Sequence[str], window: Window) -> Iterator[Header]:
        wanted = {f"{self.key}{_short_hash(name)}" for name in replicas}
        for name in sorted(self.files.names()):
            with suppress(ValueError, DamagedError):  # another kind of file, or one that will be replaced
                since_ns, until_ns, whose = name.split("_")
                inside = int(until_ns) > (window.since_ns or 0) and int(since_ns) < (
                    window.until_ns or np.inf
                )
                if whose in wanted and inside:
                    yield decode(self.files.read(name, _HEADER), Header)

    def records(self, stretch: Stretch) -> tuple[list[LedgerRecord], Gaps]:
        return decode(self.files.read(self._name(stretch), _RECORDS), tuple[list[LedgerRecord], Gaps])

    def cases(self, stretch: Stretch) -> list[ReplayCase | None]:
        return decode(self.files.read(self._name(stretch), _CASES), list[ReplayCase | None])

    def add(self, packed: Packed) -> None:
        self.files.write(self._name(packed.stretch), *packed.sections)

    def remove(self, stretch: Stretch) -> None:
        self.files.remove(self._name(stretch))

    def _name(self, stretch: Stretch) -> str:
        return f"{stretch.since_ns}_{stretch.until_ns}_{self.key}{_short_hash(stretch.replica)}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
