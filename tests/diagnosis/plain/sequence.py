"""A request while the plain simulator serves it, and what is reported of it."""

import math
import random
from dataclasses import dataclass

from tests.diagnosis.plain.inputs import Request


@dataclass(frozen=True)
class Result:
    request: Request
    queued: float  # when the scheduler first saw it, which is between steps
    admitted: float  # when it was first scheduled; with overlap, a step before the GPU starts on it
    first: float
    finish: float
    cached: int  # at its first admission
    preemptions: int
    tokens_at: tuple[float, ...] = ()  # when each of its chunks came, in a logged run


class Sequence:
    def __init__(self, request: Request, previous_turn: "Sequence | None", seed: int):
        self.request = request
        self.previous_turn = previous_turn
        self.max_tokens = request.max_tokens or request.output
        self.rng = random.Random(f"{seed} {request.id}") if request.acceptance else None
        self.decoding = False
        self.computed = 0  # tokens with KV, once the steps in flight are done
        self.allocated = 0  # tokens that it has KV memory for, shared ones included
        self.generated = 0  # output tokens, once the steps in flight are done
        self.seen = 0  # output tokens that the scheduler has seen
        self.in_flight = 0  # launched steps that will give it output
        self.queued = self.admitted = self.first = self.finish = math.nan
        self.cached = self.preemptions = 0
        self.finished = False
        self.tokens_at = []

    @property
    def tokens(self) -> int:
        return self.request.prompt + self.generated

    def decode_yield(self, drafts: int) -> int:
        if self.request.tokens_per_step:
            return min(self.request.tokens_per_step, 1 + drafts)
        tokens = 1
        while self.rng and tokens <= drafts and self.rng.random() < self.request.acceptance:
            tokens += 1
        return tokens

    def result(self) -> Result:
        times = self.queued, self.admitted, self.first, self.finish
        return Result(self.request, *times, self.cached, self.preemptions, tuple(self.tokens_at))
