"""Time by which the same work took longer than it usually does (`fit.slow_steps`), or on its peers."""

from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.ledger.explanation import COSTS_NOTHING, Advice, Explanation, TailFacts
from taillens_diagnosis.ledger.remainder import Remainder
from taillens_diagnosis.simulator.engine import SlowdownProfile

_MEASURABLE_UP_TO = 2.6  # slower steps than this tend to overload the engine, which blurs their factor
_UNEVEN = "Its steps vary more than its load explains. Check whether other work shares the server's machine."
_OR_MISSES = "With speculation, a client cannot tell slower steps from more cache misses. Scrape /metrics."


class SlowSteps(Explanation):
    cause, name, order = Cause.SLOW_STEPS, "slow steps", 40
    remedies = (
        Advice(
            "Drain the slow replica: send its requests to the others.",
            "The others get more load until it is back.",
            propose=lambda run: [{"drain": (name,)}] if (name := run.slowest_replica) else [],
            needs_values=True,
            reroutes=True,
        ),
        Advice(
            "Find what slows the engine: another process on its hardware, throttling, a leak, or a deploy.",
            COSTS_NOTHING,
            propose=lambda _: [{"slow_steps": False}],
        ),
    )

    def detect(self) -> bool:
        if not len(self.model.slow.start):
            return False
        since, factor = self.replays.current.slowdown
        loaded = np.where(
            self.model.abandoned.covered(since, since + self.model.fitted.timeline.step) > 0, factor, 1.0
        )
        usual = SlowdownProfile(since, loaded).with_stalls(self.replays.peers.held)
        self._without = self.replays.with_fault_removed(replace(self.replays.current, slowdown=usual))
        return True

    def claim(self, time: Remainder) -> Floats:
        if self.undecided:
            time.leave_unexplained(time.saved_by(self._without))
        return time.take(time.saved_by(self._without))

    @property
    def undecided(self) -> str | None:
        fitted = self.model.fitted
        if fitted.timeline.at_client and fitted.settings.draft_tokens:
            return _OR_MISSES
        return _UNEVEN if self.model.is_rough_at_client else None

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        if slower := tail.worst.slower_than_peers:
            return f"to steps that took {slower:.1f} times as long as the same work on other replicas"
        longest = max(tail.worst.slow_steps, key=lambda each: each.end_ns - each.start_ns, default=None)
        if longest is None or not longest.slower:
            return "to steps that took longer than usual"
        times = f"about {longest.slower:.1f}" if longest.slower < _MEASURABLE_UP_TO else "several"
        return f"to steps that took {times} times as long as usual"
