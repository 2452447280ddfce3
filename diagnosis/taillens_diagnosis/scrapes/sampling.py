"""Whether a run's spans are a sample, how large, and whether it favours the slow requests."""

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, known
from taillens_diagnosis.core.partial_results import Sampling, SamplingKind
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import (
    MIN_EFFECT,
    MIN_FOR_FIT,
    MIN_FOR_MEDIAN,
    MIN_FOR_PATTERN,
    SIGMAS,
)
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.checks import MIN_TRACED, ended_between, share_by_trace_id, share_of_counted
from taillens_diagnosis.scrapes.figures import mean_ms
from taillens_diagnosis.scrapes.load import beyond_chance
from taillens_diagnosis.scrapes.selection import Scrapes

_MORE_SLOW = 1.5  # times the true share above a bucket's edge, from which a sample counts as biased


def sampling_of(
    traffic: Traffic, examples: Traffic, scrapes: Scrapes | None, stated: float | None
) -> Sampling | None:
    """`traffic` is all that the scraped replicas ever reported. `examples` have ids and attributes."""
    counted = favours_slow = None
    if scrapes:
        # Counters and histograms count a request when it ends, whenever it arrived.
        ended = traffic.take(ended_between(traffic, scrapes.period.start_ns or 0, scrapes.period.end_ns or 0))
        counted = share_of_counted(len(ended), scrapes.gained(Signal.COMPLETED, Signal.E2E_COUNT))
        favours_slow = _favours_slow(ended, scrapes)
    named = np.array([_named_rate(each) for each in examples.attribute("sampling").drop_null().to_pylist()])
    says_so, by_ids = 2 * len(named) > len(examples), share_by_trace_id(examples)
    by_spans = float(np.median(known(named))) if says_so and len(known(named)) else None
    rates = {"stated": stated, "counters": counted, "spans": by_spans, "trace ids": by_ids}
    basis, rate = next(((basis, rate) for basis, rate in rates.items() if rate), ("none", None))
    if (rate is None and not says_so) or (rate is not None and rate >= (1 if stated else MIN_TRACED)):
        return None
    if favours_slow:
        return Sampling(SamplingKind.TAIL, rate, basis)
    random = favours_slow is False or says_so or (by_ids or 1) < MIN_TRACED
    return Sampling(SamplingKind.HEAD if random else SamplingKind.UNKNOWN, rate, basis)


def _named_rate(text: str) -> float:
    """From `th:e666` or `traceidratio:0.1`. A sampler that limits the rate names no share."""
    sampler, _, value = text.partition(":")
    try:
        if sampler == "th":
            return 1 - int(value, 16) / 16.0 ** len(value)
        return float(value) if 0 < float(value) <= 1 and "limit" not in sampler else np.nan
    except ValueError:
        return np.nan


def _favours_slow(traffic: Traffic, scrapes: Scrapes) -> bool | None:
    """None if the metrics have nothing to compare the spans with."""
    e2e = known(traffic.metric_ms(Metric.E2E))
    finished = scrapes.finished
    if len(e2e) < MIN_FOR_MEDIAN or finished < MIN_FOR_FIT:
        return None
    by_gauges = 1000 * scrapes.total(lambda load: load.spent_s) / finished  # Little's law
    enough = scrapes.most_scrapes > MIN_FOR_PATTERN  # for the gauges to give a mean
    if not (mean := mean_ms(scrapes, "e2e") or (by_gauges if enough else None)):
        return None
    if e2e.mean() > MIN_EFFECT * mean and e2e.mean() - mean > SIGMAS * e2e.std() / np.sqrt(len(e2e)):
        return True
    return any(_too_many_slow(known(traffic.metric_ms(each)) / 1000, scrapes, each) for each in Metric)


def _too_many_slow(seconds: Floats, scrapes: Scrapes, metric: Metric) -> bool:
    if not (histogram := scrapes.latencies(metric)):
        return False
    histogram = histogram.at_most or histogram
    due = len(seconds) * np.maximum(1 - np.cumsum(histogram.counts[0]) / histogram.counts.sum(), 0)
    seen = (len(seconds) - np.searchsorted(np.sort(seconds), histogram.edges, "right")).astype(np.float64)
    return bool(((seen > _MORE_SLOW * due) & beyond_chance(seen, due + 1)).any())
