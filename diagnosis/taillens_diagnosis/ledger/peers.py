"""What a replica's peers show about it, which its own requests cannot: that it is slow, cold or hot."""

from dataclasses import dataclass, field, replace

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.core.thresholds import MIN_EFFECT
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.cache_misses import NOTICEABLE_STEPS, Misses, find_misses
from taillens_diagnosis.fit.model import Model
from taillens_diagnosis.fit.search import Start
from taillens_diagnosis.fit.speed import Speed, Work, as_slowed
from taillens_diagnosis.ledger.lockstep import LongPrefills, with_lockstep
from taillens_diagnosis.measure.routing import HotInterval
from taillens_diagnosis.measure.turns import MovedTurns

_SAME_PROMPTS = 1.3  # mean lengths within this ratio are taken for the same traffic


@dataclass(frozen=True)
class Peers:
    """All that one shard needs of the others. It is small, whatever the size of the fleet."""

    speeds: tuple[Speed, ...] = ()  # one for each kind of hardware that seems to be among them
    usual_work: Work | None = None
    starts: tuple[Start, ...] = ()  # the engine as it was fitted once for its group
    hot: tuple[HotInterval, ...] = ()  # of this replica
    prefills: LongPrefills = field(default_factory=LongPrefills)
    moved: MovedTurns = field(default_factory=MovedTurns)
    pool: str | None = None  # set if the shard is one of `short_lived.pools`: its name


NO_PEERS = Peers()


@dataclass(frozen=True)
class AgainstPeers:
    speed: Speed | None  # as it was fitted
    slower: float | None  # than its peers throughout, if that is a fault
    load: Floats  # at each request's arrival, times an even share; 1 outside its hot intervals
    held: Intervals  # by the long prefills of the ranks that it steps with
    steps_with: tuple[str, ...]


def against_peers(
    model: Model, traffic: Traffic, peers: Peers, usual_cached_tokens: float
) -> tuple[Model, Misses, AgainstPeers]:
    model, held, steps_with = with_lockstep(model, traffic.table["replica"][0].as_py(), peers.prefills)
    timeline, speed = model.fitted.timeline, Speed.of(model)
    slower = slower_than(speed, peers.speeds) if speed else None
    if speed and slower:
        throughout = union(timeline.arrival[:1], timeline.end.max(keepdims=True))
        model = replace(model, fitted=as_slowed(model.fitted, speed.work, slower), slow=throughout)
    arrival_ns, load = traffic.table["arrival_ns"].take(timeline.row).to_numpy(), np.ones(len(timeline))
    for hot in peers.hot:
        load[(arrival_ns >= hot.start_ns) & (arrival_ns < hot.end_ns)] = hot.load
    usual = max(usual_cached_tokens, cached_if_warm(speed.work, peers.usual_work) if speed else 0.0)
    misses = _with_moved_turns(find_misses(model.fitted, usual), model, arrival_ns, peers.moved)
    return model, misses, AgainstPeers(speed, slower, load, held, steps_with)


def slower_than(speed: Speed, usual: tuple[Speed, ...]) -> float | None:
    """Against the nearest kind of peer that is not clearly slower than itself."""
    ratios = [ratio for each in usual if (ratio := speed.slower_than(each)) > 1 / MIN_EFFECT]
    sure = all(map(speed.comparable, usual))
    return min(ratios) if sure and ratios and min(ratios) >= MIN_EFFECT else None


def cached_if_warm(own: Work, usual: Work | None) -> float:
    """What its peers' caches hold of each prompt, if its own holds under half as much of like prompts."""
    if usual is None or own.cached >= usual.cached / 2:
        return 0.0
    ratio = (own.computed + own.cached) / (usual.computed + usual.cached)
    return usual.cached if 1 / _SAME_PROMPTS < ratio < _SAME_PROMPTS else 0.0


def _with_moved_turns(misses: Misses, model: Model, arrival_ns: np.ndarray, moved: MovedTurns) -> Misses:
    if not len(moved.arrival_ns):
        return misses
    fitted, requests = model.fitted, model.fitted.workload
    place = np.minimum(np.searchsorted(moved.arrival_ns, arrival_ns), len(moved.arrival_ns) - 1)
    repeated = np.minimum(moved.repeated[place], requests.prompt - 1) * (
        moved.arrival_ns[place] == arrival_ns
    )
    lost = (repeated - requests.cached) * fitted.costs.prefill_token > NOTICEABLE_STEPS * requests.step
    if not misses.certain:  # the sessions settle what the lengths left open
        misses = Misses(requests.cached, lost, lost & False)
    return misses._replace(
        usually_cached=np.maximum(misses.usually_cached, repeated * lost),
        widespread=misses.widespread | lost,
        evicted=misses.evicted & ~lost,  # no larger cache would have held what another replica computed
    )
