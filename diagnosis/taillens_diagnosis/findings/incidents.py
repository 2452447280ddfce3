"""Finds the incidents in any evidence's losses: intervals with one cause, on some replicas."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import MS, SECOND, Floats, Ints, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.intervals import union
from taillens_diagnosis.core.results import CulpritGroup, Disruption, Incident
from taillens_diagnosis.core.thresholds import MAJORITY, MIN_FOR_MEDIAN, MIN_FOR_PATTERN
from taillens_diagnosis.core.words import between, count, duration, on_replicas, sentence
from taillens_diagnosis.findings.culprits import DOMINANT, MOST_CULPRITS
from taillens_diagnosis.ledger.causes import NAMES

MOST_INCIDENTS = 100
_QUIET_S = 30  # without a hurt request end an episode
_QUIET_LATENCIES = 12  # and so many usual latencies, where requests are slow
_MIN_COST = 10  # usual latencies that the episode must cost in all
_MIN_STALL_COST = 3  # a stall needs less, as it is seen directly
_HICCUP_MS = 200  # of stalls in all: healthy engines pause for less now and then, and no reader notices
# Traffic reaches all replicas at once. These causes are one engine's, and shared only if they keep time.
_OF_ONE_ENGINE = (Cause.STALL, Cause.SLOW_STEPS, Cause.IMBALANCE)
_MOST_TRACED = 20  # incidents, the worst, whose culprits are looked up; each takes a query

FindCulprits = Callable[[Incident], Sequence[CulpritGroup]]


class Loss(NamedTuple):
    """What one cause cost one replica's requests, in each of some intervals."""

    replica: str
    cause: Cause
    start_ns: Ints
    end_ns: Ints
    struck: Mask  # the intervals in which the cause stands out from what ordinary traffic loses to it
    lost_ms: Floats  # summed over the requests
    delayed: Floats | None  # the requests that lost it; None where they are not counted
    hurt: Floats  # those of them that it made slower than the usual tail
    usual_ms: float  # a request's latency without any fault
    pauses: Sequence[Disruption] | None = None  # their exact times, where the evidence has those


class _Episode(NamedTuple):
    """A run of struck intervals."""

    replica: str
    cause: Cause
    start_ns: int
    end_ns: int
    quiet_ns: float  # another that comes within this is its continuation
    requests: int
    lost_ms: float
    is_incident: bool  # otherwise it counts only as a part of a larger one


@dataclass
class _Joined:
    """Only the episodes that are incidents by themselves move its edges, so that small ones cannot chain."""

    start_ns: int
    end_ns: int
    episodes: list[_Episode] = field(default_factory=list)
    lost_ms: Counter[str] = field(default_factory=Counter)  # on each replica

    def takes(self, episode: _Episode) -> bool:
        overlap = min(self.end_ns, episode.end_ns) - max(self.start_ns, episode.start_ns)
        if episode.cause not in _OF_ONE_ENGINE or episode.replica in self.lost_ms:
            return overlap >= -episode.quiet_ns
        longer = max(self.end_ns - self.start_ns, episode.end_ns - episode.start_ns)
        return overlap >= MAJORITY * longer

    def add(self, episode: _Episode) -> None:
        self.episodes.append(episode)
        self.lost_ms[episode.replica] += round(episode.lost_ms)
        if episode.is_incident:
            self.start_ns = min(self.start_ns, episode.start_ns)
            self.end_ns = max(self.end_ns, episode.end_ns)


def is_incident(cause: Cause, hurt: float, latencies_lost: float) -> bool:
    # A few requests with poor draft acceptance can pass for slow steps.
    least_hurt = MIN_FOR_MEDIAN if cause is Cause.SLOW_STEPS else MIN_FOR_PATTERN
    return hurt >= least_hurt and latencies_lost >= (_MIN_STALL_COST if cause is Cause.STALL else _MIN_COST)


def is_hiccup(stalls: Iterable[Disruption]) -> bool:
    """Whether one replica's stalls are too brief to be a fault, even together."""
    return sum(each.end_ns - each.start_ns for each in stalls) < _HICCUP_MS * MS


def incidents(
    losses: Iterable[Loss], replicas: int, estimated: bool, culprits: FindCulprits | None
) -> tuple[Incident, ...]:
    """Worst first."""
    episodes = [each for loss in losses if loss.cause is not Cause.UNEXPLAINED for each in _episodes(loss)]
    by_cause: dict[Cause, list[_Joined]] = {}
    for episode in sorted(episodes, key=lambda each: (not each.is_incident, each.start_ns)):
        known = by_cause.setdefault(episode.cause, [])
        joined = next((each for each in reversed(known) if each.takes(episode)), None)
        if joined is None and episode.is_incident:
            known.append(joined := _Joined(episode.start_ns, episode.end_ns))
        if joined is not None:
            joined.add(episode)
    worst = sorted((each for own in by_cause.values() for each in own), key=lambda e: -e.lost_ms.total())
    found = [_incident(each, replicas, estimated) for each in worst[:MOST_INCIDENTS]]
    return tuple(
        _with_culprits(each, culprits(each)) if culprits and place < _MOST_TRACED else each
        for place, each in enumerate(found)
    )


def _episodes(loss: Loss) -> Iterator[_Episode]:
    if not loss.struck.any():
        return
    origin_ns, quiet = int(loss.start_ns.min()), max(_QUIET_S * SECOND, _QUIET_LATENCIES * loss.usual_ms * MS)
    start, end = ((each - origin_ns).astype(np.float64) for each in (loss.start_ns, loss.end_ns))
    # What is lost just before a run, or after it while the backlog drains, still belongs to it.
    runs, middle = union(start[loss.struck] - quiet / 2, end[loss.struck] + quiet / 2), (start + end) / 2
    run = runs.holding(middle)
    inside = (run >= 0) & (middle <= runs.end[run])
    lost, hurt, delayed = (
        np.bincount(run[inside], each[inside], len(runs.start))
        for each in (loss.lost_ms, loss.hurt, 0 * loss.hurt if loss.delayed is None else loss.delayed)
    )
    for k in np.argsort(-lost, kind="stable")[:MOST_INCIDENTS]:
        start_ns = origin_ns + round(runs.start[k] + quiet / 2)
        end_ns = origin_ns + round(runs.end[k] - quiet / 2)
        alone = is_incident(loss.cause, hurt[k], lost[k] / max(loss.usual_ms, 1e-9))
        since_ns = start_ns - loss.usual_ms * MS
        pauses = [each for each in loss.pauses or () if each.end_ns > since_ns and each.start_ns < end_ns]
        if loss.cause is Cause.STALL and loss.pauses is not None:
            alone &= not is_hiccup(pauses)
        if pauses and loss.cause is Cause.STALL:
            start_ns, end_ns = pauses[0].start_ns, max(end_ns, pauses[-1].end_ns)
        elif pauses:
            start_ns = min(start_ns, pauses[0].start_ns)
        figures = round(delayed[k]), float(lost[k])
        yield _Episode(loss.replica, loss.cause, start_ns, end_ns, quiet, *figures, alone)


def _incident(joined: _Joined, fleet: int, estimated: bool) -> Incident:
    episodes, about = joined.episodes, "about " if estimated else ""
    cause, replicas = episodes[0].cause, tuple(name for name, _ in joined.lost_ms.most_common())
    start, end = min(each.start_ns for each in episodes), max(each.end_ns for each in episodes)
    requests, lost_ms = sum(each.requests for each in episodes), sum(each.lost_ms for each in episodes)
    where = f" {on_replicas(replicas, fleet)}" if fleet > 1 else ""
    who = f"{about}{count(requests, 'request')}" if requests else "requests"  # gauges cannot count them
    text = (
        f"{NAMES[cause]}{where}, {between(start, end)} ({duration((end - start) / MS)}): "
        f"{who} lost {about}{duration(lost_ms)} in all"
    )
    return Incident(start, end, cause, replicas, requests or None, lost_ms, sentence(text))


def _with_culprits(incident: Incident, culprits: Sequence[CulpritGroup]) -> Incident:
    text = incident.text
    if culprits and (worst := culprits[0]).excess >= DOMINANT:
        text += f" Requests with {worst.attribute}={worst.value} caused {worst.share_of_delay:.0%} of it."
    return replace(incident, text=text, culprits=tuple(culprits[:MOST_CULPRITS]))
