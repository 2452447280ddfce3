"""The knee of a load curve, the levels that are predicted around a measured one, and the limit that binds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.core.thresholds import MATERIAL, SAME
from taillens_diagnosis.ledger.causes import EXPLANATIONS, OWN_WORK
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.capacity import STEADY, CapacitySearch
from taillens_diagnosis.whatif.changes import texts
from taillens_diagnosis.whatif.results import Level

_REACH = 8  # times the measured load; beyond it, limits that the run never met would decide
_SCALES = [_REACH / 2 ** (step / 2) for step in range(19)]
_SHOWN_AROUND = 2.01  # times the loads of interest, on either side
_SHARED = 2  # times the latency at the lightest load, from which other requests cost more than its own work
_TOLD_APART = (*OWN_WORK, Cause.BATCHING, Cause.OVERLOAD, Cause.SLOT_LIMIT, Cause.KV_PRESSURE)
_LIMITS = [
    *((Cause.SLOT_LIMIT, advice) for advice in EXPLANATIONS[Cause.SLOT_LIMIT].remedies),
    (Cause.KV_PRESSURE, EXPLANATIONS[Cause.KV_PRESSURE].remedies[0]),
]


def knee_of(levels: Sequence[Level]) -> Level | None:
    """The level with the most throughput for its latency, which is Kleinrock's power."""
    known = [each for each in levels if each.in_flight]
    by_tokens = all(each.output_tokens_per_s for each in known)

    def power(level: Level) -> float:
        # Counting tokens keeps a level that drew short answers from seeming better.
        throughput = level.output_tokens_per_s if by_tokens else level.requests_per_s
        return (throughput or 0) ** 2 / (level.in_flight or 1)

    return None if are_repeats(known) else max(known, key=power)


def are_repeats(levels: Sequence[Level]) -> bool:
    """Of one load. Random arrivals give each run of an open loop a slightly different rate."""
    rates = [each.offered_per_s for each in levels if each.offered_per_s and not each.concurrency]
    if rates and len(rates) == len(levels):
        return max(rates) <= SAME * min(rates)
    return len({each.load for each in levels}) <= 1


class Ladder:
    """A baseline at loads that are a factor of √2 apart."""

    def __init__(self, baseline: Baseline, slo: Slo | None) -> None:
        self._baseline, self._search, self._slo = baseline, CapacitySearch(baseline, slo), slo
        self._levels = self._curve({})
        self._raised = [
            (cause, advice.setting, baseline.profile.allowed(changes, baseline.engine.settings))
            for cause, advice in _LIMITS
            for changes in advice.propose(baseline)
        ]

    def around(self, measured: Sequence[Level]) -> list[Level]:
        """The measured levels, among predicted ones that show the knee and the edge of the SLO."""
        levels, knee = dict(self._levels), knee_of(list(self._levels.values()))
        marks = [1.0, *(scale for scale, level in levels.items() if level is knee)]
        if most := self._slo and self._highest_load:
            marks += self._search.distinct([most])
            levels[marks[-1]] = self._search.level({}, marks[-1])
        elif self._slo:
            marks.append(min(levels))
        first, found = measured[0], list[Level]()
        if not self._baseline.is_whole:
            measured = [replace(levels[1], measured=True, cause=first.cause, finding=first.finding)]
        for scale, level in sorted(levels.items()):
            if scale == 1:
                found += measured
            elif min(marks) / _SHOWN_AROUND < scale < max(marks) * _SHOWN_AROUND:
                # Any other fault is replayed too, and may outweigh these.
                cause = self._cause(level, scale) if first.cause in _TOLD_APART else None
                found.append(replace(level, cause=cause))
        return found

    def doubts(self) -> Iterator[str]:
        if not self._baseline.is_whole:
            yield f"The levels are of the {len(self._baseline.requests):,} requests around the slowest time."
        if (error := self._search.replay_error()) > MATERIAL:
            yield f"With nothing changed, the replay misses a P99 by {error:.0%}, so predictions are rough."
        if self._slo:
            engines = self._baseline.alternatives
            loads = [CapacitySearch(each, self._slo).highest_load({}, _REACH) for each in engines]
            if min(loads) * SAME < max(loads):
                low, high = (
                    self._search.level({}, max(each, _SCALES[-1])).load for each in (min(loads), max(loads))
                )
                yield f"Other costs fit this run as well, and give from {low} to {high}. Measure more levels."
            most = self._search.highest_load(STEADY, _REACH)
            if most > SAME * self._highest_load:
                yield (
                    "The predicted levels have this run's stalls or slow steps. Without them the SLO would "
                    f"hold up to {self._search.level(STEADY, most).load}, so diagnose the run first."
                )

    def moved_knee(self) -> tuple[str, Level] | None:
        """The flag that moves the knee furthest up, and where to."""
        best, knee = None, knee_of(list(self._levels.values()))
        for _, setting, changes in self._raised:
            moved = knee_of(list(self._curve(changes).values()))
            if knee and moved and (moved.requests_per_s or 0) > SAME * (knee.requests_per_s or 0):
                named = " ".join(f"{name}={value}" for name, value in texts(changes).items())
                flags = self._baseline.profile.flags_for(texts(changes), None, setting)
                best, knee = (flags or named, moved), moved
        return best

    @cached_property
    def _highest_load(self) -> float:
        return self._search.highest_load({}, _REACH)

    def _curve(self, changes: Changes) -> dict[float, Level]:
        return {scale: self._search.level(changes, scale) for scale in self._search.distinct(_SCALES)}

    def _cause(self, level: Level, scale: float) -> Cause:
        mean, alone = level.mean_ms, self._levels[min(self._levels)].mean_ms
        for cause, _, changes in self._raised:
            if self._search.level(changes, scale).mean_ms["e2e_ms"] * SAME < mean["e2e_ms"]:
                return cause
        if level.cause or mean["e2e_ms"] > _SHARED * alone["e2e_ms"]:
            waits = 2 * (mean["ttft_ms"] - alone["ttft_ms"]) > mean["e2e_ms"] - alone["e2e_ms"]
            return level.cause or (Cause.OVERLOAD if waits else Cause.BATCHING)
        return Cause.LONG_INPUT if 2 * alone["ttft_ms"] > alone["e2e_ms"] else Cause.LONG_OUTPUT
