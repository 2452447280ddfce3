"""The second pass: diagnoses the shards that a plan lists, and sums up the stretches that were kept."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from taillens.query.dataset import Scan, ShardRows, has_gaps
from taillens.query.kept import Header, KeptStretches, Packed, Stretch, pack
from taillens.query.packing import DamagedError
from taillens.query.planning import Fresh, Part, Plan
from taillens_data.store import derived
from taillens_data.window import MARGIN_NS, Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.findings.record import LedgerRecord, joined
from taillens_diagnosis.findings.shard import (
    Recorded,
    ShardResult,
    TailThresholds,
    case_of,
    drop_unused_workloads,
    record_shard,
    shard_result,
)
from taillens_diagnosis.ledger.peers import Peers
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.measure.selection import Scope, select_piece
from taillens_diagnosis.measure.shards import Shard


class Watch(Protocol):
    """Follows a diagnosis in this process, which then makes no predictions, and keeps its open stretches."""

    def begin(self) -> None:
        """A second pass starts. The records of an earlier one no longer count."""

    def see(self, record: LedgerRecord) -> None:
        """On a worker's thread."""


class _Done(NamedTuple):
    results: list[ShardResult]
    gaps: Gaps
    packed: Sequence[Packed] = ()


class _Loaded(NamedTuple):
    part: Part
    side: int  # of a change in settings
    record: LedgerRecord


@dataclass(frozen=True)
class Question:
    options: AnalysisOptions
    thresholds: TailThresholds
    watch: Watch | None = None

    def result(self, record: LedgerRecord, replayed: Recorded) -> ShardResult:
        found = shard_result(record, self.options, self.thresholds)
        if self.watch is None:
            return replace(found, case=case_of(replayed, self.options, self.thresholds))
        self.watch.see(record)
        return found


def second_pass(scan: Scan, plan: Plan, question: Question) -> tuple[list[ShardResult], Gaps]:
    """The results come in order of replica, and then of time."""

    def work(item: Fresh | Sequence[Part]) -> _Done:
        if not isinstance(item, Fresh):
            assert plan.stretches is not None
            return _merged(scan, plan.stretches, item, question)
        shard, keep = item
        peers, own_past = plan.fleet.peers(shard), plan.fleet.is_held_to_its_past(shard.replica)
        read = scan.shard(shard)
        done = scan.executor.run(_diagnose_shard, read, question, shard.stretch, peers, own_past, keep)
        for each in done.packed:  # at once, so that they do not wait in memory
            assert plan.stretches is not None
            plan.stretches.add(each)
        return done._replace(packed=())

    if question.watch:
        question.watch.begin()
    results, gaps = list[ShardResult](), Gaps()
    items: list[Fresh | Sequence[Part]] = [*plan.fresh, *plan.kept]
    for done in scan.executor.map(work, items):
        results = drop_unused_workloads([*results, *done.results])
        gaps += done.gaps
    if plan.stretches and any(each.keep for each in plan.fresh):
        derived.trim(plan.stretches.files.home)
    return sorted(results, key=lambda each: (each.model.replica, each.model.start_ns or 0)), gaps


def gaps_of(read: ShardRows, scope: Scope, stretch: Window) -> Gaps:
    rows = read()
    if not has_gaps(rows):
        return Gaps()
    selected = select_piece(rows, scope, stretch)
    return Gaps.of(selected.everything, selected.chosen, rows.steps)


def _diagnose_shard(
    read: ShardRows, question: Question, stretch: Window, peers: Peers, own_past: bool, keep: Sequence[Header]
) -> _Done:
    rows, scope = read(), question.thresholds.scope
    recorded = record_shard(rows, question.options, scope, stretch, peers)
    if own_past:
        recorded = [Recorded(record.without_peers(), case) for record, case in recorded]
    results = [question.result(each.record, each) for each in recorded]
    packed = [
        pack(each, recorded, gaps_of(lambda: rows, scope, each.stretch.arrivals), peers) for each in keep
    ]
    return _Done(results, gaps_of(lambda: rows, scope, stretch), list(filter(None, packed)))


def _merged(scan: Scan, stretches: KeptStretches, parts: Sequence[Part], question: Question) -> _Done:
    """A stretch that no longer holds is deleted and left out, which the count of requests then shows."""
    runs: list[list[_Loaded]] = []
    results, gaps = [], Gaps()
    for part in parts:
        loaded, own_gaps = _read(stretches, part)
        if loaded and part.arrivals and scan.has_gaps:
            own_gaps = _gaps_within(scan, part.stretch, part.arrivals, loaded, question.thresholds.scope)
        gaps += own_gaps
        for each in loaded:
            if runs and each.record.continues(runs[-1][-1].record):
                runs[-1].append(each)
            else:
                runs.append([each])
    for run in runs:
        part, side, record = max(run, key=lambda each: each.part.in_tail)
        try:
            case = None if question.watch else stretches.cases(part.stretch)[side]
        except (DamagedError, IndexError):
            stretches.remove(part.stretch)
        else:
            results.append(question.result(joined([each.record for each in run]), Recorded(record, case)))
    return _Done(results, gaps)


def _read(stretches: KeptStretches, part: Part) -> tuple[list[_Loaded], Gaps]:
    with suppress(DamagedError):
        records, gaps = stretches.records(part.stretch)
        cut = (each.within(part.arrivals) if part.arrivals else each for each in records)
        loaded = [_Loaded(part, side, record) for side, record in enumerate(cut) if record]
        if sum(each.record.model.requests for each in loaded) == part.requests:
            return loaded, gaps
    stretches.remove(part.stretch)
    return [], Gaps()


def _gaps_within(
    scan: Scan, stretch: Stretch, arrivals: Window, loaded: Sequence[_Loaded], scope: Scope
) -> Gaps:
    """A stretch's gaps are not kept by request, so those of a part are read again."""
    end_ns = max(each.record.last_end_ns for each in loaded) + MARGIN_NS
    read = scan.shard(Shard(stretch.replica, arrivals, (arrivals.since_ns or 0) - MARGIN_NS, end_ns))
    return scan.executor.run(gaps_of, read, scope, arrivals)
