"""Latency, throughput and goodput, as docs/metrics.md defines them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Rows
from taillens_diagnosis.core.arrays import MS, Floats, Ints, Mask, floats, known, mask
from taillens_diagnosis.core.results import Distribution, Goodput, Metrics, Throughput
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.measure.steps import members

_MAX_UNCOUNTED = 0.01  # of the requests: with more token counts unknown, their sum would read as a lower rate
_STANDSTILL_MS = 1000  # a longer gap between tokens is no step of decoding
_STANDSTILL_RATIO = 20  # if it is also this many times the usual gap


@dataclass(frozen=True)
class Gaps:
    """The gaps between some requests' tokens."""

    values_ms: Floats = field(default_factory=lambda: np.empty(0))  # rising
    counts: Ints = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    worst_ms: Floats = field(default_factory=lambda: np.empty(0))  # of each request that has any
    # Of the requests whose gaps are between chunks:
    between_tokens: float = 0.0
    between_chunks: float = 0.0

    @classmethod
    def of(cls, traffic: Traffic, chosen: Mask, steps: pa.Table) -> "Gaps":
        if not steps.num_rows and traffic.table["chunk_gaps_ns"].null_count == len(traffic):
            return cls()
        request, gaps_ms = token_gaps(traffic, steps)
        kept = chosen[request] & ~np.isnan(gaps_ms)
        chunks, tokens = floats(pc.list_value_length(traffic.table["chunk_gaps_ns"])), traffic.token_gaps
        both = chosen & traffic.completed & (chunks > 0) & (tokens > 0)
        return cls(
            *np.unique(gaps_ms[kept], return_counts=True),
            known(worst_of(len(traffic), request[kept], gaps_ms[kept])),
            float(tokens[both].sum()),
            float(chunks[both].sum()),
        )


def has_gaps(rows: Rows) -> bool:
    chunks = rows.requests["chunk_gaps_ns"]
    return bool(rows.steps.num_rows or chunks.null_count < len(chunks))


def distribution(values: Floats) -> Distribution | None:
    return Ranked.of(values).distribution()


def latencies(traffic: Traffic, ready: Mapping[Metric, Distribution | None] | None = None) -> Metrics:
    """Without the gaps between tokens."""
    e2e, ttft, tpot = (
        (ready or {}).get(metric) or distribution(traffic.metric_ms(metric))
        for metric in (Metric.E2E, Metric.TTFT, Metric.TPOT)
    )
    return Metrics(e2e, ttft, tpot, None, None)


def with_gaps(metrics: Metrics, gaps: Gaps) -> Metrics:
    itl = Ranked(gaps.values_ms, gaps.counts).distribution()
    return replace(metrics, itl_ms=itl, worst_gap_ms=distribution(gaps.worst_ms))


def worst_gaps(traffic: Traffic, steps: pa.Table) -> Floats:
    return worst_of(len(traffic), *token_gaps(traffic, steps))


def standstill_above(usual_gap_ms: float) -> float:
    return max(_STANDSTILL_MS, _STANDSTILL_RATIO * usual_gap_ms)


def worst_of(requests: int, request: Ints, gaps_ms: Floats) -> Floats:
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
        emitted = (ran.output_tokens != 0) & ~mask(pc.is_valid(chunks))[ran.request]
        emitter, moment = ran.request[emitted], traffic.moments(steps["end_ns"])[ran.step[emitted]]
        same = emitter[1:] == emitter[:-1]
        request, gaps = np.r_[request, emitter[1:][same]], np.r_[gaps, np.diff(moment)[same]]
    completed = traffic.completed[request]
    return request[completed], gaps[completed] / MS


def throughput(traffic: Traffic, duration_s: float | None) -> Throughput | None:
    if not duration_s:
        return None
    done = traffic.completed
    columns = traffic.table.select(["output_tokens", "prompt_tokens"])
    output, prompt = (
        np.nan if tokens.null_count > _MAX_UNCOUNTED * len(tokens) else pc.sum(tokens, min_count=0).as_py()
        for tokens in (columns if done.all() else columns.filter(done)).columns
    )
    rates = (None if np.isnan(tokens) else tokens / duration_s for tokens in (output, output + prompt))
    return Throughput(int(np.count_nonzero(done)) / duration_s, *rates)


def limits_ms(traffic: Traffic, slo: Slo, metric: Metric) -> Floats:
    """Each request's bound, infinite if it has none. Without classes, one number for all."""
    limit = np.array(slo.limits_ms.get(metric, np.inf))
    classes = traffic.attribute(slo.by) if slo.class_limits_ms else None
    for name, own in slo.class_limits_ms.items():
        limit = np.where(mask(pc.equal(classes, name)), own.get(metric, np.inf), limit)
    return limit


def meets(traffic: Traffic, slo: Slo) -> tuple[Mask, Mask]:
    """Which requests met the SLO, and which could be judged. A failed request missed it.

    One that lacks a bounded latency is not judged on the others: it could miss the SLO, but never meet it.
    """
    missed, unknown = ~traffic.completed, np.zeros(len(traffic), dtype=np.bool_)
    for metric in Metric:
        limit = limits_ms(traffic, slo, metric)
        if np.isfinite(limit).any():
            values = traffic.metric_ms(metric)
            if metric is not Metric.TPOT:
                values = np.where(leaves_out_queue(traffic), np.nan, values)
            exempt = traffic.output_tokens <= 1 if metric is Metric.TPOT else np.False_
            missed |= values > limit
            unknown |= np.isnan(values) & np.isfinite(limit) & ~exempt
    return ~missed & ~unknown, ~unknown | ~traffic.completed


def leaves_out_queue(traffic: Traffic) -> Mask:
    """The requests whose clock starts at their prefill, as in llama.cpp's log and replies."""
    ttft, prefill, queue = (traffic.table[f"{name}_ns"] for name in ("ttft", "prefill", "queue"))
    return mask(pc.and_(pc.equal(ttft, prefill), pc.is_null(queue, nan_is_null=True)))


def goodput(traffic: Traffic, slo: Slo | None, duration_s: float | None) -> Goodput | None:
    if slo is None:
        return None
    met, judged = (int(flags.sum()) for flags in meets(traffic, slo))
    if not judged or judged == np.count_nonzero(~traffic.completed) < len(traffic):  # only the failures were
        return None
    return Goodput(str(slo), met, judged, met / judged, slo.target, met / duration_s if duration_s else None)
