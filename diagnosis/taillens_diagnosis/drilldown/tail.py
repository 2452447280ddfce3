"""The tail of any latency of an analysis, split by phase and by cause: as a whole, and over time."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.drilldown import over_time
from taillens_diagnosis.findings.analysis import Analysis, mean_causes
from taillens_diagnosis.measure import phases
from taillens_diagnosis.measure.percentiles import Ranked

_ROUNDING = 1e-9  # of a percentile, so that the request that sets it is never left below it


def leading_metric(result: Diagnosis, asked: Metric | None) -> Metric:
    """The latency to show first: the one asked for, or else the finding's, if requests record it."""
    if asked or not result.tail:
        return asked or result.finding.metric
    recorded = getattr(result.metrics, f"{result.finding.metric}_ms")
    return result.finding.metric if recorded else result.tail.metric


def split_of(analysis: Analysis, metric: Metric) -> Diagnosis:
    """The diagnosis, with the tail and the typical request of this latency."""
    result, traffic = analysis.diagnosis, analysis.selection.traffic
    if metric is analysis.options.metric:
        return result
    values = traffic.metric_ms(metric)
    tail, typical = phases.tail_and_typical(
        traffic, result.boundary, metric, analysis.options.percentile, values, Ranked.of(values)
    )
    usual = mean_causes(shard.typical[metric] for shard in analysis.shards if metric in shard.typical)
    return replace(
        result,
        tail=replace(tail, causes_ms=analysis.tail_causes(metric)),
        typical=replace(typical, causes_ms=usual),
    )


class TailOverTime:
    """The mean of each bucket's slowest requests, in parts that add up to it.

    Those are the ones at or above the bucket's percentile, or the whole range's. Without the second, a
    burst would show only its one slowest request, which is often the culprit and not a victim.
    """

    def __init__(self, analysis: Analysis, metric: Metric) -> None:
        self._analysis, self.metric, self.percentile = analysis, metric, analysis.options.percentile
        traffic = analysis.selection.traffic
        self._traffic = traffic.numbers.take(~np.isnan(traffic.arrival + traffic.metric_ms(metric)))
        self.buckets = over_time.covering(self._traffic, over_time.request_bucket_ns(analysis.selection))
        self._bucket = self.buckets.of(self._traffic, self._traffic.arrival)
        groups = self.buckets.groups(self._bucket, self._traffic.metric_ms(metric))
        cuts = [np.percentile(each, self.percentile) if len(each) else np.nan for each in groups]
        self.percentile_ms: Floats = np.array(cuts)
        overall_ms = Ranked.of(traffic.metric_ms(metric)).percentile(self.percentile)
        self._floor_ms = np.minimum(self.percentile_ms, overall_ms) * (1 - _ROUNDING)

    def by_phase(self) -> pd.DataFrame:
        slow = self._traffic.metric_ms(self.metric) >= self._floor_ms[self._bucket]
        parts = phases.phases_ms(self._traffic.take(slow), self._analysis.diagnosis.boundary, self.metric)
        return self._in_time(pd.DataFrame(parts).fillna(0).groupby(self._bucket[slow]).mean())

    def by_cause(self) -> pd.DataFrame:
        ledger, metric, buckets = self._analysis.ledger, self.metric, self.buckets
        means = "".join(f', avg({metric}_{cause}) AS "{cause}"' for cause in ledger.causes(metric))
        found = ledger.table(
            f"""SELECT bucket{means} FROM requests
                JOIN floors ON bucket = (arrival_ns - {buckets.start_ns}) // {buckets.width_ns}
                WHERE {metric}_ms >= floor_ms GROUP BY bucket""",
            floors=pa.table({"bucket": np.arange(buckets.count), "floor_ms": self._floor_ms}),
        )
        return self._in_time(found.to_pandas().set_index("bucket"))

    def _in_time(self, means: pd.DataFrame) -> pd.DataFrame:
        """A row for every bucket, without the parts that took no time."""
        taken = means.loc[:, means.sum() > 0]
        return taken.reindex(range(self.buckets.count)).set_axis(self.buckets.times)
