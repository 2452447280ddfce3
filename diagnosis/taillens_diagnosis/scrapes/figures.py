"""The figures that scrapes give: exact counts and means, and bounds on percentiles and on attainment."""

import numpy as np

from taillens_data.tables import Outcome, Signal
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.partial_results import Bounds, HistogramFigures, Scraped
from taillens_diagnosis.core.results import Counts, Throughput
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.scrapes.history import Histogram
from taillens_diagnosis.scrapes.selection import Scrapes

LATENCIES = ("ttft", "tpot", "e2e", "itl")
_PHASES = ("queue", "prefill", "decode")


def scraped(scrapes: Scrapes, slo: Slo | None) -> Scraped:
    kinds = () if scrapes.from_logs else (*LATENCIES, *_PHASES)  # a log's steps are no histogram
    histograms = {f"{kind}_ms": found for kind in kinds if (found := _figures(scrapes, kind))}
    lost_ms = dict[Cause, float]()
    for each in scrapes.delays:
        lost_ms[each.cause] = lost_ms.get(each.cause, 0) + 1000 * float(each.lost_s.sum())
    return Scraped(
        None if scrapes.single else scrapes.spacing_s,
        histograms,
        _phases(scrapes),
        dict(sorted(lost_ms.items(), key=lambda each: -each[1])),
        str(slo) if slo else None,
        attainment(scrapes, slo) if slo else None,
    )


def mean_ms(scrapes: Scrapes, kind: str) -> float | None:
    seconds, count = scrapes.gained(Signal(f"{kind}_sum")), scrapes.gained(Signal(f"{kind}_count"))
    return 1000 * seconds / count if seconds is not None and count else None


def bounds_ms(histogram: Histogram, percentile: float) -> Bounds:
    """It may be interpolated between two values, and those may lie in different buckets."""
    total = histogram.counts.sum()
    rank = percentile / 100 * (total - 1)
    most = histogram.at_most or histogram
    low = histogram.bucket_of(min((np.floor(rank) + 0.5) / total, 1))
    edge = float(most.edges[most.bucket_of(min((np.ceil(rank) + 0.5) / total, 1))])
    return Bounds(
        1000 * float(histogram.lower_edges[max(low, 0)]), 1000 * edge if np.isfinite(edge) else None
    )


def bounds_text(bounds: Bounds) -> str:
    if bounds.high is None:
        return f"over {_edge(bounds.low)}"
    high = _edge(bounds.high)
    return f"between {_edge(bounds.low)} and {high}" if bounds.low else f"at most {high}"


def p99s_text(scrapes: Scrapes) -> str:
    """Empty if no latency has a histogram."""
    found = ((kind, scrapes.latencies(kind)) for kind in Metric)
    return "; ".join(f"{kind.upper()} {bounds_text(bounds_ms(each, 99))}" for kind, each in found if each)


def counts(scrapes: Scrapes) -> Counts:
    gained = {
        Outcome.COMPLETED: scrapes.gained(Signal.COMPLETED, Signal.E2E_COUNT),
        Outcome.FAILED: scrapes.gained(Signal.FAILED),
        Outcome.CANCELLED: scrapes.gained(Signal.CANCELLED),
    }
    known = {str(outcome): round(each) for outcome, each in gained.items() if each is not None}
    completed, failed = known.get(Outcome.COMPLETED), known.get(Outcome.FAILED)
    outcomes = {name: n for name, n in known.items() if n}
    # vLLM does not count a client's abort, so its 0 does not show that none failed.
    return Counts(completed, failed or None, outcomes=outcomes, failed_in_scrapes=failed)


def throughput(scrapes: Scrapes) -> Throughput | None:
    seconds, completed = scrapes.period.duration_s, scrapes.gained(Signal.COMPLETED, Signal.E2E_COUNT)
    if not seconds or completed is None:
        return None
    output, prompt = scrapes.gained(Signal.OUTPUT_TOKENS), scrapes.gained(Signal.PROMPT_TOKENS)
    return Throughput(
        completed / seconds,
        None if output is None else output / seconds,
        None if output is None or prompt is None else (output + prompt) / seconds,
    )


def attainment(scrapes: Scrapes, slo: Slo) -> Bounds | None:
    """The requests that miss one bound may be those that miss another, or all different ones."""
    if slo.class_limits_ms:
        return None
    low, high, judged = 1.0, 1.0, False
    for metric, limit_ms in slo.limits_ms.items():
        if not (histogram := scrapes.latencies(metric)):
            low = 0
            continue
        shares, limit = histogram.counts[0] / histogram.counts.sum(), round(limit_ms / 1000, 9)
        most = histogram.at_most or histogram
        low -= most.counts[0, most.edges > limit].sum() / most.counts.sum()
        if scrapes.lacks_prefills and metric is not Metric.TPOT:
            low = 0
        high, judged = min(high, 1 - shares[histogram.lower_edges >= limit].sum()), True
    seen = counts(scrapes)
    served = 1 - seen.failed / ((seen.completed or 0) + seen.failed) if seen.failed else 1
    return Bounds(float(max(low, 0) * served), float(max(high, 0) * served)) if judged else None


def _figures(scrapes: Scrapes, kind: str) -> HistogramFigures | None:
    histogram, mean = scrapes.latencies(kind), mean_ms(scrapes, kind)
    count = scrapes.gained(Signal(f"{kind}_count")) or (histogram.counts.sum() if histogram else 0)
    p50, p95, p99 = (bounds_ms(histogram, each) if histogram else None for each in (50, 95, 99))
    return HistogramFigures(round(count), mean, p50, p95, p99) if count else None


def _phases(scrapes: Scrapes) -> dict[str, float]:
    """SGLang times only the queue, so its other phases come from TTFT."""
    e2e, ttft, queue, prefill, decode = (mean_ms(scrapes, kind) for kind in ("e2e", "ttft", *_PHASES))
    if e2e is None:
        return {}
    if queue is not None and prefill is not None and decode is not None:
        decode = min(decode, rest := max(e2e - queue - prefill, 0))
        return {"queue": queue, "prefill": prefill, "decode": decode, "outside": rest - decode}
    if ttft is None or ttft > e2e:
        return {}
    if queue is None or queue > ttft:
        return {"before_first_token": ttft, "decode": e2e - ttft}
    return {"queue": queue, "prefill": ttft - queue, "decode": e2e - ttft}


def _edge(ms: float) -> str:
    return duration(ms) if ms >= 120_000 else f"{ms / 1000:g} s" if ms >= 1000 else f"{ms:g} ms"
