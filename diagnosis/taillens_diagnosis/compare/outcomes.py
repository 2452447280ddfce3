"""Whether failures, answers cut short, or a mean moved by more than chance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, stdtrit

from taillens_diagnosis.compare.clusters import Mean, Shares, standard_error, z_score
from taillens_diagnosis.compare.percentiles import BEYOND_CHANCE, Z_95, Latencies, compare_percentile
from taillens_diagnosis.compare.results import UNKNOWN, Outcome, Proportion
from taillens_diagnosis.compare.side import AnySide, Side
from taillens_diagnosis.core.arrays import Mask
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import SAME
from taillens_diagnosis.scrapes.load import MIN_INTERVALS

MAX_P_VALUE = 0.002  # about that of BEYOND_CHANCE standard errors


@dataclass(frozen=True)
class Failures:
    proportion: Proportion
    chance: float  # of so many in the candidate, if nothing changed


def failures(base: Sequence[AnySide], candidate: Sequence[AnySide]) -> Failures:
    """Chance is judged by how the base's failures cluster, so a first outage counts though it struck once."""
    if all(side.figures.requests.failed is None for side in (*base, *candidate)):
        return Failures(UNKNOWN, 1.0)  # an engine's counter of 0 does not show that none failed
    before, after = _failed(base), _failed(candidate)
    if before is None or after is None:
        return Failures(proportion(before, after), 1.0)
    rose, fell = _p_value_of_more(before, after), _p_value_of_more(after, before)
    outcome = Outcome.WORSE if rose < MAX_P_VALUE else Outcome.BETTER if fell < MAX_P_VALUE else None
    return Failures(proportion(before, after, outcome), rose)


def _failed(sides: Sequence[AnySide]) -> Shares | None:
    if len(seen := [each for side in sides if (each := side.failed)]) < 2:
        return seen[0] if seen else None
    failed = sum(float(each.share[0]) * each.requests for each in seen)
    return Shares.of_counts(failed, sum(each.requests for each in seen))


def truncated(base: Side, candidate: Side) -> Proportion:
    """The completed answers that stopped at a length limit.

    Without finish reasons, a lower limit shows as answers piled up at the candidate's longest length.
    """
    sides = (base, candidate)
    if any(np.isnan(side.traffic.output_tokens[side.traffic.completed]).all() for side in sides):
        return UNKNOWN
    longest = [np.nanmax(side.traffic.output_tokens[side.traffic.completed]) for side in sides]
    before, after = (_of_completed(side, side.traffic.output_tokens == longest[1]) for side in sides)
    if longest[1] < longest[0] and (piled := proportion(before, after)).outcome is Outcome.WORSE:
        return piled
    tables = [side.traffic.table for side in sides]
    if not all("finish_reason" in t.column_names and t["finish_reason"].null_count < len(t) for t in tables):
        return UNKNOWN
    before, after = (_of_completed(side, side.traffic.where("finish_reason", "length")) for side in sides)
    return proportion(before, after)


def shorter_answers(base: Side, candidate: Side, cut_off: Proportion) -> str | None:
    """By those cut off, or by the median answer, which long requests coming or going do not move."""
    if cut_off.outcome is Outcome.WORSE:
        return f"answers cut off at a length limit rose from {cut_off.base:.1%} to {cut_off.candidate:.1%}"
    before, after = (
        Latencies.of(np.where(side.traffic.completed, side.traffic.output_tokens, np.nan), side.block)
        for side in (base, candidate)
    )
    if before is None or after is None:
        return None
    if compare_percentile(Metric.E2E, 50, before, after, SAME - 1).figure.outcome is not Outcome.BETTER:
        return None
    old, new = before.percentiles_ms[50], after.percentiles_ms[50]
    return f"the median answer shrank from {old:,.0f} to {new:,.0f} tokens"


def of_means(before: Mean, after: Mean, min_effect: float) -> Outcome:
    if (blocks := min(before.blocks, after.blocks)) < MIN_INTERVALS:
        return Outcome.UNPROVEN
    margin = stdtrit(2 * (blocks - 1), 1 - MAX_P_VALUE) * np.hypot(before.error, after.error)
    return of_ratio(after.value / before.value, margin, min_effect)


def of_ratio(ratio: float, margin: float, min_effect: float) -> Outcome:
    """Chance can move its logarithm by `margin`. It is the same only if a doubling would have shown."""
    if abs(change := np.log(ratio)) <= np.log1p(min_effect):
        return Outcome.SAME if change + margin < np.log(2) else Outcome.UNPROVEN
    return Outcome.UNPROVEN if abs(change) < margin else Outcome.WORSE if change > 0 else Outcome.BETTER


def _of_completed(side: Side, flags: Mask) -> Shares:
    return Shares.of_flags(flags[side.traffic.completed], side.block[side.traffic.completed])


def _p_value_of_more(usual: Shares, other: Shares) -> float:
    """A binomial test of which side the failures fell on, with each of `usual`'s clusters counted once."""
    share = float(usual.share[0])
    if other.share[0] <= share:
        return 1.0
    cluster_size = max(float(usual.variance[0]) * usual.requests / (share * (1 - share)), 1) if share else 1
    mine, theirs = (float(side.share[0]) * side.requests / cluster_size for side in (usual, other))
    return float(betainc(theirs, mine + 1, other.requests / (usual.requests + other.requests)))


def proportion(before: Shares | None, after: Shares | None, outcome: Outcome | None = None) -> Proportion:
    base, candidate = (None if side is None else float(side.share[0]) for side in (before, after))
    if before is None or after is None:
        return Proportion(base, candidate, None, None, None)
    difference, z = float(after.share[0] - before.share[0]), float(z_score(before, after)[0])
    # With no case on either side, the rule of three.
    margin = Z_95 * float(standard_error(before, after)[0]) or 3 / min(before.requests, after.requests)
    if outcome is None and abs(z) >= BEYOND_CHANCE:
        outcome = Outcome.WORSE if z > 0 else Outcome.BETTER
    outcome = outcome or (Outcome.UNPROVEN if difference else Outcome.SAME)
    return Proportion(base, candidate, max(difference - margin, -1), min(difference + margin, 1), outcome)
