"""A plain simulator of an inference engine: every step is taken, in a loop over request objects.

The product's replay is checked against it, so it must share no code with the product. Times are in ms.

With overlap, step k+1 is scheduled when step k starts on the GPU, which is when the result of k-1 is seen:

    GPU        | k-1 |  k  | k+1 |
    scheduler        ^ sees k-1, frees those that it finished, schedules k+1
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tests.diagnosis.plain.costs import Step
from tests.diagnosis.plain.inputs import Engine, Request, Slowdown
from tests.diagnosis.plain.policies import POLICIES, Batch, Scheduler
from tests.diagnosis.plain.sequence import Result, Sequence


class LoggedStep(NamedTuple):
    """When its result was seen, what that held, and the scheduler's state after it."""

    time: float
    gaps: list[float]  # since each member's last token
    tokens: int
    preemptions: int
    running: int
    waiting: int
    kv_tokens: int


@dataclass(frozen=True)
class Run:
    results: list[Result]  # in the order that the requests were given
    steps: int
    peak_running: int
    peak_kv_tokens: int  # held by running requests
    log: tuple[LoggedStep, ...] = ()


def simulate(engine: Engine, requests: Iterable[Request], logged: bool = False) -> Run:
    sequences = _sequences(engine, list(requests))
    arrivals = deque(sorted(sequences, key=lambda each: each.request.arrival))
    changes = deque(engine.changes)
    scheduler = POLICIES[engine.settings.policy](engine.settings)
    in_flight = deque()  # of (end, outputs)
    now = -math.inf
    steps = peak_running = peak_kv = logged_preemptions = 0
    log = []
    while arrivals or in_flight or scheduler.running or scheduler.waiting:
        while changes and changes[0][0] <= now:
            scheduler.configure(changes.popleft()[1])
        while arrivals and arrivals[0].request.arrival <= now:
            arrivals[0].queued = now
            scheduler.add(arrivals.popleft())

        preemptions = scheduler.preemptions
        if batch := scheduler.schedule(now):
            scheduler.cache.evict_overflow()
            step, outputs = _launch(batch, scheduler.settings.drafts, steps)
            start = in_flight[-1][0] if in_flight else now
            in_flight.append((_end(start, engine.step_time(step), engine.slowdowns), outputs))
            steps += 1
            peak_running = max(peak_running, len(scheduler.running))
            peak_kv = max(peak_kv, scheduler.cache.used)
            if scheduler.settings.overlap and len(in_flight) == 1:
                continue

        if in_flight:
            now, outputs = in_flight.popleft()
            outputs = [each for each in outputs if not each[0].finished]
            _deliver(outputs, scheduler, now)
            if logged:
                gaps = [now - each.tokens_at[-1] for each, _ in outputs if each.tokens_at]
                for each, _ in outputs:
                    each.tokens_at.append(now)
                counts = sum(tokens for _, tokens in outputs), scheduler.preemptions - logged_preemptions
                state = len(scheduler.running), len(scheduler.waiting), scheduler.cache.used
                log.append(LoggedStep(now, gaps, *counts, *state))
                logged_preemptions = scheduler.preemptions
        elif scheduler.preemptions == preemptions:
            scheduler.on_idle()
            now = _next_event(now, arrivals, changes, scheduler.waiting)
    return Run([each.result() for each in sequences], steps, peak_running, peak_kv, tuple(log))


def _sequences(engine, requests):
    final = engine.changes[-1][1] if engine.changes else engine.settings
    sequences, last_turn = {}, {}
    for request in sorted(requests, key=lambda each: each.arrival):
        if request.id in sequences:
            raise ValueError(f"Two requests have the id {request.id}.")
        if request.output > (request.max_tokens or request.output):
            raise ValueError(f"Request {request.id} has more output than its max_tokens.")
        if request.prompt + request.output + final.drafts > final.kv_tokens:
            raise ValueError(f"Request {request.id} does not fit in the KV cache alone.")
        sequences[request.id] = Sequence(request, last_turn.get(request.session), engine.seed)
        if request.session:
            last_turn[request.session] = sequences[request.id]
    return [sequences[request.id] for request in requests]


def _launch(batch: Batch, drafts: int, number: int) -> tuple[Step, list[tuple[Sequence, int]]]:
    """The step's work, and the output tokens that it will give."""
    context, chunks, outputs = 0, [], []
    for sequence, tokens in batch.items():
        if sequence.decoding:
            context += sequence.computed + 1
            produced = sequence.decode_yield(tokens - 1) if drafts else 1
            sequence.computed += produced
        else:
            chunks.append((tokens, sequence.computed))
            sequence.computed += tokens
            if sequence.computed < sequence.tokens:
                continue
            sequence.decoding, produced = True, 1
        sequence.generated += produced
        sequence.in_flight += 1
        outputs.append((sequence, produced))
    return Step(len(batch) - len(chunks), context, tuple(chunks), drafts, number), outputs


def _deliver(outputs: list[tuple[Sequence, int]], scheduler: Scheduler, now: float) -> None:
    for sequence, produced in outputs:
        if not sequence.seen:
            sequence.first = now
        sequence.in_flight -= 1
        sequence.seen += produced
        if sequence.seen >= sequence.request.output:
            sequence.finished, sequence.finish = True, now
            scheduler.finish(sequence)


def _end(start: float, work: float, slowdowns: tuple[Slowdown, ...]) -> float:
    """When a step ends. Only the part of it that lies within a slowdown is slower."""
    now = start
    for slowdown in slowdowns:
        if slowdown.end <= now:
            continue
        if now + work <= slowdown.start:
            break
        work -= max(0, slowdown.start - now)
        now = max(now, slowdown.start)
        possible = (slowdown.end - now) / slowdown.factor
        if work <= possible:
            return now + work * slowdown.factor
        work -= possible
        now = slowdown.end
    return now + work


def _next_event(now, arrivals, changes, waiting):
    times = [each.queued + each.request.grammar_wait for each in waiting]
    times += [arrivals[0].request.arrival] if arrivals else []
    times += [changes[0][0]] if changes else []
    if not (later := [time for time in times if time > now]):
        raise ValueError(f"Request {waiting[0].request.id} can never be admitted under these settings.")
    return min(later)
