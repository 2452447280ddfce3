"""Divides a sweep into its levels, or a grid of conditions into its cells, and pairs like with like."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isclose
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from taillens_data.tables import CONCURRENCY_KEY, REQUEST_RATE_KEY, STAGE_KEY, Boundary
from taillens_diagnosis.compare.conditions import SIMILAR_RATIO
from taillens_diagnosis.compare.results import LEAST_MS
from taillens_diagnosis.compare.side import AnySide, Side, SummarySide
from taillens_diagnosis.core.arrays import Floats, Ints, Mask, known
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import FEW, LARGEST_TEST, SAME
from taillens_diagnosis.core.traffic import Traffic

_MOST_VALUES = 24  # of a label: a column with more is no condition that someone chose
_LEFT_VARIANCE = 0.7  # a label that leaves more of the variance, as a repeat's number does, is no condition
_LENGTH = "prompt tokens"

Stages = tuple[str | None, str | None]  # a level's name on each side


class Pair(NamedTuple):
    name: str
    base: AnySide | None  # None if only the other side has this level
    candidate: AnySide | None
    stages: Stages | None = None  # None in a grid


class _Level(NamedTuple):
    clients: float  # 0 without a limit, as is the rate
    rate: float
    stage: str | None
    side: AnySide


def pairs_of(base: Sequence[AnySide], candidate: Sequence[AnySide]) -> list[Pair]:
    """Each is a run's requests and its summaries. Empty if the runs are to be compared as wholes."""
    old, new = ([level for side in sides for level in _levels(side)] for sides in (base, candidate))
    if len(old) > 1 or len(new) > 1:
        return list(_paired_levels(old, new))
    return (
        _grid(base[0], candidate[0]) if isinstance(base[0], Side) and isinstance(candidate[0], Side) else []
    )


def _levels(side: AnySide) -> Iterator[_Level]:
    if isinstance(side, SummarySide):
        yield _Level(side.stated.concurrency or 0, side.stated.request_rate or 0, side.stated.stage, side)
    elif isinstance(side, Side):
        clients, rate = (
            np.nan_to_num(side.traffic.number([key])) for key in (CONCURRENCY_KEY, REQUEST_RATE_KEY)
        )
        tested = side.selection.boundary is Boundary.CLIENT or clients.any() or rate.any()
        codes, names = side.traffic.attribute_codes([STAGE_KEY])
        if not tested or len(stages := np.unique(codes[codes >= 0])) < 2:
            yield _Level(clients[0], rate[0], None, side)
            return
        for code in stages:
            first = int(np.argmax(codes == code))
            yield _Level(clients[first], rate[first], names[code], _of_one_level(side, codes == code))


def _of_one_level(side: Side, rows: Mask) -> Side:
    """The run's stated load is that of any of its levels."""
    own = {
        key: text for key, text in side.conditions.items() if key not in ("max_concurrency", "request_rate")
    }
    return replace(side.within(rows), conditions=own)


def _paired_levels(base: list[_Level], candidate: list[_Level]) -> Iterator[Pair]:
    def load(level: _Level) -> tuple[float, float]:
        return level.clients or np.inf, level.rate or np.inf

    def name(level: _Level) -> str:
        return level.stage or level.side.label

    left = sorted(candidate, key=load)
    for old in sorted(base, key=load):
        # A tester that picks a sweep's rates by itself picks slightly different ones each time.
        like = [e for e in left if e.clients == old.clients and isclose(e.rate, old.rate, rel_tol=SAME - 1)]
        like = [each for each in like if old.clients or old.rate or each.stage == old.stage]
        new = min(like, key=lambda each: (each.stage != old.stage, abs(each.rate - old.rate)), default=None)
        left = [each for each in left if each is not new]
        if new:
            yield Pair(name(old if old.stage else new), old.side, new.side, (old.stage, new.stage))
        else:
            yield Pair(name(old), old.side, None)
    yield from (Pair(name(each), None, each.side) for each in left)


def _grid(base: Side, candidate: Side) -> list[Pair]:
    """Its conditions are the labels that explain the latencies, and that were run as an experiment."""
    sides, size = (base, candidate), len(base.traffic)
    if any(side.selection.boundary is Boundary.SERVER or side.traffic.slim for side in sides):
        return []
    if size != len(candidate.traffic) or size > LARGEST_TEST:
        return []
    both = Traffic.of(pa.concat_tables([side.traffic.table for side in sides]))
    labels = {
        key: both.attribute(key).fill_null("none").to_numpy() for key in both.attributes.commonest_first()
    }
    labels[_LENGTH] = _lengths(both.prompt_tokens)
    labels = {key: each for key, each in sorted(labels.items()) if 1 < len(set(each)) <= _MOST_VALUES}

    def cells(keys: set[str]) -> Ints:
        frame = pd.DataFrame({key: labels[key] for key in sorted(keys)} | {"": np.zeros(2 * size)})
        return np.asarray(frame.groupby(list(frame), sort=False).ngroup(), np.int64).reshape(2, size)

    keys = set[str]()
    while left := labels.keys() - keys:
        least, best = min((_variance(sides, cells(keys | {key})), key) for key in left)
        if least >= _LEFT_VARIANCE * _variance(sides, cells(keys)):
            break
        keys.add(best)
    if not keys - {_LENGTH}:
        return []
    old, new = cells(keys)
    return [
        Pair(
            ", ".join(f"{key}={labels[key][row]}" for key in sorted(keys)),
            _of_one_level(base, old == cell),
            _of_one_level(candidate, new == cell),
        )
        for cell, row in zip(*np.unique(old, return_index=True), strict=True)
    ]


def _variance(sides: Sequence[Side], cells: Ints) -> float:
    """Within cells. Infinite unless each has repeats, as many on both sides, and ran by itself."""
    sizes, total = np.bincount(cells[0]), 0.0
    if sizes.min() < 2 or not np.array_equal(sizes, np.bincount(cells[1])):
        return np.inf
    for side, cell in zip(sides, cells, strict=True):
        traffic, order = side.traffic, np.argsort(side.traffic.arrival)
        overlaps = np.diff(traffic.arrival[order]) < traffic.e2e[order][:-1]
        if np.mean(overlaps & (np.diff(cell[order]) != 0)) > FEW:
            return np.inf
        logs = pd.DataFrame({each: np.log(np.maximum(traffic.metric_ms(each), LEAST_MS)) for each in Metric})
        total += logs.groupby(cell).var().mean().sum()
    return total


def _lengths(tokens: Floats) -> Ints:
    """The shortest of the prompts that are about as long as each; 0 if it is unknown."""
    sizes = np.unique(np.r_[0, known(tokens)])
    firsts = sizes[np.r_[True, sizes[1:] > SIMILAR_RATIO * sizes[:-1]]]
    return np.asarray(firsts[np.searchsorted(firsts, np.nan_to_num(tokens), side="right") - 1], np.int64)
