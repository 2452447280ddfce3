"""Shares the clients of a closed loop among the replicas. Each then replays a loop of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.measure.closed_loop import pacing
from taillens_diagnosis.whatif.replay_case import ReplayCase
from taillens_diagnosis.whatif.routing import in_order

_MIN_ROUNDS = 1.5  # requests for each client; with fewer the test would be only its opening burst
_ROUNDS = 4  # that the recorded requests are then repeated to


class Loop(NamedTuple):
    clients: float
    think: float = 0.0
    opening: float = 0.0  # between one client's first request and the next one's
    rate_limited: bool = False  # its requests stay due when they were


def recorded_loop(cases: Sequence[ReplayCase]) -> Loop | None:
    """Of cases on one clock. None for an open loop, and for a test with several numbers of clients."""
    requests, _ = in_order(cases)
    found = requests.clients, requests.think, requests.early
    clients, think, early = found if len(cases) == 1 else pacing(requests.arrival, requests.end)[:3]
    if np.isinf(clients[0]) or (clients != clients[0]).any():
        return None
    due = requests.arrival - early
    last = min(int(clients[0]), len(due)) - 1
    opening = (due[last] - due[0]) / max(last, 1)
    rate_limited = due[-1] - due[last] > requests.step
    return Loop(float(clients[0]), float(np.median(think)), float(opening), bool(rate_limited))


def in_loop(cases: Sequence[ReplayCase], loop: Loop) -> list[ReplayCase]:
    """A replica has as many of the clients as its requests kept busy."""
    busy = np.array([np.sum(case.requests.end - case.requests.arrival) for case in cases])
    shares = np.diff(np.round(np.cumsum(busy) / busy.sum() * loop.clients), prepend=0)
    start = min(case.requests.arrival[0] for case in cases if len(case.requests))
    return [
        replace(case, requests=_sent_by(case.requests, max(int(share), 1), loop, start))
        for case, share in zip(cases, shares, strict=True)
    ]


def _sent_by(requests: RequestTimeline, clients: int, loop: Loop, start: float) -> RequestTimeline:
    if 0 < len(requests) < _MIN_ROUNDS * clients:
        period = requests.end.max() - requests.arrival[0]
        repeats = range(int(np.ceil(_ROUNDS * clients / len(requests))))
        requests = RequestTimeline.concat([requests.later_by(k * period) for k in repeats])
    ones = np.ones(len(requests))
    due = start + np.minimum(np.arange(len(requests)), clients - 1) * loop.opening * loop.clients / clients
    early = requests.early if loop.rate_limited else requests.arrival - due
    return replace(requests, clients=clients * ones, think=loop.think * ones, early=early)
