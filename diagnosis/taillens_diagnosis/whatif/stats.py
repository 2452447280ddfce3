"""From many replays to one estimate with its interval."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from statistics import NormalDist, median

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask, known
from taillens_diagnosis.core.results import Distribution, Metrics
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.measure.metrics import distribution
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.whatif.rerun import Latencies
from taillens_diagnosis.whatif.results import Estimate, Rate

KEYS = tuple(f"{name}_ms" for name in Latencies._fields[:-1])

P99 = [field.name for field in fields(Distribution)].index("p99")  # its column in `Runs.stats`
_INTERVAL_SIGMAS = 1.5  # standard deviations: about six reruns in seven
# A log ratio: after a change this large, about a third of the correction still applies.
_CORRECTION_DECAY = 0.7
_MIN_SPREAD = 0.03  # for what the model leaves out
_ALL = 0.9999  # a replay of at most 30,000 requests cannot tell a higher share from all of them


@dataclass(frozen=True)
class Runs:
    """A group of requests in several replays."""

    requests: RequestTimeline
    latencies: Sequence[Latencies]

    def take(self, who: Mask) -> "Runs":
        return Runs(self.requests.take(who), [Latencies(*(ms[who] for ms in run)) for run in self.latencies])

    def stats(self, key: str) -> Floats:
        """A row for each replay: the fields of a `Distribution`."""
        found = (distribution(run[KEYS.index(key)]) for run in self.latencies)
        return np.array([astuple(each) for each in found if each], dtype=np.float64)

    def percentile(self, key: str, level: float) -> float:
        """The median over the replays; NaN where the metric is undefined."""
        values = [Ranked.of(run[KEYS.index(key)]) for run in self.latencies]
        return median(each.percentile(level) for each in values) if len(values[0]) else np.nan

    def quantiles(self, key: str, levels: Floats) -> Floats:
        """The median of each over the replays."""
        return np.median([np.quantile(known(run[KEYS.index(key)]), levels) for run in self.latencies], axis=0)

    def metrics(self) -> Metrics:
        found = {key: self.stats(key) for key in KEYS}
        middle = {
            key: _distribution(np.median(rows, axis=0)) if len(rows) else None for key, rows in found.items()
        }
        return Metrics(itl_ms=None, **middle)

    def seconds(self) -> Floats:
        """First arrival to last finish."""
        return np.array(
            [((run.arrival + run.e2e).max() - run.arrival.min()) / 1000 for run in self.latencies]
        )

    def attainment(self, slo: Slo, slower: float = 1.0) -> Floats:
        limits = {metric: np.full(len(self.requests), slo.limits_ms.get(metric, np.inf)) for metric in Metric}
        for name, own in slo.class_limits_ms.items():
            for metric, limit in limits.items():
                limit[self.requests.slo_class == name] = own.get(metric, np.inf)
        missed = (
            [getattr(run, metric) * slower > limit for metric, limit in limits.items()]
            for run in self.latencies
        )
        return np.array([1 - np.any(each, axis=0).mean() for each in missed])


def corrected(predicted: Floats, replayed: Floats, observed: Floats) -> Floats:
    """Takes out the replay's error on the run as it was, as far as the change leaves the value similar.

    With no change the result is the observed value. An error in a queue that the change removes is not kept.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        weight = np.exp(-np.abs(np.log(predicted / replayed)) / _CORRECTION_DECAY)
        factor = (observed / replayed) ** weight
    return np.where(np.isfinite(factor), predicted * factor, predicted)


def corrected_share(predicted: float, replayed: float, observed: float) -> float:
    """The same for attainment, through the share that misses."""
    missed = corrected(*(np.array(1 - each + 1e-3) for each in (predicted, replayed, observed)))
    met = max(1 + 1e-3 - float(missed), 0.0)
    return met if met < _ALL else 1.0


def estimate(
    key: str, changed: Runs, as_is: Runs, observed: Runs, spread: float, unpinned: tuple[float, float]
) -> Estimate | None:
    """`spread` is a relative uncertainty, for what the trace cannot tell; `unpinned` has one a side."""
    runs, before, real = (each.stats(key) for each in (changed, as_is, observed))
    if not len(runs):
        return None
    middle, error = np.median(runs, axis=0), 0.0
    p99 = np.maximum(runs[:, P99], 1e-9)
    if len(before) and len(real):
        raw, replayed = middle[P99], np.median(before, axis=0)
        middle[1:] = corrected(middle, replayed, real[0])[1:]
        middle[2:] = np.maximum.accumulate(middle[2:])
        error = abs(float(np.log(max(middle[P99], 1e-9) / max(raw, 1e-9))))
    logs = np.log(p99 / np.median(p99))
    low, high = np.quantile(logs, [0.1, 0.9]) * _INTERVAL_SIGMAS / NormalDist().inv_cdf(0.9)
    low, high = (
        np.sqrt(side**2 + error**2 + spread**2 + _MIN_SPREAD**2) for side in np.hypot([low, high], unpinned)
    )
    return Estimate(
        *astuple(_distribution(middle)), *(float(middle[P99] * np.exp(side)) for side in (-low, high))
    )


def rate(runs: Floats, middle: float, observed: float, most: float = np.inf) -> Rate:
    low, high = np.quantile(runs, [0.05, 0.95]) - np.median(runs)
    return Rate(observed, middle, max(float(middle + low), 0.0), min(float(middle + high), most))


def _distribution(stats: Floats) -> Distribution:
    return Distribution(int(stats[0]), *stats[1:].tolist())
