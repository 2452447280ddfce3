"""What a prediction needs of one replica: its traffic and its engine, with times in ms."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa

from taillens_diagnosis.arrays import Floats, Ints, Mask
from taillens_diagnosis.intervals import level
from taillens_diagnosis.metrics import CLASS_ATTRIBUTE, worst_gaps
from taillens_diagnosis.model.jitter import drift, fit_jitter
from taillens_diagnosis.model.learn import Model
from taillens_diagnosis.model.trace import Trace
from taillens_diagnosis.replay.engine import Costs, Pace, Queues, Settings
from taillens_diagnosis.traffic import Traffic

MOST_REQUESTS = 30_000
MOST_REPLAYED = 200_000  # in all the excerpts of a run


@dataclass(frozen=True)
class Engine:
    costs: Costs
    settings: Settings
    queues: Queues
    jitter: float  # the spread of launch times
    usual_batch: tuple[float, float]  # decoding requests, and the tokens of their contexts
    usual_chunk: float  # of the step that the average prompt token is computed in
    stated: frozenset[str]  # the settings that were recorded, not inferred
    fit_error: float
    drift: float  # the spread of its speed over the run


@dataclass(frozen=True)
class Workload:
    """In order of arrival."""

    arrival: Floats
    prompt: Floats
    cached: Floats
    output: Floats
    before: Floats  # in the front end on the way in, beyond the usual
    after: Floats  # and on the way out
    ttft: Floats  # as observed
    e2e: Floats
    worst_gap: Floats
    scored: Mask  # selected and completed; the others are only load
    long: Mask  # in prompt or in output
    offline: Mask
    slo_class: np.ndarray  # text, or None

    def __len__(self) -> int:
        return len(self.arrival)

    def take(self, rows: Mask | Ints | slice) -> "Workload":
        return replace(self, **{each.name: getattr(self, each.name)[rows] for each in fields(self)})


@dataclass(frozen=True)
class Excerpt:
    replica: str
    origin_ns: int  # where its times count from
    workload: Workload
    engine: Engine
    pace: Pace  # its stalls and slow steps
    in_tail: int  # how many of the tail's requests it holds


def excerpt_of(
    model: Model, traffic: Traffic, steps: pa.Table, chosen: Mask, tail: Mask, long: Mask
) -> Excerpt:
    """Of a long trace, the stretch that holds most of the tail."""
    scene, trace = model.scene, model.scene.trace
    ms, held = trace.clock.unit_ms, scene.settings.held
    rows = _densest(tail[trace.row], chosen[trace.row])
    names = traffic.attribute(CLASS_ATTRIBUTE).take(pa.array(trace.row))
    workload = Workload(
        arrival=trace.arrival * ms,
        prompt=trace.prompt,
        cached=scene.load().cached,
        output=trace.output,
        before=scene.lag * ms,
        after=(trace.end - trace.finish) * ms * (not held),
        ttft=(trace.first - trace.arrival) * ms,
        e2e=(trace.end - trace.arrival) * ms,
        worst_gap=worst_gaps(traffic, steps)[trace.row],
        scored=trace.timed & chosen[trace.row],
        long=long[trace.row],
        offline=trace.offline,
        slo_class=names.to_numpy(zero_copy_only=False),
    )
    tokens = workload.prompt - workload.cached
    most = min(scene.settings.max_num_batched_tokens, scene.settings.long_prefill_token_threshold)
    chunk = float(np.average(np.minimum(tokens, most), weights=tokens))
    costs, jitter = fit_jitter(scene)
    costs = Costs(*(float(cost * ms) for cost in costs))
    settings = scene.settings._replace(max_wait=scene.settings.max_wait * ms)
    engine = Engine(
        costs=costs,
        settings=settings,
        queues=model.queues,
        jitter=jitter,
        usual_batch=_usual_batch(trace),
        usual_chunk=chunk,
        stated=model.stated,
        fit_error=model.error,
        drift=drift(scene),
    )
    return Excerpt(
        traffic.table["replica"][0].as_py(),
        trace.clock.origin_ns,
        workload.take(rows),
        engine,
        Pace(scene.pace.since * ms, scene.pace.factor),
        int(tail[trace.row[rows]].sum()),
    )


def _usual_batch(trace: Trace) -> tuple[float, float]:
    moments = trace.first[:: len(trace) // 1000 + 1]
    sizes = (
        level(trace.first, trace.finish, moments, each) for each in (None, trace.prompt + trace.output / 2)
    )
    return float(next(sizes).mean()), float(next(sizes).mean())


def _densest(tail: Mask, chosen: Mask) -> Ints:
    if len(tail) <= MOST_REQUESTS:
        return np.arange(len(tail))
    # A little before the first of them must be replayed too, and so must the selected ones.
    worth = np.cumsum(np.r_[0, tail + chosen / len(tail)])
    held = worth[MOST_REQUESTS:] - worth[:-MOST_REQUESTS]
    best = np.flatnonzero(held >= held.max() - 1e-9)
    return np.arange(MOST_REQUESTS) + int(best[len(best) // 2])
