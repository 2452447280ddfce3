"""The recorded traffic under a change: which requests go to which engine, and when."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from taillens_data.errors import InputError
from taillens_diagnosis.core.arrays import MS, Floats, Mask
from taillens_diagnosis.core.intervals import Intervals
from taillens_diagnosis.fit.timeline import Clock, RequestTimeline
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.simulator.engine import NO_SLOWDOWN, Engine, SlowdownProfile
from taillens_diagnosis.whatif.closed_loop import Loop, in_loop, recorded_loop
from taillens_diagnosis.whatif.engines import changed_engine
from taillens_diagnosis.whatif.perturbations import Perturbation
from taillens_diagnosis.whatif.pools import as_decoder, changed_pool, handed_over, on_pools
from taillens_diagnosis.whatif.replay_case import MOST_REQUESTS, PrefillPool, ReplayCase
from taillens_diagnosis.whatif.rerun import Latencies, rerun
from taillens_diagnosis.whatif.routing import in_order, rerouted


@dataclass(frozen=True)
class Scenario:
    """Its arrays hold the requests that count in the statistics, replica by replica."""

    cases: tuple[ReplayCase, ...]
    isolated: bool = False  # the last replica is the one for long prompts
    pool: PrefillPool | None = None

    @cached_property
    def requests(self) -> RequestTimeline:
        return RequestTimeline.concat([case.requests.take(case.requests.timed) for case in self.cases])

    @cached_property
    def stay(self) -> Mask:
        moved = self.isolated * self.cases[-1].requests.timed.sum()
        return np.asarray(np.arange(len(self.requests)) < len(self.requests) - moved)

    def run(self, perturbation: Perturbation) -> Latencies:
        results = []
        decoded = handed_over(self.cases, self.pool, perturbation) if self.pool else None
        for number, case in enumerate(self.cases):
            requests, engine = case.requests, perturbation.applied_to(case)
            if decoded:
                requests, engine = decoded[number], as_decoder(requests, engine)
            times = rerun(requests, engine, perturbation.seed + number)
            results.append([each[case.requests.timed] for each in times])
        return Latencies(*map(np.concatenate, zip(*results, strict=True)))


def scenario(recorded: Sequence[ReplayCase], replicas: int, changes: Changes) -> Scenario:
    """`replicas` is how many the run had; the cases may be of fewer."""
    cases = on_one_clock([_changed(each, changes) for each in recorded])
    busiest = max(cases, key=lambda case: len(case.requests))
    drained = [_named(recorded, name) for name in changes.get("drain", ())]
    rate, wanted = changes.get("rate_scale", 1.0), changes.get("replicas", replicas - len(set(drained)))
    peers = peers_of(cases)
    others = [case for case in cases if case.model != peers[0].model]
    # Of the replicas at hand, so many remain. If the others' traffic is missing, the rate stands in for them.
    size = wanted - len(others) if len(cases) == replicas else len(peers) - len(set(drained))
    if size < 1:
        raise InputError("No replica would be left to serve the requests; drain fewer, or set more replicas.")
    rate *= replicas * (size + len(others)) / (wanted * len(cases))
    loop, pool = recorded_loop(cases), changed_pool(cases[0], changes)
    if pool and "concurrency" in changes:
        raise InputError(
            "A closed loop cannot be replayed on prefill and decode pools; set rate_scale instead."
        )
    cases = [on_pools(case, pool) for case in cases]
    if "concurrency" in changes:
        loop = (loop or Loop(0))._replace(clients=changes["concurrency"])
    # Without its prefill pool, the router that chose among those chooses among all.
    routing = changes.get("routing", cases[0].pool.routing if cases[0].pool and not pool else None)
    moves = bool(drained or routing or size != len(peers))
    if rate != 1:
        cases = _at_rate(cases, rate)
    moved = []
    if over := changes.get("isolate_prompts_over"):
        everyone, _ = in_order(cases)
        engine = replace(busiest.engine, slowdown=NO_SLOWDOWN)
        everyone = replace(everyone, split=everyone.split & False, hold=everyone.hold * ~everyone.split)
        moved = [replace(busiest, requests=everyone.take(everyone.prompt > over), engine=engine)]
        cases = [replace(case, requests=case.requests.take(case.requests.prompt <= over)) for case in cases]
    if moves and any(len(case.requests) for case in peers_of(cases)):
        others = [case for case in cases if case.model != peers[0].model]
        cases = rerouted(peers_of(cases), routing, drained, size) + others
    cases += moved
    if loop and not pool and (len(cases) > 1 or rate != 1 or "concurrency" in changes):
        stated = len(recorded) / replicas if "concurrency" in changes else 1  # it is the whole fleet's number
        cases = in_loop(cases, loop._replace(clients=loop.clients * rate * stated))
    resized = (replace(case, requests=_resized(case.requests, changes)) for case in cases)
    if pool and len(recorded) < replicas:  # the pool serves the decoders that are not replayed too
        pool = replace(pool, replicas=max(round(pool.replicas * size / wanted), 1))
    return Scenario(tuple(resized), bool(moved), pool)


def peers_of(cases: Sequence[ReplayCase]) -> list[ReplayCase]:
    """The first case, with those that serve the same model. Routing and counts of replicas apply to them."""
    return [case for case in cases if case.model == cases[0].model]


def on_one_clock(cases: Sequence[ReplayCase]) -> list[ReplayCase]:
    origin_ns = min(each.requests.clock.origin_ns for each in cases)

    def shifted(case: ReplayCase) -> ReplayCase:
        shift, slowdown = (case.requests.clock.origin_ns - origin_ns) / MS, case.engine.slowdown
        requests = replace(case.requests.later_by(shift), clock=Clock(origin_ns, MS))
        engine = replace(case.engine, slowdown=slowdown._replace(since=slowdown.since + shift))
        return replace(case, requests=requests, engine=engine)

    return list(map(shifted, cases))


def _named(cases: Sequence[ReplayCase], name: str) -> str:
    """A replica's whole name, from that or from its last part, such as a pod's name."""
    names = [case.replica for case in peers_of(cases)]
    found = [name] if name in names else [each for each in names if each.rpartition("/")[2] == name]
    if len(found) != 1:
        raise InputError(f"{name!r} cannot be drained; choose from {', '.join(sorted(names)[:20])}.")
    return found[0]


def _changed(case: ReplayCase, changes: Changes) -> ReplayCase:
    since, factor = case.engine.slowdown
    kept = np.where(np.isinf(factor), changes.get("stalls", True), changes.get("slow_steps", True))
    slowdown = SlowdownProfile(since, np.where(kept, factor, 1.0))
    return replace(case, engine=replace(changed_engine(case.engine, changes), slowdown=slowdown))


def _at_rate(cases: list[ReplayCase], rate: float) -> list[ReplayCase]:
    """Faster traffic is repeated to last as long as before, or a growing queue would have no time to show."""
    arrival = np.concatenate([case.requests.arrival for case in cases])
    start, period = arrival.min(), np.ptp(arrival) * (1 + 1 / max(len(arrival) - 1, 1)) / rate
    repeats = int(np.clip(np.round(rate), 1, max(MOST_REQUESTS // len(arrival), 1)))

    def faster(requests: RequestTimeline) -> RequestTimeline:
        shift = (requests.arrival - start) * (1 / rate - 1)
        requests = replace(requests, early=requests.early / rate)
        return RequestTimeline.concat([requests.later_by(shift + k * period) for k in range(repeats)])

    def moved(engine: Engine) -> Engine:
        """Slow steps meet the same requests at every rate. A stall keeps its time and its length."""
        since, factor = engine.slowdown
        stalls = Intervals(since[:-1][np.isinf(factor[:-1])], since[1:][np.isinf(factor[:-1])])
        edges = np.r_[start, since[(since > start) & (since < start + period * rate)]]
        times = (edges - start) / rate + start + period * np.arange(repeats)[:, None]
        factors = np.tile(engine.slowdown.with_stalls(Intervals()).at(edges), repeats)
        slow = SlowdownProfile(np.r_[-np.inf, times.ravel(), np.inf], np.r_[1.0, factors, 1.0])
        return replace(engine, slowdown=slow.with_stalls(stalls))

    return [replace(case, requests=faster(case.requests), engine=moved(case.engine)) for case in cases]


def _resized(requests: RequestTimeline, changes: Changes) -> RequestTimeline:
    scale = changes.get("prompt_scale", 1.0)
    prompt = np.clip(np.round(requests.prompt * scale), 1, changes.get("max_prompt_tokens", np.inf))
    cached: Floats = (requests.reusable if "kv_cache_tokens" in changes else requests.cached) * scale
    if "prefix_hit_rate" in changes:
        cached = prompt * changes["prefix_hit_rate"]
    cached, over = np.minimum(np.floor(cached), prompt - 1), changes.get("queue_prompts_over")
    return replace(
        requests.with_output(np.minimum(requests.output, changes.get("max_output_tokens", np.inf))),
        prompt=prompt,
        hold=requests.hold * np.where(requests.split, prompt / requests.prompt, 1),
        cached=cached,
        shared=cached
        if "prefix_hit_rate" in changes
        else np.minimum(np.floor(requests.shared * scale), cached),
        offline=requests.prompt > over if over else requests.offline,
    )
