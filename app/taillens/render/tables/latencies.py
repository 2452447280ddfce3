"""The tables of a diagnosis's latencies and load, and of where the time went."""

from collections.abc import Mapping

from taillens.render import phrases
from taillens.render.table import Cell, InMs, Table, rounded
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import Diagnosis, Distribution, Split
from taillens_diagnosis.ledger.causes import NAMES

_FIGURES: tuple[str | InMs, ...] = (*map(InMs, ("P50", "P95", "P99", "Max", "Mean")), "Count")


def latencies(result: Diagnosis) -> Table:
    sides = {str(result.boundary): result.metrics} | (
        {"client": result.client.metrics} if result.client else {}
    )
    rows: list[list[Cell]] = []
    for side, metrics in sides.items():
        for key, found in phrases.known_metrics(metrics).items():
            name, definition = phrases.METRICS[key]
            rows.append([name, side, *_figures(found), definition])
    return Table("All latencies", ["Metric", "At the", *_FIGURES, "Definition"], rows)


def gateway(result: Diagnosis) -> Table:
    named = {"E2E": result.gateway.e2e_ms, "Held": result.gateway.held_ms} if result.gateway else {}
    rows: list[list[Cell]] = [[name, *_figures(found)] for name, found in named.items() if found]
    note = "Held: the gateway's E2E less the server's. It includes the network and any retries."
    return Table("At the gateway", ["Metric", *_FIGURES], rows, note=note)


def _figures(found: Distribution) -> list[Cell]:
    return [*map(rounded, (found.p50, found.p95, found.p99, found.max, found.mean)), found.count]


def gateway_failures(result: Diagnosis) -> str | None:
    if not (side := result.gateway):
        return None
    statuses = ", ".join(
        f"{number:,} with status {status}" if status.isdecimal() else f"{number:,} with {status}"
        for status, number in side.failed_by_status.items()
    )
    return f"{side.failed:,} of {side.calls:,} calls failed" + (f": {statuses}" if statuses else "")


def histograms(result: Diagnosis) -> Table:
    rows: list[list[Cell]] = [
        [
            phrases.METRICS[key][0] if key in phrases.METRICS else key.removesuffix("_ms"),
            phrases.milliseconds(each.mean),
            *map(phrases.bounds, (each.p50, each.p95, each.p99)),
            f"{each.count:,}",
        ]
        for key, each in (result.scraped.histograms.items() if result.scraped else ())
    ]
    note = "The mean is exact. A histogram only bounds a percentile."
    header = ["Metric", "Mean", "P50", "P95", "P99", "Count"]
    return Table("All requests by the histograms, in ms", header, rows, left=1, note=note).known()


def load(result: Diagnosis) -> Table:
    peaks = (
        f"{phrases.WATERMARKS.get(signal, signal)} {phrases.watermark(signal, mark)}"
        for signal, mark in result.watermarks.items()
    )
    per_s = result.goodput.requests_per_s if result.goodput else None
    lines = {
        "Requests": ("in the sample, " if result.sampling else "") + phrases.outcomes(result.requests),
        "Gateway": gateway_failures(result),
        "Throughput": ", ".join(phrases.rates(result.throughput)) if result.throughput else None,
        "Goodput": None if per_s is None else f"{phrases.rate(per_s)} requests/s",
        "SLO": phrases.slo_met(result),
        "Peaks": "; ".join(peaks),
    }
    return Table("Load", ["", ""], [line for line in lines.items() if line[1]])


def phases(result: Diagnosis) -> Table:
    """Of the tail against the typical request. Scrapes alone give only those of the mean request."""
    tail, typical = result.tail, result.typical
    if tail and typical:
        parts = {
            phrases.phase_name(phase): (tail.phases_ms.get(phase), typical.phases_ms.get(phase))
            for phase in {**tail.phases_ms, **typical.phases_ms}
        }
        value = f"{phrases.milliseconds(tail.value_ms)} {phrases.split_unit(tail)}"
        return _split(
            f"Where the time went ({phrases.percentile_name(tail)} is {value})", tail, typical, parts
        )
    means = result.scraped.phases_ms if result.scraped else {}
    total = sum(means.values())
    rows: list[list[Cell]] = [[phrases.phase_name(phase), *_part(ms, total)] for phase, ms in means.items()]
    whole: list[Cell] = ["total", rounded(total), ""]
    return Table(
        "Where the mean request's time went", ["Phase", "ms", ""], [*rows, whole] if rows else [], left=1
    )


def causes(result: Diagnosis) -> Table:
    """Of the tail against the typical request. Scrapes alone give only the time lost by all requests."""
    tail, typical = result.tail, result.typical
    if tail and typical:
        parts = {
            NAMES[cause]: (tail.causes_ms.get(cause, 0), typical.causes_ms.get(cause, 0))
            for cause in sorted(NAMES, key=lambda cause: -tail.causes_ms.get(cause, 0))
            if phrases.worth_showing(cause, tail, typical)
        }
        return _split("Why", tail, typical, parts)
    lost = result.scraped.lost_ms if result.scraped else {}
    rows = [[NAMES[cause], words.duration(ms)] for cause, ms in lost.items()]
    note = "Summed over the requests, and estimated from the engine's own figures."
    return Table("Time lost", ["Cause", "About"], rows, left=1, note=note)


def _split(
    title: str, tail: Split, typical: Split, parts: Mapping[str, tuple[float | None, float | None]]
) -> Table:
    """`parts` gives each row's milliseconds in the tail and in the typical request."""
    slowest = f"{phrases.tail_name(tail)} ({words.count(tail.count, 'request')})"
    header = [f"mean {phrases.split_unit(tail)}", slowest, "", f"typical ({typical.count:,})", ""]
    rows = [
        [name, *_part(slow, tail.mean_ms), *_part(usual, typical.mean_ms)]
        for name, (slow, usual) in parts.items()
    ]
    total: list[Cell] = ["total", rounded(tail.mean_ms), "", rounded(typical.mean_ms), ""]
    return Table(title, header, [*rows, total] if rows else [], left=1)


def _part(ms: float | None, whole_ms: float) -> list[Cell]:
    return [rounded(ms), f"{ms / whole_ms:.0%}" if ms is not None and whole_ms else ""]
