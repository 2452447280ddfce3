"""Latency by length class, so that starved long requests show as well as delayed short ones."""

from collections.abc import Iterator

import numpy as np

from taillens_diagnosis.arrays import Floats, Mask
from taillens_diagnosis.ledger.ledger import Ledger
from taillens_diagnosis.metrics import distribution
from taillens_diagnosis.results import LengthClass
from taillens_diagnosis.slo import Metric


def class_members(ledger: Ledger) -> Iterator[tuple[str, str, Mask]]:
    """The prompt class, the output class and the completed, selected requests of each class that has any."""
    prompts, outputs = ledger.long_prompt(), ledger.long_output()
    counted = ledger.selection.chosen & ledger.traffic.completed
    for prompt, by_prompt in (("short", ~prompts), ("long", prompts)):
        for output, by_output in (("short", ~outputs), ("long", outputs)):
            if (members := counted & by_prompt & by_output).any():
                yield prompt, output, members


def length_classes(ledger: Ledger) -> tuple[LengthClass, ...]:
    e2e, ttft, tpot = (ledger.traffic.metric_ms(metric) for metric in (Metric.E2E, Metric.TTFT, Metric.TPOT))
    slowdown = np.maximum(e2e / _alone_ms(ledger), 1)
    return tuple(
        LengthClass(
            prompt, output, int(who.sum()), *(distribution(each[who]) for each in (e2e, ttft, tpot, slowdown))
        )
        for prompt, output, who in class_members(ledger)
    )


def _alone_ms(ledger: Ledger) -> Floats:
    alone = np.full(len(ledger.traffic), np.nan)
    for replica, rows in ledger.each():
        if replica.account:
            scene = replica.account.model.scene
            time = replica.account.division.replays.alone.last + scene.costs.door
            alone[rows[scene.trace.row]] = time * scene.trace.clock.unit_ms
    return alone
