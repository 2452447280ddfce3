"""The time that a replica's requests spent beyond the usual, which the causes take in turn."""

from dataclasses import dataclass, replace

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_EFFECT
from taillens_diagnosis.scrapes.history import lower_end, ratio
from taillens_diagnosis.scrapes.load import SMOOTHING_S, Load

_BACKLOG = 3  # times what a pause itself costs: the work that piled up meanwhile slows the steps after it


@dataclass(frozen=True)
class Delay:
    """By one cause, on one replica, in each interval between two scrapes."""

    cause: Cause
    load: Load
    lost_s: Floats  # summed over the requests
    hurt: Floats  # the requests that it delayed noticeably
    metric: Metric  # where it shows most
    evidence: str  # a clause that says what the scrapes showed


class Account:
    """Each cause takes what it explains, and leaves the rest to those after it."""

    def __init__(self, load: Load) -> None:
        self.load, self.delays = load, list[Delay]()
        self.step = np.where(np.isnan(own := load.step_over(0)), load.step, own)
        self.waiting_s = load.waiting_s.copy()
        self._taken_s = np.zeros(len(self.step))  # of the running time
        self.settled = np.zeros(len(self.step), dtype=np.bool_)  # intervals that no later cause may claim

    def slowed_s(self, usual: Floats | float | None = None) -> Floats:
        """The running time that steps of the `usual` length would have saved, and no cause has taken."""
        saved = 1 - (self.load.usual_step if usual is None else usual) / self.step
        return np.maximum(self.load.running_s * np.nan_to_num(saved) - self._taken_s, 0)

    def noticed(self, slowed_s: Floats, waiting_s: Floats) -> Mask:
        """Where that raises a request's whole time by the minimum effect, or doubles its TTFT."""
        load = self.load
        lost, waited, spent, arrived = (
            load.history.around(each, max(SMOOTHING_S, load.lifetime_s))
            for each in (slowed_s + waiting_s, waiting_s, load.spent_s, load.arrived)
        )
        return (lost > (1 - 1 / MIN_EFFECT) * spent) | (ratio(waited, arrived) > load.usual_ttft)

    def take(self, cause: Cause, where: Mask, evidence: str, usual: Floats | float | None = None) -> None:
        """For a cause that lasts: all the delay in these intervals, where it is noticed."""
        self._take_noticed(cause, self.slowed_s(usual) * where, self.waiting_s * where, evidence)

    def take_waiting(self, cause: Cause, where: Mask, evidence: str) -> None:
        self._take_noticed(cause, np.zeros(len(where)), self.waiting_s * where, evidence)

    def take_slower(self, cause: Cause, times: float, evidence: str) -> None:
        """For a replica that is slower throughout."""
        self._take_noticed(cause, self.load.running_s * (1 - 1 / times), self.waiting_s, evidence)

    def take_pauses(self, cause: Cause, pause_s: Floats, pauses: Floats, evidence: str) -> None:
        """Every request in flight loses a pause, however small a part of its interval that is."""
        load, history = self.load, self.load.history
        running = np.maximum(load.running_s / history.seconds, lower_end(load.in_flight))
        others = np.maximum(running - 1, 0)
        arriving = load.rate(load.arrived) * pause_s
        # An arrival waits out half a pause. No gauge shows that until the scheduler has seen it.
        held_s, waited_s = pause_s * others, arriving * np.nan_to_num(ratio(pause_s, pauses)) / 2
        reach_s = max(2 * load.lifetime_s, 2 * history.spacing_s)
        slowed, waiting = self.slowed_s(), self.waiting_s
        most, there = (history.around(e, reach_s) for e in (_BACKLOG * (held_s + waited_s), slowed + waiting))
        slowed, waiting = (
            each * np.minimum(np.nan_to_num(ratio(most, there)), 1) for each in (slowed, waiting)
        )
        lost_s = slowed + waiting + _beyond(held_s, slowed) + _beyond(waited_s, waiting)
        hurt = np.minimum(others * pauses, others + load.arrived) + arriving
        self._add(Delay(cause, load, lost_s, hurt, Metric.TTFT, evidence), slowed, waiting)

    def _take_noticed(self, cause: Cause, slowed: Floats, waiting: Floats, evidence: str) -> None:
        noticed = self.noticed(slowed, waiting) & (slowed + waiting > 0)
        slowed, waiting = slowed * noticed, waiting * noticed
        metric = Metric.TTFT if waiting.sum() > slowed.sum() else Metric.TPOT
        load = self.load  # a log counts no arrivals, so those in flight stand for them
        hurt = noticed * (load.in_flight[1:] if load.history.from_log else (load.arrived + load.admitted) / 2)
        self._add(Delay(cause, load, slowed + waiting, hurt, metric, evidence), slowed, waiting)

    def _add(self, delay: Delay, slowed: Floats, waiting: Floats) -> None:
        self._taken_s += slowed
        self.waiting_s = self.waiting_s - waiting
        delay = replace(delay, lost_s=delay.lost_s * ~self.settled, hurt=delay.hurt * ~self.settled)
        if delay.lost_s.any():
            self.delays.append(delay)


def _beyond(expected: Floats, seen: Floats) -> Floats:
    return expected * max(1 - float(seen.sum() / (expected.sum() or 1)), 0)
