"""Joins the shards' episodes into incidents: intervals with one cause, on some replicas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from taillens_diagnosis.core.arrays import MS
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Incident
from taillens_diagnosis.core.words import between, count, duration, on_replicas
from taillens_diagnosis.findings.culprits import culprit_groups
from taillens_diagnosis.findings.episodes import Episode, episodes
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.table.ledger import Ledger

MOST_INCIDENTS = 100
# Traffic reaches all replicas at once. These causes are one engine's, and shared only if they keep time.
_OF_ONE_ENGINE = (Cause.STALL, Cause.SLOW_STEPS, Cause.IMBALANCE)
_SAME_TIME = 0.5  # of the longer of two
_MOST_CULPRITS = 3
_MOST_TRACED = 20  # incidents, the worst, whose culprits are looked up; each takes a query
_NAMED_CULPRIT = 0.6  # of the delay, and this much more than of the requests


@dataclass
class _Joined:
    """Its edges are those of the episodes that stand alone, so that chance ones cannot chain."""

    start_ns: int
    end_ns: int
    parts: list[Episode] = field(default_factory=list)
    replicas: Counter[str] = field(default_factory=Counter)  # with the ms lost on each

    def takes(self, replica: str, episode: Episode) -> bool:
        overlap = min(self.end_ns, episode.end_ns) - max(self.start_ns, episode.start_ns)
        if episode.cause not in _OF_ONE_ENGINE or replica in self.replicas:
            return overlap >= -episode.slack_ns
        longer = max(self.end_ns - self.start_ns, episode.end_ns - episode.start_ns)
        return overlap >= _SAME_TIME * longer

    def add(self, replica: str, episode: Episode) -> None:
        self.parts.append(episode)
        self.replicas[replica] += round(episode.lost_ms)
        if episode.is_incident:
            self.start_ns, self.end_ns = (
                min(self.start_ns, episode.start_ns),
                max(self.end_ns, episode.end_ns),
            )


def incidents(ledger: Ledger, shards: Sequence[ShardResult]) -> tuple[Incident, ...]:
    replicas = len({shard.model.replica for shard in shards})
    return incidents_of(list(episodes(ledger, shards)), replicas, ledger=ledger)


def incidents_of(
    episodes: Sequence[tuple[str, Episode]],
    replicas: int,
    estimated: bool = False,
    ledger: Ledger | None = None,
) -> tuple[Incident, ...]:
    """Worst first. Each episode comes with its replica."""
    episodes = sorted(episodes, key=lambda each: (not each[1].is_incident, each[1].start_ns))
    by_cause: dict[Cause, list[_Joined]] = {}
    for replica, episode in episodes:
        known = by_cause.setdefault(episode.cause, [])
        joined = next((each for each in reversed(known) if each.takes(replica, episode)), None)
        if joined is None and episode.is_incident:
            known.append(joined := _Joined(episode.start_ns, episode.end_ns))
        if joined is not None:
            joined.add(replica, episode)
    found = sorted(
        (each for known in by_cause.values() for each in known), key=lambda each: -each.replicas.total()
    )
    return tuple(
        _incident(each, replicas, estimated, ledger if place < _MOST_TRACED else None)
        for place, each in enumerate(found[:MOST_INCIDENTS])
    )


def _incident(joined: _Joined, fleet: int, estimated: bool, ledger: Ledger | None) -> Incident:
    episodes, about = joined.parts, "about " if estimated else ""
    cause, replicas = episodes[0].cause, tuple(name for name, _ in joined.replicas.most_common())
    start, end = min(each.start_ns for each in episodes), max(each.end_ns for each in episodes)
    requests, lost_ms = sum(each.requests for each in episodes), sum(each.lost_ms for each in episodes)
    victims = " OR ".join(f"({each.requests_sql})" for each in episodes)
    culprits = (
        culprit_groups(ledger, f"({victims})")[:_MOST_CULPRITS]
        if ledger and cause is Cause.MIXED_BATCH
        else ()
    )
    name, where = NAMES[cause], f" {on_replicas(replicas, fleet)}" if fleet > 1 else ""
    who = f"{about}{count(requests, 'request')}" if requests else "requests"  # gauges cannot count them
    text = (
        f"{name[0].upper()}{name[1:]}{where}, {between(start, end)} ({duration((end - start) / MS)}): "
        f"{who} lost {about}{duration(lost_ms)} in all."
    )
    if culprits and culprits[0].excess >= _NAMED_CULPRIT:
        worst = culprits[0]
        text += f" Requests with {worst.attribute}={worst.value} caused {worst.share_of_delay:.0%} of it."
    return Incident(start, end, cause, replicas, requests or None, lost_ms, text, culprits)
