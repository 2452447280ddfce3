"""The tables of a diagnosis."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.table import Cell, Table, rounded
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import (
    CulpritGroup,
    Diagnosis,
    MixedBatch,
    Split,
    Summary,
)
from taillens_diagnosis.ledger.causes import NAMES

if TYPE_CHECKING:
    import pandas as pd

_REQUEST_COLUMNS = {
    "request_id": "Request",
    "delay_ms": "Delay, ms",
    "e2e_ms": "E2E, ms",
    "ttft_ms": "TTFT, ms",
    "tpot_ms": "TPOT, ms",
    "prompt_tokens": "Prompt tokens",
    "output_tokens": "Output tokens",
}


def latencies(result: Summary, side: str | None = None) -> Table:
    """At the server and at the client, or on one `side`."""
    sides = {str(result.boundary): result.metrics} | (
        {"client": result.client.metrics} if result.client else {}
    )
    figures = ("P50", "P95", "P99", "Max", "Mean")
    rows: list[list[Cell]] = []
    for boundary in [side] if side else sides:
        for key, found in phrases.known_metrics(sides[boundary]).items():
            name, definition = phrases.METRICS[key]
            values = (rounded(getattr(found, figure.lower())) for figure in figures)
            rows.append([name, boundary, *values, found.count, definition])
    header = ["Metric", "At the", *(f"{figure}, ms" for figure in figures), "Count", "Definition"]
    return Table("All latencies", header, rows)


def phases(result: Summary) -> Table:
    tail, typical = result.tail, result.typical
    parts = {
        phrases.phase_name(phase): (tail.phases_ms.get(phase), typical.phases_ms.get(phase))
        for phase in {**tail.phases_ms, **typical.phases_ms}
    }
    value = f"{phrases.milliseconds(tail.value_ms)} {phrases.split_unit(tail)}"
    return _split(f"Where the time went ({phrases.percentile_name(tail)} is {value})", result, parts)


def causes(result: Summary) -> Table:
    tail, typical = result.tail, result.typical
    parts = {
        NAMES[cause]: (tail.causes_ms.get(cause, 0), typical.causes_ms.get(cause, 0))
        for cause in sorted(NAMES, key=lambda cause: -tail.causes_ms.get(cause, 0))
        if phrases.worth_showing(cause, tail, typical)
    }
    return _split("Why", result, parts)


def _split(title: str, result: Summary, parts: Mapping[str, tuple[float | None, float | None]]) -> Table:
    """`parts` gives each row's milliseconds in the tail and in the typical request."""
    tail, typical = result.tail, result.typical

    def cells(ms: float | None, split: Split) -> list[Cell]:
        return [rounded(ms), f"{ms / split.mean_ms:.0%}" if ms is not None and split.mean_ms else ""]

    slowest = f"{phrases.tail_name(tail)} ({words.count(tail.count, 'request')})"
    header = [f"mean {phrases.split_unit(tail)}", slowest, "", f"typical ({typical.count:,})", ""]
    rows = [[name, *cells(slow, tail), *cells(usual, typical)] for name, (slow, usual) in parts.items()]
    total: list[Cell] = ["total", rounded(tail.mean_ms), "", rounded(typical.mean_ms), ""]
    return Table(title, header, [*rows, total] if rows else [], left=1)


def batches(found: Sequence[MixedBatch], zone: Zone, most_ids: int = 3) -> Table:
    header = ["Rank", f"Start ({zone.label})", "Total delay, ms", "Delayed", "Worst, ms", "Longest prompt"]
    header += ["Longest output", "Idle slots, %", "Evidence", "Long requests", "Replica"]
    rows: list[list[Cell]] = [
        [
            rank,
            zone.exact(batch.start_ns)[5:21],
            round(batch.delay_ms),
            len(batch.short),
            round(max(batch.delays_ms, default=0)),
            batch.longest_prompt_tokens,
            batch.longest_output_tokens if batch.kind == "static" else None,
            None if batch.idle_share is None else round(batch.idle_share * 100),
            str(batch.evidence),
            ", ".join(batch.long[:most_ids]) + ", …" * (len(batch.long) > most_ids),
            batch.replica,
        ]
        for rank, batch in enumerate(found, start=1)
    ]
    return Table("The worst mixed batches", header, rows).known()


def culprits(groups: Sequence[CulpritGroup]) -> Table:
    header = [
        "Attribute",
        "Value",
        "Of the delay, %",
        "Of all requests, %",
        "Long requests",
        "Delay caused, ms",
    ]
    rows: list[list[Cell]] = []
    for each in groups:
        shares = (round(share * 100, 1) for share in (each.share_of_delay, each.share_of_requests))
        rows.append([each.attribute, each.value, *shares, each.culprits, round(each.delay_ms)])
    return Table("Who sends the long requests", header, rows)


def requests(frame: "pd.DataFrame", zone: Zone) -> Table:
    """From a frame with any of the requests' usual columns."""
    import pandas as pd

    def cell(name: str, value: Any) -> Cell:
        if pd.isna(value):
            return None
        return zone.exact(int(value)) if name == "arrival_ns" else rounded(value) if "_ms" in name else value

    titles = _REQUEST_COLUMNS | {"arrival_ns": f"Arrival ({zone.label})", "replica": "Replica"}
    names = [name for name in titles if name in frame]
    rows = list(zip(*([cell(name, value) for value in frame[name].tolist()] for name in names), strict=True))
    return Table("The slowest requests", [titles[name] for name in names], rows).known()


def classes(result: Diagnosis) -> Table:
    def length(name: str, above: int | None) -> str:
        return "any" if above is None else f"{name} ({'over' if name == 'long' else 'up to'} {above:,})"

    header = [
        "Prompt",
        "Output",
        "Count",
        "P99 TTFT, ms",
        "P99 TPOT, ms",
        "P99 E2E, ms",
        "Slowdown P50 / P99",
    ]
    rows: list[list[Cell]] = [
        [
            length(each.prompt, result.long_prompt_tokens),
            length(each.output, result.long_output_tokens),
            each.count,
            *(rounded(found.p99) if found else None for found in (each.ttft_ms, each.tpot_ms, each.e2e_ms)),
            f"{each.slowdown.p50:.1f}× / {each.slowdown.p99:.1f}×" if each.slowdown else None,
        ]
        for each in result.classes
    ]
    return Table("By length, in tokens", header, rows, left=2).known()


def conditions(known: Mapping[str, str]) -> Table:
    return Table("Conditions", ["Condition", "Value"], sorted(known.items()))
