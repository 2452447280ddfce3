"""Latency, throughput and goodput, as docs/metrics.md defines them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_diagnosis.arrays import MS, Floats, Ints, Mask, floats, known, mask
from taillens_diagnosis.results import Distribution, Goodput, Metrics, Throughput
from taillens_diagnosis.slo import Metric, Slo
from taillens_diagnosis.steps import members
from taillens_diagnosis.traffic import Traffic

CLASS_ATTRIBUTE = "class"


def distribution(values: Floats) -> Distribution | None:
    values = known(values)
    if not len(values):
        return None
    p50, p95, p99 = np.percentile(values, [50, 95, 99]).tolist()
    return Distribution(len(values), float(values.mean()), p50, p95, p99, float(values.max()))


def latencies(traffic: Traffic, steps: pa.Table) -> Metrics:
    request, gaps_ms = token_gaps(traffic, steps)
    return Metrics(
        e2e_ms=distribution(traffic.metric_ms(Metric.E2E)),
        ttft_ms=distribution(traffic.metric_ms(Metric.TTFT)),
        tpot_ms=distribution(traffic.metric_ms(Metric.TPOT)),
        itl_ms=distribution(gaps_ms),
        worst_gap_ms=distribution(_worst(len(traffic), request, gaps_ms)),
    )


def worst_gaps(traffic: Traffic, steps: pa.Table) -> Floats:
    return _worst(len(traffic), *token_gaps(traffic, steps))


def _worst(requests: int, request: Ints, gaps_ms: Floats) -> Floats:
    worst = np.full(requests, np.nan)
    np.fmax.at(worst, request, gaps_ms)
    return worst


def token_gaps(traffic: Traffic, steps: pa.Table) -> tuple[Ints, Floats]:
    """Every gap of every completed request, in ms and in order: from its chunk times, else from steps."""
    chunks = traffic.table["chunk_gaps_ns"]
    request = pc.list_parent_indices(chunks).to_numpy(zero_copy_only=False).astype(np.int64)
    gaps = floats(pc.list_flatten(chunks))
    if steps.num_rows:
        ran = members(steps, traffic)
        spoke = (ran.output_tokens != 0) & ~mask(pc.is_valid(chunks))[ran.request]
        speaker, moment = ran.request[spoke], traffic.moments(steps["end_ns"])[ran.step[spoke]]
        same = speaker[1:] == speaker[:-1]
        request, gaps = np.r_[request, speaker[1:][same]], np.r_[gaps, np.diff(moment)[same]]
    completed = traffic.completed[request]
    return request[completed], gaps[completed] / MS


def throughput(traffic: Traffic, duration_s: float | None) -> Throughput | None:
    if not duration_s:
        return None
    done = traffic.completed

    def rate(tokens: Floats) -> float | None:
        # A sum with holes in it would read as a lower rate.
        return None if np.isnan(tokens[done]).any() else float(tokens[done].sum()) / duration_s

    output = traffic.output_tokens
    return Throughput(int(done.sum()) / duration_s, rate(output), rate(output + traffic.prompt_tokens))


def meets(traffic: Traffic, slo: Slo) -> tuple[Mask, Mask]:
    """Which requests met the SLO, and which could be judged. A failed request missed it."""
    limits = {metric: np.full(len(traffic), slo.limits_ms.get(metric, np.inf)) for metric in Metric}
    for name, own in slo.class_limits_ms.items():
        member = mask(pc.equal(traffic.attribute(CLASS_ATTRIBUTE), name))
        for metric in Metric:
            limits[metric][member] = own.get(metric, np.inf)
    missed, unknown = ~traffic.completed, np.zeros(len(traffic), dtype=np.bool_)
    for metric, limit in limits.items():
        values = traffic.metric_ms(metric)
        exempt = traffic.output_tokens <= 1 if metric is Metric.TPOT else np.False_
        missed |= values > limit
        unknown |= np.isnan(values) & np.isfinite(limit) & ~exempt
    return ~missed & ~unknown, missed | ~unknown


def goodput(traffic: Traffic, slo: Slo | None, duration_s: float | None) -> Goodput | None:
    if slo is None:
        return None
    met, judged = (int(flags.sum()) for flags in meets(traffic, slo))
    if not judged:
        return None
    return Goodput(str(slo), met, judged, met / judged, slo.target, met / duration_s if duration_s else None)
