"""What faults did to one latency on one shard, in a form that adds up over shards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings.culprits import culprits_of
from taillens_diagnosis.findings.record import LedgerRecord
from taillens_diagnosis.ledger.blame import Culprits
from taillens_diagnosis.ledger.causes import FAULTS, OWN_WORK
from taillens_diagnosis.ledger.remainder import NOISE_STEPS
from taillens_diagnosis.measure.metrics import limits_ms
from taillens_diagnosis.measure.percentiles import Ranked

MIN_EFFECT = 1.2  # on a percentile; identical runs differ by up to 9%
FAULT_SHARE = 1 - 1 / MIN_EFFECT  # of a latency, which then is that much longer
_NOTICED_MS = 30.0  # a shorter wait is not worth a page, whatever its ratio. An SLO can still ask for it
_OWN_TAIL = 10  # requests at least, in one replica's tail: among many replicas, some have an unlucky few
_MIN_TRIMMED = 3  # requests: of two, neither is the odd one
_SKETCH_RANKS, _MOST_EXACT = 400, 20_000


@dataclass(frozen=True)
class Group:
    count: int
    causes_ms: Mapping[Cause, float]  # summed over its requests
    slowest_ms: Mapping[Cause, float]  # of the slowest one

    @classmethod
    def total(cls, groups: Iterable["Group"]) -> "Group":
        every = list(groups)
        sums = {cause: sum(each.causes_ms[cause] for each in every) for cause in Cause}
        slowest = max((each.slowest_ms for each in every), key=lambda ms: sum(ms.values()), default=sums)
        return cls(sum(each.count for each in every), sums, slowest)

    def mean_ms(self, *causes: Cause) -> float:
        """Of these causes, or of all."""
        return sum(self.causes_ms[cause] for cause in causes or Cause) / max(self.count, 1)

    def share(self, *causes: Cause) -> float:
        return self.mean_ms(*causes) / (self.mean_ms() or 1)

    def robust_share(self, cause: Cause) -> float:
        """The lower of its share with and without the slowest request, which may be an odd one."""
        if self.count < _MIN_TRIMMED:
            return self.share(cause)
        rest = {each: ms - self.slowest_ms[each] for each, ms in self.causes_ms.items()}
        return min(self.share(cause), rest[cause] / (sum(rest.values()) or 1))


class Sketch(NamedTuple):
    """The largest values exactly, and the others to within a few percent of their rank from the top."""

    values: Floats
    counts: Ints

    @classmethod
    def of(cls, values: Floats) -> "Sketch":
        if not len(values):
            return cls(values, np.empty(0, dtype=np.int64))
        stop = np.unique(np.geomspace(1, len(values), _SKETCH_RANKS).round().astype(np.int64))
        counts = np.diff(stop, prepend=0)
        # Single precision sorts twice as fast, and a sketch only gives ratios.
        in_order = np.sort(values.astype(np.float32) if len(values) > _MOST_EXACT else values)
        return cls(in_order[::-1][stop - 1 - counts // 2].astype(np.float64), counts)

    @classmethod
    def percentile(cls, sketches: Iterable["Sketch"], percentile: float) -> float:
        values, counts = map(np.concatenate, zip(*sketches, strict=True))
        if not len(values):
            return 0.0
        order = np.argsort(values, kind="stable")
        ranks = np.cumsum(counts[order]) - (counts[order] + 1) / 2
        return float(np.interp(percentile / 100 * (counts.sum() - 1), ranks, values[order]))


@dataclass(frozen=True)
class Latencies:
    """One metric of a shard's selected requests, divided among the causes. It does not leave the shard."""

    metric: Metric
    rows: Ints  # in the record
    values: Floats
    causes_ms: Mapping[Cause, Floats]  # without those that took no time
    noise_ms: float  # a smaller difference says nothing

    @classmethod
    def of(cls, record: LedgerRecord, metric: Metric) -> "Latencies":
        noise = max(_NOTICED_MS, NOISE_STEPS * record.step_ms) * (metric is not Metric.TPOT)
        return cls(metric, *record.measured(metric), record.causes_ms[metric], noise)

    @cached_property
    def felt_above(self) -> Floats:
        """For each request, the delay that it would notice."""
        return np.maximum(FAULT_SHARE * self.values, self.noise_ms)

    @cached_property
    def without_faults(self) -> Floats:
        return self.values - self.sum_of(*FAULTS)

    def sum_of(self, *causes: Cause) -> Floats:
        total = np.zeros(len(self.rows))
        for cause in causes:
            if cause in self.causes_ms:
                total += self.causes_ms[cause]
        return total

    def group(self, who: Mask) -> Group:
        rows = slice(None) if who.all() else np.flatnonzero(who)
        slowest = np.flatnonzero(who)[[self.values[rows].argmax()]] if who.any() else rows
        sums = (
            dict.fromkeys(Cause, 0.0)
            | {cause: float(ms[each].sum(dtype=np.float64)) for cause, ms in self.causes_ms.items()}
            for each in (rows, slowest)
        )
        return Group(int(np.count_nonzero(who)), *sums)


@dataclass(frozen=True)
class Impact:
    observed: Sketch
    without_faults: Sketch
    explained: Sketch  # without the unexplained time
    ordinary: Sketch  # without either
    noise_ms: float
    noticed_ms: Mapping[Cause, float]  # summed over the requests that a fault delayed noticeably
    own_tail: Group  # the slowest here, whether or not they are among the run's
    culprits: Culprits  # of both tails, and of those that missed
    missed: Group  # their SLO's bound on this metric
    missed_without_faults: int
    missed_alone: int  # by their own work


def own_percentile(percentile: float, requests: int) -> float:
    return max(min(percentile, 100 * (1 - _OWN_TAIL / max(requests, 1))), 0)


def noticed(latencies: Latencies, cause: Cause) -> Ints:
    """The places of the requests that a cause delayed noticeably."""
    if cause not in latencies.causes_ms:
        return np.empty(0, dtype=np.int64)
    return np.flatnonzero(latencies.causes_ms[cause] > latencies.felt_above)


def impact(record: LedgerRecord, latencies: Latencies, tail_ms: float, options: AnalysisOptions) -> Impact:
    values, without_faults, traffic = latencies.values, latencies.without_faults, record.traffic
    cut = (
        Ranked(values).percentile(own_percentile(options.percentile, len(values))) if len(values) else np.inf
    )
    limits = limits_ms(traffic, options.slo, latencies.metric) if options.slo else np.array(np.inf)
    limits = limits[latencies.rows] if limits.ndim else limits
    victims = np.zeros(len(traffic), dtype=np.bool_)
    victims[latencies.rows[values >= np.minimum(min(cut, tail_ms), limits)]] = True
    unexplained = latencies.causes_ms.get(Cause.UNEXPLAINED, 0.0)
    return Impact(
        observed=Sketch.of(values),
        without_faults=Sketch.of(without_faults),
        explained=Sketch.of(values - unexplained),
        ordinary=Sketch.of(without_faults - unexplained),
        noise_ms=latencies.noise_ms,
        noticed_ms=dict.fromkeys(FAULTS, 0.0)
        | {
            cause: float(ms[noticed(latencies, cause)].sum())
            for cause, ms in latencies.causes_ms.items()
            if cause in FAULTS
        },
        own_tail=latencies.group(values >= cut),
        culprits=culprits_of(record, victims),
        missed=latencies.group(values > limits),
        missed_without_faults=int(np.count_nonzero(without_faults > limits)),
        missed_alone=int(np.count_nonzero(latencies.sum_of(*OWN_WORK) > limits)) if options.slo else 0,
    )
