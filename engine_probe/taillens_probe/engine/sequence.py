"""A request inside the engine, and a step's worth of work on several."""

import time
from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    id: str
    tokens: list[int]  # the prompt, then the output
    max_tokens: int
    arrival_ns: int = field(default_factory=time.time_ns)
    offline: bool = False
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    seed: int = 0

    prompt_length: int = field(init=False)
    prefill_length: int = field(init=False, default=0)  # its length when last admitted
    computed: int = field(init=False, default=0)  # tokens whose keys and values are in the cache
    blocks: list[int] = field(init=False, default_factory=list)
    block_hashes: list[bytes] = field(init=False, default_factory=list)
    finish_reason: str | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = len(self.tokens)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def longest(self) -> int:
        return self.prompt_length + self.max_tokens

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.longest:
            self.finish_reason = "length"


@dataclass(frozen=True)
class Chunk:
    """The next `count` tokens of a sequence, from `start`."""

    sequence: Sequence
    start: int
    count: int

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)

    @property
    def prefill_tokens(self) -> int:
        return self.count if self.start < self.sequence.prefill_length else 0


@dataclass
class Batch:
    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    held: list[Sequence] = field(default_factory=list)  # finished, but their static batch is not
    padding: int = 0  # rows that are computed and thrown away

    def add(self, sequence: Sequence, count: int) -> None:
        self.chunks.append(Chunk(sequence, sequence.computed, count))
