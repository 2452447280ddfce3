"""Requests, steps and gauges in the Trace Event Format, which Perfetto opens."""

import heapq
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from taillens.base.times import format_time
from taillens.render.phrases import phase_name
from taillens_data.errors import InputError, NoDataError
from taillens_data.tables import Signal
from taillens_data.window import Window
from taillens_diagnosis.core.arrays import MS, Ints, Mask
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.drilldown.waterfall import placed_phases, step_frame
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure.samples import each_series

MOST_REQUESTS = 200_000  # some 200 MB, which a browser still opens

_AROUND = 20_000
_MOST_ARROWS = 5_000
_GAUGES = (
    Signal.KV_USAGE,
    Signal.RUNNING,
    Signal.WAITING,
    Signal.GPU_MEMORY_USED,
    Signal.GPU_ALLOCATOR_PEAK,
    Signal.GPU_UTILIZATION,
)
_FACTS = ["request_id", "trace_id", "model", "outcome", "prompt_tokens", "cached_tokens", "output_tokens"]
_STEPS_ROW = 1

Event = dict[str, Any]


def perfetto_trace(requests: int, ledgers: Iterable[tuple[ReplicaLedger, Mask]]) -> str:
    """The selected requests. Each replica is a process, and requests that overlap get rows of their own."""
    if requests > MOST_REQUESTS:
        raise InputError(
            f"Perfetto is too slow with over {MOST_REQUESTS:,} requests; narrow the window with --since, "
            "--until or --replica."
        )
    return _document((replica, np.flatnonzero(own)) for replica, own in ledgers)


def trace_around(replica: ReplicaLedger, window: Window, moment_ns: int) -> str:
    """All that the replica ran in the window, or of a long window the requests nearest to the moment."""
    traffic = replica.traffic
    ends = (min(window.since_ns or 0, moment_ns), max(window.until_ns or 2**62, moment_ns))
    since, until = (float(time_ns - traffic.origin_ns) for time_ns in ends)
    rows = np.flatnonzero((traffic.arrival <= until) & (traffic.arrival + traffic.e2e >= since))
    nearest = np.argsort(np.abs(traffic.arrival[rows] - (moment_ns - traffic.origin_ns)))[:_AROUND]
    return _document([(replica, rows[nearest])])


def _document(parts: Iterable[tuple[ReplicaLedger, Ints]]) -> str:
    placed = []
    for replica, rows in parts:
        traffic = replica.traffic
        rows = rows[~np.isnan(traffic.arrival + traffic.e2e)[rows]]
        if len(rows):
            placed.append((replica, rows[np.argsort(traffic.arrival[rows], kind="stable")]))
    if not placed:
        raise NoDataError("These requests have no start times, so they cannot be placed on a timeline.")
    placed.sort(key=lambda part: part[0].traffic.epoch_ns(part[0].traffic.arrival[part[1][0]]))
    # Times count from a whole second: epoch microseconds would lose their fractions in a double.
    zero_ns = placed[0][0].traffic.epoch_ns(placed[0][0].traffic.arrival[placed[0][1][0]]) // 10**9 * 10**9
    processes: dict[str, _Process] = {}
    events: list[Event] = []
    for replica, rows in placed:
        process = processes.setdefault(replica.name, _Process(len(processes) + 1, replica.name, zero_ns))
        events += process.events(replica, rows)
    events += [event for process in processes.values() for event in process.names()]
    metadata = {"zero": f"{format_time(zero_ns)} UTC", "source": "taillens"}
    return json.dumps(
        {"traceEvents": events, "displayTimeUnit": "ms", "metadata": metadata}, separators=(",", ":")
    )


class _Process:
    """One replica, perhaps from several shards. Times are whole microseconds, so that slices nest."""

    def __init__(self, pid: int, name: str, zero_ns: int) -> None:
        self._pid, self._name, self._zero_ns = pid, name, zero_ns
        self._busy: list[tuple[int, int]] = []  # until when, and which row
        self._free: list[int] = []
        self._rows = _STEPS_ROW
        self._drawn_until_ns = 0
        self._arrows = 0

    def events(self, replica: ReplicaLedger, rows: Ints) -> Iterator[Event]:
        traffic = replica.traffic.take(rows)
        shift = traffic.origin_ns - self._zero_ns
        start, end = (_us(moments + shift) for moments in (traffic.arrival, traffic.arrival + traffic.e2e))
        tids = [self._row(*span) for span in zip(start, end, strict=True)]
        for k, args in enumerate(_arguments(replica, rows)):
            kind = "long prompt" if replica.long_prompt[rows[k]] else "request"
            yield self._slice(kind, tids[k], start[k], end[k]) | {"args": args}
        for name, since, until in placed_phases(traffic):
            had = np.flatnonzero(~np.isnan(until))
            for k, first, last in zip(
                had.tolist(), _us(since[had] + shift), _us(until[had] + shift), strict=True
            ):
                if min(last, end[k]) > first:
                    yield self._slice(phase_name(name), tids[k], first, min(last, end[k]))
        yield from self._blame(replica, rows, tids, start, end)
        since_ns, until_ns = (self._zero_ns + 1000 * moment for moment in (start[0], max(end)))
        yield from self._engine(replica, max(since_ns, self._drawn_until_ns), until_ns)
        self._drawn_until_ns = max(self._drawn_until_ns, until_ns)

    def names(self) -> Iterator[Event]:
        yield {"ph": "M", "pid": self._pid, "name": "process_name", "args": {"name": self._name}}
        for tid in range(_STEPS_ROW, self._rows + 1):
            name = "engine steps" if tid == _STEPS_ROW else "requests"
            yield {"ph": "M", "name": "thread_name", "args": {"name": name}} | self._on(tid)

    def _on(self, row: int) -> Event:
        """A thread's id must be unique across processes."""
        return {"pid": self._pid, "tid": self._pid * 100_000 + row}

    def _row(self, start: int, end: int) -> int:
        while self._busy and self._busy[0][0] < start:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        row = heapq.heappop(self._free) if self._free else self._rows + 1
        self._rows = max(self._rows, row)
        heapq.heappush(self._busy, (end, row))
        return row

    def _slice(self, name: str, row: int, start: int, end: int) -> Event:
        return {"ph": "X", "name": name, "ts": start, "dur": end - start} | self._on(row)

    def _blame(
        self, replica: ReplicaLedger, rows: Ints, tids: list[int], start: list[int], end: list[int]
    ) -> Iterator[Event]:
        """An arrow from each long request to each that it delayed."""
        place = np.full(len(replica.traffic), -1)
        place[rows] = np.arange(len(rows))
        blame = replica.blame(place >= 0)
        drawn = np.flatnonzero(place[blame.culprit] >= 0)
        for pair in drawn[np.argsort(-blame.delay[drawn])[:_MOST_ARROWS]]:
            culprit, victim = place[blame.culprit[pair]], place[blame.victim[pair]]
            self._arrows += 1
            arrow = {"name": "delayed", "cat": "blame", "id": self._pid * 10**9 + self._arrows}
            if (lands := max(start[culprit], start[victim]) + 1) < end[victim]:
                yield arrow | {"ph": "s", "ts": start[culprit]} | self._on(tids[culprit])
                yield arrow | {"ph": "f", "bp": "e", "ts": lands} | self._on(tids[victim])

    def _engine(self, replica: ReplicaLedger, since_ns: int, until_ns: int) -> Iterator[Event]:
        steps = replica.rows.steps.filter(
            (pc.field("start_ns") >= since_ns) & (pc.field("end_ns") <= until_ns)
        )
        frame = step_frame(steps, self._zero_ns)
        ends = (_us(frame[name].to_numpy() * MS) for name in ("start", "end"))
        for first, last, size, prefill in zip(*ends, frame["size"], frame["prefill_tokens"], strict=True):
            known = {name: int(n) for name, n in (("requests", size), ("prompt tokens", prefill)) if n >= 0}
            kind = "prefill step" if prefill > 0 else "step"
            yield self._slice(kind, _STEPS_ROW, first, last) | {"args": known}
        for signal in _GAUGES:
            counter = {"ph": "C", "pid": self._pid, "name": signal.value}
            for series in each_series(replica.rows.samples, signal):
                shown = (
                    (series.time_ns >= since_ns) & (series.time_ns < until_ns) & np.isfinite(series.values)
                )
                for at, value in zip(
                    _us(series.time_ns[shown] - self._zero_ns), series.values[shown], strict=True
                ):
                    yield counter | {"ts": at, "args": {series.label or "value": value}}


def _us(ns: np.ndarray) -> list[int]:
    return list(np.round(ns / 1000).astype(np.int64).tolist())


def _arguments(replica: ReplicaLedger, rows: Ints) -> list[Event]:
    facts = replica.traffic.table.select(_FACTS).take(rows).to_pylist()
    every = [{key: value for key, value in each.items() if value is not None} for each in facts]
    measured = np.flatnonzero(~np.isnan(replica.traffic.metric_ms(Metric.E2E)[rows]))
    for cause, ms in replica.causes_ms(Metric.E2E, rows[measured]).items():
        for k in np.flatnonzero(ms >= 0.0005):
            every[measured[k]][f"{NAMES[cause]}, ms"] = round(float(ms[k]), 3)
    return every
