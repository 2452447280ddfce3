"""Finds the turns of a conversation that ran on another replica than the turn before them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from taillens_data.tables import SESSION_KEYS
from taillens_diagnosis.core.arrays import Ints, hashed, mask
from taillens_diagnosis.core.traffic import Traffic

_NONE = np.empty(0, dtype=np.int64)


class Turns(NamedTuple):
    """An entry for each completed request that names its session."""

    session: Ints  # a hash, which is the same on every machine
    arrival_ns: Ints
    end_ns: Ints
    prompt: Ints
    output: Ints

    @classmethod
    def of(cls, traffic: Traffic) -> "Turns":
        sessions = traffic.first_attribute(SESSION_KEYS)
        complete = ~np.isnan(traffic.arrival + traffic.e2e + traffic.prompt_tokens + traffic.output_tokens)
        usable = traffic.completed & complete & mask(sessions.is_valid())
        arrival_ns, e2e_ns, prompt, output = (
            traffic.table[name].filter(usable).to_numpy()
            for name in ("arrival_ns", "e2e_ns", "prompt_tokens", "output_tokens")
        )
        hashes = hashed(sessions.filter(usable))
        return cls(hashes.view(np.int64), arrival_ns, arrival_ns + e2e_ns, prompt, output)

    @classmethod
    def concat(cls, parts: list["Turns"]) -> "Turns":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class MovedTurns(NamedTuple):
    """In order of arrival."""

    arrival_ns: Ints = _NONE
    repeated: Ints = _NONE  # the tokens that the last turn left in another replica's cache

    def between(self, start_ns: int | None, end_ns: int | None) -> "MovedTurns":
        rows = (self.arrival_ns >= (start_ns or -np.inf)) & (self.arrival_ns <= (end_ns or np.inf))
        return MovedTurns(self.arrival_ns[rows], self.repeated[rows])


def moved_turns(by_replica: Mapping[str, Turns]) -> dict[str, MovedTurns]:
    turns = Turns.concat(list(by_replica.values()))
    replica = np.repeat(np.arange(len(by_replica)), [len(each.session) for each in by_replica.values()])
    order = np.lexsort((turns.arrival_ns, turns.session))
    last, turn = order[:-1], order[1:]
    moved = (turns.session[last] == turns.session[turn]) & (replica[last] != replica[turn])
    last, turn = last[moved], turn[moved]
    # Only a prompt that is longer than the last can repeat it.
    follows = (turns.end_ns[last] <= turns.arrival_ns[turn]) & (turns.prompt[turn] > turns.prompt[last])
    answered = turns.prompt[last] + turns.output[last]
    repeated = np.where(turns.prompt[turn] > answered, answered - 1, turns.prompt[last])
    found = {}
    for place, name in enumerate(by_replica):
        if len(own := np.flatnonzero(follows & (replica[turn] == place))):
            own = own[np.argsort(turns.arrival_ns[turn[own]], kind="stable")]
            found[name] = MovedTurns(turns.arrival_ns[turn[own]], repeated[own])
    return found
