"""What the traffic itself says of slow requests: a load test's own shape, or what sets them apart."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc

from taillens_diagnosis.core.arrays import MS, Floats, Mask, known, lower_quantile
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.results import Evidence, Finding
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import (
    CHANCE,
    FEW,
    LARGEST_TEST,
    MAJORITY,
    MIN_EFFECT,
    MIN_FOR_PATTERN,
    MOST,
)
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.measure.closed_loop import pacing_of

_ONE_LENGTH = 0.05  # answers whose lengths vary by less than this share end together
_MOST_LABELS = 24


def with_traffic_shape(found: Finding, traffic: Traffic, percentile: float) -> Finding:
    """A fault needs no more said. A sample does not show the load."""
    if found.fault or found.evidence is Evidence.SAMPLED or len(traffic) > LARGEST_TEST:
        return found
    unknown = found.cause is Cause.UNEXPLAINED
    said = _own_shape(traffic, percentile, unknown) or (unknown and _set_apart(traffic, found.metric))
    return replace(found, text=f"{found.text} {said}") if said else found


def _own_shape(traffic: Traffic, percentile: float, unknown: bool) -> str | None:
    pacing, ttft = pacing_of(traffic), traffic.metric_ms(Metric.TTFT)
    opening, later = known(ttft[pacing.opening > 0]), known(ttft[pacing.opening == 0])
    if not len(opening):
        return None
    if not len(later):
        return "The test sent all its requests at once, so their first tokens waited for each other."
    said, clients = [], f"{pacing.clients[pacing.opening > 0].max():,.0f} clients"
    whole, after = (float(np.percentile(each, percentile)) for each in (known(ttft), later))
    if whole > MIN_EFFECT * after:
        said.append(
            f"The slowest first tokens are the test's own start, when {clients} sent at once: "
            f"without it, P{percentile:g} TTFT is {duration(after)}, not {duration(whole)}."
        )
    answers = known(traffic.output_tokens[traffic.completed])
    equal = len(answers) and np.ptp(answers) < _ONE_LENGTH * np.median(answers)
    if equal and not unknown and np.median(later) > 2 * known(ttft).min():
        said.append("Its answers are of one length, so the clients move in waves and wait for each other.")
    return " ".join(said) or None


def _set_apart(traffic: Traffic, metric: Metric) -> str | None:
    values = traffic.metric_ms(metric)
    timed = ~np.isnan(values)
    many = max(round(FEW * timed.sum()), MIN_FOR_PATTERN)  # a P99's tail is too few
    if timed.sum() < 3 * many:
        return None
    slow = values >= np.sort(values[timed])[-many]
    found = []
    for what, has in _properties(traffic, slow, metric):
        theirs, others = int(has[slow].sum()), has[timed & ~slow].mean() if (timed & ~slow).any() else 1.0
        if bdtrc(theirs - 1, int(slow.sum()), has[timed].mean()) < CHANCE:
            text = f"{theirs:,} of the {slow.sum():,} slowest {what}, against {others:.0%} of the rest."
            found.append((theirs / slow.sum() - others, text))
    apart, text = max(found, default=(0.0, ""))
    return f"One thing sets them apart: {text}" if apart >= MAJORITY else None


def _properties(traffic: Traffic, slow: Mask, metric: Metric) -> Iterator[tuple[str, Mask]]:
    numbers = {"had prompts of {} tokens or more": traffic.prompt_tokens}
    if metric is not Metric.E2E:  # which a long answer raises anyway
        numbers["had answers of {} tokens or more"] = traffic.output_tokens
    arrival, end = traffic.arrival, traffic.arrival + np.nan_to_num(traffic.e2e)
    if not np.isnan(arrival).any():
        numbers["came when {} or more requests were in flight"] = concurrency_at(arrival, end, arrival)
        order, idle_ms = np.argsort(arrival, kind="stable"), np.zeros(len(traffic))
        idle_ms[order[1:]] = (arrival[order][1:] - np.maximum.accumulate(end[order])[:-1]) / MS
        if (least := _least(idle_ms, slow)) > 0:
            yield f"came after {duration(least)} or more with no request in flight", idle_ms >= least
    for what, values in numbers.items():
        yield what.format(f"{_least(values, slow):,.0f}"), values >= _least(values, slow)
    for key in [] if traffic.slim else traffic.attributes.commonest_first()[:_MOST_LABELS]:
        codes, names = traffic.attribute_codes([key])
        if (own := codes[slow & (codes >= 0)]).size:
            commonest = int(np.bincount(own).argmax())
            yield f"had {key}={names[commonest]}", codes == commonest


def _least(values: Floats, slow: Mask) -> float:
    """What most of the slow ones have at least."""
    return lower_quantile(np.nan_to_num(values[slow]), 1 - MOST)
