"""The tables of who was slow and who delayed them: requests, batches, length classes and tenants."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.table import Cell, InMs, Table, rounded
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import CulpritGroup, Diagnosis, LengthClass, MixedBatch, Tenant

if TYPE_CHECKING:
    import pandas as pd

_LEAST_EXCESS = 0.3  # of a group's share of the delay over its share of the requests, for it to be named
_P99S = (InMs("P99 TTFT"), InMs("P99 TPOT"), InMs("P99 E2E"))
_REQUEST_COLUMNS = {
    "request_id": "Request",
    "delay_ms": "Delay, ms",
    "e2e_ms": "E2E, ms",
    "ttft_ms": "TTFT, ms",
    "tpot_ms": "TPOT, ms",
    "prompt_tokens": "Prompt tokens",
    "output_tokens": "Output tokens",
}


def batches(found: Sequence[MixedBatch], zone: Zone, most: int | None = None, most_ids: int = 3) -> Table:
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
        for rank, batch in enumerate(found[:most], start=1)
    ]
    worst = f", the worst {len(rows)}" if len(rows) < len(found) else ""
    return Table(
        f"Long requests delayed short ones {words.count(len(found), 'time')}{worst}", header, rows
    ).known()


def notable(groups: Sequence[CulpritGroup]) -> list[CulpritGroup]:
    return [each for each in groups if each.excess >= _LEAST_EXCESS]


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

    header = ("Prompt", "Output", "Count", *_P99S, "Slowdown P50 / P99")
    rows: list[list[Cell]] = [
        [
            length(each.prompt, result.long_prompt_tokens),
            length(each.output, result.long_output_tokens),
            each.count,
            *_p99s(each),
            f"{each.slowdown.p50:.1f}× / {each.slowdown.p99:.1f}×" if each.slowdown else None,
        ]
        for each in result.classes
    ]
    return Table("By length, in tokens", header, rows, left=2).known()


def tenants(result: Diagnosis) -> Table:
    rows: list[list[Cell]] = [
        [
            f"({each.values:,} others)" if each.values > 1 else each.value or "(none)",
            each.requests,
            each.failed if result.requests.failed else None,
            *_p99s(each),
            *(
                None if share is None else phrases.percent(share)
                for share in (each.attainment, each.engine_share)
            ),
            *(
                None if ms is None else rounded(ms / 1000)
                for ms in (each.delay_caused_ms, each.delay_suffered_ms)
            ),
        ]
        for each in result.tenants
    ]
    use = ("In SLO, %", "Engine, %", "Caused, s", "Suffered, s")
    header = (result.group_by or "", "Requests", "Failed", *_P99S, *use)
    note = "Engine: its share of the busy time. Caused and suffered: delay between requests, summed."
    return Table(f"By {result.group_by}", header, rows, note=note).known()


def _p99s(group: LengthClass | Tenant) -> list[Cell]:
    return [rounded(found.p99) if found else None for found in (group.ttft_ms, group.tpot_ms, group.e2e_ms)]
