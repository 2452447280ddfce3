"""Latency by length class, so that starved long requests show as well as delayed short ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.results import LengthClass
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings.record import LedgerRecord
from taillens_diagnosis.measure.metrics import distribution
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.measure.selection import Scope, Selection

Slowdowns = Mapping[tuple[str, str], tuple[Floats, Ints]]  # the distinct values, and how many have each
_DECIMALS = 3  # of a slowdown: far finer than the model, and it leaves few values to keep


def class_members(counted: Mask, long_prompt: Mask, long_output: Mask) -> Iterator[tuple[str, str, Mask]]:
    """The prompt class, the output class and the members of each class that has any."""
    for prompt, by_prompt in (("short", ~long_prompt), ("long", long_prompt)):
        for output, by_output in (("short", ~long_output), ("long", long_output)):
            if (members := counted & by_prompt & by_output).any():
                yield prompt, output, members


def slowdowns(record: LedgerRecord, scope: Scope) -> Slowdowns:
    """Each request's E2E over what it would take alone."""
    traffic, columns = record.traffic, record.columns
    slowdown = np.maximum(traffic.metric_ms(Metric.E2E) / columns.alone_ms, 1)
    classes = class_members(columns.chosen & ~np.isnan(slowdown), *scope.long(traffic))
    return {
        (prompt, output): np.unique(slowdown[who].round(_DECIMALS), return_counts=True)
        for prompt, output, who in classes
    }


def length_classes(selection: Selection) -> tuple[LengthClass, ...]:
    traffic, classes = selection.traffic, []
    for prompt, output, who in class_members(traffic.completed, selection.long_prompt, selection.long_output):
        # A few are picked out first, so that no metric is worked out for all the others.
        rows = np.flatnonzero(who) if 2 * who.sum() < len(who) else None
        latencies = {
            f"{metric}_ms": distribution(
                traffic.metric_ms(metric)[who] if rows is None else traffic.metric_ms(metric, rows)
            )
            for metric in Metric
        }
        classes.append(LengthClass(prompt, output, int(who.sum()), **latencies, slowdown=None))
    return tuple(classes)


def with_slowdowns(length_class: LengthClass, shards: Sequence[Slowdowns]) -> LengthClass:
    key = length_class.prompt, length_class.output
    if not (parts := [each[key] for each in shards if key in each]):
        return length_class
    values, counts = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(values)
    return replace(length_class, slowdown=Ranked(values[order], counts[order]).distribution())
