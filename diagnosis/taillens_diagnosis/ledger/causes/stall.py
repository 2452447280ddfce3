"""Time in which the engine had work and none progressed. `fit.stalls` finds it."""

from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.arrays import MS, Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.ledger.explanation import COSTS_NOTHING, Advice, Explanation, TailFacts
from taillens_diagnosis.ledger.remainder import Remainder


class Stall(Explanation):
    cause, name, order = Cause.STALL, "engine stall", 30
    remedies = (
        Advice(
            "Look in the engine's log for pauses, compilation or a hang.",
            COSTS_NOTHING,
            propose=lambda _: [{"stalls": False}],
        ),
    )

    def detect(self) -> bool:
        if not len(self.model.stalls.start):
            return False
        fitted = self.replays.current
        only_slow = fitted.slowdown.with_stalls(self.replays.peers.held)
        self._without = self.replays.with_fault_removed(replace(fitted, slowdown=only_slow))
        self._delayed = self.replays.in_backlog(self.model.stalls, self._without)
        return True

    def claim(self, time: Remainder) -> Floats:
        stood_still = self.model.stalls.covered(time.since, time.until)
        modelled = time.take(np.maximum(stood_still, time.saved_by(self._without) * self._delayed[time.rows]))
        # The replay may get a request through just before a stall that the real one sat out.
        return modelled + time.take_residual(np.maximum(stood_still - modelled, 0))

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        text = "while the engine stood still"
        lengths = [(each.end_ns - each.start_ns) / MS for model in tail.replicas for each in model.stalls]
        if not lengths:
            return text
        longest = f"{'the longest' if len(lengths) > 1 else 'of'} {duration(max(lengths))}"
        return f"{text} ({count(len(lengths), 'stall')}, {longest})"
