"""From what one replica's rows show to a model of its engine, and of what went wrong in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.core.options import EXPORT_DELAY_NS
from taillens_diagnosis.core.thresholds import DRIFT, MOST
from taillens_diagnosis.core.words import count
from taillens_diagnosis.fit import checks, frontend, prefix_cache, speculation
from taillens_diagnosis.fit.anomalies import Observations, apart_from_failures, find_anomalies
from taillens_diagnosis.fit.at_client import fit_at_client
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.held_arrivals import HeldArrivals, find_held_arrivals
from taillens_diagnosis.fit.limits import Admissions, Limit
from taillens_diagnosis.fit.observed import Observed, UnmodelledError
from taillens_diagnosis.fit.search import Start, fit, fit_error, refit
from taillens_diagnosis.fit.stated import with_values
from taillens_diagnosis.fit.static_batches import Batches
from taillens_diagnosis.fit.step_log import StepLog
from taillens_diagnosis.fit.timeline import MIN_FOR_COSTS, RequestTimeline
from taillens_diagnosis.measure.samples import each_series, increase
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import LIMITS, NO_SLOWDOWN, Settings
from taillens_diagnosis.simulator.workload import Times


@dataclass(frozen=True)
class Model:
    fitted: FittedReplay
    error: float
    step_log: StepLog | None
    batches: Batches | None  # under static batching
    behind_cap: Mask
    behind_kv: Mask
    overtaken: Mask
    pulls: Mask  # waited for their KV, and behind no limit
    preempted: Mask  # known to have been
    preemptible: Mask  # ran while others were, or while the KV cache was full
    stalls: Intervals
    slow: Intervals
    abandoned: Intervals  # in which steps went to a surge of requests that then failed
    held: HeldArrivals
    infers_hits: bool
    ambiguous_limit: bool  # either limit would explain the waits

    @cached_property
    def is_rough_at_client(self) -> bool:
        """A client's times give no other check that what a fit found is not just its own error.

        Slow steps that met most of the requests take up that error, and leave nothing to call usual.
        """
        timeline = self.fitted.timeline
        slowed = self.slow.covered(timeline.first, timeline.finish) > 0
        return timeline.at_client and bool(self.error > DRIFT or slowed.mean() > MOST)


def learn(observed: Observed, now_ns: int | None = None, starts: Sequence[Start] = ()) -> Model:
    """`now_ns` is when the rows were read, if more are to come."""
    timeline, log = observed.timeline, observed.step_log
    if (complete := int(timeline.timed.sum())) < MIN_FOR_COSTS:
        raise UnmodelledError(f"It has only {count(complete, 'complete request')}. Record more.")
    held = find_held_arrivals(timeline)
    # If the engine paused with its API server, it went on when the arrivals did.
    resumed = held.gaps.end[~held.in_frontend] + timeline.step
    tokens = timeline.first[timeline.timed], timeline.finish[timeline.timed]
    seen = log.end if log else observed.streams.chunks if observed.streams and timeline.at_client else resumed
    events = np.unique(np.concatenate([*tokens, seen]))
    batches: Batches | None = Batches.of(timeline)
    looks_static = log.static if log else batches and batches.look_static(timeline)
    if batches and timeline.at_client:  # lone requests, and waves of equal ones, also start and end together
        looks_static = bool(looks_static and batches.size.mean() >= 2 and np.ptp(timeline.output))
    if batches and (observed.settings.static if "static" in observed.stated else looks_static):
        fitted, limit = _fit_static(observed, batches), None
    elif timeline.at_client:
        batches, (fitted, limit) = None, _fit_at_client(observed, starts)
        timeline = fitted.timeline
    else:
        batches, (fitted, limit) = None, _fit_continuous(observed, events, starts)
    unknown = not observed.token_cost and "shared_prefix_tokens" not in observed.stated
    if unknown and (cached := prefix_cache.rare_hits(fitted)) is not None:
        fitted = refit(replace(fitted, timeline=prefix_cache.with_hits(fitted.timeline, cached)))

    admissions = Admissions.of(timeline, fitted.settings)
    behind_cap, behind_kv = (admissions.behind(name, fitted.settings) for name in LIMITS[2:])
    preempted = (observed.preemptions > 0) | (log is not None and log.preempted)
    # Only a probe inside one engine counts each request's preemptions.
    probed = log is not None or not np.isnan(observed.preemptions).any()
    evictions = _evictions(timeline, behind_kv, observed.samples)
    preemptible = preempted | (not probed and evictions.covered(timeline.admitted, timeline.finish) > 0)
    horizon = np.inf if log else _horizon(timeline, fitted.times, now_ns)
    evidence = Observations(events, timeline.timed & ~preemptible, timeline.timed & ~preempted, horizon)

    fitted, stalls, slow = find_anomalies(fitted, evidence)
    if (sharper := _with_requests_refined(observed, fitted, stalls)) is not None:
        fitted, stalls, slow = find_anomalies(sharper, evidence)
    error = fit_error(timeline, fitted.times)
    reordered = bool(observed.overtaken.any())
    preempts = bool(preemptible.any() or batches)
    if timeline.at_client:
        reason = checks.inconsistent_at_client(fitted, error, preempts, observed.streams)
    else:
        reason = checks.inconsistent(fitted, error, preempts, reordered, probed)
    if reason:
        raise UnmodelledError(reason)
    overtaken = observed.overtaken & (batches is None)
    ambiguous = bool(limit and limit.ambiguous and not observed.stated & set(LIMITS[2:]))
    return Model(
        fitted,
        error,
        log,
        batches,
        behind_cap,
        behind_kv,
        overtaken,
        observed.pulls & ~fitted.pinned,
        preempted,
        preemptible,
        stalls,
        *apart_from_failures(slow, timeline, observed.failed),
        held,
        not observed.counts_hits,
        ambiguous,
    )


def _unfitted(
    observed: Observed, timeline: RequestTimeline, settings: Settings, pinned: Mask
) -> FittedReplay:
    costs = Costs(*[0.0] * len(Costs._fields))._replace(frontend_overhead=timeline.frontend_overhead)
    fitted = FittedReplay(
        costs, settings, queues=observed.queues, stated=observed.stated, timeline=timeline, pinned=pinned
    )
    return (
        replace(fitted, streamed=observed.streams.steps())
        if observed.streams and not settings.static
        else fitted
    )


def _fit_static(observed: Observed, batches: Batches) -> FittedReplay:
    timeline = replace(observed.timeline, batch=batches.index, stated_priority=0 * batches.index)
    timeline = timeline.sorted_into(observed.queues)
    stated = {name: getattr(observed.settings, name) for name in observed.stated}
    settings = with_values(batches.settings(timeline), stated)
    return fit(_unfitted(observed, timeline, settings, np.ones(len(timeline), dtype=np.bool_)))


def _fit_continuous(
    observed: Observed, events: Floats, starts: Sequence[Start]
) -> tuple[FittedReplay, Limit | None]:
    timeline, settings = observed.timeline, observed.settings
    admissions = Admissions.of(timeline, settings)
    limit = observed.limit(admissions.take(timeline.own))
    if limit and limit.name not in observed.stated:
        settings = with_values(settings, {limit.name: limit.value})
    pinned = admissions.behind("max_num_seqs", settings) | admissions.behind("kv_cache_tokens", settings)
    # Stalls are not known yet, so any silence may be one.
    lag = frontend.lag(
        timeline, timeline.frontend_overhead, events, Intervals(timeline.arrival[:1], events[-1:])
    )
    timeline = timeline.entering_after(lag)
    # Neither overtaking nor a transfer is modelled. Those wait in a replay for as long as they did.
    hold = np.maximum(timeline.admitted - timeline.step / 2 - timeline.entry, 0) * (
        (observed.overtaken | observed.pulls) & ~pinned
    )
    fitted = fit(_unfitted(observed, replace(timeline, hold=hold), settings, pinned), starts)
    if (
        limit
        and limit.name == "kv_cache_tokens"
        and limit.name not in observed.stated
        and fitted.settings.scheduler != settings.scheduler
    ):
        again = observed.limit(Admissions.of(timeline, fitted.settings).take(timeline.own))
        fitted = (
            fitted.with_limits(kv_cache_tokens=again.value) if again and again.name == limit.name else fitted
        )
    return fitted, limit


def _fit_at_client(observed: Observed, starts: Sequence[Start]) -> tuple[FittedReplay, Limit | None]:
    timeline = observed.timeline
    undisturbed = replace(timeline, timed=timeline.timed & ~(observed.preemptions > 0))
    fitted = _unfitted(observed, undisturbed, observed.settings, timeline.timed)
    fitted, limit = fit_at_client(fitted, observed.kv_full(-np.inf, np.inf), starts)
    return fitted.with_requests(timed=timeline.timed), limit


def _with_requests_refined(
    observed: Observed, fitted: FittedReplay, stalls: Intervals
) -> FittedReplay | None:
    """What was inferred of each request is inferred again with the model, which is then fitted again."""
    speculates = fitted.settings.draft_tokens > 0
    if not (speculates or observed.token_cost):
        return None
    if speculates:
        fitted = replace(fitted, timeline=speculation.at_own_acceptance(fitted))
    if observed.token_cost:
        cached = prefix_cache.hits_by_fit(fitted, stalls, observed.token_cost)
        fitted = replace(fitted, timeline=prefix_cache.with_hits(fitted.timeline, cached))
    # The settings are searched again: until now, the error from unknown acceptance hid their effect.
    fitted = replace(fit(fitted), loss=fitted.loss) if speculates else refit(fitted)
    return replace(fitted, slowdown=NO_SLOWDOWN)


def _horizon(timeline: RequestTimeline, times: Times, now_ns: int | None) -> float:
    """Until when the trace holds all the engine's work. Later, one may wait for another that has no span."""
    horizon = float(timeline.arrival[-1])
    if now_ns is not None:
        reported = (now_ns - EXPORT_DELAY_NS - timeline.clock.origin_ns) / timeline.clock.unit_ns
        horizon = min(horizon, max(reported, timeline.end.max()) - (times.finish - times.admitted).max())
    return horizon


def _evictions(timeline: RequestTimeline, behind_kv: Mask, samples: pa.Table) -> Intervals:
    """When requests may have been preempted: a counter rose or, with no counter, the KV cache was full."""
    counters = list(each_series(samples, Signal.PREEMPTIONS))
    if not counters:
        return union(timeline.queued[behind_kv], timeline.admitted[behind_kv])
    moments = timeline.clock.moments(pa.array(counters[0].time_ns))
    rose = np.flatnonzero(increase(counters[0].values) > 0)
    return union(moments[rose], moments[rose + 1])
