"""From one replica's rows to a model of its engine, and of what went wrong in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from taillens_data.joins.gateways import unserved
from taillens_data.tables import PRIORITY_KEYS, Outcome, Rows, Signal
from taillens_diagnosis.core.arrays import Floats, Mask, floats, known, mask
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.core.options import EXPORT_DELAY_NS
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count
from taillens_diagnosis.fit import checks, frontend, prefix_cache, queue_order, speculation
from taillens_diagnosis.fit.anomalies import Observations, apart_from_failures, find_anomalies
from taillens_diagnosis.fit.at_client import fit_at_client, with_admissions
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.held_arrivals import HeldArrivals, find_held_arrivals
from taillens_diagnosis.fit.limits import Admissions, Limit
from taillens_diagnosis.fit.search import Start, fit, fit_error, refit
from taillens_diagnosis.fit.stated import stated_queues, stated_settings, with_values
from taillens_diagnosis.fit.static_batches import Batches
from taillens_diagnosis.fit.step_log import StepLog, step_log_of
from taillens_diagnosis.fit.streams import Streams, streams_of
from taillens_diagnosis.fit.timeline import RequestTimeline, place
from taillens_diagnosis.measure.samples import each_series, increase, total_increase
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import LIMITS, NO_SLOWDOWN, Queues, Settings
from taillens_diagnosis.simulator.profiles import profile_of
from taillens_diagnosis.simulator.workload import Times

_MIN_REQUESTS = 5  # fewer cannot tell the costs apart
_KV_FULL = 0.93  # a peak of the gauge that means a full cache; it is sampled, and can miss the true peak
_KV_ROOMY = 0.7  # below this, the cache was not full
_MIN_PREEMPTED = 3  # streams that stood still alone, to show a full KV cache; one can be a slow connection
_IN_ORDER = 0.2  # of the delayed requests: a full KV cache lets nobody pass, so fewer are overtaken


class UnmodelledError(Exception):
    """Why a replica has no model, and what to record for one."""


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


@dataclass(frozen=True)
class Observed:
    """What a replica's rows show before any costs are fitted."""

    timeline: RequestTimeline
    step_log: StepLog | None
    samples: pa.Table
    settings: Settings  # as stated, or else as usual for this engine
    queues: Queues
    stated: frozenset[str]
    token_cost: prefix_cache.TokenCost | None  # where the cached tokens are inferred request by request
    counts_hits: bool  # each span does
    preemptions: Floats  # of each request; NaN if not recorded
    overtaken: Mask
    pulls: Mask  # their KV came from elsewhere
    streams: Streams | None  # of a client
    failed: Floats | None  # the arrivals of requests that failed and do not say how much of them ran

    def take(self, rows: Mask, own: Mask) -> "Observed":
        """Those not `own` are only load."""
        timeline = replace(self.timeline, timed=self.timeline.timed & own, own=own).take(rows)
        log = self.step_log and self.step_log.take(rows)
        return replace(
            self,
            timeline=timeline,
            step_log=log,
            preemptions=self.preemptions[rows],
            pulls=self.pulls[rows],
            overtaken=(self.overtaken & own)[rows],
        )

    def limit(self, admissions: Admissions, whole_run: bool = True) -> Limit | None:
        """Samples and steps count only while these requests were admitted."""
        if not admissions.delayed.any():
            return None
        delayed = admissions.moment[admissions.delayed]
        in_order = self.overtaken.sum() <= _IN_ORDER * admissions.delayed.sum()
        return admissions.limit(self.kv_full(delayed.min(), delayed.max()), bool(in_order), whole_run)

    def kv_full(self, since: float, until: float) -> bool | None:
        """None if nothing says. A client sees it by preemptions, unless the engine reserves memory."""
        peak = np.nan if self.step_log is None else self.step_log.kv_peak
        for series in each_series(self.samples, Signal.KV_USAGE):
            first, stop = np.searchsorted(
                self.timeline.clock.moments(pa.array(series.time_ns)), [since, until]
            )
            peak = np.fmax(peak, series.values[max(first - 1, 0) : stop + 1].max())
        if np.isnan(peak) and self.streams:
            return bool(self.preemptions.sum() >= _MIN_PREEMPTED)
        return True if peak >= _KV_FULL else False if peak < _KV_ROOMY else None


def observe(rows: Rows, traffic: Traffic) -> Observed:
    """`rows` and `traffic` are one replica's."""
    queues = stated_queues(rows.conditions)
    timeline = _whole_timeline(rows, traffic, queues)
    engines = list(traffic.tally("engine"))
    profile = profile_of(engines[0] if len(engines) == 1 else None)
    stated = {**stated_settings(rows.conditions, timeline.clock.unit_ms), **profile.fixed}
    inferred: dict[str, object] = {}
    if found := speculation.find_speculation(timeline, rows.samples):
        timeline, inferred["draft_tokens"] = (
            speculation.at_mean_acceptance(timeline, found),
            found.draft_tokens,
        )

    pulls = ~np.isnan(floats(traffic.table["transfer_ns"])[timeline.row]) & (timeline.computed == 1)
    token_cost, counted = None, prefix_cache.counted_hits(timeline, rows.samples)
    recorded = traffic.table["cached_tokens"].null_count < len(traffic)
    cached = timeline.cached if recorded or counted is None else counted
    if not recorded and (by_timing := prefix_cache.hits_by_timing(timeline, counted)):
        cached, token_cost = by_timing
    if recorded or counted is not None:
        stated["shared_prefix_tokens"] = 0.0
    timeline = prefix_cache.with_hits(timeline, cached)
    timeline = replace(timeline, shared=timeline.shared * ~pulls)  # each gets blocks of its own
    if not pulls.any() and total_increase(rows.samples, Signal.LOADED_TOKENS):
        # From host memory. A wait is for that only if no prompt was being computed meanwhile.
        waits = Admissions.of(timeline, Settings())
        pulls = (timeline.cached > 0) & waits.delayed & (waits.idle_wait > waits.wait / 2)
    inferred["shared_kv_tokens"] = prefix_cache.shared_kv_tokens(timeline)

    streams, preemptions = None, floats(traffic.table["preemptions"])[timeline.row]
    if timeline.at_client:
        timeline, streams = with_admissions(timeline), streams_of(traffic, timeline)
        if reason := checks.unlike_one_engine(traffic, streams):
            raise UnmodelledError(reason)
    if streams and streams.overlaps_steps:
        stated["async_scheduling"] = True
    if streams:
        preemptions = np.bincount(streams.request[streams.preemptions], minlength=len(timeline)).astype(
            np.float64
        )

    # Buckets and separate queues reorder by design.
    passed = queue_order.overtaken(timeline) & ~pulls & (queues == Queues() and not timeline.at_client)
    priority = queue_order.honoured_priority(timeline, traffic.number(PRIORITY_KEYS)[timeline.row], passed)
    return Observed(
        replace(timeline, stated_priority=priority).sorted_into(queues),
        step_log_of(rows.steps, traffic, timeline),
        rows.samples,
        with_values(Settings(), {**profile.usual, **inferred, **stated}),
        queues,
        frozenset(stated),
        token_cost,
        recorded,
        preemptions,
        passed,
        pulls,
        streams,
        _failed_arrivals(rows, traffic, timeline),
    )


def learn(observed: Observed, now_ns: int | None = None, starts: Sequence[Start] = ()) -> Model:
    """`now_ns` is when the rows were read, if more are to come."""
    timeline, log = observed.timeline, observed.step_log
    if (complete := int(timeline.timed.sum())) < _MIN_REQUESTS:
        raise UnmodelledError(f"It has only {count(complete, 'complete request')}. Record more.")
    held = find_held_arrivals(timeline)
    # If the engine paused with its API server, it went on when the arrivals did.
    resumed = held.gaps.end[~held.in_frontend] + timeline.step
    tokens = timeline.first[timeline.timed], timeline.finish[timeline.timed]
    seen = log.end if log else observed.streams.chunks if observed.streams else resumed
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


def _whole_timeline(rows: Rows, traffic: Traffic, queues: Queues) -> RequestTimeline:
    timeline = place(traffic, queues)
    if timeline is None:
        raise UnmodelledError(
            "Its requests lack start times, token counts or TTFT. `taillens bench` and the probe record all."
        )
    if reason := checks.incomplete(traffic, timeline, rows.samples):
        raise UnmodelledError(reason)
    return timeline


def _failed_arrivals(rows: Rows, traffic: Traffic, timeline: RequestTimeline) -> Floats | None:
    """None where they leave no record. A refused request cost the engine nothing."""
    calls = Traffic.of(unserved(rows.gateway_calls))
    if not (len(calls) or mask(traffic.table["failures_visible"]).any()):
        return None
    unplaced = traffic.take(~np.isin(np.arange(len(traffic)), timeline.row))
    lost = (
        each.take(~each.completed & ~each.where("outcome", Outcome.REFUSED)) for each in (calls, unplaced)
    )
    return known(np.concatenate([timeline.clock.moments(each.table["arrival_ns"]) for each in lost]))


def _unfitted(
    observed: Observed, timeline: RequestTimeline, settings: Settings, pinned: Mask
) -> FittedReplay:
    costs = Costs(*[0.0] * len(Costs._fields))._replace(frontend_overhead=timeline.frontend_overhead)
    return FittedReplay(
        costs, settings, queues=observed.queues, stated=observed.stated, timeline=timeline, pinned=pinned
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
    timeline, streams = observed.timeline, observed.streams
    undisturbed = replace(timeline, timed=timeline.timed & ~(observed.preemptions > 0))
    fitted = _unfitted(observed, undisturbed, observed.settings, timeline.timed)
    fitted = replace(fitted, streamed=streams.steps()) if streams else fitted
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
