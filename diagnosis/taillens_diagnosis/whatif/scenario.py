"""The recorded traffic under a change: which requests go to which engine, and when."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from taillens_diagnosis.arrays import MS, Floats, Mask
from taillens_diagnosis.replay.engine import Costs, Pace
from taillens_diagnosis.replay.run import USUAL_PACE
from taillens_diagnosis.whatif.changes import Changes
from taillens_diagnosis.whatif.engines import changed_engine
from taillens_diagnosis.whatif.excerpt import MOST_REQUESTS, Engine, Excerpt, Workload
from taillens_diagnosis.whatif.rerun import Latencies, rerun


@dataclass(frozen=True)
class Draw:
    """One way that a rerun could fall out."""

    seed: int = 0
    slower: float = 1.0
    steeper: float = 1.0  # the cost of a larger batch, with the usual batch's held the same
    hidden: float = 1.0  # what a prefill hides of a step, with the usual chunk's cost held the same
    dearer: float = 1.0  # a prompt token
    launch: float = 1.0  # of a prefill


@dataclass(frozen=True)
class Lane:
    workload: Workload
    engine: Engine
    pace: Pace
    moved: bool = False  # to the replica for long prompts


@dataclass(frozen=True)
class Scenario:
    """Its arrays hold the scored requests of all lanes."""

    lanes: tuple[Lane, ...]

    @cached_property
    def requests(self) -> Workload:
        return _joined([lane.workload.take(lane.workload.scored) for lane in self.lanes])

    @cached_property
    def stay(self) -> Mask:
        return np.concatenate([np.full(lane.workload.scored.sum(), not lane.moved) for lane in self.lanes])

    def run(self, draw: Draw) -> Latencies:
        results = []
        for number, lane in enumerate(self.lanes):
            engine = replace(lane.engine, costs=_drawn(lane.engine, draw))
            times = rerun(lane.workload, engine, lane.pace, draw.seed + number)
            results.append([each[lane.workload.scored] for each in times])
        return Latencies(*map(np.concatenate, zip(*results, strict=True)))


def scenario(excerpts: Sequence[Excerpt], replicas: int, changes: Changes) -> Scenario:
    """`replicas` is how many the run had; the excerpts may be of fewer."""
    origin_ns = min(each.origin_ns for each in excerpts)
    lanes = []
    for each in excerpts:
        shift = (each.origin_ns - origin_ns) / MS
        workload = replace(each.workload, arrival=each.workload.arrival + shift)
        pace = _kept(Pace(each.pace.since + shift, each.pace.factor), changes)
        lanes.append(Lane(workload, changed_engine(each.engine, changes), pace))
    engine = max(lanes, key=lambda lane: len(lane.workload)).engine

    rate, wanted = changes.get("rate_scale", 1.0), changes.get("replicas", replicas)
    if len({each.replica for each in excerpts}) < replicas:
        rate, wanted = rate * replicas / wanted, replicas  # the others' traffic is not at hand to share out
    if rate != 1:
        lanes = _at_rate(lanes, rate)
    moved = []
    if over := changes.get("isolate_prompts_over"):
        long = _in_order([lane.workload.take(lane.workload.prompt > over) for lane in lanes])
        moved = [Lane(long, engine, USUAL_PACE, moved=True)]
        lanes = [replace(lane, workload=lane.workload.take(lane.workload.prompt <= over)) for lane in lanes]
    if wanted != replicas:
        everyone = _in_order([lane.workload for lane in lanes])
        paces = [*(lane.pace for lane in lanes), *[USUAL_PACE] * wanted]
        lanes = [Lane(everyone.take(slice(k, None, wanted)), engine, paces[k]) for k in range(wanted)]
    return Scenario(tuple(replace(lane, workload=_resized(lane.workload, changes)) for lane in lanes + moved))


def _kept(pace: Pace, changes: Changes) -> Pace:
    stalled = np.isinf(pace.factor)
    kept = np.where(stalled, changes.get("stalls", True), changes.get("slow_steps", True))
    return Pace(pace.since, np.where(kept, pace.factor, 1.0))


def _at_rate(lanes: list[Lane], rate: float) -> list[Lane]:
    """Faster traffic is repeated to last as long as before, or a growing queue would have no time to show."""
    start = min(lane.workload.arrival[0] for lane in lanes)
    count = sum(len(lane.workload) for lane in lanes)
    period = (max(lane.workload.arrival[-1] for lane in lanes) - start) * (1 + 1 / max(count - 1, 1)) / rate
    repeats = int(np.clip(np.round(rate), 1, max(MOST_REQUESTS // count, 1)))

    def sped(workload: Workload) -> Workload:
        arrival = start + (workload.arrival - start) / rate
        return _joined([replace(workload, arrival=arrival + k * period) for k in range(repeats)])

    return [replace(lane, workload=sped(lane.workload)) for lane in lanes]


def _resized(workload: Workload, changes: Changes) -> Workload:
    scale = changes.get("prompt_scale", 1.0)
    prompt = np.clip(np.round(workload.prompt * scale), 1, changes.get("max_prompt_tokens", np.inf))
    cached: Floats = workload.cached * scale
    if "prefix_hit_rate" in changes:
        cached = prompt * changes["prefix_hit_rate"]
    over = changes.get("queue_prompts_over")
    return replace(
        workload,
        prompt=prompt,
        cached=np.minimum(np.floor(cached), prompt - 1),
        output=np.minimum(workload.output, changes.get("max_output_tokens", np.inf)),
        offline=workload.prompt > over if over else workload.offline,
    )


def _drawn(engine: Engine, draw: Draw) -> Costs:
    costs = engine.costs
    if draw.steeper != 1:
        sequences, context = engine.usual_batch
        usual = sequences * costs.sequence + context * costs.context_token
        costs = costs._replace(
            step=max(costs.step + usual * (1 - draw.steeper), 0.0),
            sequence=costs.sequence * draw.steeper,
            context_token=costs.context_token * draw.steeper,
        )
    hidden = min(costs.hidden * draw.hidden, costs.step)
    chunk = max(engine.usual_chunk, 2 * costs.hidden / max(costs.prefill_token, 1e-9), 1)
    costs = costs._replace(
        hidden=hidden,
        prefill_token=max(costs.prefill_token + (hidden - costs.hidden) / chunk, 0) * draw.dearer,
    )
    launches = {name: getattr(costs, name) * draw.launch for name in ("prefill_launch", "eager_launch")}
    return costs._replace(**launches).scaled(draw.slower)


def _joined(workloads: Sequence[Workload]) -> Workload:
    names = [each.name for each in fields(Workload)]
    return Workload(*(np.concatenate([getattr(each, name) for each in workloads]) for name in names))


def _in_order(workloads: Sequence[Workload]) -> Workload:
    joined = _joined(workloads)
    return joined.take(np.argsort(joined.arrival, kind="stable"))
