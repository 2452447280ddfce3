"""Why the tail changed: the ledger's causes, the replicas, and the share of traffic and engine."""

from collections.abc import Mapping, Sequence

import numpy as np

from taillens_diagnosis.compare.conditions import CLIENTS
from taillens_diagnosis.compare.faults import FAULT_FRACTION
from taillens_diagnosis.compare.replays import Replays, Slowdown
from taillens_diagnosis.compare.results import Condition, Origin, Percentile, TailChange
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_EFFECT, MIN_IN_TAIL, MOST
from taillens_diagnosis.findings.analysis import Analysis
from taillens_diagnosis.ledger.causes import FAULTS

_CONCENTRATED = 3  # times the others' rise in slow requests; with less, replicas merely have more traffic
BY_ENGINE = (Cause.SLOW_STEPS, Cause.STALL, Cause.FRONTEND)
LIMITS = (Cause.SLOT_LIMIT, Cause.KV_PRESSURE, Cause.BATCH_WINDOW)
_OF_LONG_REQUESTS = (Cause.MIXED_BATCH, Cause.LONG_INPUT, Cause.LONG_OUTPUT)  # a few move no mean length
_SCALED_BY_STEP_TIME = tuple(cause for cause in Cause if cause not in (*BY_ENGINE, Cause.PREFIX_CACHE_MISS))


def tail_change(
    base: Analysis, candidate: Analysis, metric: Metric, replays: Replays | None
) -> TailChange | None:
    before, after = base.tail_causes(metric), candidate.tail_causes(metric)
    if not before or not after:
        return None
    base_ms, candidate_ms = sum(before.values()), sum(after.values())
    causes = _split(base, candidate, metric, 99, replays)
    if replays is None:
        return TailChange(metric, base_ms, candidate_ms, causes, None, None)
    traffic_ms = replays.traffic_share(metric, 99) * (candidate_ms - base_ms)
    return TailChange(metric, base_ms, candidate_ms, causes, traffic_ms, candidate_ms - base_ms - traffic_ms)


def leading_cause(
    moved: Sequence[Percentile], base: Analysis, candidate: Analysis, replays: Replays | None
) -> Cause:
    """What most of the change went to, over the percentiles that moved. A fault goes before own work."""
    sign = np.sign(moved[0].change)
    weights = dict.fromkeys(Cause, 0.0)
    for metric, percentile in sorted({(each.metric, 50 if each.percentile == 50 else 99) for each in moved}):
        causes = _split(base, candidate, metric, percentile, replays)
        if sign * sum(causes.values()) <= 0 and percentile == 99:  # a P95 moved against the slowest 1%
            percentile, causes = 50, _split(base, candidate, metric, 50, replays)
        whole = max(sum(_causes(analysis, metric, percentile).values()) for analysis in (base, candidate))
        for cause, ms in causes.items():
            weights[cause] += max(sign * ms, 0) / (whole or 1)
    total, fault = sum(weights.values()), max(FAULTS, key=lambda cause: weights[cause])
    if not total:
        return Cause.UNEXPLAINED
    return fault if weights[fault] >= FAULT_FRACTION * total else max(Cause, key=lambda cause: weights[cause])


def origin_of(
    cause: Cause | None,
    better: bool,
    conditions: Sequence[Condition],
    moved: Sequence[Percentile] = (),
    replays: Replays | None = None,
) -> tuple[Origin, str]:
    """`moved` are all worse or all better, or none if no percentile decided."""
    work = more_work(conditions, better)
    clients = next((each for each in conditions if each.name == CLIENTS), None)
    if clients and not work and cause not in _OF_LONG_REQUESTS:
        easier = more_work(conditions, not better)
        alike = (
            f"The load went the other way ({easier})" if easier else "The clients and lengths are the same"
        )
        return Origin.ENGINE, f"{alike}, and in a closed loop the rate of requests is a result."
    if replays is None or not moved or (clients and clients.differs):
        if cause in BY_ENGINE:
            return Origin.ENGINE, "No difference in the work accounts for it."
        how = "No replay can tell, so this goes by the traffic alone"
        if work:
            return Origin.TRAFFIC, f"{how}: {work}."
        return Origin.ENGINE, f"{how}, which is no {'lighter' if better else 'heavier'}."
    shares = [replays.traffic_share(each.metric, each.percentile) for each in moved]
    share = float(np.average(shares, weights=[abs(np.log1p(each.change)) for each in moved]))
    limit = ", with a limit that only the candidate reached," * replays.assumed_limit
    replayed = (
        f"Replayed on the base's engine{limit or ','} the candidate's requests show {share:.0%} of the change"
    )
    if cause not in BY_ENGINE and share >= 0.5:
        return Origin.TRAFFIC, f"{replayed}{f': {work}' if work else ''}."
    if replays.slowdown.changed:
        return Origin.ENGINE, f"{replayed}; on the same requests, {replays.slowdown}."
    if work and cause not in (*BY_ENGINE, *LIMITS):
        # A model that never saw such traffic can miss its cost, and nothing shows that the engine changed.
        text = f"{replayed}, but the engine's speed is the same and the traffic is not: {work}."
        return Origin.TRAFFIC, text
    return Origin.ENGINE, f"{replayed}."


def replicas_behind(moved: Percentile, base: Side, candidate: Side) -> tuple[str, ...]:
    """Those with most of the slower side's extra slow requests, worst first. Empty if it is the fleet's."""
    quick, slow = (base, candidate) if moved.change > 0 else (candidate, base)
    threshold = min(moved.base_ms, moved.candidate_ms)
    usual = np.mean(quick.traffic.metric_ms(moved.metric)[quick.traffic.completed] > threshold)
    codes, names = slow.traffic.codes("replica")
    ms = slow.traffic.metric_ms(moved.metric)
    requests = np.bincount(codes, ~np.isnan(ms), len(names))
    extra = np.maximum(np.bincount(codes, ms > threshold, len(names)) - usual * requests, 0)
    order = np.argsort(-extra, kind="stable")
    named, rest = np.split(order, [int(np.searchsorted(np.cumsum(extra[order]), MOST * extra.sum())) + 1])
    if len(named) > np.count_nonzero(requests[rest]) or extra.sum() < MIN_IN_TAIL:
        return ()
    own, others = (extra[each].sum() / requests[each].sum() for each in (named, rest))
    return tuple(names[k] for k in named) if own >= _CONCENTRATED * others else ()


def guessed_cache_change(base: Analysis, candidate: Analysis, slowdown: Slowdown) -> bool:
    """A slower GPU slows decode too. Prefill alone points at a cache whose hits nobody counts."""
    engines = [shard.case.engine for analysis in (base, candidate) for shard in analysis.shards if shard.case]
    recorded = any("shared_prefix_tokens" in engine.stated for engine in engines)
    apart = abs(np.log(slowdown.prefill)) - abs(np.log(slowdown.decode))
    return not recorded and slowdown.decode == 1 and bool(apart >= np.log(2))


def _causes(analysis: Analysis, metric: Metric, percentile: int) -> Mapping[Cause, float]:
    if percentile != 50:
        return analysis.tail_causes(metric)
    groups = [shard.typical[metric] for shard in analysis.shards if metric in shard.typical]
    requests = sum(group.count for group in groups) or 1
    return {cause: sum(group.causes_ms[cause] for group in groups) / requests for cause in Cause}


def _split(
    base: Analysis, candidate: Analysis, metric: Metric, percentile: int, replays: Replays | None
) -> dict[Cause, float]:
    """Each model takes its own speed for the usual, so a slower engine first shows as more of everything."""
    before, after = (_causes(analysis, metric, percentile) for analysis in (base, candidate))
    causes = {cause: after[cause] - before[cause] for cause in Cause}
    if replays is None:
        return causes
    lost_ms = replays.lost_to_speed(metric, percentile) * sum(after[cause] for cause in _SCALED_BY_STEP_TIME)
    grown = {cause: causes[cause] for cause in _SCALED_BY_STEP_TIME if causes[cause] * lost_ms > 0}
    if grown:
        moved = min(lost_ms / sum(grown.values()), 1)
        causes |= {cause: ms * (1 - moved) for cause, ms in grown.items()}
        cache = guessed_cache_change(base, candidate, replays.slowdown)
        causes[Cause.PREFIX_CACHE_MISS if cache else Cause.SLOW_STEPS] += moved * sum(grown.values())
    return causes


def more_work(conditions: Sequence[Condition], lighter: bool) -> str:
    """How the candidate's load is heavier, or else lighter. Empty if it is not."""
    return ", ".join(
        f"{each.name.replace('_', ' ')} {'fell' if lighter else 'rose'} by {abs(each.change):,.0%}"
        for each in conditions
        if each.change
        and (each.change < 0) == lighter
        and (each.differs or abs(np.log1p(each.change)) > np.log(MIN_EFFECT))
    )
