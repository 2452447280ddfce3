"""From one replica's rows to a model of its engine, and of what went wrong in it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from taillens_data.tables import Rows, Signal
from taillens_diagnosis.arrays import Floats, Mask, floats
from taillens_diagnosis.intervals import Intervals, union
from taillens_diagnosis.model import checks, frontend, prefix_cache
from taillens_diagnosis.model.fit import fit, fit_error, refit
from taillens_diagnosis.model.incidents import Witnesses, find_incidents
from taillens_diagnosis.model.limits import Admissions
from taillens_diagnosis.model.record import Record, record_of
from taillens_diagnosis.model.scene import Scene
from taillens_diagnosis.model.stated import stated_queues, stated_settings
from taillens_diagnosis.model.static_batches import Batches
from taillens_diagnosis.model.trace import Trace, place
from taillens_diagnosis.question import EXPORT_DELAY_NS
from taillens_diagnosis.replay.engine import Costs, Queues, Settings, Times
from taillens_diagnosis.replay.schedulers import alone
from taillens_diagnosis.samples import each_series, increase
from taillens_diagnosis.traffic import Traffic
from taillens_diagnosis.words import count

_FEWEST = 5
_KV_FULL, _KV_ROOMY = 0.93, 0.7


class UnmodelledError(Exception):
    """Why a replica has no model, and what to record for one."""


@dataclass(frozen=True)
class Model:
    scene: Scene
    error: float
    stated: frozenset[str]  # the settings that were not inferred
    queues: Queues
    record: Record | None
    batches: Batches | None  # under static batching
    behind_cap: Mask
    behind_kv: Mask
    preempted: Mask  # known to have been
    preemptible: Mask  # ran while others were, or while the KV cache was full
    stalls: Intervals
    slow: Intervals
    doubt: str | None


def learn(rows: Rows, traffic: Traffic, now_ns: int | None = None) -> Model:
    """`rows` and `traffic` are one replica's. `now_ns` is when they were read, if more are to come."""
    queues = stated_queues(rows.conditions)
    trace = _whole_trace(rows, traffic, queues)
    record = record_of(rows.steps, traffic, trace)
    stated = stated_settings(rows.conditions, trace.clock.unit_ms)
    if traffic.where("engine", "taillens").all():
        stated |= {"offline_yields": True, "packed": True}
    if traffic.table["cached_tokens"].null_count < len(traffic):
        stated["shared_prefix_tokens"] = 0.0
    elif (hits := prefix_cache.from_counters(trace, rows.samples)) is not None:
        trace, stated["shared_prefix_tokens"] = replace(trace, cached=hits), 0.0
    seen = np.r_[trace.first[trace.timed], trace.finish[trace.timed], () if record is None else record.end]
    events = np.unique(seen)

    batches: Batches | None = Batches.of(trace)
    admissions = Admissions.of(trace)
    if batches and stated.get("static", record.static if record else batches.look_static(trace)):
        scene = _fit_static(trace, batches, stated)
    else:
        batches, scene = None, _fit_continuous(trace, admissions, stated, events, rows.samples, record)
    scene = _discount_cache_hits(scene)

    behind_kv = admissions.behind_kv(scene.settings)
    preempted = floats(traffic.table["preemptions"])[trace.row] > 0
    preempted |= record is not None and record.preempted
    evictions = _evictions(trace, behind_kv, rows.samples)
    counted = record is not None or traffic.table["preemptions"].null_count == 0
    preemptible = preempted | (not counted and evictions.covered(trace.admitted, trace.finish) > 0)

    horizon = np.inf if record else _horizon(trace, scene.times, now_ns)
    scene, stalls, slow = find_incidents(
        scene, Witnesses(events, trace.timed & ~preemptible, trace.timed & ~preempted, horizon)
    )
    error = fit_error(trace, scene.times)
    # Only a probe inside one engine counts each request's preemptions.
    if reason := checks.inconsistent(trace, error, bool(preemptible.any() or batches), one_engine=counted):
        raise UnmodelledError(reason)
    behind_cap = admissions.behind_cap(scene.settings)
    return Model(
        scene,
        error,
        frozenset(stated),
        queues,
        record,
        batches,
        behind_cap,
        behind_kv,
        preempted,
        preemptible,
        stalls,
        slow,
        None if batches else checks.out_of_order(trace),
    )


def _whole_trace(rows: Rows, traffic: Traffic, queues: Queues) -> Trace:
    trace = place(traffic, queues)
    if trace is None:
        raise UnmodelledError(
            "Its requests lack start times, token counts or TTFT. The taillens probe records all."
        )
    if trace.timed.sum() < _FEWEST:
        raise UnmodelledError(
            f"It has only {count(int(trace.timed.sum()), 'complete request')}. Record more."
        )
    if reason := checks.incomplete(traffic, trace, rows.samples):
        raise UnmodelledError(reason)
    return trace


def _fit_static(trace: Trace, batches: Batches, stated: Mapping[str, float]) -> Scene:
    settings = _with(batches.settings(trace), stated)
    everyone = np.ones(len(trace), dtype=np.bool_)
    return fit(
        Scene(trace, _unfitted(trace), settings, np.zeros(len(trace)), everyone, batches.index), stated
    )


def _fit_continuous(
    trace: Trace,
    admissions: Admissions,
    stated: Mapping[str, float],
    events: Floats,
    samples: pa.Table,
    record: Record | None,
) -> Scene:
    costs = _unfitted(trace)
    # Stalls are not known yet, so any silence may be one.
    lag = frontend.lag(trace, costs.door, events, Intervals(trace.arrival[:1], events[-1:]))

    peaks = [series.values.max() for series in each_series(samples, Signal.KV_USAGE)]
    peak = np.fmax.reduce([np.nan, *peaks, np.nan if record is None else record.kv_peak])
    kv_full = True if peak >= _KV_FULL else False if peak < _KV_ROOMY else None
    suspect = admissions.suspect(kv_full) if kv_full or not checks.out_of_order(trace) else {}
    settings = _with(Settings(), {**suspect, **stated})
    pinned = admissions.behind_cap(settings) | admissions.behind_kv(settings)
    return fit(Scene(trace, costs, settings, lag, pinned, np.zeros(len(trace), dtype=np.int64)), stated)


def _horizon(trace: Trace, times: Times, now_ns: int | None) -> float:
    """Until when the trace holds all the engine's work. Later, one may wait for another that has no span."""
    horizon = float(trace.arrival[-1])
    if now_ns is not None:
        reported = (now_ns - EXPORT_DELAY_NS - trace.clock.origin_ns) / trace.clock.unit_ns
        horizon = min(horizon, max(reported, trace.end.max()) - (times.finish - times.admitted).max())
    return horizon


def _unfitted(trace: Trace) -> Costs:
    return Costs(*[0.0] * len(Costs._fields))._replace(door=trace.door)


def _with(settings: Settings, values: Mapping[str, float]) -> Settings:
    kinds = {name: type(default) for name, default in Settings._field_defaults.items()}
    return settings._replace(**{name: kinds[name](value) for name, value in values.items()})


def _discount_cache_hits(scene: Scene) -> Scene:
    """A prompt that was prefilled in under half the time it needs alone was mostly in the cache."""
    trace = scene.trace
    load = scene.load()
    share = (trace.first - trace.admitted) / np.maximum(alone(load, scene.costs, scene.settings)[0], 1e-12)
    hit = trace.timed & (share < 0.5) & (trace.prompt - load.cached > np.median(trace.prompt - load.cached))
    if not hit.any():
        return scene
    cached = np.where(
        hit, trace.prompt - np.maximum(np.floor((trace.prompt - load.cached) * share), 1), trace.cached
    )
    return refit(replace(scene, trace=replace(trace, cached=cached)))


def _evictions(trace: Trace, behind_kv: Mask, samples: pa.Table) -> Intervals:
    """When requests may have been preempted: a counter rose or, with no counter, the KV cache was full."""
    counters = list(each_series(samples, Signal.PREEMPTIONS))
    if not counters:
        return union(trace.queued[behind_kv], trace.admitted[behind_kv])
    moments = trace.clock.moments(pa.array(counters[0].time_ns))
    rose = np.flatnonzero(increase(counters[0].values) > 0)
    return union(moments[rose], moments[rose + 1])
