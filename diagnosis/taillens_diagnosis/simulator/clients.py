"""The clients of a closed loop, which send a request only when an answer has ended."""

from typing import NamedTuple

import numpy as np

from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.simulator.compiled import compiled


class Clients(NamedTuple):
    """For each request, in the order of sending. Empty in an open loop."""

    limit: Floats = np.empty(0)  # it is sent when fewer than this many are in flight
    think: Floats = np.empty(0)  # from the engine's last token of the answer before, to its entry
    due: Floats = np.empty(0)  # its earliest entry


OPEN_LOOP = Clients()


@compiled
def send(clients: Clients, entry: Floats, sent: int, finished: float, now: float) -> int:
    """Sets the entry of those that may be sent now that so many have finished. Returns how many have one."""
    while sent < len(clients.limit) and sent - finished < clients.limit[sent]:
        entry[sent] = max(clients.due[sent], now + clients.think[sent], entry[sent - 1] if sent else -np.inf)
        sent += 1
    return sent
