"""What one replica's rows show before any costs are fitted."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from taillens_data.joins.gateways import unserved
from taillens_data.tables import PRIORITY_KEYS, Outcome, Rows, Signal
from taillens_diagnosis.core.arrays import Floats, Mask, floats, known, mask
from taillens_diagnosis.core.thresholds import KV_FULL, KV_ROOMY, MIN_REPEATS, MOST
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit import checks, prefix_cache, queue_order, speculation
from taillens_diagnosis.fit.at_client import with_admissions
from taillens_diagnosis.fit.limits import Admissions, Limit
from taillens_diagnosis.fit.stated import stated_queues, stated_settings, with_values
from taillens_diagnosis.fit.step_log import StepLog, step_log_of
from taillens_diagnosis.fit.streams import Streams, streams_of
from taillens_diagnosis.fit.timeline import RequestTimeline, place
from taillens_diagnosis.measure.samples import each_series, total_increase
from taillens_diagnosis.simulator.engine import Queues, Settings
from taillens_diagnosis.simulator.profiles import profile_of


class UnmodelledError(Exception):
    """Why a replica has no model, and what to record for one."""


@dataclass(frozen=True)
class Observed:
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
    streams: Streams | None  # where chunks were timed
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
        # A full KV cache lets nobody pass.
        in_order = self.overtaken.sum() <= (1 - MOST) * admissions.delayed.sum()
        return admissions.limit(self.kv_full(delayed.min(), delayed.max()), bool(in_order), whole_run)

    def kv_full(self, since: float, until: float) -> bool | None:
        """None if nothing says. A client sees it by preemptions, unless the engine reserves memory."""
        peak = np.nan if self.step_log is None else self.step_log.kv_peak
        for series in each_series(self.samples, Signal.KV_USAGE):
            first, stop = np.searchsorted(
                self.timeline.clock.moments(pa.array(series.time_ns)), [since, until]
            )
            peak = np.fmax(peak, series.values[max(first - 1, 0) : stop + 1].max())
        if np.isnan(peak) and self.streams and self.timeline.at_client:
            return bool(self.preemptions.sum() >= MIN_REPEATS)
        return True if peak >= KV_FULL else False if peak < KV_ROOMY else None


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

    timeline = with_admissions(timeline) if timeline.at_client else timeline
    streams, preemptions = streams_of(traffic, timeline), floats(traffic.table["preemptions"])[timeline.row]
    if timeline.at_client and (reason := checks.unlike_one_engine(traffic, streams)):
        raise UnmodelledError(reason)
    if streams and streams.overlaps_steps:
        stated["async_scheduling"] = True
    if streams and timeline.at_client:
        preemptions = streams.preemptions_by_request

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
