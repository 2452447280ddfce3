"""The tables of who was slow and who delayed them: requests, batches, length classes and tenants."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.table import Cell, InMs, Table, in_percent, rounded
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import CulpritGroup, Diagnosis, LengthClass, MixedBatch, Tenant

_LEAST_EXCESS = 0.3  # of a group's share of the delay over its share of the requests, for it to be named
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
    rows = [
        {
            "Rank": rank,
            f"Start ({zone.label})": zone.exact(batch.start_ns)[5:21],
            "Total delay, ms": round(batch.delay_ms),
            "Delayed": len(batch.short),
            "Worst, ms": round(max(batch.delays_ms, default=0)),
            "Longest prompt": batch.longest_prompt_tokens,
            "Longest output": batch.longest_output_tokens if batch.kind == "static" else None,
            "Idle slots, %": in_percent(batch.idle_share, None),
            "Evidence": str(batch.evidence),
            "Long requests": ", ".join(batch.long[:most_ids]) + (", …" if batch.long[most_ids:] else ""),
            "Replica": batch.replica,
        }
        for rank, batch in enumerate(found[:most], start=1)
    ]
    worst = f", the worst {len(rows)}" if len(rows) < len(found) else ""
    return Table.of(f"Long requests delayed short ones {words.count(len(found), 'time')}{worst}", rows)


def notable(groups: Sequence[CulpritGroup]) -> list[CulpritGroup]:
    return [each for each in groups if each.excess >= _LEAST_EXCESS]


def culprits(groups: Sequence[CulpritGroup]) -> Table:
    rows = [
        {
            "Attribute": each.attribute,
            "Value": each.value,
            "Of the delay, %": in_percent(each.share_of_delay),
            "Of all requests, %": in_percent(each.share_of_requests),
            "Long requests": each.culprits,
            "Delay caused, ms": round(each.delay_ms),
        }
        for each in groups
    ]
    return Table.of("Who sends the long requests", rows)


def requests(frame: pd.DataFrame, zone: Zone) -> Table:
    """From a frame with any of the requests' usual columns."""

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

    rows = [
        {
            "Prompt": length(each.prompt, result.long_prompt_tokens),
            "Output": length(each.output, result.long_output_tokens),
            "Count": each.count,
            **_p99s(each),
            "Slowdown P50 / P99": each.slowdown and f"{each.slowdown.p50:.1f}× / {each.slowdown.p99:.1f}×",
        }
        for each in result.classes
    ]
    return Table.of("By length, in tokens", rows, left=2)


def tenants(result: Diagnosis) -> Table:
    total = sum(each.requests for each in result.tenants)
    rows = [
        {
            result.group_by or "": f"({each.values:,} others)" if each.values > 1 else each.value or "(none)",
            "Requests": each.requests or None,
            "Of requests, %": in_percent(each.requests / total) if each.requests else None,
            "Of the delay, %": in_percent(each.delay_caused_share),
            "Failed": each.failed if result.requests.failed else None,
            **_p99s(each),
            "In SLO, %": None if each.attainment is None else phrases.percent(each.attainment),
            "Engine, %": None if each.engine_share is None else phrases.percent(each.engine_share),
            "Suffered, s": rounded(each.delay_suffered_ms and each.delay_suffered_ms / 1000),
        }
        for each in phrases.by_harm(result.tenants)
    ]
    note = (
        "First is the one that caused most delay for its share of the requests. Engine: its share of the "
        "busy time. Suffered: its delay by other requests, summed."
    )
    if not all(each.requests for each in result.tenants):
        note += " One without requests is filtered out, but delayed those in view."
    return Table.of(f"By {result.group_by}", rows, note=note)


def _p99s(group: LengthClass | Tenant) -> dict[InMs, Cell]:
    figures = {metric: getattr(group, f"{metric}_ms") for metric in phrases.LATENCIES}
    return {InMs(f"P99 {metric.upper()}"): rounded(each and each.p99) for metric, each in figures.items()}
