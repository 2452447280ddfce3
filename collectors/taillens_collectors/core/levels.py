"""Finds the levels of a load test in all its files, drops their copies, and names and orders them."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath

import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.core.parts import Batch, Hold
from taillens_collectors.core.sink import Sink
from taillens_data.clocks import is_date
from taillens_data.joins.arrays import with_column
from taillens_data.summaries import LoadSummary
from taillens_data.tables import CONCURRENCY_KEY, DURATION_KEY, REQUEST_RATE_KEY, STAGE_KEY, Outcome, Rows

_ROUNDING_MS = 0.006  # a printed table has two decimals
# A summary's mean E2E may differ from its rows' by this share, since it may count empty answers or lost rows.
_MEAN_TOLERANCE = 0.1
_DATE_ERROR_NS = 2 * 10**9  # vLLM dates a run to the second, a moment after it has ended
_PAUSE_NS = 10**9  # the gap that is put between two levels whose real distance is unknown
_SUFFIXES = re.compile(r"(?:\.[a-z]+)+$")


@dataclass(eq=False)
class _Level:
    sink: Sink
    stated: LoadSummary
    parts: list[Batch]
    shift_ns: int = 0

    @cached_property
    def path(self) -> tuple[str, ...]:
        return PurePath(self.sink.name).parts

    @cached_property
    def times(self) -> pa.Table:
        return pa.concat_tables(
            part.read().requests.select(["arrival_ns", "e2e_ns", "outcome"]) for part in self.parts
        )

    @cached_property
    def first_ns(self) -> int | None:
        first: int | None = pc.min(self.times["arrival_ns"]).as_py()
        return first

    @property
    def end_ns(self) -> int:
        ends = pc.add(self.times["arrival_ns"], self.times["e2e_ns"].fill_null(0))
        return int(pc.max(ends).as_py()) + self.shift_ns


def arrange_levels(sinks: Sequence[Sink], hold: Hold) -> tuple[dict[Sink, list[Batch]], list[LoadSummary]]:
    """The labelled rows of each file that has levels, and the summaries of the levels that have no rows."""
    every = [_Level(sink, *level) for sink in sinks for level in sink.levels()]
    every = [
        each for each in every if each.parts or each.stated.completed is not None or each.stated.latencies_ms
    ]
    saved, unsaved = list[_Level](), list[_Level]()
    # Among copies of a level, prefer the one with rows, then the one with a model, then the deepest path.
    for level in sorted(every, key=lambda each: (not each.parts, not each.stated.model, -len(each.path))):
        if not any(_is_copy(level, other) for other in (*saved, *unsaved)):
            (saved if level.parts else unsaved).append(level)
    saved.sort(key=every.index)
    unsaved.sort(key=every.index)
    saved = [stage for level in saved for stage in _with_summaries(level, unsaved, hold)]
    groups = [*_group_by_time(saved), *([level] for level in unsaved)]
    parts = {level.sink: level.sink.before_levels() for level in every}
    summaries = []
    for group, stated in zip(groups, _with_stage_names(groups), strict=True):
        for level in group:
            parts[level.sink] += (_labelled(part, stated, level.shift_ns, hold) for part in level.parts)
        if not group[0].parts:
            summaries.append(stated)
    _state_conditions(saved, parts)
    return parts, summaries


def _is_copy(level: _Level, other: _Level) -> bool:
    """A tool writes one run's figures in several files, and a sweep lists them again."""
    ours, theirs = level.stated, other.stated
    if level.sink is other.sink or ours.completed != theirs.completed:
        return False
    if level.parts:
        return ours == theirs and bool(level.times == other.times)
    differences = [
        abs(ms - theirs.latencies_ms[metric][statistic])
        for metric, figures in ours.latencies_ms.items()
        for statistic, ms in figures.items()
        if statistic in theirs.latencies_ms.get(metric, ())
    ]
    return max(differences) < _ROUNDING_MS if differences else ours == theirs


def _with_summaries(level: _Level, unsaved: list[_Level], hold: Hold) -> Iterator[_Level]:
    """Matches rows without a summary to the summaries in their folder, and takes those from `unsaved`."""
    beside = [
        each
        for each in unsaved
        if each.path[:-1] == level.path[:-1] and each.stated.tool == level.stated.tool
    ]
    sizes = [(each.stated.completed or 0) + (each.stated.failed or 0) for each in beside]
    if level.stated.completed is not None or not beside:
        yield level
    elif len(beside) > 1 and sum(sizes) == len(level.times):  # inference-perf's rows do not name their stage
        requests = pa.concat_tables(part.read().requests for part in level.parts)
        for stage, size in zip(beside, sizes, strict=True):
            unsaved.remove(stage)
            yield _Level(level.sink, stage.stated, [Batch.of(Rows(requests[:size].combine_chunks()), hold)])
            requests = requests[size:]
    else:
        completed = level.times.filter(pc.field("outcome") == Outcome.COMPLETED.value)
        mean_ms = (pc.mean(completed["e2e_ns"]).as_py() or 0) / 1e6
        off = [abs(each.stated.latencies_ms.get("e2e", {}).get("mean", 0) - mean_ms) for each in beside]
        if sizes == [len(level.times)] or min(off) <= _MEAN_TOLERANCE * mean_ms:
            unsaved.remove(nearest := beside[off.index(min(off))])
            level.stated = nearest.stated
            if (counted := level.stated.completed or 0) > len(level.times):
                level.sink.note(
                    f"it lists only {len(level.times):,} of the {counted:,} requests in its summary."
                )
        yield level


def _group_by_time(levels: list[_Level]) -> list[list[_Level]]:
    """Testers that ran at once are one level. A level without a date is put after the others."""

    def is_dated(level: _Level) -> bool:
        return is_date(level.first_ns or 0)

    groups, end_ns = list[list[_Level]](), 0
    for level in sorted(levels, key=lambda each: (each.first_ns or 0) if is_dated(each) else math.inf):
        overlap_ns = 0 if level.first_ns is None else end_ns - level.first_ns
        if is_dated(level) and overlap_ns > _DATE_ERROR_NS and level.sink is not groups[-1][-1].sink:
            groups[-1].append(level)
        else:
            groups.append([level])
            if overlap_ns > 0 and level.sink.conditions.get("clock") == "relative":
                level.shift_ns = overlap_ns + _PAUSE_NS
        end_ns = end_ns if level.first_ns is None else max(end_ns, level.end_ns)
    return groups


def _with_stage_names(groups: list[list[_Level]]) -> Iterator[LoadSummary]:
    """Names each level by its load, or as the tester did. Equal names get their paths, or else a number."""
    loads = [_combined_load([level.stated for level in group]) for group in groups]
    titles = [load.load or load.stage or "" for load in loads]
    names = []
    for (level, *_), title in zip(groups, titles, strict=True):
        alike = [
            set(group[0].path) for group, other in zip(groups, titles, strict=True) if title in ("", other)
        ]
        own = _SUFFIXES.sub(
            "", "/".join(piece for piece in level.path if piece not in set.intersection(*alike))
        )
        names.append(level.sink.privacy.label(STAGE_KEY, ", ".join(filter(None, [title, own]))))
    seen, times = Counter[str](), Counter(names)
    for (level, *_), load, name in zip(groups, loads, names, strict=True):
        seen[name] += 1
        stage = name if name and times[name] == 1 else f"{name or 'level'} #{seen[name]}"
        model = load.model and level.sink.privacy.label("model", load.model)
        yield replace(load, stage=stage if len(groups) > 1 else None, model=model)


def _combined_load(loads: list[LoadSummary]) -> LoadSummary:
    limits, rates = [load.concurrency or 0 for load in loads], [load.request_rate or 0 for load in loads]
    return replace(
        loads[0],
        concurrency=sum(limits) if all(limits) else None,
        request_rate=sum(rates) if all(rates) else None,
    )


def _labelled(part: Batch, stated: LoadSummary, shift_ns: int, hold: Hold) -> Batch:
    rate = stated.request_rate and f"{stated.request_rate:g}"
    given = {STAGE_KEY: stated.stage, CONCURRENCY_KEY: stated.concurrency, REQUEST_RATE_KEY: rate}
    if stated.stage and stated.duration_s and part.arrivals is None:
        given[DURATION_KEY] = f"{stated.duration_s:.3f}"
    labels = [(key, str(value)) for key, value in given.items() if value]
    requests = part.read().requests
    attributes = [[*labels, *pairs] for pairs in requests["attributes"].to_pylist()]
    requests = with_column(requests, "attributes", pa.array(attributes, requests["attributes"].type))
    return Batch.of(Rows(with_column(requests, "arrival_ns", pc.add(requests["arrival_ns"], shift_ns))), hold)


def _state_conditions(saved: list[_Level], sinks: Iterable[Sink]) -> None:
    """A run has one set of conditions, so a load that differs between its levels is left out of them."""
    durations = [level.stated.duration_s or 0 for level in saved]
    for sink in sinks:
        if saved and all(durations):
            sink.conditions["duration_s"] = str(sum(durations))
        for key in ("request_rate", "max_concurrency") if len(saved) > 1 else ():
            sink.conditions.pop(key, None)
