"""Time between the API server and the engine core, either way, and the backlog that a pause there leaves."""

from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.arrays import MS, Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.ledger.explanation import COSTS_NOTHING, Advice, Explanation, TailFacts
from taillens_diagnosis.ledger.remainder import NOISE_STEPS, Remainder


class Frontend(Explanation):
    cause, name, order = Cause.FRONTEND, "front end", 20
    remedies = (Advice("Check tokenising, the API server's CPU and the network.", COSTS_NOTHING),)

    def detect(self) -> bool:
        held, fitted = self.model.held, self.replays.current
        # Where the engine stood still too, the backlog is the stall's, whose replay comes next.
        stalled = self.model.stalls.covered(*held.gaps) > (held.gaps.end - held.gaps.start) / 2
        self._unknown = ~held.in_frontend & ~stalled
        if len(held.gaps.start):
            even = replace(fitted, timeline=fitted.timeline.later_by(-held.earlier_by))
            self._even = self.replays.with_fault_removed(even)
            self._delayed = self.replays.in_backlog(held.gaps, self._even)
        return True

    def claim(self, time: Remainder) -> Floats:
        on_the_way_in, on_the_way_out = time.entry - time.requests.arrival, time.requests.end - time.finish
        # An arrival waits for the running step, which prompts that have no span may have made long.
        unseen = self.model.abandoned.covered(time.requests.arrival, time.entry) > 0
        time.residual = time.residual + time.has_prefill * on_the_way_in * unseen
        lost = time.has_prefill * on_the_way_in * ~unseen + time.has_decode * on_the_way_out
        held = self.model.held
        if not len(held.gaps.start):
            return lost
        gap = held.gaps.holding(time.requests.finish)
        backlog = time.saved_by(self._even) * self._delayed[time.rows]
        time.leave_unexplained(backlog * self._unknown[gap])
        return lost + time.take(backlog * held.in_frontend[gap])

    @property
    def undecided(self) -> str | None:
        held, timeline, unknown = self.model.held, self.model.fitted.timeline, self._unknown
        if not unknown.any():
            return None
        bunched = (held.earlier_by > 0) & unknown[held.gaps.holding(timeline.arrival)]
        saved = (self.replays.modelled.first - self._even.first)[bunched]
        if not len(saved) or np.median(saved) < NOISE_STEPS * timeline.step:
            return None
        longest = (held.gaps.end - held.gaps.start)[unknown].max() * timeline.clock.unit_ms
        return (
            f"No request arrived for {duration(longest)}, and then about as many as were missing came "
            "together. A client, a gateway or the API server may have paused; a gateway's spans or a "
            "client's file would tell which."
        )

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        if not (pauses := tail.worst.frontend_pauses):
            return "in the front end, outside the engine core"
        longest = duration(max(each.end_ns - each.start_ns for each in pauses) / MS)
        length = f"up to {longest}" if len(pauses) > 1 else longest
        return (
            f"to the front end: the API server stood still for {length}, "
            "and then passed on at once what had come meanwhile"
        )
