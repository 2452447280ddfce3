"""Runs for `taillens compare` to judge, and a count of its verdicts. `false_alarms.py` runs this."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from taillens_data.tables import Rows
from taillens_diagnosis.compare.compare import compare
from taillens_diagnosis.compare.results import Comparison, Outcome, Verdict
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.measure.selection import select
from tests.diagnosis.pipeline import analyze
from tests.diagnosis.simulated import served
from tests.diagnosis.steady import Mix, slower, traffic

REQUESTS = 2000
# Each has its mix of requests, the seconds that hold about that many, and its bursts.
LOADS = {
    "chats": (Mix(long_share=0), 69, 0),
    "chats, 1% long prompts": (Mix(), 68, 0),
    "the same, with four bursts": (Mix(burst_requests=(40, 200)), 54, 4),
}
# Each SLO's bounds are percentiles of a reference run, and come with a target.
SLOS = {
    "no SLO": None,
    "TTFT and TPOT at their P99, 90%": ({Metric.TTFT: 99, Metric.TPOT: 99}, 0.9),
    "TPOT at its P95, 90%": ({Metric.TPOT: 95}, 0.9),
    "TTFT and E2E at their P95, 90%": ({Metric.TTFT: 95, Metric.E2E: 95}, 0.9),
    "TPOT at its median, 50%": ({Metric.TPOT: 50}, 0.5),
}
FALSE = (Verdict.REGRESSION, Verdict.IMPROVEMENT, Verdict.TRADE_OFF)
MOST_FALSE = 1 / 500


@dataclass
class Run:
    rows: Rows

    @cached_property
    def measured(self) -> Side:
        return Side("", AnalysisOptions(), select(self.rows, AnalysisOptions()), None)

    @cached_property
    def fitted(self) -> Side:
        return Side.of(analyze(self.rows, AnalysisOptions()))


def run(load: str, seed: int, times_slower: float, noise: int = 0) -> Run:
    """The seed gives the requests."""
    mix, seconds, bursts = LOADS[load]
    for attempt in range(100):
        requests = traffic(mix, seed * 100 + attempt, seconds, bursts=bursts)
        if 0 <= len(requests.entry) - REQUESTS < 150:
            break
    first = requests.take(np.arange(len(requests.entry)) < REQUESTS)
    return Run(served(first, slower(times_slower), seed=[seed, noise]))


def pairs(load: str, rounds: int, seed: int) -> Iterator[tuple[str, Run, Run]]:
    """Each run is compared with the one before it, as in a CI gate, and with a rerun of its requests."""
    random = np.random.default_rng([seed, list(LOADS).index(load)])

    def drift(turn: int) -> float:
        """The two sides of a pair differ in speed by 2 to 5%, as real reruns do."""
        return 1 + (-1) ** turn * random.uniform(0.01, 0.025)

    base = run(load, int(random.integers(10**9)), drift(1))
    for turn in range(rounds):
        requests, other = random.integers(10**9, size=2).tolist()
        candidate = run(load, requests, drift(turn))
        yield "same engine, other requests", base, candidate
        yield "same engine, same requests", candidate, run(load, requests, drift(turn + 1), noise=1)
        if turn % 5 == 0:
            yield "16% slower, other requests", candidate, run(load, other, 1.16)
        if turn % 5 == 2:
            yield "16% slower, same requests", candidate, run(load, requests, 1.16, noise=2)
        if turn % 10 == 3:
            yield "50% slower, other requests", candidate, run(load, other, 1.5)
        base = candidate


def slos(load: str) -> Iterator[tuple[str, Slo | None]]:
    reference = [run(load, seed, 1).measured.traffic for seed in range(3)]
    pooled = {metric: np.concatenate([each.metric_ms(metric) for each in reference]) for metric in Metric}
    for name, setting in SLOS.items():
        if setting is None:
            yield name, None
        else:
            bounds = {metric: float(np.percentile(pooled[metric], at)) for metric, at in setting[0].items()}
            yield name, Slo(bounds, target=setting[1])


def judged(base: Side, candidate: Side, slo: Slo | None) -> Comparison:
    """A run's fit does not depend on the SLO, so one serves them all."""
    old, new = (replace(side, options=replace(side.options, slo=slo)) for side in (base, candidate))
    return compare(old, new)


def comparisons(rounds: int, seed: int) -> bool:
    false, unchanged = Counter[str](), Counter[str]()
    for load in LOADS:
        settings, results = dict(slos(load)), defaultdict[tuple[str, str], list[Comparison]](list)
        for kind, base, candidate in pairs(load, rounds, seed):
            sides = base.measured, candidate.measured
            # The slow fit changes a verdict only by finding a new fault behind a P99 that may be chance.
            if any(e.percentile == 99 and e.outcome is Outcome.UNPROVEN for e in compare(*sides).percentiles):
                sides = base.fitted, candidate.fitted
            for name, slo in settings.items():
                results[kind, name].append(judged(*sides, slo))
        print(f"compare, {load}:")
        for (kind, name), found in results.items():
            verdicts = Counter(each.verdict for each in found)
            print(
                f"  {kind}; {name}{_attained(found)}:",
                ", ".join(f"{n} {v}" for v, n in verdicts.most_common()),
                flush=True,
            )
            if kind.startswith("same engine"):
                false[name] += sum(verdicts[each] for each in FALSE)
                unchanged[name] += len(found)
    for name, number in unchanged.items():
        print(f"compare, {name}: {false[name]} false verdicts in {number:,} pairs (at most 1 in 500)")
    return all(false[name] <= MOST_FALSE * number for name, number in unchanged.items())


def _attained(found: list[Comparison]) -> str:
    shares = [(each.attainment.base, each.attainment.candidate) for each in found if each.slo]
    return " (met by {:.0%}, then {:.0%})".format(*np.mean(shares, axis=0)) if shares else ""
