"""What is different about a group of requests. A difference is a lead, not a measured cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic

_SAMPLE = 1500  # of each side: shares are then good to about two percentage points
_BARS = 6  # in one histogram: more cannot be labelled in a small chart
_ATTRIBUTES = 24  # that are compared, since each takes a permutation test
_P_VALUE = 0.01  # lenient, since a difference is only a lead


@dataclass(frozen=True)
class Difference:
    """A pair of histograms of one property."""

    name: str
    labels: tuple[str, ...]
    inside: tuple[float, ...]  # the group's share in each bar
    outside: tuple[float, ...]  # the rest's
    distance: float  # the share of one side that would have to move for the two to match
    beyond_chance: bool


@dataclass(frozen=True)
class Contrast:
    inside: int
    outside: int
    differences: tuple[Difference, ...]  # largest first


def of_band(
    traffic: Traffic,
    metric: Metric,
    low_ms: float,
    high_ms: float,
    whole: Callable[[Traffic], Traffic] = lambda same: same,
) -> Contrast:
    """The requests whose metric lies in the band, against the others that have one.

    `whole` is given the sample, to add its attributes.
    """
    values = traffic.metric_ms(metric)
    group = (values >= low_ms) & (values <= high_ms)
    sides = [np.flatnonzero(side) for side in (group, ~group & ~np.isnan(values))]
    if not all(map(len, sides)):
        return Contrast(len(sides[0]), len(sides[1]), ())
    rng = np.random.default_rng(0)
    inside, outside = (np.sort(rng.choice(rows, min(len(rows), _SAMPLE), replace=False)) for rows in sides)
    found = [
        _difference(name, values, len(inside))
        for name, values in _properties(whole(traffic.take(np.r_[inside, outside])), len(inside))
        if values.value_counts().astype(bool).sum() > 1
    ]
    ranked = sorted(found, key=lambda each: (not each.beyond_chance, -each.distance))
    return Contrast(len(sides[0]), len(sides[1]), tuple(ranked))


def _properties(traffic: Traffic, inside: int) -> Iterator[tuple[str, pd.Categorical]]:
    table = traffic.table
    yield "prompt tokens", _ranges(traffic.prompt_tokens)
    yield "output tokens", _ranges(traffic.output_tokens)
    for column in ("replica", "model", "finish_reason", "preemptions"):
        if column in table.column_names:
            yield column.replace("_", " "), _commonest(table[column].cast("string").to_pandas(), inside)
    if "attributes" in table.column_names:
        keys = pc.unique(table["attributes"].combine_chunks().keys).to_pylist()
        for key in sorted(keys)[:_ATTRIBUTES]:
            values = traffic.attribute(key).to_pandas()
            # An attribute that differs in nearly every request is an id or a length, and says nothing new.
            if values.nunique() <= max(4 * _BARS, len(values) // 50):
                yield key, _commonest(values, inside)


def _ranges(tokens: Floats) -> pd.Categorical:
    """Bars that double, or grow faster where the counts spread wide."""
    if np.isnan(tokens).all():
        return pd.Categorical([None] * len(tokens))
    low, high = (int(np.log2(max(each, 1))) for each in (np.nanmin(tokens), np.nanmax(tokens)))
    stride = (high - low) // _BARS + 1
    edges = [2**power for power in range(low + stride, high + 1, stride)]
    inner = [f"{_short(start)}–{_short(stop)}" for start, stop in pairwise(edges)]
    labels = [f"<{_short(edges[0])}", *inner, f"≥{_short(edges[-1])}"] if edges else ["all"]
    codes = np.where(np.isnan(tokens), -1, np.searchsorted(edges, tokens, side="right"))
    return pd.Categorical(np.array([*labels, None], dtype=object)[codes], labels)


def _short(power_of_two: int) -> str:
    return str(power_of_two) if power_of_two < 1024 else f"{power_of_two // 1024}k"


def _commonest(values: pd.Series, inside: int) -> pd.Categorical:
    values = values.fillna("(none)")
    sides = (values.iloc[:inside], values.iloc[inside:])
    shares = pd.concat([side.value_counts(normalize=True) for side in sides], axis=1).max(axis=1)
    ranked = shares.sort_index().sort_values(ascending=False, kind="stable").index
    if len(ranked) <= _BARS:
        return pd.Categorical(values, ranked)
    kept = ranked.drop("(others)", errors="ignore")[: _BARS - 1]
    return pd.Categorical(values.where(values.isin(kept), "(others)"), [*kept, "(others)"])


def _difference(name: str, values: pd.Categorical, inside: int) -> Difference:
    labels = tuple(map(str, values.categories))
    counts = [
        np.bincount(codes[codes >= 0], minlength=len(labels))
        for codes in (values.codes[:inside], values.codes[inside:])
    ]
    ours, theirs = (each / max(each.sum(), 1) for each in counts)
    distance = float(np.abs(ours - theirs).sum() / 2)
    return Difference(
        name, labels, tuple(ours), tuple(theirs), distance, distance > _permutation_threshold(*counts)
    )


def _permutation_threshold(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The distance that a group of this size seldom exceeds when it is drawn at random from both sides."""
    if not (ours.sum() and theirs.sum()):
        return 1.0
    both = ours + theirs
    drawn = np.random.default_rng(0).multivariate_hypergeometric(both, ours.sum(), 1000)
    distances = np.abs(drawn / ours.sum() - (both - drawn) / theirs.sum()).sum(axis=1) / 2
    return float(np.quantile(distances, 1 - _P_VALUE)) + 1e-9
