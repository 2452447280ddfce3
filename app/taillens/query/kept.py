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
from taillens_data.query import LATEST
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
    open_at_ns: int = 0  # of one that is still open: the only snapshot of the run that it holds for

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
    hits_inferred: bool = False
    stood_out: StandsOut = StandsOut()  # noqa: RUF009 (a tuple)


class Packed(NamedTuple):
    header: Header
    sections: tuple[bytes, bytes, bytes]


def pack(header: Header, recorded: Sequence[Recorded], gaps: Gaps, peers: Peers) -> Packed | None:
    """`recorded` may reach beyond the stretch."""
    cut = [
        Recorded(own, case) for record, case in recorded if (own := record.within(header.stretch.arrivals))
    ]
    if not cut:
        return None
    largest = max((each.record for each in cut), key=lambda each: each.model.requests)
    speed, inferred = largest.speed, largest.model.cache_hits_inferred
    header = replace(header, speed=speed, hits_inferred=inferred, stood_out=stands_out(speed, peers))
    records, cases = [each.record.in_single_precision() for each in cut], [_small(each.case) for each in cut]
    return Packed(header, (encode(header), encode((records, gaps)), encode(cases)))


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
        return cls(
            stored.derived, _short_hash(repr((code_hash(), boundary, stated, lengths, options.sample_rate)))
        )

    def headers(self, replicas: Sequence[str], window: Window) -> Iterator[Header]:
        wanted = {f"{self.key}{_short_hash(name)}" for name in replicas}
        for name, since_ns, until_ns, open_at_ns, whose in _listed(self.files):
            inside = until_ns > (window.since_ns or 0) and since_ns < (window.until_ns or LATEST)
            if whose in wanted and inside and open_at_ns in (0, self.files.run.updated_ns):
                with suppress(DamagedError):  # it is then replaced
                    yield decode(self.files.read(name, _HEADER), Header)

    def records(self, stretch: Stretch) -> tuple[list[LedgerRecord], Gaps]:
        return decode(self.files.read(self._name(stretch), _RECORDS), tuple[list[LedgerRecord], Gaps])

    def cases(self, stretch: Stretch) -> list[ReplayCase | None]:
        return decode(self.files.read(self._name(stretch), _CASES), list[ReplayCase | None])

    def add(self, packed: Packed) -> None:
        """Unless a later snapshot's is there: a paused view must not undo newer work."""
        name = self._name(packed.header.stretch)
        with suppress(DamagedError):
            if decode(self.files.read(name, _HEADER), Header).as_of_ns > packed.header.as_of_ns:
                return
        self.files.write(name, *packed.sections)

    def remove(self, stretch: Stretch) -> None:
        self.files.remove(self._name(stretch))

    def _name(self, stretch: Stretch) -> str:
        return "_".join(map(str, [*stretch[1:], self.key + _short_hash(stretch.replica)]))


def remove_open(files: Derived, before_ns: int) -> None:
    """The open stretches of earlier snapshots."""
    for name, _, _, open_at_ns, _ in _listed(files):
        if 0 < open_at_ns < before_ns:
            files.remove(name)


def _listed(files: Derived) -> Iterator[tuple[str, int, int, int, str]]:
    for name in sorted(files.names()):
        with suppress(ValueError):  # another kind of file
            since_ns, until_ns, open_at_ns, whose = name.split("_")
            yield name, int(since_ns), int(until_ns), int(open_at_ns), whose


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
