"""Everything that is known of one request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Boundary
from taillens_diagnosis.core.arrays import MS, Floats, Ints, mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.drilldown.waterfall import MOST_LONG, Waterfall, caused, held_until, waterfall_of
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure.metrics import token_gaps
from taillens_diagnosis.measure.phases import phases_ms
from taillens_diagnosis.measure.steps import listed

_MOST_GAPS = 1000  # bars in the chart, about one for each pixel
_MOST_OTHERS = 200  # culprits or victims that are listed; the totals count all


@dataclass(frozen=True)
class Gaps:
    """Between tokens or chunks. Of a long answer, each bar is the worst of several."""

    position: Ints  # the number of tokens or chunks before the gap
    ms: Floats
    count: int
    median_ms: float
    chunks: bool


@dataclass(frozen=True)
class CacheUse:
    computed_tokens: int  # of its prompt
    recomputed_tokens: int  # those of them that the cache usually holds; always an inference
    inferred: bool  # whether `computed_tokens` is, too


@dataclass(frozen=True)
class RequestDetail:
    facts: Mapping[str, Any]  # its row of `requests`
    metrics_ms: Mapping[Metric, float]  # the known ones
    slower_than: Mapping[Metric, float]  # the share of its replica's requests around it
    phases_ms: Mapping[str, float]
    alone_ms: Mapping[str, float]  # by phase, on an idle engine; empty without a model
    causes_ms: Mapping[Metric, Mapping[Cause, float]]
    delayed_by: pd.DataFrame  # request_id, arrival_ns, prompt_tokens, output_tokens, delay_ms; largest first
    backlog_age_ms: float | None  # if all of those were done before it arrived: by how long
    delayed: pd.DataFrame
    victims: int
    caused_ms: float
    cache_use: CacheUse | None  # None where the cache played no part, as far as is known
    gaps: Gaps | None
    preempted_ms: tuple[tuple[float, float], ...]  # from its arrival, where steps say
    waterfall: Waterfall
    unmodelled: str | None


def find_row(traffic: Traffic, request_id: str | None, arrival_ns: int | None) -> int | None:
    """An id can repeat, so the arrival decides among its requests. Without one, the latest."""
    wanted = traffic.where("request_id", request_id) if request_id is not None else np.True_
    if arrival_ns is not None:
        wanted = wanted & mask(pc.equal(traffic.table["arrival_ns"], arrival_ns))
    rows = np.flatnonzero(wanted)
    return int(rows[np.argmax(np.nan_to_num(traffic.arrival[rows]))]) if len(rows) else None


def request_detail(replica: ReplicaLedger, row: int) -> RequestDetail:
    traffic, own = replica.traffic, np.array([row])
    alone = traffic.take(own)
    [facts] = alone.table.drop_columns("chunk_gaps_ns").to_pylist()
    everyone = {metric: traffic.metric_ms(metric) for metric in Metric}
    measured = {metric: float(ms[row]) for metric, ms in everyone.items() if not np.isnan(ms[row])}
    causes = {
        metric: {cause: float(ms[0]) for cause, ms in replica.causes_ms(metric, own).items()}
        for metric in measured
    }
    phases = phases_ms(alone, Boundary(facts["boundary"]), Metric.E2E)
    suffered = replica.blame(np.arange(len(traffic)) == row)
    victims, caused_ms = caused(replica, row)
    worst = np.argsort(-suffered.delay, kind="stable")[:MOST_LONG]
    worst = worst[np.argsort(traffic.arrival[suffered.culprit[worst]], kind="stable")]
    culprits = dict(zip(suffered.culprit[worst].tolist(), suffered.delay[worst].tolist(), strict=True))
    arrival, e2e = float(np.nan_to_num(alone.arrival[0])), float(np.fmax(alone.e2e[0], MS))
    steps = _steps_during(replica.rows.steps, facts)
    released = held_until(replica, suffered.culprit.tolist())
    backlog_age = arrival - released if released is not None and released <= arrival else None
    return RequestDetail(
        facts=facts,
        metrics_ms=measured,
        slower_than={
            metric: float((everyone[metric] < ms).sum() / (~np.isnan(everyone[metric])).sum())
            for metric, ms in measured.items()
        },
        phases_ms={name: float(ms[0]) for name, ms in phases.items() if not np.isnan(ms[0])},
        alone_ms=_alone(causes[Metric.E2E]) if replica.attribution and Metric.E2E in causes else {},
        causes_ms=causes,
        delayed_by=_others(traffic, suffered.culprit, suffered.delay),
        backlog_age_ms=None if backlog_age is None else backlog_age / MS,
        delayed=_others(traffic, victims, caused_ms),
        victims=len(victims),
        caused_ms=float(caused_ms.sum()),
        cache_use=_cache_use(replica, row, facts),
        gaps=_gaps(alone, steps),
        preempted_ms=_preemptions(alone, steps),
        waterfall=waterfall_of(
            replica,
            culprits,
            {row: float(suffered.delay.sum())},
            traffic.epoch_ns(arrival),
            (arrival - 0.04 * e2e, arrival + 1.04 * e2e),
        ),
        unmodelled=replica.unmodelled,
    )


def slowest(traffic: Traffic, metric: Metric, count: int) -> Traffic:
    """The slowest completed requests, worst first."""
    values = np.nan_to_num(traffic.metric_ms(metric), nan=-1)
    rows = np.sort(np.argpartition(-values, min(count, len(values) - 1))[:count])
    rows = rows[np.argsort(-values[rows], kind="stable")]
    return traffic.take(rows[values[rows] >= 0])


def listing(traffic: Traffic) -> pd.DataFrame:
    frame = _frame(traffic, ["request_id", "replica", "arrival_ns", "prompt_tokens", "output_tokens"])
    return frame.assign(**{f"{metric}_ms": traffic.metric_ms(metric) for metric in Metric})


def _alone(causes: Mapping[Cause, float]) -> dict[str, float]:
    return {"queue": 0.0, "prefill": causes[Cause.LONG_INPUT], "decode": causes[Cause.LONG_OUTPUT]}


def _cache_use(replica: ReplicaLedger, row: int, facts: Mapping[str, Any]) -> CacheUse | None:
    computed, recomputed = replica.computed_tokens[row], 0.0
    if np.isnan(computed):
        return None
    cached = facts["prompt_tokens"] - computed
    if replica.attribution:
        own = replica.attribution.model.fitted.workload.row == row
        recomputed = (replica.attribution.replays.misses.usually_cached[own] - cached).max(initial=0)
    use = CacheUse(round(computed), round(min(recomputed, computed)), facts["cached_tokens"] is None)
    return use if use.recomputed_tokens or use.computed_tokens < facts["prompt_tokens"] else None


def _others(traffic: Traffic, rows: Ints, delay_ms: Floats) -> pd.DataFrame:
    order = np.argsort(-delay_ms, kind="stable")[:_MOST_OTHERS]
    columns = ["request_id", "arrival_ns", "prompt_tokens", "output_tokens"]
    return _frame(traffic.take(rows[order]), columns).assign(delay_ms=delay_ms[order])


def _frame(traffic: Traffic, columns: list[str]) -> pd.DataFrame:
    table = traffic.table.select([name for name in columns if name in traffic.table.column_names])
    exact = {pa.int64(): pd.Int64Dtype(), pa.int32(): pd.Int32Dtype()}
    frame: pd.DataFrame = table.to_pandas(types_mapper=exact.get)
    return frame


def _steps_during(steps: pa.Table, facts: Mapping[str, Any]) -> pa.Table:
    if facts["arrival_ns"] is None or facts["e2e_ns"] is None:
        return steps.slice(0, 0)
    since, until = facts["arrival_ns"], facts["arrival_ns"] + facts["e2e_ns"]
    return steps.filter((pc.field("end_ns") >= since) & (pc.field("start_ns") <= until))


def _gaps(alone: Traffic, steps: pa.Table) -> Gaps | None:
    ms = token_gaps(alone, steps)[1]
    if not len(ms):
        return None
    heads = np.arange(0, len(ms), len(ms) // _MOST_GAPS + 1)
    chunks = not alone.table["chunk_gaps_ns"].null_count
    return Gaps(heads + 1, np.maximum.reduceat(ms, heads), len(ms), float(np.median(ms)), chunks)


def _preemptions(alone: Traffic, steps: pa.Table) -> tuple[tuple[float, float], ...]:
    """Each lasts until the request is next in a step, or else ends."""
    if not steps.num_rows:
        return ()
    start_ms = (alone.moments(steps["start_ns"]) - alone.arrival[0]) / MS
    evicted, ran = (
        np.sort(start_ms[step[request == 0]])
        for step, request in (listed(steps, column, alone) for column in ("preempted", "request_ids"))
    )
    back = np.r_[ran, alone.e2e[0] / MS][np.searchsorted(ran, evicted, side="right")]
    return tuple(zip(evicted.tolist(), back.tolist(), strict=True))
