"""Plans a window's second pass: which kept stretches still hold, and which shards cover the rest."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from taillens.base.times import SECOND
from taillens.query.dataset import Dataset, Scan
from taillens.query.kept import Header, KeptStretches, Stretch
from taillens.query.stored import StoredWindow
from taillens.query.streamed import StreamedDataset
from taillens.query.surveying import survey, survey_speeds, survey_traffic
from taillens_data.query import LATEST
from taillens_data.runs import Run, RunKind
from taillens_data.store.window_stats import LateWrite
from taillens_data.window import Window
from taillens_diagnosis.core.arrays import Mask
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.findings.shard import TailThresholds
from taillens_diagnosis.findings.survey import Survey, own_past, stands_out
from taillens_diagnosis.measure import shards as sharding
from taillens_diagnosis.measure.selection import Selection, arriving
from taillens_diagnosis.measure.shards import Arrivals, Shard, shards_of

GRID_NS = 300 * SECOND  # live stretches end on these marks, so that replicas can be replayed together
CLOSED_AFTER_NS = 60 * SECOND  # by then nearly all of a stretch's requests have reported
MIN_KEPT = 1000  # requests; a quiet replica's stretch stays open until it has them

_SHARDS = 2  # in a batch of kept stretches, which take half the memory of a diagnosis
_OWN_TROUBLE = 0.25  # of the tail in the worst stretch: a replica with less is replayed at that one's time


class Fresh(NamedTuple):
    """A shard to diagnose now."""

    shard: Shard
    keep: Sequence[Header] = ()


class Part(NamedTuple):
    """As much of a kept stretch as the window needs."""

    stretch: Stretch
    arrivals: Window | None  # None for all of it
    requests: int
    middle_ns: int  # of their arrivals
    in_tail: float  # the case that is replayed is that of the part with most


@dataclass(frozen=True)
class Plan:
    fleet: Survey
    fresh: Sequence[Fresh]
    kept: Sequence[Sequence[Part]] = field(default_factory=list)  # in batches, each of one replica
    stretches: KeptStretches | None = None


def plan_afresh(dataset: Dataset, scan: Scan, selected: Selection, options: AnalysisOptions) -> Plan:
    shards = shards_of(selected, scan.has_gaps)
    return Plan(survey(dataset, scan, selected, options), list(map(Fresh, shards)))


def plan(
    dataset: Dataset,
    scan: Scan,
    selected: Selection,
    options: AnalysisOptions,
    thresholds: TailThresholds,
    keep_open: bool,
) -> Plan:
    """A small window is diagnosed afresh, as is a replica of which a filter picks only some requests.

    With `keep_open`, the newest stretch is kept too, for whoever reads the same snapshot of the run.
    """
    if not isinstance(dataset, StreamedDataset):
        return plan_afresh(dataset, scan, selected, options)
    traffic, window, stored = selected.everything, selected.scope.window, dataset.stored
    stretches, run = KeptStretches.of(stored, options, selected.boundary), stored.stats.scan_range.run
    now_ns = (options.now_ns or time.time_ns()) if run.kind is RunKind.LIVE else None
    whole, fresh = _by_replica(selected, scan.has_gaps)
    current = _current(stored, stretches, whole, selected)
    past = {
        name: own_past(speeds, any(each.hits_inferred for each in own))
        for name, own in current.items()
        if (speeds := [each.speed for each in own if each.speed])
    }
    usual = {name: each.speeds[0] for name, each in past.items()}
    fleet = survey_speeds(dataset, scan, selected, options, usual)
    fleet = replace(fleet, past={**fleet.past, **past})
    tail, kept = selected.chosen, []
    if any(current.values()):
        tail = tail & thresholds.in_tail(traffic, options)
    for name, headers in current.items():
        # A stretch that was slow throughout shows that only beside the others.
        arrivals, peers = whole.pop(name), fleet.speeds_for(name)
        holding = [each.stretch for each in headers if each.stood_out.covers(stands_out(each.speed, peers))]
        used, missing = _cover(holding, window)
        kept.append(list(_parts(used, arrivals, tail)))
        for gap in missing:
            enclosed = gap.since_ns is not None and gap.until_ns is not None
            for shard in arrivals.shards(gap, traffic, scan.has_gaps, selected.chosen):
                fresh.append(
                    Fresh(shard, _to_keep(shard, arrivals, run, window, now_ns, enclosed, keep_open))
                )
    fresh.sort(key=lambda each: (each.shard.stretch.since_ns or 0, each.shard.replica))
    if fitted := [each for each in fresh if not each.shard.pooled]:
        fleet = survey_traffic(fleet, scan, selected, fitted[0].shard.stretch.since_ns)
    return Plan(fleet, fresh, [batch for own in _focused(kept) for batch in _batches(own)], stretches)


def _by_replica(selected: Selection, has_gaps: bool) -> tuple[dict[str, Arrivals], list[Fresh]]:
    """The replicas of which the window alone selects, and the shards of the others."""
    traffic, window, chosen = selected.everything, selected.scope.window, selected.chosen
    odd = (chosen != arriving(traffic, window.since_ns, window.until_ns)) | np.isnan(traffic.arrival)
    apart, pooled = sharding.apart_and_pooled(selected)
    whole, fresh = {}, list(map(Fresh, pooled))
    for name, rows in apart.items():
        if odd[rows].any():
            fresh += map(Fresh, sharding.stretches_of(name, rows, traffic, has_gaps, chosen))
        else:
            whole[name] = Arrivals.of(name, rows, traffic)
    return whole, fresh


def _current(
    stored: StoredWindow, stretches: KeptStretches, whole: Mapping[str, Arrivals], selected: Selection
) -> dict[str, list[Header]]:
    """The kept stretches whose rows have not changed. The others are deleted."""
    headers = list(stretches.headers(list(whole), selected.scope.window))
    current: dict[str, list[Header]] = {name: [] for name in whole}
    if not headers:
        return current
    run, read = stored.stats.scan_range.run, stored.window
    since, until = min(e.stretch.since_ns for e in headers), max(e.stretch.until_ns for e in headers)
    after_ns = min(each.as_of_ns for each in headers)
    with stored.opened() as store:
        late = store.late_writes(
            run, Window(since, until), after_ns, CLOSED_AFTER_NS * (run.kind is RunKind.LIVE)
        )
    by_replica: dict[str | None, list[LateWrite]] = {}
    known = selected.everything.tally("replica") if late else {}
    for write in late:  # one under no name, or a front end's, may be any replica's
        by_replica.setdefault(write.replica if write.replica in known else None, []).append(write)
    for each in headers:
        name, since_ns, until_ns, _ = each.stretch
        changed = any(
            write.stored_ns > each.as_of_ns and write.first_ns < until_ns and write.last_ns >= since_ns
            for write in (*by_replica.get(name, ()), *by_replica.get(None, ()))
        )
        # The first pass has only a part of a stretch at the window's edge. The second pass counts that part.
        was_read = since_ns >= (read.since_ns or 0) and until_ns <= (read.until_ns or LATEST)
        if not changed and not (was_read and whole[name].digest(since_ns, until_ns) != each.digest):
            current[name].append(each)
        elif each.as_of_ns <= run.updated_ns:  # a paused view must not undo later work
            stretches.remove(each.stretch)
    return current


def _cover(kept: Sequence[Stretch], window: Window) -> tuple[list[tuple[Stretch, Window]], list[Window]]:
    """The arrivals to take from each kept stretch, and those that none has. Stretches may overlap."""
    reached, end = window.since_ns or 0, window.until_ns or LATEST
    used: list[tuple[Stretch, Window]] = []
    missing = []
    for each in sorted(kept, key=lambda each: (each.since_ns, -each.until_ns)):
        if each.until_ns <= reached or reached >= end:
            continue
        if each.since_ns > reached:
            missing.append(Window(reached if used else None, each.since_ns))
        since, reached = max(each.since_ns, reached), min(each.until_ns, end)
        used.append((each, Window(since, reached)))
    return used, missing + [Window(reached if used else None)] * (reached < end)


def _parts(used: Sequence[tuple[Stretch, Window]], arrivals: Arrivals, tail: Mask) -> Iterator[Part]:
    for stretch, wanted in used:
        if len(rows := arrivals.rows[own := arrivals.between(wanted)]):
            middle_ns = int(arrivals.time_ns[own][len(rows) // 2])
            cut = None if wanted == stretch.arrivals else wanted
            yield Part(stretch, cut, len(rows), middle_ns, float(tail[rows].sum()))


def _focused(kept: Sequence[Sequence[Part]]) -> Iterator[Sequence[Part]]:
    """Rerouting can be predicted only if the healthy replicas are replayed at the same time as the worst."""
    worst = max((part for own in kept for part in own), key=lambda part: part.in_tail, default=None)
    if worst is None:
        return
    middle_ns = worst.middle_ns
    for own in kept:
        yield [
            part._replace(in_tail=max(part.in_tail, _OWN_TROUBLE * worst.in_tail))
            if part.stretch.since_ns <= middle_ns < part.stretch.until_ns
            else part
            for part in own
        ]


def _batches(parts: Sequence[Part]) -> Iterator[list[Part]]:
    batch: list[Part] = []
    for part in parts:
        if batch and sum(each.requests for each in batch) + part.requests > _SHARDS * sharding.MOST_REQUESTS:
            yield batch
            batch = []
        batch.append(part)
    if batch:
        yield batch


def _to_keep(
    shard: Shard,
    arrivals: Arrivals,
    run: Run,
    window: Window,
    now_ns: int | None,
    enclosed: bool,
    keep_open: bool,
) -> list[Header]:
    """The closed part of a shard, if it is large enough or fills a hole between two kept ones."""
    closed = (run.last_ns or 0) + 1 if now_ns is None else (now_ns - CLOSED_AFTER_NS) // GRID_NS * GRID_NS
    since = max(shard.stretch.since_ns or 0, window.since_ns or 0, run.first_ns or 0)
    end = min(shard.stretch.until_ns or LATEST, window.until_ns or LATEST)
    kept = []
    if len(arrivals.rows[arrivals.between(Window(since, min(end, closed)))]) >= (1 if enclosed else MIN_KEPT):
        kept.append(Stretch(shard.replica, since, min(end, closed)))
        since = kept[0].until_ns
    if keep_open and since < end and len(arrivals.rows) >= MIN_KEPT:
        kept.append(Stretch(shard.replica, since, end, run.updated_ns))
    return [Header(each, arrivals.digest(each.since_ns, each.until_ns), run.updated_ns) for each in kept]
