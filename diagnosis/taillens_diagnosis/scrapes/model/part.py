"""Which replicas and which time a model is made of, and the scrapes that allow none."""

import math
from dataclasses import replace

import numpy as np

from taillens_data.errors import NoDataError
from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import FEW, MIN_FOR_FIT
from taillens_diagnosis.scrapes.figures import counts
from taillens_diagnosis.scrapes.load import BUSY_BATCH, MIN_INTERVALS, Load
from taillens_diagnosis.scrapes.peers import MOST_PEERS
from taillens_diagnosis.scrapes.selection import Scrapes

_MOST_REQUESTS = 8000  # a fit replays them a few hundred times
_STEADY = 0.5  # of the spread that chance gives the requests in flight: only a closed loop stays within it


def no_model(why: str) -> NoDataError:
    return NoDataError(f"{why}, so nothing is predicted from the metrics. Record the engine's spans.")


def worst_peers(scrapes: Scrapes) -> Scrapes:
    """The replica that lost most time, and then the others of its model."""
    if scrapes.single or scrapes.from_logs:
        raise no_model("A log, or a scrape without a time, does not show the arrivals")
    loads = sorted(scrapes.loads, key=lambda load: -_lost_s(scrapes, load).sum())
    if any(load.history.role or load.only_prefills for group in scrapes.groups for load in group.loads):
        raise no_model("The scrapes are of prefill and decode pools")
    peers = replace(scrapes, loads=[load for load in loads if load.history.model == loads[0].history.model])
    if not (peers.counted and peers.gained(Signal.OUTPUT_TOKENS) and peers.total(lambda load: load.computed)):
        raise no_model("The scrapes count no requests, or not their tokens")
    lost = (peers.gained(Signal.FAILED) or 0) + peers.total(lambda load: load.abandoned.attempts)
    if (failed := lost / max(lost + (counts(peers).completed or 0), 1)) > FEW:
        raise no_model(f"A replay has no failures, and {failed:.0%} of the requests failed or were given up")
    if any(each.cause is Cause.PASSED_OVER for each in scrapes.faults):
        raise no_model("A replay does not pass requests over, as this engine did")
    moments = loads[0].history.time_ns[1:][peers.chosen(loads[0])]
    in_flight = sum(np.interp(moments, load.history.time_ns, load.in_flight) for load in peers.loads)
    usual, most = np.quantile(in_flight, [0.35, 1])
    if most >= BUSY_BATCH and most - usual <= _STEADY * math.sqrt(most):
        raise no_model(f"About {most:,.0f} requests were always in flight, as when clients wait for answers")
    return peers


def worst_part(scrapes: Scrapes, peers: Scrapes) -> Scrapes:
    """As many replicas, and as much of the time around the first one's losses, as a fit can replay."""
    worst = peers.loads[0]
    each = peers.requests / peers.intervals  # in an interval
    most = np.clip(_MOST_REQUESTS // (each * 2 * MIN_INTERVALS), 2, MOST_PEERS)
    loads, chosen = peers.loads[:: math.ceil(len(peers.loads) / most)], np.flatnonzero(peers.chosen(worst))
    width = min(max(int(_MOST_REQUESTS / (each * len(loads))), 2 * MIN_INTERVALS), len(chosen))
    first = chosen[np.argmax(np.convolve(_lost_s(scrapes, worst)[chosen], np.hamming(width), "valid"))]
    since_ns, until_ns = worst.history.time_ns[[first, first + width]].tolist()
    part = replace(peers, since_ns=since_ns, until_ns=until_ns)

    def shows_enough(load: Load) -> bool:
        own = part.chosen(load)
        requests = min(load.arrived[own].sum(), load.admitted[own].sum(), load.prompts[own].sum())
        return bool(requests >= MIN_FOR_FIT and (load.step[own] > 0).sum() >= MIN_INTERVALS)

    if not shows_enough(worst):
        needs = f"{MIN_FOR_FIT} arrivals on a replica, and its step times over {MIN_INTERVALS + 1} scrapes"
        raise no_model(f"A model needs {needs}")
    return replace(part, loads=list(filter(shows_enough, loads)))


def _lost_s(scrapes: Scrapes, load: Load) -> Floats:
    """To faults, in each interval. Without any, the busiest time is the worst."""
    own = (each.lost_s for each in scrapes.faults if each.load is load)
    return sum(own, load.spent_s * scrapes.chosen(load) / 100)
