"""Time that a caller, a client or a gateway, waited beyond what the server knew of."""

import numpy as np

from taillens_diagnosis.core.arrays import MS, Floats, known
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.results import Outside
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import AT_LIMIT, MIN_EFFECT, MIN_FOR_MEDIAN, MOST
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.clients import at_client, slowest
from taillens_diagnosis.measure.gateway import gateway_e2e_ms
from taillens_diagnosis.measure.percentiles import Ranked
from taillens_diagnosis.measure.selection import Selection

# A caller always waits a little longer: up to 43 ms in real pairs of files, and more across a continent.
_LEAST_HELD_MS = 150
# The caller's percentile over the server's. A TTFT is short, so the network alone is a fair part of it.
_LEAST_RATIO = {Metric.E2E: MIN_EFFECT, Metric.TTFT: 2.0}


def outside(selection: Selection, percentile: float) -> Outside | None:
    """In the latency that it raises most. None unless the caller's is far above the server's."""
    seen = [("gateway", Metric.E2E, gateway_e2e_ms(selection))]
    if selection.clients is not None:
        seen += [
            ("client", each, at_client(selection.clients, selection.traffic, each)) for each in _LEAST_RATIO
        ]
    found = [_held(who, metric, ms, selection, percentile) for who, metric, ms in seen if ms is not None]
    return max(filter(None, found), key=lambda each: each.ratio, default=None)


def _held(
    caller: str, metric: Metric, caller_ms: Floats, selection: Selection, percentile: float
) -> Outside | None:
    server_ms = selection.traffic.metric_ms(metric)
    tail = slowest(caller_ms, server_ms, percentile)
    if tail is None or tail[1] < _LEAST_HELD_MS:
        return None
    held_ms = caller_ms - server_ms
    seen, served = (Ranked(ms[~np.isnan(held_ms)]).percentile(percentile) for ms in (caller_ms, server_ms))
    if not served or seen < _LEAST_RATIO[metric] * served:
        return None
    return Outside(caller, metric, *tail, seen / served, *_limit(selection, held_ms))


def _limit(selection: Selection, held_ms: Floats) -> tuple[int | None, bool]:
    """On the requests in flight, and whether it is each replica's."""
    traffic, everything = selection.traffic, selection.everything
    held = (held_ms >= _LEAST_HELD_MS) & ~np.isnan(traffic.arrival)
    if (limit := _in_flight_limit(everything, traffic.arrival[held], held_ms[held])) is not None:
        return limit, False
    worst = traffic.take(held).tally("replica")
    if not worst or len(everything.rows_by_replica) == 1:
        return None, False
    replica = max(worst, key=lambda name: worst[name])
    held &= traffic.where("replica", replica)
    own = everything.take(everything.rows_by_replica[replica])
    limit = _in_flight_limit(own, traffic.arrival[held], held_ms[held])
    return limit, limit is not None


def _in_flight_limit(served: Traffic, let_in: Floats, held_ms: Floats) -> int | None:
    """Behind a limit, a held request comes in only as another ends: each finds the same number in flight."""
    if len(let_in) < MIN_FOR_MEDIAN:
        return None
    end = served.arrival + served.e2e
    start, end = served.arrival[~np.isnan(end)], known(end)
    most = float(np.percentile(concurrency_at(start, end, start), 99))
    full = concurrency_at(start, end, let_in) >= (1 - AT_LIMIT) * most
    # A closed loop behind a slow network is always full too, but has no request waiting for a place.
    sent = let_in - held_ms * MS
    midway = (sent + let_in) / 2
    waiting = concurrency_at(start, end, midway) + concurrency_at(sent, let_in, midway) > most
    return round(most) if np.mean(full & waiting) >= MOST else None
