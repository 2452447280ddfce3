"""What two runs' scrapes say of a change in latency: in its mean, and in the buckets of its percentiles."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.compare.clusters import Mean, Shares
from taillens_diagnosis.compare.outcomes import of_means
from taillens_diagnosis.compare.results import HistogramChange, Outcome
from taillens_diagnosis.compare.verdict import Change
from taillens_diagnosis.core.arrays import SECOND, Ints
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.thresholds import MIN_IN_TAIL
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.scrapes.figures import LATENCIES, attainment, bounds_ms, bounds_text
from taillens_diagnosis.scrapes.history import Histogram
from taillens_diagnosis.scrapes.selection import Scrapes

_PERCENTILES = (50, 95, 99)
# Neighbouring requests share their delays, so chance is judged between blocks of time.
_BLOCK_LIFETIMES = 2  # a block lasts at least this many times the usual request
_MOST_BLOCKS = 30  # fewer than of requests, since a mean's error takes the blocks to be independent
_ABOVE_EDGE = 3  # times the share that is due above a percentile: with less, it may lie on a bucket's edge


def histogram_changes(base: Scrapes, candidate: Scrapes, min_effect: float) -> Iterator[HistogramChange]:
    for latency in LATENCIES:
        if (before := _mean(base, latency)) and (after := _mean(candidate, latency)):
            sides = Bounds(before.value, before.value), Bounds(after.value, after.value)
            yield HistogramChange(latency, None, *sides, of_means(before, after, min_effect))
        old, new = (each.latencies(latency) for each in (base, candidate))
        if not (old and new):
            continue
        for percentile in _PERCENTILES:
            if min(base.requests, candidate.requests) * (1 - percentile / 100) >= MIN_IN_TAIL:
                sides = bounds_ms(old, percentile), bounds_ms(new, percentile)
                rose, fell = _rose(old, new, percentile, min_effect), _rose(new, old, percentile, min_effect)
                outcome = rose or (Outcome.BETTER if fell is Outcome.WORSE else fell) or Outcome.SAME
                yield HistogramChange(latency, percentile, *sides, outcome)


def strongest_first(found: Iterable[HistogramChange]) -> list[HistogramChange]:
    """Means, since they are exact; and of those the largest change."""
    return sorted(found, key=lambda each: (each.percentile is not None, -abs(np.log1p(each.change))))


def change_of(found: HistogramChange) -> Change:
    """Unproven is a mean that varies too much to tell, or a percentile that may have moved."""
    metric = Metric.TPOT if found.latency == "itl" else Metric(found.latency)
    change, sides = found.change, (found.base_ms, found.candidate_ms)
    if all(each.low == each.high for each in sides):
        name = found.name if found.percentile else f"the {found.name}"
        text = f"{name} went from {duration(sides[0].low)} to {duration(sides[1].low)} ({change:+,.0%})"
    else:
        text = f"{found.name} was {bounds_text(sides[0])}, and is now {bounds_text(sides[1])}"
    unjudged = found.outcome is Outcome.UNPROVEN and (found.percentile is None or change > 0)
    return Change(found.name, text, metric, change, found.outcome, found.percentile, unjudged=unjudged)


def attainment_shares(scrapes: Scrapes, slo: Slo) -> tuple[Shares, Shares]:
    """The least and the most that the buckets allow, with their variance between blocks of time."""
    blocks = [scrapes.between(start + 1, end) for start, end in pairwise(_block_edges(scrapes).tolist())]
    judged = [(met, each.requests) for each in blocks if each and (met := attainment(each, slo))]
    requests = np.array([max(number, 1) for _, number in judged])
    bounds = np.array([[met.low, met.high] for met, _ in judged])
    shares = Shares.of(bounds * requests[:, None], requests)
    return shares.at(np.array([0])), shares.at(np.array([1]))


def _block_edges(scrapes: Scrapes) -> Ints:
    period = scrapes.period
    if period.start_ns is None or not period.duration_s:
        return np.array([], dtype=np.int64)
    lifetime_s = float(np.median([each.lifetime_s for each in scrapes.loads]))
    blocks = period.duration_s // max(scrapes.spacing_s, _BLOCK_LIFETIMES * lifetime_s)
    edges = np.linspace(0, period.duration_s * SECOND, int(np.clip(blocks, 1, _MOST_BLOCKS)) + 1)
    return period.start_ns + edges.astype(np.int64)


def _rose(old: Histogram, new: Histogram, percentile: int, min_effect: float) -> Outcome | None:
    """Worse only if the buckets prove the minimum effect, with room to spare for chance."""
    if (high := bounds_ms(old, percentile).high) is None:
        return None
    shares, due = new.counts[0] / new.counts.sum(), 1 - percentile / 100
    enough = min(_ABOVE_EDGE * due, (1 + due) / 2)
    if shares[1000 * new.lower_edges >= (1 + min_effect) * high].sum() >= enough:
        return Outcome.WORSE
    return Outcome.UNPROVEN if shares[1000 * new.lower_edges >= high].sum() >= enough else None


def _mean(scrapes: Scrapes, latency: str) -> Mean | None:
    if not len(edges := _block_edges(scrapes)):
        return None
    total, count = Signal(f"{latency}_sum"), Signal(f"{latency}_count")
    seconds, counts = np.zeros((2, len(edges) - 1))
    for load in scrapes.loads:
        own_s, own = load.history.gained(total) * scrapes.adds(load, total), load.history.gained(count)
        if latency == "e2e" and total not in load.history.counters:
            own_s, own = load.spent_s, load.finished  # by Little's law
        seconds += scrapes.between_edges(load, own_s, edges)
        counts += scrapes.between_edges(load, own * scrapes.adds(load, count), edges)
    return Mean.of(1000 * seconds, counts)
