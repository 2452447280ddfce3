"""Finds the replicas that were slower, or had a colder cache, than at other times.

A fit that lies wholly inside a slowdown takes it for the engine's usual speed. Only other fits show it.
"""

from collections.abc import Callable, Mapping, Sequence

from taillens_diagnosis.fit.cache_misses import SIMILAR_PROMPTS
from taillens_diagnosis.fit.speed import Speed, quickest_first
from taillens_diagnosis.ledger.peers import Peers, cached_if_warm, slower_than
from taillens_diagnosis.table.partition import Fit, Partition

Served = tuple[str, str | None]  # a replica, and the model that it serves
# Given each one's pace in ms, the speeds from before the window of those that may have been quicker then.
Earlier = Callable[[Mapping[Served, float]], Mapping[Served, Speed]]


def against_past(partitions: Sequence[Partition], earlier: Earlier) -> list[dict[str, Peers]]:
    """For each partition, the replicas that must be fitted again, with what is usual for them."""
    fits: dict[Served, list[Fit]] = {}
    for fit in (fit for partition in partitions for fit in partition.fits):
        if fit.speed and not fit.model.slower_than_peers:
            fits.setdefault((fit.model.replica, fit.served_model), []).append(fit)
    before = earlier({served: max(each.step_ms for each in own) for served, own in fits.items()})
    unusual: dict[int, Peers] = {}
    for served, own in fits.items():
        # The two sides of a change in settings were already seen side by side.
        if served in before or sum(not each.model.changed for each in own) > 1:
            usual = _usual(own, before.get(served))
            unusual |= {each.key: usual for each in own if each.speed and _stands_out(each.speed, usual)}
    return [
        {fit.model.replica: unusual[fit.key] for fit in partition.fits if fit.key in unusual}
        for partition in partitions
    ]


def misses_cache(partition: Partition, usual_tokens: float) -> bool:
    """Whether any of its engines may have missed what the cache held for a request in another run."""
    works = [fit.speed and fit.speed.work for fit in partition.fits if not fit.unmodelled]
    low, _ = SIMILAR_PROMPTS
    return bool(usual_tokens) and any(
        not work or (work.cached < usual_tokens / 2 and usual_tokens >= low * (work.cached + work.computed))
        for work in works
    )


def _usual(fits: Sequence[Fit], before: Speed | None) -> Peers:
    """A quick speed, since a fault only slows an engine, and the median use of the cache."""
    speeds = [each.speed for each in fits if each.speed]
    quick = quickest_first(speeds)[(len(speeds) - 1) // 4]
    # Cache hits that only the timing suggests are often chance, unless they are most of the prompt.
    inferred = any(each.model.cache_hits_inferred for each in fits)
    sure = [each.work for each in speeds if not inferred or each.work.cached >= each.work.computed]
    by_hits = sorted(sure, key=lambda work: work.cached)
    usual = before if before and quick.slower_than(before) > 1 else quick
    return Peers((usual,), by_hits[len(by_hits) // 2] if by_hits else None)


def _stands_out(speed: Speed, usual: Peers) -> bool:
    return bool(slower_than(speed, usual.speeds) or cached_if_warm(speed.work, usual.usual_work))
