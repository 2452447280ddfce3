"""The tables of what scrapes say of all requests."""

from taillens.render import phrases
from taillens.render.table import Cell, Table, rounded
from taillens_diagnosis.core import words
from taillens_diagnosis.core.partial_results import Scraped
from taillens_diagnosis.ledger.causes import NAMES


def histograms(scraped: Scraped | None) -> Table:
    rows: list[list[Cell]] = [
        [
            phrases.METRICS[key][0] if key in phrases.METRICS else key.removesuffix("_ms"),
            phrases.milliseconds(each.mean),
            *map(phrases.bounds, (each.p50, each.p95, each.p99)),
            f"{each.count:,}",
        ]
        for key, each in (scraped.histograms.items() if scraped else ())
    ]
    note = "The mean is exact. A histogram only bounds a percentile."
    header = ["Metric", "Mean", "P50", "P95", "P99", "Count"]
    return Table("All requests by the histograms, in ms", header, rows, left=1, note=note).known()


def phases(scraped: Scraped) -> Table:
    total = sum(scraped.phases_ms.values())
    rows: list[list[Cell]] = [
        [phrases.phase_name(phase), rounded(ms), f"{ms / total:.0%}" if total else ""]
        for phase, ms in scraped.phases_ms.items()
    ]
    whole: list[Cell] = ["total", rounded(total), ""]
    return Table(
        "Where the mean request's time went", ["Phase", "ms", ""], [*rows, whole] if rows else [], left=1
    )


def losses(scraped: Scraped) -> Table:
    rows: list[list[Cell]] = [[NAMES[cause], words.duration(ms)] for cause, ms in scraped.lost_ms.items()]
    note = "Summed over the requests, and estimated from the scrapes."
    return Table("Time lost", ["Cause", "About"], rows, left=1, note=note)
