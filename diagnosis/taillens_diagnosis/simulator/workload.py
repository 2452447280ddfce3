"""Requests as arrays, with an entry for each. Times are in any one unit; token counts are floats."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class Workload:
    """What an engine is asked to do."""

    entry: Floats  # when each request reaches the engine core
    prompt: Floats
    cached: Floats  # of the prompt
    output: Floats
    decode_steps: Floats  # one for each token after the first, or fewer with speculative decoding
    max_tokens: Floats  # the output that the scheduler must allow for
    shared: Floats  # of the cached tokens, those that other requests hold too, such as a system prompt
    hold: Floats  # how long after its entry it cannot be admitted, as while its grammar compiles
    bucket: Ints  # a static batch holds requests of one bucket
    priority: Ints  # the lowest is admitted first
    session: Ints  # the conversation that it is a turn of, counted from 1; 0 if unknown

    @staticmethod
    def of(entry: Floats, prompt: Floats, cached: Floats, output: Floats) -> "Workload":
        """One-shot requests that decode a token a step, in order of arrival."""
        zeros = np.zeros(len(entry), dtype=np.int64)
        return Workload(
            entry, prompt, cached, output, output - 1, output, cached, 0 * entry, zeros, zeros, zeros
        )

    def __len__(self) -> int:
        return len(self.entry)

    @property
    def computed(self) -> Floats:
        return self.prompt - self.cached

    def with_columns(self, **columns: np.ndarray) -> Self:
        return replace(self, **columns)

    def with_output(self, output: Floats) -> Self:
        """At the same number of tokens a step."""
        steps = np.ceil((output - 1) * (self.decode_steps / np.maximum(self.output - 1, 1)) - 1e-9)
        return replace(
            self, output=output, decode_steps=steps, max_tokens=self.max_tokens + output - self.output
        )

    def take(self, rows: Mask | Ints | slice) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in self._arrays()})

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        joined = {
            name: np.concatenate([getattr(each, name) for each in parts]) for name in parts[0]._arrays()
        }
        return replace(parts[0], **joined)

    def _arrays(self) -> list[str]:
        return [each.name for each in fields(self) if isinstance(getattr(self, each.name), np.ndarray)]


class Times(NamedTuple):
    """What became of each request."""

    queued: Floats  # the scheduler looks at arrivals only between steps
    admitted: Floats
    first: Floats
    finish: Floats
    worst_gap: Floats  # under continuous batching, NaN unless the replay was told which launches block
    entry: Floats  # in a closed loop this is a result too


def last_turns(session: Ints) -> Ints:
    """For requests in order of arrival, the one before each in its session, or -1."""
    order = np.argsort(session, kind="stable")
    same = (np.diff(session[order]) == 0) & (session[order][1:] > 0)
    last = np.full(len(session), -1)
    last[order[1:][same]] = order[:-1][same]
    return last
