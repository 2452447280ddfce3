"""The intervals in which one cause hurt many of a replica's requests. Incidents are made of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from taillens_diagnosis.core.arrays import MS, SECOND, Floats, Ints, Mask, floats, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Disruption, ReplicaModel
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.impact import FAULT_SHARE, MIN_EFFECT
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.table.ledger import Ledger

_HICCUP_MS = 200  # of stalls in all: healthy engines pause for less now and then, and no reader notices
# Ordinary traffic always loses a little to the other causes. These are found only where they were seen.
_NEVER_ORDINARY = (Cause.STALL, Cause.SLOW_STEPS)
_ORDINARY_PERCENTILE = 99  # the tail that a replica has without any fault
_MIN_UNAFFECTED = 100  # requests without a fault that it takes to show that tail
_BIN_S = 10
_BIN_REQUESTS = 4  # a bin is also at least this many times a usual request's latency
_MIN_HURT_SHARE = 0.05  # of a bin's arrivals
_QUIET_BINS = 2  # between two that are part of one episode
_MIN_HURT = 8  # requests that an episode must hurt to be an incident by itself
_MIN_COST = 10  # and the time that it must cost, in usual requests' latencies
# A stall is plain at once. A few requests with poor draft acceptance can pass for slow steps.
_LEAST = {Cause.STALL: (_MIN_HURT, 3), Cause.SLOW_STEPS: (25, _MIN_COST)}
_MOST_EPISODES = 100  # of one fit, the worst


@dataclass(frozen=True)
class Episode:
    cause: Cause
    start_ns: int
    end_ns: int
    slack_ns: int  # another that comes within this is its continuation
    requests: int
    lost_ms: float
    is_incident: bool  # otherwise it counts only as a part of a larger one
    requests_sql: str | None = None  # a condition on the ledger, for those that arrived in it


class _Latency(NamedTuple):
    """One metric of a fit's selected requests. It is NaN where a request lacks it."""

    values: Floats
    without_faults: Floats
    noise_ms: float
    ordinary_ms: float  # the tail that it has anyway


def is_incident(cause: Cause, hurt: float, lost: float, usual: float) -> bool:
    """`lost` is in all, and `usual` is a request's latency, in the same unit."""
    least_hurt, least_cost = _LEAST.get(cause, (_MIN_HURT, _MIN_COST))
    return hurt >= least_hurt and lost >= least_cost * usual


def is_hiccup(stalls: Iterable[Disruption]) -> bool:
    """Whether one replica's stalls are too brief to be a fault, even together."""
    return sum(each.end_ns - each.start_ns for each in stalls) < _HICCUP_MS * MS


def episodes(ledger: Ledger, shards: Sequence[ShardResult]) -> Iterator[tuple[str, Episode]]:
    """Each with its replica."""
    struck = {
        shard.key: shard
        for shard in shards
        if not shard.unmodelled and any(any(each.noticed_ms.values()) for each in shard.impacts.values())
    }
    columns = [
        *(f"{metric}_ms, {ledger.sum_of(metric, FAULTS)} AS {metric}_faults" for metric in Metric),
        *(f"{metric}_{cause}" for cause in _noticed(struck.values()) for metric in Metric),
    ]
    query = f"""
        SELECT fit, arrival_ns, e2e_ns, {", ".join(columns)} FROM requests
        WHERE $fits AND e2e_ms IS NOT NULL AND arrival_ns IS NOT NULL"""
    for key, table in ledger.by_fit(query, struck):
        shard, table = struck[key], table.sort_by("arrival_ns")
        latencies = {
            metric: _latency(table, metric, each.noise_ms)
            for metric, each in shard.impacts.items()
            if table[f"{metric}_ms"].null_count < len(table)
        }
        traffic = Traffic.of(table)
        found = [each for cause in _noticed([shard]) for each in _of_cause(shard, traffic, latencies, cause)]
        found.sort(key=lambda each: (not each.is_incident, -each.lost_ms))
        yield from ((shard.model.replica, each) for each in found[:_MOST_EPISODES])


def _noticed(shards: Iterable[ShardResult]) -> list[Cause]:
    impacts = [each for shard in shards for each in shard.impacts.values()]
    return [cause for cause in FAULTS if any(each.noticed_ms[cause] for each in impacts)]


def _latency(table: pa.Table, metric: Metric, noise_ms: float) -> _Latency:
    values = floats(table[f"{metric}_ms"])
    without = values - floats(table[f"{metric}_faults"])
    # A fault leaves larger batches too, so the ordinary tail is also taken without its victims.
    unaffected = values - without <= np.maximum((MIN_EFFECT - 1) * without, noise_ms)
    sides = [known(without), without[unaffected]] if unaffected.sum() >= _MIN_UNAFFECTED else [known(without)]
    ordinary_ms = min(Ranked(each).percentile(_ORDINARY_PERCENTILE) for each in sides)
    return _Latency(values, without, noise_ms, ordinary_ms)


def _of_cause(
    shard: ShardResult, traffic: Traffic, latencies: Mapping[Metric, _Latency], cause: Cause
) -> Iterator[Episode]:
    """The traffic is in order of arrival."""
    (delayed, hurt), lost_ms = np.zeros((2, len(traffic)), dtype=np.bool_), np.zeros(len(traffic))
    for metric, each in latencies.items():
        ms = floats(traffic.table[f"{metric}_{cause}"])
        felt = ms > np.maximum(FAULT_SHARE * each.values, each.noise_ms)
        beyond = each.values > max(MIN_EFFECT * each.ordinary_ms, each.ordinary_ms + each.noise_ms)
        delayed |= felt
        hurt |= felt & (beyond | (cause in _NEVER_ORDINARY))
        lost_ms = lost_ms if metric is Metric.TPOT else np.maximum(lost_ms, ms)
    if not hurt.any():
        return
    # The requests that are counted are those whose loss is summed, so that the two give a true mean.
    delayed |= lost_ms > latencies[Metric.E2E].noise_ms
    lost_ms *= delayed
    usual_ms, arrivals = Ranked(latencies[Metric.E2E].without_faults).percentile(50), traffic.arrival
    width = max(_BIN_S * SECOND, _BIN_REQUESTS * usual_ms * MS)
    for first, stop in _dense(arrivals, hurt, width):
        victims = first + np.flatnonzero(hurt[first:stop])
        # Its edges seldom fall on a bin's.
        since, until = arrivals[first] - width, arrivals[stop - 1] + width
        inside = slice(*np.searchsorted(arrivals, [since, until]))
        requests, lost = int(delayed[inside].sum()), float(lost_ms[inside].sum())
        start_ns, end_ns, pauses = _edges(shard.model, traffic, cause, victims, lost_ms[victims] * MS)
        alone = is_incident(cause, len(victims), lost, usual_ms)
        alone &= not (cause is Cause.STALL and is_hiccup(pauses))
        times = f"{traffic.epoch_ns(since)} AND {traffic.epoch_ns(until)}"
        sql = f"fit = {shard.key} AND arrival_ns BETWEEN {times}"
        yield Episode(cause, start_ns, end_ns, round(_QUIET_BINS * width), requests, lost, alone, sql)


def _edges(
    model: ReplicaModel, traffic: Traffic, cause: Cause, victims: Ints, delay: Floats
) -> tuple[int, int, list[Disruption]]:
    """When the cause began and ended, with the pauses of that time if it is one that pauses."""
    # Each victim lost its time between its arrival and its end, which bounds the cause from both sides.
    arrival, longest = traffic.arrival[victims], delay.max()
    end = (arrival + delay).max()
    start = min((arrival + traffic.e2e[victims] - delay).min(), end - longest)
    since_ns, end_ns = traffic.epoch_ns(arrival.min() - longest), traffic.epoch_ns(end)
    every = {Cause.STALL: model.stalls, Cause.FRONTEND: model.frontend_pauses}.get(cause, ())
    pauses = [each for each in every if each.end_ns > since_ns and each.start_ns < end_ns]
    if pauses and cause is Cause.STALL:
        return pauses[0].start_ns, max(end_ns, pauses[-1].end_ns), pauses
    return min([traffic.epoch_ns(start), *(each.start_ns for each in pauses)]), end_ns, pauses


def _dense(arrival: Floats, hurt: Mask, width: float) -> Iterator[tuple[int, int]]:
    """The ranges of requests, in order of arrival, of each run of bins in which enough were hurt."""
    in_bin = np.floor(arrival / width)
    first = np.flatnonzero(np.diff(in_bin, prepend=-np.inf))
    bins, stop = in_bin[first], np.r_[first[1:], len(arrival)]
    dense = np.flatnonzero(np.add.reduceat(hurt, first, dtype=np.int64) >= _MIN_HURT_SHARE * (stop - first))
    opens = np.flatnonzero(np.diff(bins[dense], prepend=-np.inf) > _QUIET_BINS + 1)
    for low, high in pairwise([*opens, len(dense)]):
        yield int(first[dense[low]]), int(stop[dense[high - 1]])
