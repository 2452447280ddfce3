"""The days, and the misses of the SLO, that scrapes give."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from taillens_data.tables import Outcome, Signal
from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Day
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.findings.losses import Columns, Misses
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.load import Load
from taillens_diagnosis.scrapes.selection import Scrapes

_TOKENS = {
    "prompt_tokens": (Signal.PROMPT_TOKENS,),
    "cached_tokens": (Signal.CACHED_TOKENS, Signal.PREFIX_HITS),
    "output_tokens": (Signal.OUTPUT_TOKENS,),
}


def days(scrapes: Scrapes, slo: Slo | None, columns: Columns) -> Iterator[Day]:
    for start_ns in (columns.start_ns + at * columns.width_ns for at in range(columns.number)):
        until_ns = min(start_ns + columns.width_ns - 1, scrapes.until_ns)
        day = scrapes.between(max(start_ns, scrapes.since_ns), until_ns)
        if not day or not (requests := round(day.total(lambda load: load.finished))):
            continue
        means: dict[str, Any] = {f"{each}_mean_ms": figures.mean_ms(day, each) for each in Metric}
        means["tpot_mean_ms"] = means["tpot_mean_ms"] or figures.mean_ms(day, "itl")
        means |= {name: (n := day.gained(*signals)) and n / requests for name, signals in _TOKENS.items()}
        bounds = {
            f"{each}_p99_ms": figures.bounds_ms(histogram, 99)
            for each in Metric
            if (histogram := day.histogram(Signal(f"{each}_bucket")))
        }
        if met := slo and figures.attainment(day, slo):
            bounds["attainment"], means["attainment"] = met, met.low if met.low == met.high else None
        seconds = day.total(lambda load: load.history.seconds * load.history.unbroken)
        yield Day(start_ns, requests, seconds, bounds=bounds, **means)


def misses(scrapes: Scrapes, slo: Slo | None) -> Misses:
    """Of the bound that most requests surely missed. A miss goes to the cause that cost most at its time."""
    counts, limits = figures.counts(scrapes), slo.limits_ms if slo else {}
    found = Counter[str]({Outcome.FAILED: counts.failed or 0})

    def over(load: Load, metric: Metric) -> Floats:
        if not (histogram := load.history.histograms.get(Signal(f"{metric}_bucket"))):
            return np.zeros(len(load.arrived))
        beyond = histogram.lower_edges >= round(limits[metric] / 1000, 9)
        return np.asarray(histogram.counts[:, beyond].sum(axis=1) * scrapes.chosen(load))

    metric = max(limits, key=lambda each: sum(over(load, each).sum() for load in scrapes.loads))
    for load in scrapes.loads:
        missed, delays = over(load, metric), [each for each in scrapes.faults if each.load is load]
        reach_s = 3 * max(load.lifetime_s, load.history.spacing_s)  # a miss is counted after its delay
        lost_s = [np.zeros(len(missed)), *(load.history.around(each.lost_s, reach_s) for each in delays)]
        worst = np.argmax(lost_s, axis=0)
        # Some would have missed without any fault, as they do at other times.
        served = load.finished * scrapes.chosen(load)
        usual = missed[worst == 0].sum() / max(served[worst == 0].sum(), 1)
        found[Cause.UNEXPLAINED] += round(missed.sum())
        for place, delay in enumerate(delays, start=1):
            added = max(round((missed - usual * served)[worst == place].sum()), 0)
            found.update({delay.cause: added, Cause.UNEXPLAINED: -added})
    return Misses((counts.completed or 0) + (counts.failed or 0), found)
