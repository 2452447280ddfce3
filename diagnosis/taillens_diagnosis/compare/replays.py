"""The candidate's requests on the base's engine: how much of a change the traffic alone explains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from taillens_diagnosis.compare.results import LEAST_MS
from taillens_diagnosis.core.arrays import Floats, known
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import SAME
from taillens_diagnosis.findings.analysis import Analysis
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.simulator.engine import NO_SLOWDOWN, Engine
from taillens_diagnosis.whatif.replay_case import MOST_REPLAYED, ReplayCase
from taillens_diagnosis.whatif.rerun import observed, rerun

LIKE_REQUESTS = 5  # of about one length, or one batch size, for their speed to be compared
_BANDS = {50: (40, 60), 95: (92, 98), 99: (99, 100)}
_LIMITS = ("max_num_seqs", "kv_cache_tokens")

Latencies = Mapping[Metric, Floats]


@dataclass(frozen=True)
class Slowdown:
    """How many times as long the same work takes. Exactly 1 within the drift between runs."""

    decode: float
    prefill: float

    @property
    def changed(self) -> bool:
        return (self.decode, self.prefill) != (1, 1)

    def __str__(self) -> str:
        times = {"decode": self.decode, "prefill": self.prefill}
        return " and ".join(
            f"{what} takes {ratio:.2f} times as long" for what, ratio in times.items() if ratio != 1
        )


@dataclass(frozen=True)
class Replays:
    """Of the scored requests in the replay cases, in ms."""

    base: Latencies  # the base's requests on its own engine, at its usual speed
    crossed: Latencies  # the candidate's requests on that engine
    at_own_speed: Latencies  # the same with the candidate's step costs, but still the base's settings
    seen_before: Latencies
    seen_after: Latencies
    slowdown: Slowdown
    assumed_limit: bool  # the base's engine was given a limit that only the candidate reached
    same_limits: bool  # nothing says that a limit changed

    def traffic_share(self, metric: Metric, percentile: int) -> float:
        """Of the change at a percentile. In ratios, as queueing multiplies every error."""
        base, crossed, before, after = (
            _around(each[metric], percentile)
            for each in (self.base, self.crossed, self.seen_before, self.seen_after)
        )
        return float(np.clip(np.log(crossed / base) / np.log(after / before), 0, 1)) if after != before else 0

    def lost_to_speed(self, metric: Metric, percentile: int) -> float:
        """The share of the candidate's time there that the base's step costs would have saved."""
        if not self.slowdown.changed:
            return 0
        return 1 - _around(self.crossed[metric], percentile) / _around(self.at_own_speed[metric], percentile)


def replays(base: Analysis, candidate: Analysis) -> Replays | None:
    """None unless both sides have a model. Replicas pair by name, or else with the base's busiest."""
    before, after = _cases(base), _cases(candidate)
    if not before or not after:
        return None
    busiest = max(before, key=lambda named: len(named[1].requests))[1]
    by_name = dict(reversed(before))
    pairs = [(by_name.get(name, busiest), case) for name, case in after]
    engines = [_base_engine(old, new) for old, new in pairs]
    crossed = [_run(new.requests, engine) for (_, new), engine in zip(pairs, engines, strict=True)]
    own = [
        _run(new.requests, _at_speed_of(new, engine)) for (_, new), engine in zip(pairs, engines, strict=True)
    ]
    return Replays(
        _joined([_run(old.requests, old.engine) for _, old in before]),
        _joined(crossed),
        _joined(own),
        _joined([_seen(old.requests) for _, old in before]),
        _joined([_seen(new.requests) for _, new in after]),
        _slowdown(*pairs[0], crossed[0], own[0]),
        engines[0].settings != pairs[0][0].engine.settings,
        _limits(engines[0]) == _limits(_base_engine(pairs[0][1], pairs[0][0])),
    )


def usual_cached_tokens(base: Analysis) -> float:
    """What the prefix cache held for a request, whether it was recorded or inferred."""
    cached = [case.requests.cached for _, case in _cases(base)]
    return float(np.concatenate(cached).mean()) if cached else 0.0


def _cases(analysis: Analysis) -> list[tuple[str, ReplayCase]]:
    """Those that hold most of the tail first, and only so many that a fleet costs no more than a replica."""
    named = [(shard.model.replica, shard.case) for shard in analysis.shards if shard.case]
    named = sorted(
        (each for each in named if each[1].requests.timed.any()), key=lambda each: -each[1].in_tail
    )
    return named[: int(np.searchsorted(np.cumsum([len(e.requests) for _, e in named]), MOST_REPLAYED)) + 1]


def _base_engine(old: ReplayCase, new: ReplayCase) -> Engine:
    """A limit that the base never reached is invisible in it. It may have had the candidate's all along."""
    engine = old.engine
    for limit in _LIMITS:
        value = getattr(new.engine.settings, limit)
        if np.isinf(getattr(engine.settings, limit)) and np.isfinite(value) and limit not in engine.stated:
            limited = engine.with_limits(**{limit: value})
            free, bound = (_around(_run(old.requests, each)[Metric.TTFT], 99) for each in (engine, limited))
            if bound <= SAME * free:
                engine = limited
    return engine


def _limits(engine: Engine) -> list[bool]:
    return [bool(np.isfinite(getattr(engine.settings, limit))) for limit in _LIMITS]


def _at_speed_of(other: ReplayCase, engine: Engine) -> Engine:
    """Costs mean something only with the way of launching steps that they were fitted under."""
    theirs = other.engine.settings
    settings = engine.settings._replace(
        async_scheduling=theirs.async_scheduling, max_cudagraph_capture_size=theirs.max_cudagraph_capture_size
    )
    return replace(engine, costs=other.engine.costs, settings=settings)


def _slowdown(old: ReplayCase, new: ReplayCase, crossed: Latencies, own: Latencies) -> Slowdown:
    """A fit is sure only for the traffic that it saw, so three estimates must agree; the nearest to 1 counts.

    They are each side's requests on both engines, and the quickest like requests as they were observed.
    """
    as_was, swapped = (_run(old.requests, _at_speed_of(each, old.engine)) for each in (old, new))

    def ratio(metric: Metric, drift: float) -> float:
        ratios = [_quickest(a[metric]) / _quickest(b[metric]) for a, b in ((own, crossed), (swapped, as_was))]
        was, now = ((each.prompt[each.timed], _seen(each)[metric]) for each in (old.requests, new.requests))
        ratios.append(like_for_like(*was, *now))
        return min(ratios) if min(ratios) > drift else max(ratios) if max(ratios) < 1 / drift else 1.0

    decode = ratio(Metric.TPOT, SAME)
    return Slowdown(decode, ratio(Metric.TTFT, SAME if decode != 1 else SAME**3))  # prefill is less sure


def like_for_like(old_prompts: Floats, before: Floats, new_prompts: Floats, after: Floats) -> float:
    """Among prompts of about the same length. If the sides share none, nothing shows a change of speed."""
    was, now = (np.round(3 * np.log2(prompts)) for prompts in (old_prompts, new_prompts))
    sizes = {size: min((was == size).sum(), (now == size).sum()) for size in np.unique(now)}
    shared = {size: requests for size, requests in sizes.items() if requests >= LIKE_REQUESTS}
    if sum(shared.values()) < min(len(was), len(now)) / 4:
        return 1.0
    ratios = [_quickest(after[now == size]) / _quickest(before[was == size]) for size in shared]
    return float(np.exp(np.average(np.log(ratios), weights=list(shared.values()))))


def _quickest(ms: Floats) -> float:
    return float(np.percentile(known(ms), 10)) if len(known(ms)) else 1.0


def _run(requests: RequestTimeline, engine: Engine) -> Latencies:
    """Without the front end's delays, which are no part of the traffic."""
    direct = replace(requests, entry=requests.arrival + engine.costs.frontend_overhead, end=requests.finish)
    return _by_metric(requests, rerun(direct, replace(engine, slowdown=NO_SLOWDOWN)))


def _seen(requests: RequestTimeline) -> Latencies:
    return _by_metric(requests, observed(requests))


def _by_metric(requests: RequestTimeline, latencies: tuple[Floats, ...]) -> Latencies:
    return {metric: np.maximum(getattr(latencies, metric)[requests.timed], LEAST_MS) for metric in Metric}


def _joined(parts: Sequence[Latencies]) -> Latencies:
    return {metric: known(np.concatenate([part[metric] for part in parts])) for metric in Metric}


def _around(ms: Floats, percentile: int) -> float:
    """A mean near a percentile, which is steadier than the percentile itself."""
    if not len(ms):
        return 1.0
    low, high = _BANDS[percentile]
    inside = (ms >= np.percentile(ms, low, method="lower")) & (ms <= np.percentile(ms, high, method="higher"))
    return float(ms[inside].mean())
