"""The stretches of time in which one cause hurt many of a shard's requests. Incidents are made of them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from taillens_diagnosis.core.arrays import MS, SECOND, Floats, Ints, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Stretch
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings.culprits import Tally, tally
from taillens_diagnosis.findings.impact import MIN_EFFECT, Latencies, noticed
from taillens_diagnosis.findings.record import LedgerRecord
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.percentiles import Ranked

_HICCUP_MS = 200  # of stalls in all: healthy engines pause for less now and then, and no reader notices
# Ordinary traffic always loses a little to the other causes. These are found only where they were seen.
_NEVER_ORDINARY = (Cause.STALL, Cause.SLOW_STEPS)
_ORDINARY_PERCENTILE, _MIN_UNAFFECTED = 99, 100  # the ordinary tail, and the requests that can show it
_BIN_S, _BIN_REQUESTS = 10, 4  # a bin's length: in seconds, and at least so many usual requests' latency
_MIN_HURT_SHARE = 0.05  # of a bin's arrivals
_QUIET_BINS = 2  # between two that are part of one episode
# To stand alone it must hurt so many requests, and cost as much time as so many usual ones take.
_MIN_HURT, _MIN_COST = 8, 10
# A stall is plain at once. A few requests with poor draft acceptance can pass for slow steps.
_LEAST = {Cause.STALL: (_MIN_HURT, 3), Cause.SLOW_STEPS: (25, _MIN_COST)}
_MOST_EPISODES, _MOST_TALLIED = 100, 10  # of a shard, the worst


@dataclass(frozen=True)
class Episode:
    cause: Cause
    start_ns: int
    end_ns: int
    slack_ns: int  # another that comes within this is its continuation
    requests: int
    lost_ms: float
    stands_alone: bool  # otherwise it counts only as a part of a larger one
    tally: Tally | None = None


def stands_alone(cause: Cause, hurt: float, lost: float, usual: float) -> bool:
    """`lost` is in all, and `usual` is a request's latency, in the same unit."""
    least_hurt, least_cost = _LEAST.get(cause, (_MIN_HURT, _MIN_COST))
    return hurt >= least_hurt and lost >= least_cost * usual


def is_hiccup(stalls: Iterable[Stretch]) -> bool:
    """Whether one replica's stalls are too brief to be a fault, even together."""
    return sum(each.end_ns - each.start_ns for each in stalls) < _HICCUP_MS * MS


def episodes(record: LedgerRecord, latencies: Mapping[Metric, Latencies]) -> tuple[Episode, ...]:
    """Worst first."""
    e2e = latencies.get(Metric.E2E)
    if record.unmodelled or e2e is None or not len(e2e.rows):
        return ()
    ordinary = {metric: _ordinary_ms(each) for metric, each in latencies.items() if len(each.rows)}
    usual_ms = Ranked(e2e.without_faults).percentile(50)
    found = [each for cause in FAULTS for each in _of_cause(record, latencies, ordinary, usual_ms, cause)]
    found.sort(key=lambda each: (not each[0].stands_alone, -each[0].lost_ms))
    return tuple(
        replace(episode, tally=_tally(record, rows))
        if place < _MOST_TALLIED and episode.cause is Cause.MIXED_BATCH
        else episode
        for place, (episode, rows) in enumerate(found[:_MOST_EPISODES])
    )


def _ordinary_ms(latencies: Latencies) -> float:
    """The tail that it has anyway. A fault leaves larger batches too, so its victims are left out."""
    values = latencies.without_faults
    unaffected = latencies.values - values <= np.maximum((MIN_EFFECT - 1) * values, latencies.noise_ms)
    sides = [values, values[unaffected]] if unaffected.sum() >= _MIN_UNAFFECTED else [values]
    return min(Ranked(each).percentile(_ORDINARY_PERCENTILE) for each in sides)


def _of_cause(
    record: LedgerRecord,
    latencies: Mapping[Metric, Latencies],
    ordinary: Mapping[Metric, float],
    usual_ms: float,
    cause: Cause,
) -> Iterator[tuple[Episode, Ints]]:
    """Each with the requests that arrived in it."""
    traffic = record.traffic
    delayed, hurt = np.zeros((2, len(traffic)), dtype=np.bool_)
    for metric, tail_ms in ordinary.items():
        each = latencies[metric]
        felt = noticed(each, cause)
        beyond = each.values[felt] > max(MIN_EFFECT * tail_ms, tail_ms + each.noise_ms)
        delayed[each.rows[felt]] = True
        hurt[each.rows[felt[beyond | (cause in _NEVER_ORDINARY)]]] = True
    if not hurt.any():
        return
    lost_ms = np.zeros(len(traffic))
    for each in (latencies[metric] for metric in ordinary if metric is not Metric.TPOT):
        lost_ms[each.rows] = np.maximum(lost_ms[each.rows], each.sum_of(cause))
    # The requests that are counted are those whose loss is summed, so that the two give a true mean.
    delayed |= lost_ms > latencies[Metric.E2E].noise_ms
    lost_ms *= delayed
    rows = latencies[Metric.E2E].rows
    rows = rows[~np.isnan(traffic.arrival[rows])]
    rows = rows[np.argsort(traffic.arrival[rows], kind="stable")]
    width = max(_BIN_S * SECOND, _BIN_REQUESTS * usual_ms * MS)
    arrivals = traffic.arrival[rows]
    for first, stop in _dense(arrivals, hurt[rows], width):
        victims = rows[first:stop][hurt[rows[first:stop]]]
        # Its edges seldom fall on a bin's.
        low, high = np.searchsorted(arrivals, [arrivals[first] - width, arrivals[stop - 1] + width])
        inside = rows[low:high]
        lost = float(lost_ms[inside].sum())
        start_ns, end_ns, pauses = _edges(record, cause, victims, lost_ms[victims] * MS)
        alone = stands_alone(cause, len(victims), lost, usual_ms)
        alone &= not (cause is Cause.STALL and is_hiccup(pauses))
        slack_ns = round(_QUIET_BINS * width)
        yield Episode(cause, start_ns, end_ns, slack_ns, int(delayed[inside].sum()), lost, alone), inside


def _edges(
    record: LedgerRecord, cause: Cause, victims: Ints, delay: Floats
) -> tuple[int, int, list[Stretch]]:
    """When the cause began and ended, with the pauses of that time if it is one that pauses."""
    traffic, model = record.traffic, record.model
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


def _tally(record: LedgerRecord, rows: Ints) -> Tally:
    inside = np.zeros(len(record.traffic), dtype=np.bool_)
    inside[rows] = True
    whole = tally(record, inside)
    return replace(whole, by_value={name: sums for name, sums in whole.by_value.items() if sums[1]})
