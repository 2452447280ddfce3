"""Every percentile of both sides, overall and by length class."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from taillens_diagnosis.compare.faults import usual_faults, with_fault
from taillens_diagnosis.compare.pairs import Pairs
from taillens_diagnosis.compare.percentiles import (
    BEYOND_CHANCE,
    BEYOND_CHANCE_UNPAIRED,
    FEWEST,
    Latencies,
    PercentileTest,
    compare_percentile,
    latency_drift,
)
from taillens_diagnosis.compare.replays import Replays
from taillens_diagnosis.compare.results import ClassChange, Outcome, Percentile
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.compare.verdict import Change
from taillens_diagnosis.core.arrays import Floats, Ints, Mask, known
from taillens_diagnosis.core.options import Lengths
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import FEW, SIGMAS
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.measure.lengths import long_above

METRICS = (Metric.TTFT, Metric.TPOT, Metric.E2E)
CLASS_NAMES = {
    Lengths.SHORT: "short requests",
    Lengths.LONG_PROMPT: "long prompts",
    Lengths.LONG_OUTPUT: "long answers",
}


@dataclass(frozen=True)
class LatencyTests:
    overall: tuple[PercentileTest, ...]
    classes: tuple[ClassChange, ...]
    long_prompt_tokens: int | None
    long_output_tokens: int | None

    @property
    def changes(self) -> list[Change]:
        """Overall percentiles first, and of those the largest change."""
        found = [_change(each.figure, each.figure.name, each) for each in self.overall]
        for group in self.classes:
            whose = CLASS_NAMES[group.length_class]
            found += [_change(each, f"{each.name} of {whose}") for each in group.percentiles]
        return sorted(found, key=lambda each: (each.of_a_class, -abs(math.log1p(each.change))))


def latency_tests(
    base: Side, candidate: Side, pairs: Pairs | None, min_effect: float, replays: Replays | None
) -> LatencyTests:
    sides, overall_z = (base, candidate), BEYOND_CHANCE if pairs else BEYOND_CHANCE_UNPAIRED

    def paired(metric: Metric, who: Sequence[Mask | slice]) -> tuple[Floats, Floats, Ints] | None:
        if pairs is None:
            return None
        before, after = np.full((2, max(len(side.traffic) for side in sides)), np.nan)
        for ms, side, rows in zip((before, after), sides, who, strict=True):
            ms[: len(side.traffic)][rows] = side.traffic.metric_ms(metric)[rows]
        return before[pairs.base], after[pairs.candidate], base.block[pairs.base]

    def tests(who: Sequence[Mask | slice], everyone: bool) -> list[PercentileTest]:
        # The classes add up to 27 tests, some of too few requests to show their clustering.
        found, min_z = [], overall_z if everyone else SIGMAS
        for metric in METRICS:
            before, after = (
                Latencies.of(side.traffic.metric_ms(metric)[rows], side.block[rows])
                for side, rows in zip(sides, who, strict=True)
            )
            if before and after:
                fewer = min(before.count, after.count)
                levels = [level for level, fewest in FEWEST.items() if everyone or fewer >= fewest]
                found += [
                    compare_percentile(metric, level, before, after, min_effect, min_z, paired(metric, who))
                    for level in levels
                ]
        return found

    overall = tuple(tests([slice(None)] * 2, True))
    if _in_waves(base) and _in_waves(candidate):
        overall = _allowing_for_waves(overall, min_effect)
    if base.analysis and candidate.analysis:
        usual = usual_faults(base, candidate, replays)
        overall = tuple(
            replace(each, figure=with_fault(each.figure, base.analysis, candidate.analysis, usual))
            for each in overall
        )
    prompt = base.options.long_prompt_tokens or _long([side.traffic.prompt_tokens for side in sides])
    output = base.options.long_output_tokens or _long(
        [side.traffic.output_tokens[side.traffic.completed] for side in sides]
    )
    old, new = (_members(side, prompt, output) for side in sides)
    classes = []
    for name in Lengths:
        if (old[name].any() or new[name].any()) and not (old[name].all() and new[name].all()):
            found = tuple(each.figure for each in tests([old[name], new[name]], False))
            classes.append(ClassChange(name, int(old[name].sum()), int(new[name].sum()), found))
    return LatencyTests(overall, tuple(classes) if len(classes) > 1 and overall else (), prompt, output)


def _in_waves(side: Side) -> bool:
    """In a closed loop, answers of one length end together, so the next requests start together."""
    tokens = known(side.traffic.output_tokens[side.traffic.completed])
    return (side.figures.clients or 0) > 1 and len(tokens) > 0 and tokens.std() < FEW * tokens.mean()


def _allowing_for_waves(tests: tuple[PercentileTest, ...], min_effect: float) -> tuple[PercentileTest, ...]:
    """How the first wave splits among steps is chance, and later waves repeat it. That moves time between
    TTFT and TPOT, and leaves E2E alone. It did so by up to 60% in simulated reruns, so a doubling counts.
    """
    e2e = [e.figure.change for e in tests if (e.figure.metric, e.figure.percentile) == (Metric.E2E, 50)]
    if not e2e or abs(e2e[0]) > latency_drift(min_effect):
        return tests

    def allowed(figure: Percentile) -> Percentile:
        traded = figure.outcome is not Outcome.SAME and figure.metric is not Metric.E2E
        return replace(figure, outcome=Outcome.UNPROVEN) if traded and -0.5 < figure.change < 1 else figure

    return tuple(replace(each, figure=allowed(each.figure)) for each in tests)


def _change(figure: Percentile, name: str, test: PercentileTest | None = None) -> Change:
    """A class's percentile comes without its test."""
    ends = f"from {duration(figure.base_ms)} to {duration(figure.candidate_ms)}"
    text = f"{name} {'rose' if figure.change > 0 else 'fell'} {ends} ({figure.change:+,.0%})"
    change = Change(name, text, figure.metric, figure.change, figure.outcome, figure.percentile, figure)
    if test is None:
        return replace(change, of_a_class=True)
    moved = figure.outcome in (Outcome.WORSE, Outcome.BETTER)
    unjudged = figure.percentile == 99 and not moved and test.z_if_doubled < BEYOND_CHANCE
    return replace(change, z=max(test.z, test.z_if_doubled) if unjudged else test.z, unjudged=unjudged)


def _long(tokens: Sequence[Floats]) -> int | None:
    return int(above) if np.isfinite(above := long_above(np.concatenate(tokens))) else None


def _members(side: Side, prompt_above: int | None, output_above: int | None) -> Mapping[Lengths, Mask]:
    scope = replace(side.selection.scope, long_prompt_tokens=prompt_above, long_output_tokens=output_above)
    prompt, output = scope.long(side.traffic)
    done = side.traffic.completed
    return {
        Lengths.SHORT: done & ~prompt & ~output,
        Lengths.LONG_PROMPT: done & prompt,
        Lengths.LONG_OUTPUT: done & output,
    }
