"""Feeds planned requests to the engine in an open loop, and sums up what its clients saw."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import quantiles

from taillens_probe.engine.core import Engine, RefusedError, Token
from taillens_probe.engine.sequence import Sequence
from taillens_probe.lab.load import Planned


@dataclass
class Answer:
    """What a client would have seen."""

    planned: Planned
    arrival_ns: int
    token_ns: list[int] = field(default_factory=list)
    end_ns: int | None = None
    refusal: str | None = None
    output_tokens: int = 0


@dataclass(frozen=True)
class Run:
    answers: list[Answer]
    core_share: float  # the engine thread's CPU time in steps, divided by their wall time


def drive(
    engine: Engine, planned: list[Planned], seed: int, on_done: Callable[[], object] = lambda: None
) -> Run:
    """A request arrives at its planned time however busy the engine is, so a backlog counts against it."""
    prompts = {request.id: request.prompt(seed, engine.runner.vocab_size) for request in planned}
    start_ns = time.time_ns()
    answers = {request.id: Answer(request, start_ns + round(request.at_s * 1e9)) for request in planned}
    coming = deque(answers.values())
    wall_ns = cpu_ns = 0
    try:
        while coming or engine.idle_s() is not None:
            while coming and coming[0].arrival_ns <= time.time_ns():
                answer = coming.popleft()
                if not _submit(engine, answer, prompts.pop(answer.planned.id)):
                    on_done()
            idle_s = engine.idle_s()
            if idle_s != 0:
                next_s = (coming[0].arrival_ns - time.time_ns()) / 1e9 if coming else None
                time.sleep(
                    max(0.0, min((wait for wait in (idle_s, next_s) if wait is not None), default=0.0))
                )
                continue
            before_ns, cpu_before_ns = time.time_ns(), time.thread_time_ns()
            events = engine.step()
            now_ns = time.time_ns()
            wall_ns += now_ns - before_ns
            cpu_ns += time.thread_time_ns() - cpu_before_ns
            for event in events:
                if isinstance(event, Token):
                    answers[event.request_id].token_ns.append(now_ns)
                    answers[event.request_id].output_tokens += 1
                else:
                    answers[event.request_id].end_ns = now_ns
                    on_done()
    finally:
        engine.abort_all()
    return Run(list(answers.values()), min(1.0, cpu_ns / wall_ns) if wall_ns else 1.0)


def _submit(engine: Engine, answer: Answer, prompt: list[int]) -> bool:
    request = answer.planned
    sequence = Sequence(request.id, prompt, request.output_tokens, answer.arrival_ns, request.offline)
    try:
        engine.add(sequence, attributes={"route": request.route})
    except RefusedError as error:
        answer.refusal = str(error)
    return answer.refusal is None


@dataclass(frozen=True)
class RouteStats:
    completed: int
    ttft_ms: list[float]
    e2e_ms: list[float]
    gaps_ms: list[float]


def stats_by_route(answers: list[Answer]) -> dict[str, RouteStats]:
    routes = dict.fromkeys(answer.planned.route for answer in answers if answer.end_ns)
    return {route: _stats([a for a in answers if a.planned.route == route]) for route in routes}


def output_tokens_per_s(answers: list[Answer]) -> float:
    """From the first arrival to the last finish."""
    ends = [answer.end_ns for answer in answers if answer.end_ns]
    return sum(answer.output_tokens for answer in answers) / (max(ends) - answers[0].arrival_ns) * 1e9


def percentile(values: list[float], level: int) -> float:
    return quantiles(values, n=100, method="inclusive")[level - 1] if len(values) > 1 else values[0]


def _stats(answers: list[Answer]) -> RouteStats:
    done = [(answer, answer.end_ns) for answer in answers if answer.end_ns]
    return RouteStats(
        completed=len(done),
        ttft_ms=[(answer.token_ns[0] - answer.arrival_ns) / 1e6 for answer, _ in done if answer.token_ns],
        e2e_ms=[(end_ns - answer.arrival_ns) / 1e6 for answer, end_ns in done],
        gaps_ms=[
            (later - earlier) / 1e6 for answer, _ in done for earlier, later in pairwise(answer.token_ns)
        ],
    )
