"""The tables of a prediction and of a search for settings."""

from collections.abc import Iterable, Mapping, Sequence

from taillens.render.phrases import METRICS, assignments, milliseconds, percent
from taillens.render.predictions import SHOWN_METRICS, PredictedP99
from taillens.render.table import Cell, InMs, Table, rounded
from taillens_diagnosis.whatif.results import Point, Prediction, Trial

_P99_TITLES = [InMs(f"P99 {METRICS[key][0]}") for key in SHOWN_METRICS]


def p99s(figures: Iterable[PredictedP99], title: str = "All predicted figures") -> Table:
    header: list[str | InMs] = [
        "Requests",
        "Count",
        InMs("Metric"),
        "P99 observed",
        "P99 replayed",
        "P99 predicted",
        "Likely",
    ]
    rows: list[list[Cell]] = [
        [
            each.group,
            each.predicted.count,
            METRICS[each.key][0],
            *(rounded(side.p99) if side else None for side in (each.observed, each.replayed, each.predicted)),
            f"{milliseconds(each.predicted.p99_low)} to {milliseconds(each.predicted.p99_high)}",
            f"{each.predicted.p99 / each.before_ms - 1:+.0%}" if each.before_ms else "",
            *(rounded(side.p50) for side in (each.observed or each.replayed, each.predicted)),
        ]
        for each in figures
    ]
    return Table(title, [*header, "Change", "P50 before", "P50 predicted"], rows, left=3)


def settings(result: Prediction) -> Table:
    rows = [
        [
            each.name,
            "no limit" if each.value == "0" and each.name != "max_wait_ms" else each.value,
            each.source,
        ]
        for each in result.current
    ]
    return Table("The engine as modelled", ["Setting", "Value", "Source"], rows)


def trials(tried: Iterable[Trial], title: str = "Settings tried") -> Table:
    rows: list[list[Cell]] = [
        [
            assignments(each.changes) or "as now",
            percent(each.attainment),
            _rate(each.capacity_per_s),
            *_p99_cells(each.p99_ms),
        ]
        for each in tried
    ]
    return Table(title, ["Settings", "In SLO, %", "Capacity/s", *_P99_TITLES], rows)


def curves(by_settings: Mapping[str, Sequence[Point]], title: str = "Throughput against latency") -> Table:
    rows: list[list[Cell]] = []
    for name, points in by_settings.items():
        for point in points:
            rates = map(_rate, (point.offered_per_s, point.requests_per_s, point.goodput_per_s))
            rows.append([name, *rates, percent(point.attainment), *_p99_cells(point.p99_ms)])
    header = ["Settings", "Offered/s", "Served/s", "Goodput/s", "In SLO, %"]
    return Table(title, [*header, *_P99_TITLES], rows)


def _p99_cells(p99_ms: Mapping[str, float]) -> list[Cell]:
    return [rounded(p99_ms.get(key)) for key in SHOWN_METRICS]


def _rate(per_s: float) -> float | None:
    return rounded(per_s) if per_s >= 1 else float(f"{per_s:.2g}")
