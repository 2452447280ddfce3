"""Looks over a whole fleet before its shards are fitted, so that each knows what its peers did."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from taillens_data.tables import Boundary, Rows
from taillens_diagnosis.core.arrays import MS, Floats, Ints, known
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.thresholds import MIN_FOR_MEDIAN, SAME
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.model import learn
from taillens_diagnosis.fit.observed import UnmodelledError, observe
from taillens_diagnosis.fit.sampling import WHOLE
from taillens_diagnosis.fit.speed import Speed, pace_ms, quickest_first
from taillens_diagnosis.fit.stalls import PAUSE_STEPS
from taillens_diagnosis.ledger.halves import at_decoder, is_split
from taillens_diagnosis.ledger.lockstep import LongPrefills
from taillens_diagnosis.ledger.peers import NO_PEERS, Peers
from taillens_diagnosis.measure.lengths import long_above
from taillens_diagnosis.measure.peer_groups import PeerGroup, peer_groups
from taillens_diagnosis.measure.routing import hot_intervals
from taillens_diagnosis.measure.shards import Shard
from taillens_diagnosis.measure.turns import MovedTurns, Turns, moved_turns

# Like the built-in `map`, but the work may run on other threads or machines.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

FITTED_REQUESTS = 1000  # of a replica, which are enough to give its speed
_MOST_FITTED = 8  # replicas of a group, whose speeds stand for all
_SAME_PREFILL = 1.5  # times as long for a token of prompt: the mix of lengths alone gives this much
_KIND = 0.25  # of the replicas: so many of one speed are another kind of GPU, unless the hardware is known
_MOST_PREFILLS = 20_000  # the longest ones, so that every shard can be sent them


@dataclass(frozen=True)
class Survey:
    groups: Sequence[PeerGroup] = ()
    of_replica: Mapping[str, Peers] = field(default_factory=dict)

    def peers(self, shard: Shard, past: Mapping[str, Peers]) -> Peers:
        """A replica that has a `past` is compared with that, and not with its peers' speed."""
        if shard.pooled:
            return Peers(pool=shard.replica)
        found = self.of_replica.get(shard.replica, NO_PEERS)
        if usual := past.get(shard.replica):
            works = filter(None, [found.usual_work, usual.usual_work])
            warmest = max(works, key=lambda work: work.cached, default=None)
            found = replace(found, speeds=usual.speeds, usual_work=warmest)
        since, until = shard.start_ns or -np.inf, shard.end_ns or np.inf
        near = (found.prefills.end_ns >= since) & (found.prefills.start_ns <= until)
        moved = found.moved.between(shard.start_ns, shard.end_ns)
        return replace(found, prefills=found.prefills.take(near), moved=moved)


def survey(
    traffic: Traffic,
    shards: Sequence[Shard],
    rows_of: Callable[[Shard], Rows],
    options: AnalysisOptions,
    spread: Map,
) -> Survey:
    """Of all the peers of the shards' replicas, so that no filter hides one."""

    def speeds(some: Iterable[Shard]) -> list[Speed]:
        return list(filter(None, spread(partial(speed_of, options), map(rows_of, some))))

    groups, found = peer_groups(traffic), dict[str, Peers]()
    for group in groups if traffic.where("boundary", Boundary.SERVER).any() else ():
        if not (own := [each for each in shards if each.replica in group.rows and not each.pooled]):
            continue
        shared = _shared(group, speeds(_excerpt(traffic, name) for name in _unlike(traffic, group)))
        # Where that saves time, the group's engine is fitted once, and each shard only checks it.
        large = [each for each in own if each.requests > WHOLE]
        if len(large) > 2:
            shared = replace(shared, starts=tuple(each.start for each in speeds(large[:1])))
        if len(group.rows) == 1:
            found |= dict.fromkeys(group.rows, shared)
            continue
        if not is_split(traffic):
            shared = replace(shared, prefills=_long_prefills(traffic, group, options))
        hot, moved = hot_intervals(traffic, group), _moved_turns(traffic, group)
        for name in group.rows:
            found[name] = replace(shared, hot=hot.get(name, ()), moved=moved.get(name, MovedTurns()))
    return Survey(groups, found)


def speed_of(options: AnalysisOptions, rows: Rows) -> Speed | None:
    """`rows` are one replica's."""
    rows = replace(rows, conditions={**rows.conditions, **options.settings})
    try:
        return Speed.of(learn(observe(rows, at_decoder(Traffic.of(rows.requests)))))
    except UnmodelledError:
        return None


def _unlike(traffic: Traffic, group: PeerGroup) -> list[str]:
    """A few replicas, from the quickest to the slowest. None if all are alike, which saves fitting them."""
    paces, prefills = dict[str, float](), []
    for name, rows in group.rows.items() if len(group.rows) > 1 else ():
        if len(rows) < MIN_FOR_MEDIAN:
            continue
        own = traffic.numbers.take(rows)
        per_token = known(own.prefill / np.maximum(own.prompt_tokens, 1))
        prefills_only = len(per_token) and (own.output_tokens == 1).all()
        pace = float(np.median(per_token)) if prefills_only else pace_ms(own, MIN_FOR_MEDIAN)
        if pace is not None and len(known(own.arrival)):
            paces[name] = pace
            if len(per_token):
                prefills.append(float(np.median(per_token)))
    if len(paces) < 2 or (
        max(paces.values()) < SAME * min(paces.values())
        and max(prefills, default=0) <= _SAME_PREFILL * min(prefills, default=0)
    ):
        return []
    names = sorted(paces, key=lambda name: paces[name])
    return [names[at] for at in np.unique(np.linspace(0, len(names) - 1, _MOST_FITTED).round().astype(int))]


def _excerpt(traffic: Traffic, name: str) -> Shard:
    """From the middle of a replica's requests."""
    arrivals = np.sort(known(traffic.arrival[traffic.rows_by_replica[name]]))
    if len(arrivals) <= FITTED_REQUESTS:
        return Shard(name)
    first = (len(arrivals) - FITTED_REQUESTS) // 2
    start_ns, end_ns = (traffic.epoch_ns(arrivals[at]) for at in (first, first + FITTED_REQUESTS))
    return Shard(name, start_ns=start_ns, end_ns=end_ns)


def _shared(group: PeerGroup, speeds: Sequence[Speed]) -> Peers:
    if len(speeds) < 2:
        return NO_PEERS
    by_hits = sorted((each.work for each in speeds), key=lambda work: work.cached)
    return Peers(_usual_speeds(speeds, group.knows_hardware), by_hits[len(by_hits) // 2])


def _usual_speeds(speeds: Sequence[Speed], same_hardware: bool) -> tuple[Speed, ...]:
    """One of each speed that several replicas share. Failing that, a quick one."""
    in_order = quickest_first(speeds)
    kinds: list[list[Speed]] = []
    for speed in in_order:
        if not kinds or speed.slower_than(kinds[-1][-1]) > SAME:
            kinds.append([])
        kinds[-1].append(speed)
    usual = [each[(len(each) - 1) // 2] for each in kinds if len(each) >= max(2, _KIND * len(speeds))]
    return tuple(usual[:1] if same_hardware else usual) or (in_order[(len(in_order) - 1) // 4],)


def _long_prefills(traffic: Traffic, group: PeerGroup, options: AnalysisOptions) -> LongPrefills:
    is_long = traffic.prompt_tokens > (options.long_prompt_tokens or long_above(traffic.prompt_tokens))
    own = [rows[is_long[rows]] for rows in group.rows.values()]
    long = traffic.numbers.take(np.concatenate(own))
    replica = np.repeat(np.arange(len(own)), list(map(len, own)))
    timed = ~np.isnan(end := long.arrival + long.ttft)
    kept = np.flatnonzero(timed & (long.prefill > PAUSE_STEPS * MS * (pace_ms(long) or 0)))
    kept = kept[np.argsort(-long.prefill[kept], kind="stable")[:_MOST_PREFILLS]]

    def epoch_ns(moments: Floats) -> Ints:
        return traffic.origin_ns + moments.astype(np.int64)

    return LongPrefills(
        tuple(group.rows), replica[kept], epoch_ns((end - long.prefill)[kept]), epoch_ns(end[kept])
    )


def _moved_turns(traffic: Traffic, group: PeerGroup) -> dict[str, MovedTurns]:
    fitted = {name: rows for name, rows in group.rows.items() if len(rows) >= MIN_FOR_MEDIAN}
    if not (group.has_sessions and fitted):
        return {}
    return moved_turns({name: Turns.of(traffic.take(rows)) for name, rows in fitted.items()})
