"""A prediction beside the run as it was, in words and tiles."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from taillens.render import phrases
from taillens.render.phrases import METRICS, milliseconds, rate
from taillens.render.tiles import Tile
from taillens_diagnosis.compare.results import Outcome
from taillens_diagnosis.core.results import Distribution, Metrics
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.predict import TOO_UNCERTAIN
from taillens_diagnosis.whatif.results import Estimate, Estimates, Prediction, Rate

SHOWN_METRICS = ("ttft_ms", "tpot_ms", "worst_gap_ms", "e2e_ms")
LEAST_CHANGE = 0.1  # identical runs differ by nearly as much
_MOVED = {"short": "staying", "long": "moved"}


@dataclass(frozen=True)
class PredictedP99:
    """One metric of one group of requests."""

    group: str
    key: str
    observed: Distribution | None
    replayed: Distribution
    predicted: Estimate
    estimated: bool  # `observed` is exact only to a histogram's bucket

    @property
    def before_ms(self) -> float:
        """The replay's, for a metric that the source does not record."""
        return (self.observed or self.replayed).p99

    @property
    def shift(self) -> str:
        about = "about " if self.estimated else ""
        return f"from {about}{milliseconds(self.before_ms)} to {milliseconds(self.predicted.p99)} ms"

    @property
    def outcome(self) -> Outcome:
        after = self.predicted
        if (
            after.p99_low <= self.before_ms <= after.p99_high
            or abs(after.p99 - self.before_ms) <= LEAST_CHANGE * self.before_ms
        ):
            return Outcome.SAME
        return Outcome.WORSE if after.p99 > self.before_ms else Outcome.BETTER


def sentence(result: Prediction, metric: Metric) -> str:
    if not result.changes:
        return "Nothing is changed yet. Move a control, or choose a fix above."
    main = _main(result)
    asked = next((each for each in main if each.key == f"{metric}_ms"), main[-1])
    whose = " of the requests that stay" if asked.group != "all" else ""
    if TOO_UNCERTAIN in result.warnings:
        low, high = map(milliseconds, (asked.predicted.p99_low, asked.predicted.p99_high))
        return f"{TOO_UNCERTAIN} P99 {METRICS[asked.key][0]}{whose} could be from {low} to {high} ms."
    told = f"P99 {METRICS[asked.key][0]}{whose} would go {asked.shift}."
    worse = [
        each
        for each in predicted_p99s(result)
        if each.outcome is Outcome.WORSE and each.before_ms and each != asked
    ]
    if not worse:
        return told
    worst = max(worse, key=lambda each: each.predicted.p99 / each.before_ms)
    whose = "" if worst.group == "all" else f"{worst.group} requests' "
    joint = "And" if asked.outcome is Outcome.WORSE else "But"
    return f"{told} {joint} {whose}P99 {METRICS[worst.key][0]} would rise {worst.shift}."


def replay_errors(result: Prediction) -> str:
    errors = (f"{METRICS[key][0]} {error:+z.0%}" for key, error in result.replay_error.items())
    return ", ".join(errors) or "unknown, since nothing records a latency"


def fidelity(result: Prediction, baseline: Baseline) -> str:
    errors = replay_errors(result)
    replayed = len(baseline.as_is.requests)
    some = f" of the {baseline.selected:,}, where most of the tail is" if replayed < baseline.selected else ""
    changed = f"With {phrases.changes(result.changes)}. " if result.changes else ""
    return f"{changed}Replays {replayed:,} requests{some}. Unchanged, it misses each P99 by: {errors}."


def tiles(result: Prediction) -> list[Tile]:
    found, was = [], "was about" if result.estimated else "was"
    for each in _main(result):
        name, meaning = METRICS[each.key]
        after, change = each.predicted, each.predicted.p99 / (each.before_ms or np.nan) - 1
        details = (
            f"{was if each.observed else 'replayed as'} {milliseconds(each.before_ms)} ms",
            f"likely {milliseconds(after.p99_low)} to {milliseconds(after.p99_high)}",
        )
        good = {Outcome.BETTER: True, Outcome.WORSE: False}.get(each.outcome)
        unsure = ", unsure" if good is None else ""
        verdict = (
            f"{change:+.0%}{unsure}".replace("-", "−") if abs(change) > LEAST_CHANGE else "about the same"
        )
        meaning += f" Predicted for {after.count:,} requests."
        found.append(Tile(f"P99 {name}", f"{milliseconds(after.p99)} ms", details, meaning, verdict, good))
    rates = result.rates
    found.append(_rate_tile("Throughput", rates.requests_per_s, "Completed requests, for the whole system."))
    if rates.goodput_per_s and rates.attainment:
        met = f"{phrases.share(rates.attainment.predicted)} in SLO"
        found.append(_rate_tile("Goodput", rates.goodput_per_s, f"Requests that meet {result.slo}.", met))
    return found


def _rate_tile(name: str, figures: Rate, meaning: str, verdict: str | None = None) -> Tile:
    details = (f"was {rate(figures.observed)}", f"likely {rate(figures.low)} to {rate(figures.high)}")
    return Tile(name, f"{rate(figures.predicted)} req/s", details, meaning, verdict)


def predicted_p99s(result: Prediction) -> Iterator[PredictedP99]:
    """If some requests move to another replica, only the two groups are shown, and no total."""
    classes = result.classes if len(result.classes) > 1 else ()
    moved = "isolate_prompts_over" in result.changes and classes
    groups: list[tuple[str, Metrics, Metrics, Estimates]] = (
        [] if moved else [("all", result.observed, result.replayed, result.predicted)]
    )
    groups += [
        (_MOVED[each.name] if moved else each.name, each.observed, each.replayed, each.predicted)
        for each in classes
    ]
    for group, *sides in groups:
        for key in SHOWN_METRICS:
            observed, replayed, predicted = (getattr(side, key) for side in sides)
            if replayed and predicted:
                yield PredictedP99(group, key, observed, replayed, predicted, result.estimated)


def _main(result: Prediction) -> list[PredictedP99]:
    every = list(predicted_p99s(result))
    return [each for each in every if each.group == every[0].group]
