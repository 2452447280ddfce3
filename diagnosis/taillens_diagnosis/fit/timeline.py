"""One replica's requests, placed on one timeline."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import MAX_TOKENS_KEYS, SESSION_KEYS, Boundary
from taillens_diagnosis.core.arrays import MS, Floats, Ints, Mask, floats, known, lower_quantile, mask
from taillens_diagnosis.core.slo import CLASS_ATTRIBUTE, Metric
from taillens_diagnosis.core.thresholds import FASTEST, QUICK, UNDISTURBED
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.closed_loop import pacing_of
from taillens_diagnosis.simulator.clients import OPEN_LOOP, Clients
from taillens_diagnosis.simulator.engine import Queues
from taillens_diagnosis.simulator.workload import Workload

SLACK_STEPS = 2  # a shorter wait may be only for the running step, and the one launched behind it
ONE_STEP = 1.5  # in usual steps, with its jitter
LOOKBACK = 12  # earlier requests that each is compared with
MIN_FOR_COSTS = 5  # requests: fewer cannot tell an engine's costs, or its limits, apart
ROUNDS = 3  # in which an estimate is corrected by replaying with it
NEIGHBOURS = 25  # requests in a row, which give a rate, a hit rate or a speed to within a fifth
MIN_OUTPUT_TOKENS = 4  # with no more than these, a request's TPOT is mostly noise
_MAX_OVER_FASTEST = 2  # times the fastest, which alone escape an overload: the most that is usual
# One span with absurd counts would bend the whole model, so it is left out of it.
_ABSURD = 50  # times the usual speed, or the next longest prompts: no real request differs so much
_LONGEST_CONTEXT = 20_000_000  # more than any model takes
_MOMENTS = ("arrival", "entry", "queued", "admitted", "first", "finish", "end")
_DURATIONS = ("worst_gap", "think", "early", "hold")
_ORDER = [(name, "ascending") for name in ("arrival_ns", "e2e_ns", "trace_id", "span_id")]


@dataclass(frozen=True)
class Clock:
    """Times count from the first arrival, in median latencies.

    No threshold in the model is then tied to one engine's speed, and a shifted or scaled trace
    gives the very same numbers.
    """

    origin_ns: int
    unit_ns: float

    def moments(self, epoch_ns: pa.ChunkedArray) -> Floats:
        return floats(pc.subtract(epoch_ns, self.origin_ns)) / self.unit_ns

    def epoch_ns(self, moment: float) -> int:
        return self.origin_ns + round(moment * self.unit_ns)

    @property
    def unit_ms(self) -> float:
        return self.unit_ns / 1e6


@dataclass(frozen=True)
class RequestTimeline(Workload):
    """A workload with what was observed of it, in order of arrival.

    Spans give lengths but no positions, so the phases are placed from the first token:

        arrival .. entry .. queued .. admitted .. first .. finish .. end
    """

    clock: Clock
    at_client: bool  # the times are a client's, so `entry`, `queued` and `admitted` are inferred
    row: Ints  # in the traffic that this was made from
    arrival: Floats
    queued: Floats
    admitted: Floats
    first: Floats
    finish: Floats
    end: Floats
    timed: Mask  # completed, with a first token; the others are load, but their times are not fitted
    slo_class: np.ndarray  # text, or None
    offline: Mask
    own: Mask  # arrived in the interval that this timeline is of; the others overlap it
    clients: Floats  # these four are its `Pacing`
    think: Floats
    early: Floats
    opening: Mask
    # These are filled in later, where they are needed.
    stated_priority: Ints  # as far as the engine honours it
    reusable: Floats  # its cached tokens, had nothing been evicted
    batch: Ints  # the static batch that it ran in
    split: Mask  # prefilled by a pool of other replicas
    long: Mask  # in prompt or in output
    worst_gap: Floats

    def entering_after(self, lag: Floats | float) -> Self:
        """With this much time in the front end, beyond the usual."""
        return replace(self, entry=self.arrival + lag + self.frontend_overhead)

    def later_by(self, shift: Floats | float) -> Self:
        return self.with_columns(**{name: getattr(self, name) + shift for name in _MOMENTS})

    def in_ms(self) -> Self:
        scaled = {name: getattr(self, name) * self.clock.unit_ms for name in (*_MOMENTS, *_DURATIONS)}
        return replace(self.with_columns(**scaled), clock=Clock(self.clock.origin_ns, MS))

    def sorted_into(self, queues: Queues) -> Self:
        priority = self.stated_priority + (self.offline & queues.separate) * (
            self.stated_priority.max(initial=0) + 1
        )
        return replace(self, bucket=queues.bucket(self.prompt), priority=priority)

    @property
    def loop(self) -> Clients:
        """Its clients, on the engine's side of the front end."""
        if np.isinf(self.clients).all():
            return OPEN_LOOP
        think = np.median(self.end - self.finish) + self.think + self.entry - self.arrival
        return Clients(self.clients, think, self.entry - self.early)

    @cached_property
    def frontend_overhead(self) -> float:
        """The time before the queue, when nothing is in the way."""
        return lower_quantile((self.entry if self.at_client else self.queued) - self.arrival, FASTEST)

    @cached_property
    def step(self) -> float:
        """The usual time of a decode step."""
        decoding = self.timed & (self.output > 1) & (self.finish > self.first)
        if not decoding.any():  # a short prefill stands in for one
            return max(lower_quantile(self.first - self.admitted, QUICK), 1e-3)
        per_step = (self.finish - self.first)[decoding] / self.decode_steps[decoding]
        return uncontended(per_step, per_step[self.output[decoding] > MIN_OUTPUT_TOKENS])


def uncontended(times: Floats, reliable: Floats) -> float:
    """The usual one of `times` when little is in the way, bounded by the fastest `reliable` ones."""
    fastest = lower_quantile(reliable, FASTEST) if len(reliable) else np.inf
    return min(lower_quantile(times, UNDISTURBED), _MAX_OVER_FASTEST * fastest)


def _in_order(traffic: Traffic) -> Ints:
    """By arrival. Ids settle ties, so that the order of the records does not matter."""
    row = np.argsort(traffic.arrival, kind="stable")
    if (np.diff(traffic.arrival[row]) > 0).all():
        return row
    keys = traffic.table.select([name for name, _ in _ORDER])
    return np.asarray(pc.sort_indices(keys, _ORDER), dtype=np.int64)


def _impossible(traffic: Traffic) -> Mask:
    tpot, prompt = traffic.metric_ms(Metric.TPOT), traffic.prompt_tokens
    if not len(known(tpot)) or not len(known(prompt)):
        return np.zeros(len(traffic), dtype=np.bool_)
    too_quick = (tpot * _ABSURD < np.median(known(tpot))) & (traffic.output_tokens > _ABSURD)
    usual_prompt, usual_ttft = np.quantile(known(prompt), 0.99, method="lower"), np.nanmedian(traffic.ttft)
    too_long = (prompt > _ABSURD * usual_prompt) & (traffic.ttft < 2 * usual_ttft)
    return np.asarray(too_quick | too_long | (prompt > _LONGEST_CONTEXT))


def place(traffic: Traffic, queues: Queues) -> RequestTimeline | None:
    """The requests that reached the engine and say when and how long they were; None if none do."""
    reached = ~np.isnan(traffic.arrival + traffic.e2e + traffic.prompt_tokens)
    reached &= ~_impossible(traffic)
    answered = ~np.isnan(traffic.ttft + traffic.output_tokens)
    usable = reached & (answered | ~np.isnan(traffic.queue + traffic.output_tokens)) & (traffic.e2e > 0)
    if not (usable & answered & traffic.completed).any():
        return None
    row = _in_order(traffic)
    row = row[usable[row]]
    e2e = traffic.e2e[row]
    ttft = np.fmin(traffic.ttft[row], e2e)
    queue = np.minimum(np.nan_to_num(traffic.queue[row]), ttft)
    prefill = np.fmin(traffic.prefill[row], ttft - queue)
    decode = np.nan_to_num(traffic.decode[row])
    arrival_ns = traffic.table["arrival_ns"].take(row)
    clock = Clock(arrival_ns[0].as_py(), lower_quantile(known(e2e), 0.5))
    arrival = floats(pc.subtract(arrival_ns, clock.origin_ns))
    prompt = np.maximum(traffic.prompt_tokens[row], 1)
    slo_class = traffic.attribute(CLASS_ATTRIBUTE).take(row)
    offsets = {"arrival": 0, "queued": ttft - prefill - queue, "admitted": ttft - prefill, "first": ttft}
    offsets |= {"entry": 0, "finish": ttft + decode, "end": e2e}
    zeros, output = np.zeros(len(row), dtype=np.int64), np.maximum(traffic.output_tokens[row], 1)
    cached = np.clip(np.nan_to_num(floats(traffic.table["cached_tokens"])[row]), 0, prompt - 1)
    sessions = traffic.first_attribute(SESSION_KEYS).take(row).combine_chunks().dictionary_encode().indices
    pacing = pacing_of(traffic)
    timeline = RequestTimeline(
        clock=clock,
        at_client=bool(traffic.where("boundary", Boundary.CLIENT).all()),
        clients=pacing.clients[row],
        opening=pacing.opening[row] > 0,
        think=pacing.think[row] / clock.unit_ns,
        early=pacing.early[row] / clock.unit_ns,
        row=row,
        **{name: (arrival + offset) / clock.unit_ns for name, offset in offsets.items()},
        prompt=prompt,
        cached=cached,
        shared=cached,
        reusable=cached,
        output=output,
        decode_steps=output - 1,
        max_tokens=np.fmax(traffic.number(MAX_TOKENS_KEYS)[row], output),
        hold=0 * output,
        bucket=zeros,
        priority=zeros,
        stated_priority=zeros,
        session=sessions.fill_null(-1).to_numpy().astype(np.int64) + 1,
        own=np.ones(len(zeros), dtype=np.bool_),
        timed=(answered & traffic.completed)[row],
        slo_class=slo_class.to_numpy(zero_copy_only=False),
        offline=mask(pc.equal(slo_class, "offline")),
        batch=zeros,
        split=zeros > 0,
        long=zeros > 0,
        worst_gap=np.full(len(row), np.nan),
    )
    return timeline.entering_after(0.0).sorted_into(queues)
