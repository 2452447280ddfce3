"""A few requests of one replica on one timeline, with what the engine was doing beneath them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Boundary, Signal
from taillens_diagnosis.core.arrays import MS, Floats, Ints, floats, mask
from taillens_diagnosis.core.intervals import Intervals, concurrency_at, union
from taillens_diagnosis.core.results import Evidence, MixedBatch
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure.phases import phases_ms
from taillens_diagnosis.measure.samples import each_series

MOST_LONG = 8

_MOST_SHORT = 26  # delayed requests that are drawn
_WORST = 3  # of those, the most delayed; the others are evenly spread
_MOST_STEPS = 1200  # about one for each pixel
_MOST_HOLDS = 60  # intervals that are drawn for the time in which long requests ran
_POINTS = 400


@dataclass(frozen=True)
class Lane:
    """One request's row of the chart. Moments are in ms from the waterfall's origin."""

    request_id: str
    arrival_ns: int
    prompt_tokens: int | None
    output_tokens: int | None
    long: bool
    delay_ms: float  # that it suffered; for a long one, that it caused
    phases: tuple[tuple[str, float, float], ...]
    held: tuple[tuple[float, float], ...]  # while a long request had the engine


@dataclass(frozen=True)
class Waterfall:
    evidence: Evidence
    origin_ns: int
    range_ms: tuple[float, float]
    lanes: tuple[Lane, ...]
    holds: tuple[tuple[float, float], ...]  # in which the long requests had the engine
    steps: pd.DataFrame  # start, end, size, prefill_tokens, waiting; empty unless recorded
    load: pd.DataFrame  # running and waiting, by moment
    kv_usage: pd.Series


def placed_phases(traffic: Traffic) -> list[tuple[str, Floats, Floats]]:
    """Each phase's name, start and end, in order, on the traffic's clock; NaN for a request that lacks it.

    Spans give lengths but no positions, so the phases are laid on both sides of the first token.
    """
    boundary = Boundary.CLIENT if traffic.where("boundary", Boundary.CLIENT).all() else Boundary.SERVER
    lengths = {name: ms * MS for name, ms in phases_ms(traffic, boundary, Metric.E2E).items()}
    first_phases = ("before_first_token", "queue", "prefill", "transfer")
    before = {name: lengths[name] for name in first_phases if name in lengths}
    whole = ~np.isnan(sum(lengths.get(name, 0) for name in (*first_phases[:3], "decode")))

    placed, now = [], np.nan_to_num(traffic.arrival)

    def lay(name: str, length: Floats) -> None:
        nonlocal now
        placed.append((name, now, np.where(length > 0, now + length, np.nan)))
        now = now + np.maximum(np.nan_to_num(length), 0)

    def lay_rest(length: Floats) -> None:
        lay("outside", np.where(whole, length, np.nan))
        lay("unknown", np.where(whole, np.nan, length))

    end = now + traffic.e2e
    # The engine's decode can exceed E2E − TTFT, and then leaves less `outside` before the first token.
    first_token = np.minimum(traffic.ttft, traffic.e2e - np.nan_to_num(lengths["decode"]))
    lay_rest(first_token - np.nansum(list(before.values()), axis=0))
    for name, length in {**before, "decode": lengths["decode"]}.items():
        lay(name, length)
    lay_rest(np.round(end - now, -1))  # to 10 ns, so that rounding leaves no sliver
    return placed


def batch_waterfall(replica: ReplicaLedger, batch: MixedBatch) -> Waterfall:
    """The long requests, and beneath them the short ones, each in order of arrival.

    Of many short ones, the worst hit and an even spread of the rest: the worst alone would all look alike.
    """
    traffic = replica.traffic
    since, until = (float(time_ns - traffic.origin_ns) for time_ns in (batch.start_ns, batch.end_ns))
    long = [row for row in _nearest(traffic, batch.long[:MOST_LONG], since, until) if row >= 0]
    short = zip(_nearest(traffic, batch.short, since, until), batch.delays_ms, strict=True)
    lost = {row: delay_ms for row, delay_ms in short if row >= 0}
    arrived = sorted(lost, key=traffic.arrival.__getitem__)
    spread = np.linspace(0, len(arrived) - 1, min(len(arrived), _MOST_SHORT - _WORST)).round().astype(int)
    drawn = {*list(lost)[:_WORST], *(arrived[place] for place in spread)}
    victims = {row: lost[row] for row in arrived if row in drawn}
    culprits = {}
    for row in sorted(long, key=traffic.arrival.__getitem__):
        delayed, delays_ms = caused(replica, row)
        culprits[row] = float(delays_ms[np.isin(delayed, arrived)].sum())  # a filter may leave some out
    last = np.nanmax([until, *(traffic.arrival + traffic.ttft)[list(victims)]])
    margin = 0.4 * (last - since)
    return waterfall_of(replica, culprits, victims, batch.start_ns, (since - margin, last + margin))


def waterfall_of(
    replica: ReplicaLedger,
    culprits: dict[int, float],
    others: dict[int, float],
    origin_ns: int,
    shown: tuple[float, float],
) -> Waterfall:
    """`culprits` and `others` map rows of the replica's traffic to a lane's delay."""
    traffic = replica.traffic
    zero = origin_ns - traffic.origin_ns
    chosen = np.array([*culprits, *others], dtype=np.int64)
    phases = placed_phases(traffic.take(chosen))
    holds = _holds(replica, list(culprits), *shown)
    # A static batch decodes at its usual speed: its short requests wait before that, or after.
    static = bool(replica.attribution and replica.attribution.model.batches)
    table = traffic.table.take(chosen).select(["request_id", "arrival_ns", "prompt_tokens", "output_tokens"])

    def ms(start: float, end: float) -> tuple[float, float]:
        return float(start - zero) / MS, float(end - zero) / MS

    lanes = []
    for k, (row, facts) in enumerate(zip(chosen.tolist(), table.to_pylist(), strict=True)):
        own = [(name, start[k], end[k]) for name, start, end in phases if not np.isnan(end[k])]
        still = [each for each in own if not (static and each[0] == "decode")]
        held = [] if row in culprits or not others[row] else _under(holds, still)
        lanes.append(
            Lane(
                **facts,
                long=row in culprits,
                delay_ms=(culprits if row in culprits else others)[row],
                phases=tuple((name, *ms(start, end)) for name, start, end in own),
                held=tuple(ms(*each) for each in held),
            )
        )
    start_ms, end_ms = ms(*shown)
    steps = _steps(replica.rows.steps, origin_ns, start_ms, end_ms)
    kv_usage = steps.set_index("start")["kv_usage"].dropna()
    return Waterfall(
        replica.evidence,
        origin_ns,
        (start_ms, end_ms),
        tuple(lanes),
        tuple(ms(*each) for each in zip(*holds, strict=True)),
        steps,
        _load(traffic, zero, *shown),
        kv_usage if len(kv_usage) else _kv_samples(replica.rows.samples, origin_ns, start_ms, end_ms),
    )


def caused(replica: ReplicaLedger, row: int) -> tuple[Ints, Floats]:
    """The rows that one request delayed, and by how many ms."""
    blame = replica.blame(np.ones(len(replica.traffic), dtype=np.bool_))
    return blame.victim[blame.culprit == row], blame.delay[blame.culprit == row]


def held_until(replica: ReplicaLedger, culprits: list[int]) -> float | None:
    """When the last of these long requests stopped delaying others, on the traffic's clock."""
    ends = _each_hold(replica, culprits)[1]
    return float(ends.max()) if len(ends) else None


def _nearest(traffic: Traffic, ids: Sequence[str], since: float, until: float) -> list[int]:
    """The row of each id, or -1. An id can repeat, and then means the one closest to the interval."""
    names = traffic.table["request_id"]
    rows = np.flatnonzero(mask(pc.is_in(names, pa.array(ids, pa.string()))))
    arrival = traffic.arrival[rows]
    apart = np.maximum(np.maximum(arrival - until, since - arrival - traffic.e2e[rows]), 0)
    candidates: dict[str, list[int]] = {}
    for row in rows[np.argsort(apart, kind="stable")].tolist():
        candidates.setdefault(names[row].as_py(), []).append(row)
    return [candidates[name].pop(0) if candidates.get(name) else -1 for name in ids]


def _each_hold(replica: ReplicaLedger, culprits: list[int]) -> tuple[Floats, Floats]:
    if replica.attribution is None:
        return np.empty(0), np.empty(0)
    timeline, holds = replica.attribution.model.fitted.timeline, replica.attribution.exposure.holds
    theirs = np.isin(timeline.row[holds.culprit], culprits)
    offset = timeline.clock.origin_ns - replica.traffic.origin_ns
    start, end = (moments[theirs] * timeline.clock.unit_ns + offset for moments in (holds.start, holds.end))
    return start, end


def _holds(replica: ReplicaLedger, culprits: list[int], since: float, until: float) -> Intervals:
    start, end = _each_hold(replica, culprits)
    start, end = np.maximum(start, since), np.minimum(end, until)
    joined = union(start, end)
    # Gaps too narrow to see are closed, and the narrowest go first when there are too many to draw.
    gaps = np.sort(joined.start[1:] - joined.end[:-1])[::-1]
    closed = max([(until - since) / 1000, *gaps[_MOST_HOLDS : _MOST_HOLDS + 1]])
    wider = union(joined.start, joined.end + closed)
    return Intervals(wider.start, wider.end - closed)


def _under(holds: Intervals, phases: list[tuple[str, float, float]]) -> list[tuple[float, float]]:
    own = union(*(np.array([phase[side] for phase in phases], dtype=np.float64) for side in (1, 2)))
    query, k, _ = holds.overlaps(own.start, own.end)
    met = np.maximum(own.start[query], holds.start[k]), np.minimum(own.end[query], holds.end[k])
    return list(zip(*met, strict=True))


def step_frame(steps: pa.Table, origin_ns: int) -> pd.DataFrame:
    """One replica's steps in order, in ms from the origin. None starts before the previous one ends."""
    steps = steps.sort_by("end_ns")
    start, end = (floats(pc.subtract(steps[name], origin_ns)) / MS for name in ("start_ns", "end_ns"))
    start = np.fmin(np.r_[start[:1], np.fmax(start[1:], end[:-1])], end)
    tokens = steps["prefill_tokens"].combine_chunks()
    prefill = np.bincount(pc.list_parent_indices(tokens).to_numpy(), floats(tokens.flatten()), len(steps))
    columns = {
        "start": start,
        "end": end,
        "size": floats(pc.list_value_length(steps["request_ids"])),
        "prefill_tokens": np.where(mask(pc.is_valid(tokens)), prefill, np.nan),
        "waiting": floats(steps["waiting"]),
        "kv_usage": floats(steps["kv_usage"]),
    }
    return pd.DataFrame(columns).dropna(subset=["start", "end"])


def _steps(steps: pa.Table, origin_ns: int, start_ms: float, end_ms: float) -> pd.DataFrame:
    """Where there are too many to draw, neighbours are joined, and keep their highest values."""
    since, until = (origin_ns + round(ms * MS) for ms in (start_ms, end_ms))
    frame = step_frame(steps.filter((pc.field("end_ns") > since) & (pc.field("start_ns") < until)), origin_ns)
    groups = frame.groupby(np.arange(len(frame)) // (len(frame) // _MOST_STEPS + 1))
    return groups.max().assign(start=groups["start"].min())


def _load(traffic: Traffic, zero: float, since: float, until: float) -> pd.DataFrame:
    near = traffic.take((traffic.arrival < until) & (traffic.arrival + traffic.e2e > since))
    moments = np.linspace(since, until, _POINTS)
    counts: dict[str, Floats] = {}
    for name, start, end in placed_phases(near) if len(near) else ():
        column = {"queue": "waiting", "prefill": "running", "decode": "running"}.get(name)
        if column and (had := ~np.isnan(end)).any():
            counts[column] = counts.get(column, 0) + concurrency_at(start[had], end[had], moments)
    return pd.DataFrame(counts, index=(moments - zero) / MS)


def _kv_samples(samples: pa.Table, origin_ns: int, start_ms: float, end_ms: float) -> pd.Series:
    """With one reading on either side, so that a line crosses the whole range."""
    series = max(each_series(samples, Signal.KV_USAGE), key=lambda each: each.values.max(), default=None)
    if series is None:
        return pd.Series(dtype="float64")
    moments = (series.time_ns - origin_ns) / MS
    first, stop = np.searchsorted(moments, [start_ms, end_ms])
    shown = pd.Series(series.values, moments).iloc[max(first - 1, 0) : stop + 1]
    return shown.iloc[:: len(shown) // _POINTS + 1]
