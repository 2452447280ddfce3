"""Attainment under an SLO at any arrival rate, and the highest rate at which it holds."""

from collections.abc import Iterator

import numpy as np

from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.changes import texts
from taillens_diagnosis.whatif.perturbations import perturbations
from taillens_diagnosis.whatif.results import Point, Trial
from taillens_diagnosis.whatif.stats import KEYS, Runs, corrected, corrected_share
from taillens_diagnosis.whatif.warnings import keeps_growing

_SLOWEST = 1 / 64  # times the recorded rate, where the search gives up
_FASTEST = 64.0
_BISECTIONS = 5
_MOST_REPLICAS = 64  # times those recorded
_CURVE_POINTS = 9
_MAX_TRUSTED_SCALE = 2  # times the recorded rate


def far_capacity(baseline: Baseline, trial: Trial) -> Iterator[str]:
    if (times := trial.capacity_per_s / baseline.offered_per_s) > _MAX_TRUSTED_SCALE:
        yield (
            f"The capacity is {times:,.1f} times the recorded rate, where the trace cannot show what a batch "
            "or the front end costs. Load-test before you rely on it."
        )


class CapacitySearch:
    """Replays a baseline under changes, and bisects on the arrival rate or the number of replicas."""

    def __init__(self, baseline: Baseline, slo: Slo) -> None:
        self._baseline, self._slo = baseline, slo
        # Many requests average the noise out by themselves.
        self._perturbations = perturbations(3 if len(baseline.requests) < 5000 else 1, 0)
        observed, as_is = Runs(baseline.requests, [baseline.observed]), self._runs({})
        self._attained = float(np.median(as_is.attainment(slo))), float(observed.attainment(slo)[0])
        self._p99 = {key: (as_is.percentile(key, 99), observed.percentile(key, 99)) for key in KEYS}

    def trial(self, changes: Changes) -> Trial:
        runs = self._runs(changes)
        capacity = self._highest_rate(changes) * self._baseline.offered_per_s
        return Trial(texts(changes), self._attainment(runs), capacity, self._p99_ms(runs))

    def replicas_needed(self, changes: Changes) -> int | None:
        """The fewest that hold the target at the recorded rate."""
        low, high = 0, self._baseline.replicas
        while not self.holds({**changes, "replicas": high}):
            low, high = high, 2 * high
            if high > _MOST_REPLICAS * self._baseline.replicas:
                return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.holds({**changes, "replicas": middle}) else (middle, high)
        return high

    def curve(self, changes: Changes, *trials: Trial) -> tuple[Point, ...]:
        """From a light load to past the capacity of all these trials."""
        offered = self._baseline.offered_per_s
        highest = 1.3 * max(offered, *(trial.capacity_per_s for trial in trials))
        points = []
        for per_s in np.linspace(0, highest, _CURVE_POINTS + 1)[1:].tolist():
            runs = self._runs({**changes, "rate_scale": per_s / offered})
            served = len(runs.requests) / float(np.median(runs.seconds())) * self._baseline.fleet(changes)
            met = self._attainment(runs)
            points.append(Point(per_s, served, served * met, met, self._p99_ms(runs)))
        return tuple(points)

    def _highest_rate(self, changes: Changes) -> float:
        def holds(scale: float) -> bool:
            return self.holds({**changes, "rate_scale": scale})

        rising = holds(1.0)
        edge, factor = 1.0, 2.0 if rising else 0.5
        while holds(edge * factor) == rising:
            edge *= factor
            if not _SLOWEST < edge < _FASTEST:
                return edge if rising else 0.0
        low, high = sorted((edge, edge * factor))
        for _ in range(_BISECTIONS):
            middle = float(np.sqrt(low * high))
            low, high = (middle, high) if holds(middle) else (low, middle)
        return low

    def holds(self, changes: Changes) -> bool:
        """A queue that keeps growing would break any bound in the end, however loose."""
        runs = self._runs(changes)
        busier = changes.get("rate_scale", 1) > 1 or changes.get("replicas", np.inf) < self._baseline.replicas
        return self._attainment(runs) >= self._slo.target and not (busier and keeps_growing(runs))

    def _runs(self, changes: Changes) -> Runs:
        scenario = self._baseline.under(changes)
        return Runs(scenario.requests, [scenario.run(each) for each in self._perturbations])

    def _attainment(self, runs: Runs) -> float:
        return corrected_share(float(np.median(runs.attainment(self._slo))), *self._attained)

    def _p99_ms(self, runs: Runs) -> dict[str, float]:
        found = {
            key: float(corrected(*map(np.array, (runs.percentile(key, 99), *self._p99[key])))) for key in KEYS
        }
        return {key: ms for key, ms in found.items() if not np.isnan(ms)}
