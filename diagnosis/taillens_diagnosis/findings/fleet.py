"""The fleet table, from any evidence: a row for each replica against its peers, and replicas by time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from taillens_data.tables import PREFILL_REPLICA_KEY
from taillens_diagnosis.core.arrays import Ints
from taillens_diagnosis.core.results import Fleet, FleetHeatMap, FleetRow, Period
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.losses import Columns, Losses
from taillens_diagnosis.measure.groups import figures_of

_MOST_COLUMNS = 60
_WIDTHS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_DAY_S = 86_400
_EMPTY_CELL = (0, None, None, None, None)


def fleet(
    losses: Losses, period: Period, traffic: Traffic | None = None, slo: Slo | None = None
) -> Fleet | None:
    """Only a replica that has spans in `traffic` gets percentiles and an attainment."""
    if len(losses.rows) < 2:
        return None
    figures = (
        figures_of(traffic, {**_by_prefill_replica(traffic), **traffic.rows_by_replica}, slo)
        if traffic
        else {}
    )
    struck = {name: each.cause for each in reversed(losses.incidents) for name in each.replicas}
    counted, totals = all(row.requests is not None for row in losses.rows), Counter[str]()
    for row in losses.rows:
        totals[row.peer_group] += row.requests or 0

    def completed(row: FleetRow) -> FleetRow:
        if own := figures.get(row.replica):
            p99: dict[str, Any] = {f"{each}_p99_ms": own.p99_ms(each) for each in Metric}
            row = replace(row, attainment=own.attainment, **p99)
        load = (row.requests or 0) / total if counted and (total := totals[row.peer_group]) else None
        return replace(row, load_share=load, fault=row.fault or struck.get(row.replica))

    rows = tuple(sorted(map(completed, losses.rows), key=_worst_first))
    return Fleet(rows, _heat_map(losses, period, rows))


def _by_prefill_replica(traffic: Traffic) -> dict[str, Ints]:
    if traffic.table["transfer_ns"].null_count == len(traffic):
        return {}
    codes, names = traffic.attribute_codes([PREFILL_REPLICA_KEY])
    return {name: np.flatnonzero(codes == code) for code, name in enumerate(names)}


def _worst_first(row: FleetRow) -> tuple[bool, float, float, str]:
    return row.fault is None, -row.fault_share if row.fault else 0, -(row.e2e_p99_ms or 0), row.replica


def _heat_map(losses: Losses, period: Period, rows: Sequence[FleetRow]) -> FleetHeatMap | None:
    if period.start_ns is None or period.end_ns is None:
        return None
    least_s = (period.end_ns - period.start_ns) / 1e9 / (_MOST_COLUMNS - 1)
    width_ns = 10**9 * next((s for s in _WIDTHS_S if s >= least_s), _DAY_S * int(least_s // _DAY_S + 1))
    start_ns = period.start_ns // width_ns * width_ns
    columns = Columns(start_ns, width_ns, (period.end_ns - start_ns) // width_ns + 1)
    if not (cells := losses.cells(columns)):
        return None
    lines = [[cells.get((row.replica, at), _EMPTY_CELL) for at in range(columns.number)] for row in rows]
    grids: list[Any] = [
        tuple(tuple(cell[figure] for cell in line) for line in lines) for figure in range(len(_EMPTY_CELL))
    ]
    return FleetHeatMap(start_ns, width_ns, *grids)
