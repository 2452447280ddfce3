"""Attainment under an SLO at any load, and the highest load at which it holds.

A load is a multiple of the recorded one: of its clients in a closed loop, and otherwise of its arrival rate.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from taillens_diagnosis.core.arrays import known
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.changes import texts
from taillens_diagnosis.whatif.results import Level, Trial
from taillens_diagnosis.whatif.stats import KEYS, Runs, corrected, corrected_share
from taillens_diagnosis.whatif.warnings import keeps_growing

_FURTHEST = 64.0  # times more or less than the recorded load or replicas, where a search gives up
_BISECTIONS = 5  # which leave a capacity within 2%
_CURVE_POINTS = 9  # enough to show the knee, and few enough for a table
MAX_TRUSTED_SCALE = 2  # times the recorded load; further out, a batch's cost is a guess
STEADY: Changes = {"stalls": False, "slow_steps": False}


def far_capacity(baseline: Baseline, trial: Trial) -> Iterator[str]:
    if (times := _scale_of(baseline, trial)) > MAX_TRUSTED_SCALE:
        load = "users" if baseline.clients else "rate"
        yield (
            f"The capacity is {times:,.1f} times the recorded {load}, where the trace cannot show what a "
            "batch or the front end costs. Load-test before you rely on it."
        )


def _scale_of(baseline: Baseline, trial: Trial) -> float:
    if baseline.clients:
        return (trial.max_concurrency or 0) / baseline.clients
    return trial.capacity_per_s / baseline.offered_per_s


class CapacitySearch:
    """Replays a baseline under changes, and bisects on the load or the number of replicas."""

    def __init__(self, baseline: Baseline, slo: Slo | None) -> None:
        self._baseline, self._slo, self._judges = baseline, slo or Slo(), slo is not None
        self._observed, self._as_is = Runs(baseline.requests, [baseline.observed]), baseline.quick_runs({})
        self._attained = [_share(each, self._slo) for each in (self._as_is, self._observed)]

    def trial(self, changes: Changes) -> Trial:
        runs, scale = self._baseline.quick_runs(changes), self.highest_load(changes)
        capacity, clients = scale * self._baseline.offered_per_s, None
        if scale and self._baseline.clients:
            most = self.level(changes, scale)
            capacity, clients = most.requests_per_s or 0, most.concurrency
        return Trial(texts(changes), self._attainment(runs), capacity, self._ms(runs, _p99), clients)

    def replicas_needed(self, changes: Changes) -> int | None:
        """The fewest that hold the target at the recorded load."""
        low, high = 0, self._baseline.replicas
        while not self.holds({**changes, "replicas": high}):
            low, high = high, 2 * high
            if high > _FURTHEST * self._baseline.replicas:
                return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.holds({**changes, "replicas": middle}) else (middle, high)
        return high

    def curve(self, changes: Changes, *trials: Trial) -> tuple[Level, ...]:
        """From a light load to past the capacity of all these trials."""
        highest = 1.3 * max(1, *(_scale_of(self._baseline, trial) for trial in trials))
        scales = np.linspace(0, highest, _CURVE_POINTS + 1)[1:].tolist()
        return tuple(self.level(changes, scale) for scale in self.distinct(scales))

    def distinct(self, scales: Iterable[float]) -> list[float]:
        """In order, and in a closed loop rounded to whole clients."""
        clients = self._baseline.clients
        return sorted({max(round(each * clients), 1) / clients if clients else each for each in scales})

    def level(self, changes: Changes, scale: float) -> Level:
        loaded, clients = self._at(changes, scale), self._baseline.clients
        runs = self._baseline.quick_runs(loaded)
        served = self._corrected(runs, _per_second) * self._baseline.fleet(changes)
        met = self._attainment(runs) if self._judges else None
        return Level(
            measured=False,
            concurrency=clients and round(loaded["rate_scale"] * clients),
            offered_per_s=None if clients else scale * self._baseline.offered_per_s,
            requests=len(runs.requests),
            requests_per_s=served,
            output_tokens_per_s=served * float(runs.requests.output.mean()),
            goodput_per_s=None if met is None else served * met,
            attainment=met,
            meets_slo=self._holds(loaded, runs) if self._judges else None,
            mean_ms=self._ms(runs, _mean),
            p99_ms=self._ms(runs, _p99),
            cause=Cause.OVERLOAD if keeps_growing(runs) else None,
        )

    def replay_error(self) -> float:
        """With nothing changed: the larger of those in P99 TTFT and E2E, as a share of the real one."""
        return max(
            abs(_p99(key, self._as_is) / _p99(key, self._observed) - 1) for key in ("e2e_ms", "ttft_ms")
        )

    def highest_load(self, changes: Changes, most: float = _FURTHEST) -> float:
        """0 if the SLO holds at none."""

        def holds(scale: float) -> bool:
            return self.holds(self._at(changes, scale))

        least = 1 / self._baseline.clients if self._baseline.clients else 1 / _FURTHEST
        rising = holds(1.0)
        edge, factor = 1.0, 2.0 if rising else 0.5
        while holds(edge * factor) == rising:
            edge *= factor
            if not least < edge < most:
                return edge if rising else 0.0
        low, high = sorted((edge, edge * factor))
        for _ in range(_BISECTIONS):
            middle = float(np.sqrt(low * high))
            low, high = (middle, high) if holds(middle) else (low, middle)
        return low

    def holds(self, changes: Changes) -> bool:
        return self._holds(changes, self._baseline.quick_runs(changes))

    def _holds(self, changes: Changes, runs: Runs) -> bool:
        """A queue that keeps growing would break any bound in the end, however loose."""
        busier = changes.get("rate_scale", 1) > 1 or changes.get("replicas", np.inf) < self._baseline.replicas
        return self._attainment(runs) >= self._slo.target and not (busier and keeps_growing(runs))

    def _at(self, changes: Changes, scale: float) -> Changes:
        return {**changes, "rate_scale": self.distinct([scale])[0]}

    def _attainment(self, runs: Runs) -> float:
        return corrected_share(_share(runs, self._slo), *self._attained)

    def _corrected(self, runs: Runs, figure: Callable[[Runs], float]) -> float:
        return float(corrected(*(np.array(figure(each)) for each in (runs, self._as_is, self._observed))))

    def _ms(self, runs: Runs, figure: Callable[[str, Runs], float]) -> dict[str, float]:
        found = {key: self._corrected(runs, partial(figure, key)) for key in KEYS}
        return {key: ms for key, ms in found.items() if not np.isnan(ms)}


def _share(runs: Runs, slo: Slo) -> float:
    return float(np.median(runs.attainment(slo)))


def _per_second(runs: Runs) -> float:
    return len(runs.requests) / float(np.median(runs.seconds()))


def _p99(key: str, runs: Runs) -> float:
    return runs.percentile(key, 99)


def _mean(key: str, runs: Runs) -> float:
    values = known(np.concatenate([each[KEYS.index(key)] for each in runs.latencies]))
    return float(values.mean()) if len(values) else np.nan
