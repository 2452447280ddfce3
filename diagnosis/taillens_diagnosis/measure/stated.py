"""What a load tester's summary shows of an SLO."""

import math

from taillens_data.summaries import LoadSummary
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.slo import Slo


def stated_attainment(summary: LoadSummary, slo: Slo) -> tuple[Bounds, bool | None]:
    """With whether it meets the target, or None where the bounds do not decide.

    The share within a limit lies between the percentiles on either side of it.
    """
    if slo.class_limits_ms or (summary.failed and summary.completed is None):
        return Bounds(0, 1), None
    most_missed, fewer_than = 0.0, math.inf
    for metric, limit in slo.limits_ms.items():
        stated = summary.latencies_ms.get(metric, {})
        ranks = {float(name[1:]) / 100: ms for name, ms in stated.items() if name.startswith("p")}
        by_mean = stated.get("mean", math.inf) / limit  # Markov's inequality
        most_missed += min(1, by_mean, *(1 - rank for rank, ms in ranks.items() if ms <= limit))
        fewer_than = min([fewer_than, *(rank for rank, ms in ranks.items() if ms > limit)])
    done = 1 - summary.failed / (summary.failed + (summary.completed or 0)) if summary.failed else 1
    low, high = round(max(1 - most_missed, 0) * done, 9), min(fewer_than, 1) * done
    missed = done < slo.target or fewer_than * done <= slo.target
    return Bounds(min(low, high), high), False if missed else low >= slo.target or None
