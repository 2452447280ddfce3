"""One verdict for a sweep or a grid, from those of its cells."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from taillens_data.errors import NoDataError
from taillens_diagnosis.compare import outcomes
from taillens_diagnosis.compare.cells import Pair, Stages
from taillens_diagnosis.compare.compare import compare
from taillens_diagnosis.compare.next_step import SHIP
from taillens_diagnosis.compare.percentiles import FEWEST
from taillens_diagnosis.compare.results import LEAST_MS, Cell, Comparison, Outcome, Verdict
from taillens_diagnosis.compare.side import AnySide, Side
from taillens_diagnosis.compare.summaries import Noise
from taillens_diagnosis.core.arrays import Floats, known
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import CHANCE, MIN_FOR_P99, NEARLY_ALL
from taillens_diagnosis.core.words import listed

_MEDIAN_ERROR = 1.25  # a median's standard error over a mean's, for normal values
_WORDS = {
    Verdict.REGRESSION: "worse",
    Verdict.IMPROVEMENT: "better",
    Verdict.TRADE_OFF: "better and worse",
    Verdict.NO_CHANGE: "unchanged",
    Verdict.INCONCLUSIVE: "undecided",
}


class _Spread(NamedTuple):
    """Of the logarithm of each latency, within some sides."""

    variances: Floats
    freedom: Floats
    requests: int

    @classmethod
    def of(cls, sides: Sequence[AnySide]) -> "_Spread":
        squares, freedom = np.zeros((2, len(Metric)))
        traffic = [side.traffic for side in sides if isinstance(side, Side)]
        for own, (place, metric) in product(traffic, enumerate(Metric)):
            if len(logs := np.log(np.maximum(known(own.metric_ms(metric)), LEAST_MS))):
                squares[place] += logs.var() * len(logs)
                freedom[place] += len(logs) - 1
        return cls(squares / np.maximum(freedom, 1), np.maximum(freedom, 1), sum(map(len, traffic)))


def compare_cells(
    pairs: Sequence[Pair],
    min_effect: float,
    analysed: Callable[[AnySide, AnySide, Stages], tuple[AnySide, AnySide]],
) -> Comparison:
    """The figures and the cause are those of the cell that decides, which alone is `analysed`."""
    shared = [(each, each.base, each.candidate) for each in pairs if each.base and each.candidate]
    if not shared:
        old, new = (listed([each.name for each in pairs if each[side]]) for side in (1, 2))
        raise NoDataError(f"The runs have no load in common: the base has {old}, and the candidate {new}.")
    every = [side for _, *sides in shared for side in sides]
    spread = _Spread.of(every)
    found = {each.name: _of_a_cell(old, new, min_effect, spread) for each, old, new in shared}
    failures = outcomes.failures(every[::2], every[1::2]).proportion
    verdict = Verdict.REGRESSION if failures.outcome is Outcome.WORSE else _verdict(list(found.values()))
    lead, base, candidate = max(shared, key=lambda each: _weight(found[each[0].name], verdict))
    result = found[lead.name]
    if lead.stages and result.percentiles and result.origin:
        fuller = compare(*analysed(base, candidate, lead.stages), min_effect)
        result = fuller if fuller.verdict is result.verdict else result
    noun, verdicts = "levels" if lead.stages else "cells", [each.verdict for each in found.values()]
    counted = ", ".join(f"{n:,} {word}" for each, word in _WORDS.items() if (n := verdicts.count(each)))
    summary = f"Of {len(found):,} {noun} that were compared like with like: {counted}."
    if failures.outcome is Outcome.WORSE:
        summary += f" Failures rose from {failures.base:.1%} to {failures.candidate:.1%}."
    if result.verdict is not Verdict.NO_CHANGE:
        summary += f" At {lead.name}: {result.summary}"
    cells = tuple(_cell(each, found.get(each.name)) for each in pairs)
    step = _next_step(verdict, result, cells, noun)
    return replace(result, verdict=verdict, summary=summary, next_step=step, cells=cells, cell=lead.name)


def _of_a_cell(base: AnySide, candidate: AnySide, min_effect: float, spread: _Spread) -> Comparison:
    """Few requests cannot show their own spread, so they borrow that of all the cells."""
    if not (isinstance(base, Side) and isinstance(candidate, Side) and spread.freedom.max() > 1):
        return compare(base, candidate, min_effect)
    if (requests := min(len(base.traffic), len(candidate.traffic))) >= FEWEST[50]:
        result = compare(base, candidate, min_effect)
        if requests >= MIN_FOR_P99 or not result.more_requests:
            return result
    variances = np.maximum(spread.variances, _Spread.of([base, candidate]).variances)
    inverse_count = sum(1 / (side.figures.requests.completed or 1) for side in (base, candidate))
    margins = stdtrit(spread.freedom, 1 - CHANCE) * _MEDIAN_ERROR * np.sqrt(variances * inverse_count)
    noise = Noise(dict(zip(Metric, margins, strict=True)), spread.requests // 2)
    return compare(base, candidate, min_effect, noise)


def _verdict(cells: Sequence[Comparison]) -> Verdict:
    verdicts = [each.verdict for each in cells]
    if any(each.failures.outcome is Outcome.WORSE for each in cells):
        return Verdict.REGRESSION
    if Verdict.REGRESSION in verdicts:
        return Verdict.TRADE_OFF if Verdict.IMPROVEMENT in verdicts else Verdict.REGRESSION
    if Verdict.TRADE_OFF in verdicts:
        return Verdict.TRADE_OFF
    if any(each.verdict is Verdict.INCONCLUSIVE and not each.more_requests for each in cells):
        return Verdict.INCONCLUSIVE  # not for a lack of requests: answers were cut short, or the like
    if Verdict.IMPROVEMENT in verdicts:
        return Verdict.IMPROVEMENT
    judged = verdicts.count(Verdict.NO_CHANGE) >= NEARLY_ALL * len(cells)
    return Verdict.NO_CHANGE if judged else Verdict.INCONCLUSIVE


def _weight(cell: Comparison, verdict: Verdict) -> tuple[bool, bool, float]:
    """A cell leads if it has the whole's verdict, or is the worse part of a trade-off; then by its change."""
    medians = [each.change for each in cell.percentiles if each.percentile == 50]
    medians += [each.change for each in cell.histograms]
    agrees = cell.verdict is verdict or (verdict, cell.verdict) == (Verdict.TRADE_OFF, Verdict.REGRESSION)
    unfair = cell.verdict is Verdict.INCONCLUSIVE and not cell.more_requests
    urgent = unfair or cell.failures.outcome is Outcome.WORSE
    return agrees, urgent, max((abs(np.log1p(each)) for each in medians), default=0.0)


def _cell(pair: Pair, found: Comparison | None) -> Cell:
    old, new = (side.figures if side else None for side in (pair.base, pair.candidate))
    if not (found and old and new):
        return Cell(pair.name, None, f"Only the {'base' if old else 'candidate'} has it.", None, old, new)
    return Cell(pair.name, found.verdict, found.summary, found.next_step, old, new)


def _next_step(verdict: Verdict, lead: Comparison, cells: Sequence[Cell], noun: str) -> str:
    if verdict is Verdict.REGRESSION:
        return lead.next_step if lead.verdict is verdict else "Roll back."
    if verdict is Verdict.INCONCLUSIVE:
        return lead.next_step
    if verdict is Verdict.TRADE_OFF:
        return f"Decide which of the {noun} is most like your traffic, and go by its row."
    if open_ := [each.name for each in cells if each.verdict in (None, Verdict.INCONCLUSIVE)]:
        return f"There is no reason to roll back, but nothing is known at {listed(open_)}."
    doubted = next((each for each in cells if each.next_step != SHIP), None)
    return f"At {doubted.name}: {doubted.next_step}" if doubted else SHIP
