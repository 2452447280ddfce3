"""What the causes did to groups of requests: the slowest, the typical ones, and those that missed a bound."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_EFFECT, MIN_REPEATS
from taillens_diagnosis.ledger.causes import FAULTS, OWN_WORK
from taillens_diagnosis.ledger.remainder import NOISE_STEPS
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.table.ledger import Ledger, exact
from taillens_diagnosis.table.partition import Fit

FAULT_SHARE = 1 - 1 / MIN_EFFECT  # of a latency, which then is that much longer
NOTICED_MS = 30.0  # a shorter wait is not worth a page, whatever its ratio. An SLO can still ask for it
_OWN_TAIL = 10  # requests at least, in one replica's tail: among many replicas, some have an unlucky few


@dataclass(frozen=True)
class Group:
    count: int
    causes_ms: Mapping[Cause, float]  # summed over its requests
    slowest_ms: Mapping[Cause, float] = field(default_factory=dict)  # of the slowest one, in a tail

    @classmethod
    def total(cls, groups: Iterable["Group"]) -> "Group":
        if len(every := [each for each in groups if each.count]) < 2:
            return every[0] if every else _NOBODY
        sums = {cause: float(sum(each.causes_ms[cause] for each in every)) for cause in Cause}
        slowest = max((each.slowest_ms for each in every), key=lambda ms: sum(ms.values()))
        return cls(sum(each.count for each in every), sums, slowest)

    def mean_ms(self, *causes: Cause) -> float:
        """Of these causes, or of all."""
        return sum(self.causes_ms[cause] for cause in causes or Cause) / max(self.count, 1)

    def share(self, *causes: Cause) -> float:
        return self.mean_ms(*causes) / (self.mean_ms() or 1)

    def robust_share(self, cause: Cause) -> float:
        """The lower of its share with and without the slowest request, which may be an odd one."""
        if self.count < MIN_REPEATS:
            return self.share(cause)
        rest = {each: ms - self.slowest_ms[each] for each, ms in self.causes_ms.items()}
        return min(self.share(cause), rest[cause] / (sum(rest.values()) or 1))


_NOBODY = Group(0, dict.fromkeys(Cause, 0.0), dict.fromkeys(Cause, 0.0))


class Percentiles(NamedTuple):
    """One percentile of a latency, as it was and with causes taken out of every request."""

    percentile: float
    observed_ms: float
    without_faults_ms: float
    explained_ms: float  # without the unexplained time
    ordinary_ms: float  # without either

    @classmethod
    def of(cls, percentile: float, parts: Sequence[Sequence[Floats]]) -> "Percentiles":
        """Each part has some requests' values, the time of their faults, and their unexplained time."""
        values, faults, unexplained = zip(*parts, strict=True)

        def without(*taken_out: Sequence[Floats]) -> float:
            left = np.concatenate(values)
            for each in taken_out:
                left -= np.concatenate(each)
            return Ranked(left).percentile(percentile)

        return cls(percentile, without(), without(faults), without(unexplained), without(faults, unexplained))


class Levels(NamedTuple):
    """Where the tail of one latency begins."""

    run: Percentiles
    typical_ms: tuple[float, float]
    replicas: Mapping[str, Percentiles]  # each at the percentile that leaves it a tail of its own


@dataclass(frozen=True)
class Impact:
    """On one latency, among one fit's selected requests."""

    tail: Group
    typical: Group
    own_tail: Group  # the slowest on its replica, whether or not they are among the run's
    missed: Group  # their SLO's bound on this metric
    missed_without_faults: int
    missed_alone: int  # by their own work
    noise_ms: float  # a smaller difference says nothing
    noticed_ms: Mapping[Cause, float]  # summed over the requests that a fault delayed noticeably


def noise_ms(fit: Fit, metric: Metric) -> float:
    return 0.0 if metric is Metric.TPOT else max(NOTICED_MS, NOISE_STEPS * fit.step_ms)


def levels(ledger: Ledger, metric: Metric, percentile: float) -> Levels | None:
    """None if no selected request has the metric. numpy finds exact percentiles quicker than DuckDB."""
    query = f"""SELECT fit, {metric}_ms, {ledger.sum_of(metric, FAULTS)}, {metric}_{Cause.UNEXPLAINED}
                FROM requests WHERE $fits AND {metric}_ms IS NOT NULL"""
    replica_of = {fit.key: fit.model.replica for fit in ledger.fits}
    parts: dict[str, list[list[Floats]]] = {}
    for key, found in ledger.by_fit(query, replica_of):
        parts.setdefault(replica_of[key], []).append([each.to_numpy().copy() for each in found.columns[1:]])
    if not (every := [part for own in parts.values() for part in own]):
        return None
    replicas = {}
    for name, own in parts.items():
        requests = sum(len(values) for values, *_ in own)
        replicas[name] = Percentiles.of(max(min(percentile, 100 * (1 - _OWN_TAIL / requests)), 0), own)
    typical_ms = Ranked(np.concatenate([values for values, *_ in every])).middle_tenth()
    return Levels(Percentiles.of(percentile, every), typical_ms, replicas)


def impacts(ledger: Ledger, metric: Metric, found: Levels) -> dict[int, Impact]:
    """By the key of each fit."""
    fits = [fit for fit in ledger.fits if fit.model.replica in found.replicas]
    thresholds = {
        "fit": [fit.key for fit in fits],
        "own_tail_ms": [found.replicas[fit.model.replica].observed_ms for fit in fits],
        "noise_ms": [noise_ms(fit, metric) for fit in fits],
    }
    causes, ms, limit = ledger.causes(metric), f"{metric}_ms", f"{metric}_limit_ms"
    faults, lost = ledger.causes(metric, FAULTS), ledger.sum_of(metric, FAULTS)
    low, high = found.typical_ms

    def of_each(aggregate: str, wanted: Sequence[Cause]) -> str:
        return f"[{', '.join(aggregate.replace('$', f'{metric}_{cause}') for cause in wanted)}]::DOUBLE[]"

    rows = ledger.table(
        f"""SELECT fit, {ms} >= {exact(found.run.observed_ms)} AS tail, {ms} >= own_tail_ms AS own_tail,
                {ms} BETWEEN {exact(low)} AND {exact(high)} AS typical, {ms} > {limit} AS missed,
                count(*) AS count, {of_each("sum($)", causes)} AS sums,
                {of_each(f"arg_max($, {ms})", causes)} AS slowest,
                {of_each(f"sum(if($ > greatest({FAULT_SHARE} * {ms}, noise_ms), $, 0))", faults)} AS noticed,
                count_if({ms} - {lost} > {limit})::BIGINT AS missed_without_faults,
                count_if({ledger.sum_of(metric, OWN_WORK)} > {limit})::BIGINT AS missed_alone
            FROM requests JOIN thresholds USING (fit)
            WHERE tail OR own_tail OR typical OR missed OR {lost} > greatest({FAULT_SHARE} * {ms}, noise_ms)
            GROUP BY ALL ORDER BY ALL""",
        thresholds=pa.table(thresholds),
    )
    by_fit: dict[int, list[dict[str, Any]]] = {fit.key: [] for fit in ledger.fits}
    for row in rows.to_pylist():
        row["group"] = Group(row["count"], *(by_cause(causes, row[name]) for name in ("sums", "slowest")))
        by_fit[row["fit"]].append(row)
    return {fit.key: _impact(by_fit[fit.key], faults, noise_ms(fit, metric)) for fit in ledger.fits}


def _impact(rows: Sequence[Mapping[str, Any]], faults: Sequence[Cause], noise: float) -> Impact:
    def group(flag: str) -> Group:
        return Group.total(row["group"] for row in rows if row[flag])

    return Impact(
        tail=group("tail"),
        typical=group("typical"),
        own_tail=group("own_tail"),
        missed=group("missed"),
        missed_without_faults=sum(row["missed_without_faults"] or 0 for row in rows),
        missed_alone=sum(row["missed_alone"] or 0 for row in rows),
        noise_ms=noise,
        noticed_ms=by_cause(faults, [sum(row["noticed"][k] for row in rows) for k in range(len(faults))]),
    )


def by_cause(causes: Sequence[Cause], values: Sequence[float]) -> dict[Cause, float]:
    return dict.fromkeys(Cause, 0.0) | dict(zip(causes, values, strict=True))
