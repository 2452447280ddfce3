"""Sets the client's view of the requests beside the server's."""

import numpy as np
import pyarrow.compute as pc

from taillens_data.tables import STEPS
from taillens_diagnosis.core.arrays import floats, mask
from taillens_diagnosis.core.results import ClientSide
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.metrics import Gaps, distribution, latencies, with_gaps
from taillens_diagnosis.measure.selection import Selection


def selected_clients(selection: Selection) -> Traffic | None:
    """Those whose server side was selected, and those with none, unless they were sent at another time."""
    clients, period = selection.clients, selection.period
    if clients is None or selection.chosen.all():
        return clients
    ids = clients.table["request_id"]
    unreported = ~mask(pc.is_in(ids, selection.everything.table["request_id"]))
    if period.start_ns is not None and period.end_ns is not None:
        unreported &= clients.arrival >= period.start_ns - clients.origin_ns
        unreported &= clients.arrival <= period.end_ns - clients.origin_ns
    return clients.take(unreported | mask(pc.is_in(ids, selection.traffic.table["request_id"])))


def client_side(clients: Traffic, servers: Traffic) -> ClientSide:
    row = floats(pc.index_in(clients.table["request_id"], servers.table["request_id"]))
    joined = ~np.isnan(row)
    partner = row[joined].astype(np.int64)
    ttft, e2e = (
        distribution(clients.metric_ms(metric)[joined] - servers.metric_ms(metric)[partner])
        for metric in (Metric.TTFT, Metric.E2E)
    )
    # With no id in common the client did not keep the server's ids, and nothing is known to be missing.
    unreported = clients.table["request_id"].filter(~joined).to_pylist() if joined.any() else []
    gaps = Gaps.of(clients, clients.completed, STEPS.empty_table())
    return ClientSide(with_gaps(latencies(clients), gaps), int(joined.sum()), ttft, e2e, tuple(unreported))
