"""What a fair sample of spans shows by itself: a replica that is slower, or hotter, than its peers."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import MS, floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import HOT, MIN_FOR_MEDIAN, SIGMAS, SLOW, UNDISTURBED
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.measure.peer_groups import peer_groups
from taillens_diagnosis.scrapes.load import quantile

_ALIKE = 1.5  # times the peers' prompts or prefills: beyond it, the replica may just have other work


class Outlier(NamedTuple):
    replica: str
    cause: Cause
    evidence: str
    times: float  # its usual TPOT over its peers'


class _Figures(NamedTuple):
    per_s: float
    quick_tpot: float  # of the requests that met the fewest prefills, which show the speed of a step
    tpot: float
    prompt: float
    prefill: float


def outliers(traffic: Traffic, examples: Traffic | None) -> list[Outlier]:
    """The worst first. Where half of a larger group stands out, its GPUs may simply differ."""
    found = []
    for group in peer_groups(traffic, examples):
        figures = {
            name: _figures(traffic.take(rows))
            for name, rows in group.rows.items()
            if len(rows) >= MIN_FOR_MEDIAN
        }
        by_cause = defaultdict[Cause, list[Outlier]](list)
        for name, own in figures.items() if len(figures) > 1 else ():
            peers = _Figures(
                *np.median([each for other, each in figures.items() if other != name], axis=0).tolist()
            )
            even = np.mean([each.per_s for each in figures.values()])
            if odd := _judged(name, len(group.rows[name]), own, peers, float(even)):
                by_cause[odd.cause].append(odd)
        found += [
            odd for own in by_cause.values() if len(own) == 1 or 2 * len(own) < len(figures) for odd in own
        ]
    return sorted(found, key=lambda each: -each.times)


def _figures(own: Traffic) -> _Figures:
    tpot, prefill = own.metric_ms(Metric.TPOT), floats(own.table["prefill_ns"]) / MS
    prefill = np.where(np.isnan(prefill), own.metric_ms(Metric.TTFT), prefill)
    seconds = (quantile(own.arrival, 1) - quantile(own.arrival, 0)) / 1e9
    return _Figures(
        (len(own) - 1) / seconds if seconds > 0 else np.nan,
        quantile(tpot, UNDISTURBED),
        *(quantile(each, 0.5) for each in (tpot, own.prompt_tokens, prefill)),
    )


def _judged(name: str, requests: int, own: _Figures, peers: _Figures, even: float) -> Outlier | None:
    times, slower = own.tpot / peers.tpot, own.quick_tpot / peers.quick_tpot
    tokens = f"{duration(own.tpot)} per token against its peers' {duration(peers.tpot)}"
    due = requests * even / own.per_s
    if own.per_s >= HOT * even and requests - due >= SIGMAS * np.sqrt(due) and times >= SLOW:
        evidence = f"it got {own.per_s / even:.1f} times an even share of the requests, and took {tokens}"
        return Outlier(name, Cause.IMBALANCE, evidence, times)
    alike = own.prompt <= _ALIKE * peers.prompt and own.prefill <= _ALIKE * slower * peers.prefill
    # A queue near saturation turns a little more load into much longer steps, but very unequal ones.
    steady = times <= SLOW * slower
    if slower >= SLOW * max(own.per_s / peers.per_s, 1) and alike and steady:
        return Outlier(
            name, Cause.SLOW_STEPS, f"it took {tokens}, which its load and its prompts do not explain", times
        )
    return None
