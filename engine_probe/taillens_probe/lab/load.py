"""A planned request, and the random streams that plan them."""

import math
import random
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Planned:
    id: str
    at_s: float
    prompt_tokens: int
    output_tokens: int
    route: str = "chat"
    offline: bool = False
    # The prompt begins with these (name, length) pieces; one name is always the same tokens.
    shared: tuple[tuple[str, int], ...] = ()
    attributes: tuple[tuple[str, str], ...] = ()  # such as its tenant and session

    def scaled(self, factor: float) -> Self:
        """With every length multiplied. A length above 0 stays at least 1."""

        def scale(length: int) -> int:
            return max(1, round(length * factor))

        return replace(
            self,
            prompt_tokens=scale(self.prompt_tokens),
            output_tokens=scale(self.output_tokens),
            shared=tuple((name, scale(length)) for name, length in self.shared if length),
        )

    def prompt(self, seed: int, vocab_size: int) -> list[int]:
        pieces = [*self.shared, (self.id, self.prompt_tokens - sum(length for _, length in self.shared))]
        tokens = []
        for name, length in pieces:
            tokens += random.Random(f"{seed}/{name}").choices(range(vocab_size), k=max(0, length))
        return tokens[: self.prompt_tokens]


@dataclass(frozen=True)
class Lengths:
    """Log-normal around `median`, drawn again until inside `low` to `high`."""

    median: int
    low: int
    high: int
    sigma: float = 0.5

    def draw(self, rng: random.Random) -> int:
        while True:
            length = round(rng.lognormvariate(math.log(self.median), self.sigma))
            if self.low <= length <= self.high:
                return length


@dataclass(frozen=True)
class Stream:
    """Each has its own generator, so scenarios that share a stream have the very same requests."""

    route: str
    rate: float
    prompt: Lengths
    output: Lengths
    offline: bool = False
    shared_prefix: int = 0
    fresh_tokens: int = 0  # put in front of the shared prefix, as a timestamp would be
    paced: bool = False  # one arrival at a random time in each period, so that a short run gets some

    def plan(self, seed: int, duration_s: float) -> list[Planned]:
        rng = random.Random(f"{seed}/{self.route}")
        planned: list[Planned] = []
        at_s = 0.0
        while True:
            number = len(planned)
            at_s = (number + rng.random()) / self.rate if self.paced else at_s + rng.expovariate(self.rate)
            if at_s >= duration_s:
                return planned
            name = f"{self.route}-{number}"
            shared = ((f"{name}/fresh", self.fresh_tokens), (self.route, self.shared_prefix))
            prompt_tokens = self.fresh_tokens + self.shared_prefix + self.prompt.draw(rng)
            planned.append(
                Planned(name, at_s, prompt_tokens, self.output.draw(rng), self.route, self.offline, shared)
            )
