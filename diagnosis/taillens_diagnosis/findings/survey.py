"""Looks over a whole fleet before its shards are diagnosed, so that each knows what its peers did.

Most of it needs only the columns of the first pass. Engines are fitted here only if their paces differ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from taillens_data.tables import Boundary, Rows
from taillens_data.window import Window
from taillens_diagnosis.core.arrays import MS, Floats, Ints, known
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.model import UnmodelledError, learn, observe
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.ledger.lockstep import LongPrefills
from taillens_diagnosis.ledger.peers import NO_PEERS, Peers, cached_if_warm, slower_than
from taillens_diagnosis.measure.peer_groups import PeerGroup
from taillens_diagnosis.measure.routing import HotStretch
from taillens_diagnosis.measure.selection import Selection, arriving
from taillens_diagnosis.measure.shards import Shard
from taillens_diagnosis.measure.turns import MovedTurns, Turns

_MIN_REQUESTS, _PACED_REQUESTS = 20, 5000  # for a replica to have a pace, and enough to show it
_QUICK = 0.25  # the quantile of TPOT that is a replica's pace: below it, load adds little
# Replicas within these ratios of each other, in pace and in prefill time for a token, are alike.
_SAME_PACE, _SAME_PREFILL = 1.1, 1.5
_MOST_FITTED, _FITTED_REQUESTS = 8, 1000  # replicas of a group, and requests of each
_SAME_SPEED = 1.1
_KIND = 0.25  # of the replicas: so many of one speed are another kind of GPU, unless the hardware is known
_LONG_PREFILL_STEPS, _MOST_PREFILLS = 10, 20_000  # shorter ones cannot show as stalls


class StandsOut(NamedTuple):
    slow: bool = False
    cold: bool = False  # its prefix cache

    def covers(self, other: "StandsOut") -> bool:
        return self.slow >= other.slow and self.cold >= other.cold


def stands_out(speed: Speed | None, peers: Peers) -> StandsOut:
    if speed is None:
        return StandsOut()
    return StandsOut(bool(slower_than(speed, peers.speeds)), cached_if_warm(speed.work, peers.usual_work) > 0)


def quickest_first(speeds: Sequence[Speed]) -> list[Speed]:
    return sorted(speeds, key=lambda each: each.mean_step_ms(speeds[(len(speeds) - 1) // 2].work))


def own_past(speeds: Sequence[Speed], hits_inferred: bool) -> Peers:
    """One replica's stretches as its peers: a quick one, since a fault only slows them, and a warm one.

    Cache hits that only the timing suggests are often chance, unless they are most of the prompt.
    """
    sure = [each.work for each in speeds if not hits_inferred or each.work.cached >= each.work.computed]
    by_hits = sorted(sure, key=lambda work: work.cached)
    quick = quickest_first(speeds)[(len(speeds) - 1) // 4]
    return Peers((quick,), by_hits[len(by_hits) // 2] if by_hits else None)


@dataclass(frozen=True)
class Survey:
    groups: Sequence[PeerGroup] = ()
    shared: Mapping[str, Peers] = field(default_factory=dict)  # by replica: what its whole group shares
    hot: Mapping[str, tuple[HotStretch, ...]] = field(default_factory=dict)
    moved: Mapping[str, MovedTurns] = field(default_factory=dict)
    past: Mapping[str, Peers] = field(default_factory=dict)  # of each replica, from its other stretches

    def is_held_to_its_past(self, replica: str) -> bool:
        """A stretch is compared with its replica's others, unless those too are slower than its peers."""
        past = self.past.get(replica)
        return past is not None and not stands_out(past.speeds[0], self.shared.get(replica, NO_PEERS)).slow

    def speeds_for(self, replica: str) -> Peers:
        shared = self.shared.get(replica, NO_PEERS)
        if not self.is_held_to_its_past(replica):
            return shared
        past = self.past[replica]
        works = filter(None, [shared.usual_work, past.usual_work])
        return replace(
            shared, speeds=past.speeds, usual_work=max(works, key=lambda e: e.cached, default=None)
        )

    def peers(self, shard: Shard) -> Peers:
        if shard.pooled:
            return Peers(pool=shard.replica)
        shared = self.speeds_for(shard.replica)
        prefills = shared.prefills
        near = (prefills.end_ns >= (shard.start_ns or -np.inf)) & (
            prefills.start_ns <= (shard.end_ns or np.inf)
        )
        return replace(
            shared,
            hot=self.hot.get(shard.replica, ()),
            prefills=prefills.take(near),
            moved=self.moved.get(shard.replica, MovedTurns()).between(shard.start_ns, shard.end_ns),
        )


def shards_to_fit(traffic: Traffic, group: PeerGroup) -> list[Shard]:
    """A short stretch each of a few replicas, from the quickest to the slowest. None if all are alike."""
    paces, prefills = dict[str, float](), []
    for name, rows in group.rows.items():
        if len(rows) < _MIN_REQUESTS:
            continue
        own = traffic.take(rows[:: len(rows) // _PACED_REQUESTS + 1])
        if len(tpot := known(own.metric_ms(Metric.TPOT))) >= _MIN_REQUESTS and len(known(own.arrival)):
            paces[name] = float(np.quantile(tpot, _QUICK))
            if len(per_token := known(own.prefill / np.maximum(own.prompt_tokens, 1))):
                prefills.append(float(np.median(per_token)))
    if len(paces) < 2 or (
        max(paces.values()) < _SAME_PACE * min(paces.values())
        and max(prefills, default=0) <= _SAME_PREFILL * min(prefills, default=0)
    ):
        return []
    names = sorted(paces, key=lambda name: paces[name])
    places = np.unique(np.linspace(0, len(names) - 1, _MOST_FITTED).round().astype(int))
    return [_excerpt(traffic, names[place], 0.5) for place in places]


def shards_for_past(traffic: Traffic, names: Sequence[str]) -> list[Shard]:
    """An early and a late stretch of these replicas, which are alike. One may lie in an incident."""
    return [_excerpt(traffic, names[0], 0.25), _excerpt(traffic, names[-1], 0.75)]


def _excerpt(traffic: Traffic, name: str, share: float) -> Shard:
    """It has that share of the replica's other requests before it."""
    arrivals = np.sort(known(traffic.arrival[traffic.rows_by_replica[name]]))
    if len(arrivals) <= _FITTED_REQUESTS:
        return Shard(name, Window(), None, None)
    first = int(share * (len(arrivals) - _FITTED_REQUESTS))
    start_ns, end_ns = (traffic.epoch_ns(arrivals[at]) for at in (first, first + _FITTED_REQUESTS))
    return Shard(name, Window(), start_ns, end_ns)


def speed_of(rows: Rows, options: AnalysisOptions) -> Speed | None:
    rows = replace(rows, conditions={**rows.conditions, **options.settings})
    try:
        return Speed.of(learn(observe(rows, _served(rows))))
    except UnmodelledError:
        return None


def turns_of(rows: Rows, stretch: Window) -> Turns:
    traffic = _served(rows)
    return Turns.of(traffic, arriving(traffic, stretch.since_ns, stretch.until_ns))


def _served(rows: Rows) -> Traffic:
    traffic = Traffic.of(rows.requests)
    return traffic.take(traffic.where("boundary", Boundary.SERVER))


def shared_by(group: PeerGroup, speeds: Sequence[Speed]) -> Peers:
    if len(speeds) < 2:
        return NO_PEERS
    by_hits = sorted((each.work for each in speeds), key=lambda work: work.cached)
    return Peers(_usual_speeds(speeds, group.knows_hardware), by_hits[len(by_hits) // 2])


def _usual_speeds(speeds: Sequence[Speed], same_hardware: bool) -> tuple[Speed, ...]:
    """One of each speed that several replicas share. Failing that, a quick one."""
    in_order = quickest_first(speeds)
    kinds: list[list[Speed]] = []
    for speed in in_order:
        if not kinds or speed.slower_than(kinds[-1][-1]) > _SAME_SPEED:
            kinds.append([])
        kinds[-1].append(speed)
    usual = [each[(len(each) - 1) // 2] for each in kinds if len(each) >= max(2, _KIND * len(speeds))]
    return tuple(usual[:1] if same_hardware else usual) or (in_order[(len(in_order) - 1) // 4],)


def long_prefills(selection: Selection, group: PeerGroup) -> LongPrefills:
    traffic = selection.everything
    if not selection.scope.long_prompt_tokens:
        return LongPrefills()
    is_long = traffic.prompt_tokens > selection.scope.long_prompt_tokens
    own = [rows[is_long[rows]] for rows in group.rows.values()]
    long, replica = traffic.take(np.concatenate(own)), np.repeat(np.arange(len(own)), list(map(len, own)))
    timed = ~np.isnan(end := long.arrival + long.ttft)
    steps = known(long.metric_ms(Metric.TPOT)[timed])
    shortest = _LONG_PREFILL_STEPS * MS * (np.quantile(steps, _QUICK) if len(steps) else 0)
    kept = np.flatnonzero(timed & (long.prefill > shortest))
    kept = kept[np.argsort(-long.prefill[kept], kind="stable")[:_MOST_PREFILLS]]

    def epoch_ns(moments: Floats) -> Ints:
        return traffic.origin_ns + moments.astype(np.int64)

    return LongPrefills(
        tuple(group.rows), replica[kept], epoch_ns((end - long.prefill)[kept]), epoch_ns(end[kept])
    )
