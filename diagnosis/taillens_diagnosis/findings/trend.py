"""The days of a long window, and whether its latency drifted.

The last seven days are each compared with the same weekday of the first week, so that cycles cancel.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Day, Trend
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_EFFECT, MIN_REPEATS, MOST
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.findings.impact import NOTICED_MS
from taillens_diagnosis.findings.incidents import Loss
from taillens_diagnosis.ledger.causes import NAMES

DAY_NS = 86_400 * 10**9
_WEEK = 7
_MIN_PAIRS = 5  # fewer do not show how much days differ by chance
_MIN_RISE = np.log(MIN_EFFECT) / 2  # a steady rise over two weeks shows half of itself between them
_SIGMAS = 8  # high, since few days give the noise, and several figures and starts are tried
_PART = 1 / 3  # of a latency's rise, for another figure's rise to count as its reason

Pairs = Sequence[tuple[Day, Day]]
Figure = Callable[[Day], float | None]


class _Rise(NamedTuple):
    pairs: Pairs
    before: float
    size: float  # the median log ratio

    @classmethod
    def of(cls, pairs: Pairs, figure: Figure) -> "_Rise | None":
        values = np.array([[figure(day) for day in pair] for pair in pairs], dtype=np.float64)
        if not (values > 0).all():
            return None
        return cls(pairs, float(np.median(values[:, 0])), float(np.median(np.diff(np.log(values)))))

    @property
    def after(self) -> float:
        return float(self.before * np.exp(self.size))


def _latency(metric: Metric, statistic: str = "mean") -> Figure:
    return lambda day: getattr(day, f"{metric}_{statistic}_ms")


def _uncached(day: Day) -> float | None:
    return (
        1 - day.cached_tokens / day.prompt_tokens
        if day.prompt_tokens and day.cached_tokens is not None
        else None
    )


_WORK: dict[Cause, tuple[Figure, str]] = {
    Cause.BATCHING: (
        lambda day: day.requests / day.replica_s if day.replica_s else None,
        "a replica's load rose from {:.3g} to {:.3g} requests/s",
    ),
    Cause.LONG_INPUT: (lambda day: day.prompt_tokens, "prompts grew from {:,.0f} to {:,.0f} tokens"),
    Cause.LONG_OUTPUT: (lambda day: day.output_tokens, "answers grew from {:,.0f} to {:,.0f} tokens"),
    Cause.PREFIX_CACHE_MISS: (_uncached, "the cache's misses rose from {:.0%} to {:.0%} of prompt tokens"),
}


def trend(days: Sequence[Day], losses: Sequence[Loss]) -> Trend | None:
    whole = _whole([day for day in days if day.e2e_mean_ms])
    if len(whole) < 2:
        return None
    first = {day.start_ns // DAY_NS % _WEEK: day for day in reversed(whole)}
    pairs = [
        (was, day) for day in whole[-_WEEK:] if (was := first[day.start_ns // DAY_NS % _WEEK]) is not day
    ]
    if len(pairs) < _MIN_PAIRS:
        why = f"It takes {_WEEK + _MIN_PAIRS} whole days to tell a drift from the weekly cycle."
        return _no_drift([(whole[0], whole[-1])], "From the first whole day to the last", why)
    drifts = {
        (metric, statistic): rise
        for metric in Metric
        for statistic in ("mean", "p99")
        if (rise := _lasting(pairs, _latency(metric, statistic)))
        and (metric is Metric.TPOT or rise.after - rise.before >= NOTICED_MS)
    }
    if not drifts:
        why = "No lasting rise stands out from how much the days vary."
        return _no_drift(pairs, "Against the same weekdays of the first week", why)
    (metric, statistic), rise = max(drifts.items(), key=lambda each: each[1].size)
    means = (_Rise.of(rise.pairs, _latency(each)) for each in (Metric.E2E, Metric.TTFT))
    each_ms = max([0, *(each.after - each.before for each in means if each)])
    lost_ms = each_ms * sum(day.requests for _, day in rise.pairs)
    cause, why = _what_drifted(rise, lost_ms, losses)
    text = (
        f"Latency drifted: the {statistic.replace('p', 'P')} {metric.upper()} of the last {len(rise.pairs)} "
        f"days is {np.expm1(rise.size):.0%} above the same weekdays of the first week "
        f"({duration(rise.before)} to {duration(rise.after)}), and requests lost about {duration(lost_ms)} "
        f"in them. {why}"
    )
    return Trend(text, metric, float(np.exp(rise.size)), True, cause, lost_ms)


def _whole(days: Sequence[Day]) -> Sequence[Day]:
    """A window may begin and end at any hour."""
    for _ in ("last", "first"):
        if len(days) > 1 and days[-1].replica_s < MOST * days[-2].replica_s:
            days = days[:-1]
        days = days[::-1]
    return days


def _no_drift(pairs: Pairs, when: str, why: str) -> Trend | None:
    if not (rise := _Rise.of(pairs, _latency(Metric.E2E))):
        return None
    text = f"{when}, the mean E2E went from {duration(rise.before)} to {duration(rise.after)}. {why}"
    return Trend(text, Metric.E2E, float(np.exp(rise.size)))


def _lasting(pairs: Pairs, figure: Figure) -> _Rise | None:
    """The step up, at any day, that fits best, if it is large and beyond chance."""
    rises = [_Rise.of([each], figure) for each in pairs]
    sizes, best, found = np.array([each.size if each else np.nan for each in rises]), float(_SIGMAS), None
    for last in range(MIN_REPEATS, len(sizes) + 1):
        size = np.median(sizes[-last:])
        errors = np.sort(np.abs(np.r_[sizes[:-last], sizes[-last:] - size]))
        # The oddest day may hold an incident, but a short rise cannot spare one.
        noise = np.sqrt((errors[:-1] ** 2).sum() / (len(errors) - 2) / last)
        throughout = last >= _MIN_PAIRS or sizes[-last:].min() > size / 2
        if size >= _MIN_RISE and throughout and (sigmas := size / max(noise, 1e-9)) >= best:
            best, found = sigmas, _Rise.of(pairs[-last:], figure)
    return found


def _what_drifted(rise: _Rise, lost_ms: float, losses: Sequence[Loss]) -> tuple[Cause, str]:
    """A fault that holds most of the added time, else the work that grew, else the engine's speed."""
    work = {cause: own for cause, (figure, _) in _WORK.items() if (own := _Rise.of(rise.pairs, figure))}
    hits, e2e, ttft, tpot = (
        _Rise.of(rise.pairs, each) for each in (lambda day: day.cached_tokens, *map(_latency, Metric))
    )
    # Misses of a cache that nothing counts look like slow steps, but delay the first token more.
    may_be_cache = work.keys() != _WORK.keys() and not (ttft and tpot and ttft.size < MIN_EFFECT * tpot.size)
    if hits and hits.size > -_PART * _MIN_RISE:  # a prompt that grows has more misses, but no fewer hits
        work.pop(Cause.PREFIX_CACHE_MISS, None)
    grew = sorted((each for each in work if work[each].size >= _MIN_RISE), key=lambda each: -work[each].size)
    clauses = [_WORK[each][1].format(work[each].before, work[each].after) for each in grew]
    cause = grew[0] if grew and work[grew[0]].size >= _PART * (e2e or rise).size else Cause.UNEXPLAINED
    counted = {Cause.LONG_INPUT, Cause.LONG_OUTPUT} <= work.keys() and not may_be_cache
    if counted and tpot and tpot.size >= max(_MIN_RISE, *(each.size / _PART for each in work.values())):
        cause = Cause.SLOW_STEPS
        clauses.append(f"a token took {np.expm1(tpot.size):.0%} longer, for no more load or length")
    for fault, ms in _added_ms(rise.pairs, losses).most_common(1):
        if ms > lost_ms / 2 > 0 and not (fault is Cause.SLOW_STEPS and may_be_cache):
            cause = fault
            clauses.append(f"most of the added time went to {NAMES[fault]}")
    told = [f"Meanwhile {', and '.join(clauses)}."] if clauses else []
    if cause is Cause.UNEXPLAINED:
        told.append(f"The evidence does not say why{', and counts no cache hits' * may_be_cache}.")
    return cause, " ".join(told)


def _added_ms(pairs: Pairs, losses: Sequence[Loss]) -> Counter[Cause]:
    """By each fault. It goes by the median pair, so that one incident does not count."""
    starts, added = np.array([[day.start_ns for day in pair] for pair in pairs]), dict[Cause, np.ndarray]()
    for loss in (each for each in losses if each.cause is not Cause.UNEXPLAINED):
        since_ns = loss.start_ns - starts[..., None]
        added[loss.cause] = added.get(loss.cause, 0) + ((since_ns >= 0) & (since_ns < DAY_NS)) @ loss.lost_ms
    return Counter({cause: round(np.median(np.diff(ms)) * len(pairs)) for cause, ms in added.items()})
