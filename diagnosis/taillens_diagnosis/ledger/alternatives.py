"""Replays a trace with one cause after another taken away."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.arrays import Floats, Mask, lower_quantile
from taillens_diagnosis.causes import Cause
from taillens_diagnosis.intervals import Intervals, union
from taillens_diagnosis.model.learn import Model
from taillens_diagnosis.model.pace import pace_of
from taillens_diagnosis.model.scene import Scene
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Load, Pace, Settings, Times
from taillens_diagnosis.replay.run import USUAL_PACE, replay
from taillens_diagnosis.replay.schedulers import alone

_PILED_UP = 20  # prefills


class Spent(NamedTuple):
    """Each request's time from reaching the engine core to its first token, and to its last."""

    first: Floats
    last: Floats

    def moved(self, since: "Spent", to: "Spent") -> "Spent":
        return Spent(self.first + to.first - since.first, self.last + to.last - since.last)


@dataclass(frozen=True)
class Alternatives:
    alone: Spent
    modelled: Spent
    without: dict[Cause, Spent]  # each without the causes before it, too; a cause that is absent has no entry
    cap_gain: Floats  # how much sooner a higher cap would have let it finish, at nobody else's expense
    overloaded: Intervals  # by the short requests
    overloaded_by_all: Intervals


def alternatives(model: Model, long: Mask, usually_cached: Floats) -> Alternatives:
    scene = model.scene
    usual_load = scene.load()._replace(cached=np.maximum(scene.load().cached, usually_cached))
    prefill, decode = alone(usual_load, scene.costs, scene.settings)
    modelled = _spent(scene.times, usual_load)

    def free(load: Load, settings: Settings, pace: Pace = USUAL_PACE, who: Mask | None = None) -> Spent:
        """With admission left to the scheduler. Those outside `who` are absent, and get NaN."""
        who = np.ones(len(long), dtype=np.bool_) if who is None else who
        first, last = np.full((2, len(who)), np.nan)
        first[who], last[who] = _spent(replay(load.take(who), scene.costs, settings, pace), load.take(who))
        return Spent(first, last)

    def rerun(variant: Scene) -> Spent:
        # Static batches regroup at the slightest change, so they keep their real members.
        if scene.settings.static:
            return _spent(variant.retrace(), usual_load)
        return free(variant.load(), variant.settings, variant.pace)

    faults: dict[Cause, Scene] = {}
    if len(model.stalls.start):
        factors = scene.pace.factor[np.searchsorted(scene.pace.since, model.slow.start)]
        usual = np.where(np.isinf(factors), 1.0, factors)
        faults[Cause.STALL] = replace(scene, pace=pace_of(Intervals(), model.slow, usual))
    if len(model.slow.start):
        faults[Cause.SLOW_STEPS] = replace(scene, pace=USUAL_PACE)
    if (usually_cached > scene.load().cached).any():
        hitting = replace(scene.trace, cached=usual_load.cached)
        faults[Cause.PREFIX_CACHE_MISS] = replace(scene, trace=hitting, pace=USUAL_PACE)

    # A free replay drifts from the pinned one, so only its differences are used.
    drifts = scene.pinned.any() and not scene.settings.static and (faults or long.any())
    as_is = rerun(scene) if drifts else modelled
    without = {cause: modelled.moved(as_is, rerun(variant)) for cause, variant in faults.items()}
    settings, cap_gain = scene.settings, np.zeros(len(long))
    if long.any():
        without[Cause.MIXED_BATCH] = modelled.moved(as_is, free(usual_load, settings, who=~long))
    for cause, limit, behind in (
        (Cause.KV_PRESSURE, "kv_cache_tokens", model.behind_kv),
        (Cause.SLOT_LIMIT, "max_num_seqs", model.behind_cap),
    ):
        if behind.any():
            settings = settings._replace(**{limit: np.inf})  # type: ignore[arg-type]
            lifted = free(usual_load, settings)
            if long.any():
                short = free(usual_load, settings, who=~long)
                lifted = Spent(
                    *(np.where(long, all_in, apart) for all_in, apart in zip(lifted, short, strict=True))
                )
            if cause is Cause.SLOT_LIMIT:
                before = np.fmin.reduce([spent.last for spent in (modelled, *without.values())])
                cap_gain = _net_gain(scene.trace, behind, before - lifted.last)
            without[cause] = lifted

    own = Spent(prefill, prefill + decode)
    by_short, by_all = (
        _overloaded(scene, usual_load, own, who, judge)
        for who, judge in ((~long, ~long), (long | ~long, long))
    )
    return Alternatives(own, modelled, without, cap_gain, by_short, by_all)


def _spent(times: Times, load: Load) -> Spent:
    return Spent(times.first - load.entry, times.finish - load.entry)


def _net_gain(trace: Trace, behind: Mask, gain: Floats) -> Floats:
    """Each waiting request's gain, less its share of what the requests around it would lose.

    Under overload a higher cap only moves the wait from the queue into everyone's decode.
    """
    waits = union(trace.queued[behind], trace.admitted[behind])
    request, wait, _ = waits.overlaps(trace.arrival, trace.finish)
    net, gross = (np.bincount(wait, each[request], len(waits.start)) for each in (gain, np.maximum(gain, 0)))
    kept = np.clip(net / np.maximum(gross, 1e-12), 0, 1)
    return np.where(behind, np.maximum(gain, 0) * kept[waits.holding(trace.queued)], 0)


def _overloaded(scene: Scene, load: Load, own: Spent, who: Mask, judge: Mask) -> Intervals:
    """When the work of `who` came faster than the GPU could do it.

    A request's work is the GPU time that it adds to steps that run anyway. That work queues like a
    fluid; a busy period is an overload if its backlog grows past what a `judge` request needs alone.
    """
    if not judge.any():
        return Intervals()
    costs, rows = scene.costs, np.flatnonzero(who)
    load = load.take(rows[np.argsort(load.entry[rows], kind="stable")])
    tokens = load.prompt - load.cached
    per_token = costs.prefill_token + costs.attention * (load.cached + tokens / 2)
    work = tokens * (per_token + costs.step / scene.settings.max_num_batched_tokens)
    work += load.output * (costs.sequence + costs.context_token * (load.prompt + load.output / 2))
    total = np.cumsum(work)
    done = total + np.maximum.accumulate(load.entry - (total - work))
    busy = union(load.entry, done)
    enough = min(lower_quantile(own.last[judge], 0.5), _PILED_UP * lower_quantile(own.first[judge], 0.5))
    piled = np.unique(busy.holding(load.entry[done - work - load.entry > enough]))
    return Intervals(busy.start[piled], busy.end[piled])
