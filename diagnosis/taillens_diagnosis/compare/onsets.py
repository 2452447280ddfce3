"""Which signal moved first."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.compare.results import Onset
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.arrays import SECOND, Floats, known
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_EFFECT, MIN_FOR_MEDIAN, MIN_REPEATS
from taillens_diagnosis.measure.samples import each_series
from taillens_diagnosis.scrapes.load import MIN_INTERVALS

_BINS = 200  # at most: an onset is dated to half a percent of the run
_RISE_RATIO = 1.5  # times the base's highest mean, which chance alone does not exceed by so much
_RATE = "arrival rate"
# Its name and unit, the factor to that unit, and the least rise worth naming.
_GAUGES = {
    Signal.GPU_MEMORY_USED: ("GPU memory", "GiB", 2**-30, 0.5),
    Signal.KV_USAGE: ("KV cache", "%", 100, 10),
    Signal.WAITING: ("waiting requests", "", 1, 3),
}


class _Signal(NamedTuple):
    """Each value stands at the moment from which it could be seen."""

    name: str
    unit: str
    moment: Floats
    value: Floats
    least_rise: float = 0.0
    factor: float = _RISE_RATIO


def onsets(base: Side, candidate: Side) -> tuple[Onset, ...]:
    """A signal has moved once its mean over a short interval is clearly above its highest in the base."""
    timed = all(side.selection.period.start_ns is not None for side in (base, candidate))
    if not (timed and base.arrival_rate and candidate.arrival_rate):
        return ()
    start = float(np.nanmin(candidate.traffic.arrival))
    span = float(np.nanmax(candidate.traffic.arrival)) - start
    width = max(span / _BINS, MIN_FOR_MEDIAN * SECOND / min(base.arrival_rate, candidate.arrival_rate))
    if min(span, np.ptp(known(base.traffic.arrival))) < MIN_INTERVALS * width:
        return ()
    before = {signal.name: signal for signal in _signals(base)}
    found = []
    for signal in _signals(candidate):
        if signal.name not in before:
            continue
        usual = known(_means(before[signal.name], float(np.nanmin(base.traffic.arrival)), width))
        if not len(usual):
            continue
        highest, means = float(usual.max()), _means(signal, start, width)
        above = np.flatnonzero(means > max(highest * signal.factor, highest + signal.least_rise))
        if len(above):
            after = float(above[0] * width)
            time_ns = candidate.traffic.epoch_ns(start + after)
            found.append(
                Onset(signal.name, after / SECOND, time_ns, highest, float(means[above[0]]), signal.unit)
            )
    return tuple(sorted(found, key=lambda onset: onset.after_s))  # a tie keeps causes before effects


def _signals(side: Side) -> Iterator[_Signal]:
    traffic = side.traffic
    arrival = traffic.arrival
    yield _Signal(_RATE, "requests/s", arrival, np.ones(len(arrival)))
    yield _Signal("prompt length", "tokens", arrival, traffic.prompt_tokens)
    yield _Signal("answer length", "tokens", arrival, traffic.output_tokens)
    for signal, (name, unit, scale, rise) in _GAUGES.items():
        if series := list(each_series(side.readings, signal)):
            moments = np.concatenate([each.time_ns - traffic.origin_ns for each in series]).astype(np.float64)
            values = np.concatenate([each.values * scale for each in series], dtype=np.float64)
            yield _Signal(name, unit, moments, values, rise, factor=1)
    first, last = arrival + traffic.ttft, arrival + traffic.e2e
    yield _Signal("TTFT", "ms", first, traffic.metric_ms(Metric.TTFT))
    yield _Signal("TPOT", "ms", last, traffic.metric_ms(Metric.TPOT), factor=MIN_EFFECT)
    yield _Signal("E2E", "ms", last, traffic.metric_ms(Metric.E2E))
    yield _Signal("failures", "%", np.fmax(last, arrival), np.where(traffic.completed, 0.0, 100.0), 10)


def _means(signal: _Signal, start: float, width: float) -> Floats:
    usable = (signal.moment >= start) & ~np.isnan(signal.value)
    bins = ((signal.moment[usable] - start) / width).astype(np.int64)
    counts = np.bincount(bins)
    if signal.name == _RATE:
        return counts / width * SECOND
    # The last few requests to end are the slow ones, so their mean is left out.
    enough = counts >= min(MIN_REPEATS, counts.max(initial=0))
    return np.where(enough, np.bincount(bins, signal.value[usable]) / np.maximum(counts, 1), np.nan)
