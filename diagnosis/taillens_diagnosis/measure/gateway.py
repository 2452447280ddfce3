"""Sets a gateway's view of the requests beside the server's."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc

from taillens_data.joins.gateways import GATEWAY_COLUMNS, with_gateway_columns
from taillens_data.tables import Boundary, Rows
from taillens_diagnosis.core.arrays import MS, Floats, floats
from taillens_diagnosis.core.results import GatewaySide
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.clients import slowest
from taillens_diagnosis.measure.metrics import distribution
from taillens_diagnosis.measure.selection import Selection

_TOOK, _FAILURE = GATEWAY_COLUMNS


def gateway_side(rows: Rows, selection: Selection, percentile: float) -> GatewaySide | None:
    traffic, lost = _with_calls(rows, selection), selection.unserved
    if traffic is None or not (calls := len(traffic) - traffic.table[_TOOK].null_count + len(lost)):
        return None
    failures = Counter(traffic.tally(_FAILURE)) + Counter(lost.tally(_FAILURE))
    e2e, served = _e2e_ms(traffic), selection.traffic.e2e / MS
    return GatewaySide(
        calls,
        failures.total(),
        dict(failures.most_common()),
        distribution(e2e),
        distribution(np.maximum(e2e - served, 0)),
        *(slowest(e2e, served, percentile) or (None, None)),
    )


def gateway_e2e_ms(selection: Selection) -> Floats | None:
    """Of each selected request. None without a gateway."""
    traffic = _with_calls(selection.rows, selection)
    if traffic is None or traffic.table[_TOOK].null_count == len(traffic):
        return None
    return _e2e_ms(traffic)


def _with_calls(rows: Rows, selection: Selection) -> Traffic | None:
    traffic, calls = selection.traffic, rows.gateway_calls
    if not traffic.slim and calls.num_rows:
        traffic = Traffic(with_gateway_columns(traffic.table, calls), traffic.origin_ns)
    return traffic if selection.boundary is Boundary.SERVER and _TOOK in traffic.table.column_names else None


def _e2e_ms(traffic: Traffic) -> Floats:
    took = floats(pc.if_else(traffic.table[_FAILURE].is_null(), traffic.table[_TOOK], None))
    return np.where(np.isnan(traffic.e2e), np.nan, took / MS)
