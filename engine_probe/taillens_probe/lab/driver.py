"""Feeds planned requests to the engine, open loop."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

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
