"""The tables of a prediction and of a search for settings."""

from collections.abc import Iterable, Mapping, Sequence

from taillens.render.phrases import METRICS, assignments, milliseconds, percent
from taillens.render.predictions import SHOWN_METRICS, PredictedP99
from taillens.render.table import Cell, InMs, Table, rounded
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.whatif.results import Capacity, Level, Prediction, Trial


def p99s(figures: Sequence[PredictedP99], title: str = "All predicted figures") -> Table:
    header: list[str | InMs] = [
        "Requests",
        "Count",
        InMs("Metric"),
        "P99 estimated" if any(each.estimated for each in figures) else "P99 observed",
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
            f"{each.predicted.p99 / each.before_ms - 1:+z.0%}" if each.before_ms else "",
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
    rows = (
        {
            "Settings": assignments(each.changes) or "as now",
            "In SLO, %": percent(each.attainment),
            "Most users": each.max_concurrency,
            "Capacity/s": _rate(each.capacity_per_s),
            **_p99_cells(each.p99_ms),
        }
        for each in tried
    )
    return Table.of(title, rows)


def curves(by_settings: Mapping[str, Sequence[Level]], title: str = "Throughput against latency") -> Table:
    rows = ({"Settings": name, **_level_cells(each)} for name, own in by_settings.items() for each in own)
    return Table.of(title, rows)


def levels(result: Capacity) -> Table:
    rows = []
    for each in result.levels:
        source = "predicted" if not each.measured else "summary" if each.finding is None else "measured"
        rows.append({"Level": source, **_level_cells(each), "Cause": each.cause and NAMES[each.cause]})
    return Table.of("Levels", rows).without("Goodput/s", "P99 Worst gap, ms")


def _level_cells(level: Level) -> dict[str | InMs, Cell]:
    met: Cell = None if level.attainment is None else percent(level.attainment)
    if bounds := level.attainment_bounds:
        met = f"{percent(bounds.low):g} to {percent(bounds.high or 0):g}"
    return {
        "Users": level.concurrency,
        "Offered/s": _rate(level.offered_per_s),
        "Served/s": _rate(level.requests_per_s),
        "Output tok/s": _rate(level.output_tokens_per_s),
        "Goodput/s": _rate(level.goodput_per_s),
        "In SLO, %": met,
        **_p99_cells(level.p99_ms),
    }


def _p99_cells(p99_ms: Mapping[str, float]) -> dict[str | InMs, Cell]:
    return {InMs(f"P99 {METRICS[key][0]}"): rounded(p99_ms.get(key)) for key in SHOWN_METRICS}


def _rate(per_s: float | None) -> float | None:
    return rounded(per_s) if per_s is None or per_s >= 1 else float(f"{per_s:.2g}")
