"""Sets the client's view of the requests beside the server's."""

import numpy as np
import pyarrow.compute as pc

from taillens_data.tables import STEPS
from taillens_diagnosis.core.arrays import Floats, floats, mask
from taillens_diagnosis.core.results import ClientSide
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.metrics import Gaps, distribution, latencies, with_gaps
from taillens_diagnosis.measure.percentiles import Ranked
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
    joined = mask(pc.is_in(clients.table["request_id"], servers.table["request_id"]))
    ttft, e2e = (
        distribution(at_client(clients, servers, metric) - servers.metric_ms(metric))
        for metric in (Metric.TTFT, Metric.E2E)
    )
    # Where none could be joined, nothing is known to be missing.
    unreported = clients.table["request_id"].filter(~joined).to_pylist() if joined.any() else []
    gaps = Gaps.of(clients, clients.completed, STEPS.empty_table())
    return ClientSide(with_gaps(latencies(clients), gaps), int(joined.sum()), ttft, e2e, tuple(unreported))


def at_client(clients: Traffic, servers: Traffic, metric: Metric) -> Floats:
    """For each of the server's requests, the latency that its client saw."""
    row = pc.index_in(servers.table["request_id"], clients.table["request_id"])
    return floats(pc.take(clients.metric_ms(metric), row))


def slowest(caller_ms: Floats, server_ms: Floats, percentile: float) -> tuple[float, float] | None:
    """The mean of a caller's slowest requests, and the part of it that the server did not see."""
    both = ~np.isnan(caller_ms + server_ms)
    if not both.any():
        return None
    tail = both & (caller_ms >= Ranked(caller_ms[both]).percentile(percentile))
    return float(caller_ms[tail].mean()), float(np.maximum(caller_ms[tail] - server_ms[tail], 0).mean())
