"""What each remedy would gain, and what it would make worse."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from taillens_data.errors import InputError
from taillens_diagnosis.core.arrays import MS, Floats, Mask, known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Effect, Gain
from taillens_diagnosis.core.thresholds import SAME
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.measure.metrics import goodput, meets
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.changes import texts
from taillens_diagnosis.whatif.stats import KEYS, Runs, corrected, corrected_share

_MOST_MAPPED = 200_000  # latencies; evenly spaced ranks stand for more
# Quantiles, ever closer towards the tail. P90 and P99 are among them.
_LEVELS = 1 - np.geomspace(1, 1e-4, 161)
_MIN_RATIO = dict.fromkeys(KEYS, SAME) | {"worst_gap_ms": 2.1}  # one held result doubles a worst gap


Served = tuple[str, int | None, int | None]  # a replica, with its first and last arrival


class _Reach(NamedTuple):
    """The selected requests, by whether a remedy for one cause can help them."""

    affected_ms: Floats  # the slowest first
    other_ms: Floats
    still_missed: int  # of the SLO: the failed requests, and the others' misses


class Gains:
    """`traffic` is all that was selected, of which the baseline may be only the worst part.

    `affected` says where else a cause is at work.
    """

    def __init__(
        self,
        baseline: Baseline,
        options: AnalysisOptions,
        traffic: Traffic,
        affected: Callable[[Cause], Iterable[Served]],
    ) -> None:
        self._baseline, self._options, self._key = baseline, options, f"{options.metric}_ms"
        self._observed_runs, self._as_is_runs = (
            Runs(baseline.requests, [baseline.observed]),
            baseline.quick_runs({}),
        )
        self._observed, self._as_is = map(self._percentiles, (self._observed_runs, self._as_is_runs))
        whole = Ranked.of(traffic.metric_ms(options.metric))
        self._before_ms = whole.percentile(options.percentile) if len(whole) else 0.0
        self._traffic, self._goodput = traffic, goodput(traffic, options.slo, None)
        self._affected, self._reaches = affected, dict[Cause, _Reach]()
        timed = ((case.replica, case.arrival_ns[case.requests.timed]) for case in baseline.cases)
        self._replayed = [(name, int(own[0]), int(own[-1])) for name, own in timed]

    def best(self, options: Iterable[Changes], cause: Cause) -> Gain | None:
        gains = []
        for changes in options:
            with suppress(InputError):  # another replica batches in a way that the change does not apply to
                gains.append(self._of(changes, self._reach(cause)))
        found = list(filter(None, gains))
        # Of gains that are alike, the one that costs the other latencies least.
        alike = (each for each in found if each.after_ms <= SAME * min(gain.after_ms for gain in found))
        return min(alike, key=lambda gain: (_harm(gain), gain.after_ms), default=None)

    def _of(self, changes: Changes, reach: _Reach) -> Gain | None:
        """Of all requests, wherever the change sends them, so that remedies can be ranked."""
        effects, runs = {}, self._baseline.quick_runs(changes)
        for name, after in self._percentiles(runs).items():
            replayed = self._as_is.get(name, np.nan)
            before = self._observed.get(name, replayed)
            if before > 0:
                effects[name] = Effect(
                    *name, before, float(corrected(*map(np.array, (after, replayed, before))))
                )
        if effects.pop(("all", self._key), None) is None or not self._before_ms:
            return None
        by_class = [each for each in effects.values() if each.requests != "all"] or list(effects.values())
        by_class.sort(key=lambda each: -each.after_ms / each.before_ms)
        requests = self._baseline.requests
        shorter = changes.get("prompt_scale", 1) < 1
        return Gain(
            changes=texts(changes),
            requests=len(self._baseline.requests),
            before_ms=self._before_ms,
            after_ms=self._after_ms(runs, reach),
            better=tuple(
                each for each in by_class[::-1] if each.after_ms * _MIN_RATIO[each.metric] < each.before_ms
            ),
            worse=tuple(
                each for each in by_class if each.after_ms > each.before_ms * _MIN_RATIO[each.metric]
            ),
            metric=self._options.metric,
            attainment_before=self._goodput.attainment if self._goodput else None,
            attainment_after=self._attainment(runs, reach),
            answers_cut=float(np.mean(requests.output > changes.get("max_output_tokens", np.inf))),
            prompts_cut=float(shorter or np.mean(requests.prompt > changes.get("max_prompt_tokens", np.inf))),
        )

    def _reach(self, cause: Cause) -> _Reach:
        if cause not in self._reaches:
            traffic = self._traffic
            affected = _during(traffic, [*self._replayed, *self._affected(cause)])
            values = traffic.metric_ms(self._options.metric)
            step = len(values) // _MOST_MAPPED + 1
            sides = (np.sort(known(values[who]))[::-step].copy() for who in (affected, ~affected))
            still_missed = 0
            if self._options.slo:
                met, judged = meets(traffic, self._options.slo)
                still_missed = int(np.count_nonzero(judged & ~met & ~(affected & traffic.completed)))
            self._reaches[cause] = _Reach(next(sides), next(sides), still_missed)
        return self._reaches[cause]

    def _after_ms(self, runs: Runs, reach: _Reach) -> float:
        """The whole selection's percentile. A replay of its worst part only bounds it, so take the middle.

        At best, each affected request gains what one as slow gains in the replay.
        At worst, they will be as slow as the replayed ones, rank for rank. The others stay as they are.
        """
        after, replayed, seen = (
            each.quantiles(self._key, _LEVELS) for each in (runs, self._as_is_runs, self._observed_runs)
        )
        after, before = corrected(after, replayed, seen), reach.affected_ms
        best = np.interp(before, seen, after) * before / np.clip(before, max(seen[0], 1e-9), seen[-1])
        by_rank = np.interp(np.linspace(1, 0, len(before)), _LEVELS, after)
        worst = np.clip(by_rank, best, np.maximum(before, best))
        was, low, high = (
            Ranked(np.r_[each, reach.other_ms]).percentile(self._options.percentile)
            for each in (before, best, worst)
        )
        return float(self._before_ms * np.sqrt(low * high) / was)

    def _attainment(self, runs: Runs, reach: _Reach) -> float | None:
        """Of the affected requests' misses, the same share goes as in the replay."""
        if not (self._goodput and (slo := self._options.slo)):
            return None
        after, replayed, seen = (
            float(np.median(each.attainment(slo))) for each in (runs, self._as_is_runs, self._observed_runs)
        )
        change, before = corrected_share(after, replayed, seen) - seen, self._goodput.attainment
        most = 1 - reach.still_missed / self._goodput.judged
        found = before + (
            change / (1 - seen) * (most - before) if change > 1e-9 else change / (seen or 1) * before
        )
        return round(found, 3)  # a replay cannot tell finer

    def _percentiles(self, runs: Runs) -> dict[tuple[str, str], float]:
        long, groups = runs.requests.long, {"all": runs}
        if long.any() and not long.all():
            groups |= {"short": runs.take(~long), "long": runs.take(long)}
        found = {
            (name, key): each.percentile(key, self._options.percentile)
            for name, each in groups.items()
            for key in KEYS
        }
        return {name: ms for name, ms in found.items() if not np.isnan(ms)}


def _harm(gain: Gain) -> float:
    return max((each.after_ms / each.before_ms for each in gain.worse), default=1.0)


def _during(traffic: Traffic, periods: Iterable[Served]) -> Mask:
    """The requests that arrived on one of these replicas in its period."""
    found = np.zeros(len(traffic), dtype=np.bool_)
    for replica, start_ns, end_ns in periods:
        if (rows := traffic.rows_by_replica.get(replica)) is not None and start_ns and end_ns:
            arrival = traffic.arrival[rows] + traffic.origin_ns
            found[rows[(arrival > start_ns - MS) & (arrival < end_ns + MS)]] = True
    return found
