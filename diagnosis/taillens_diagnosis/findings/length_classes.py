"""Latency by length class, so that starved long requests show as well as delayed short ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from taillens_diagnosis.core.arrays import Mask
from taillens_diagnosis.core.results import LengthClass
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.measure.groups import figures_of
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.table.ledger import Ledger, long_lengths


def class_members(counted: Mask, long_prompt: Mask, long_output: Mask) -> Iterator[tuple[str, str, Mask]]:
    """The prompt class, the output class and the members of each class that has any."""
    for prompt, by_prompt in (("short", ~long_prompt), ("long", long_prompt)):
        for output, by_output in (("short", ~long_output), ("long", long_output)):
            if (members := counted & by_prompt & by_output).any():
                yield prompt, output, members


def length_classes(ledger: Ledger) -> tuple[LengthClass, ...]:
    selection = ledger.selection
    members = class_members(selection.traffic.completed, selection.long_prompt, selection.long_output)
    rows: dict[tuple[str, str], Any] = {
        (prompt, output): np.flatnonzero(who).astype(np.int32) for prompt, output, who in members
    }
    long_prompt, long_output = long_lengths(selection.scope)
    # Three decimals are far finer than the model, and leave few values to sort.
    slowdowns = ledger.sql(f"""
        SELECT prompt, output, list(slowdown ORDER BY slowdown), list(requests ORDER BY slowdown) FROM (
            SELECT if({long_prompt}, 'long', 'short') AS prompt, if({long_output}, 'long', 'short') AS output,
                round(greatest(e2e_ms / alone_ms, 1), 3) AS slowdown, count(*) AS requests
            FROM requests WHERE e2e_ms IS NOT NULL AND alone_ms > 0 GROUP BY ALL) GROUP BY ALL""")
    slowdown = {(prompt, output): Ranked(*map(np.array, lists)) for prompt, output, *lists in slowdowns}
    return tuple(
        LengthClass(
            *key,
            found.requests,
            found.latencies[Metric.E2E],
            found.latencies[Metric.TTFT],
            found.latencies[Metric.TPOT],
            slowdown[key].distribution() if key in slowdown else None,
        )
        for key, found in figures_of(selection.traffic, rows, None).items()
    )
