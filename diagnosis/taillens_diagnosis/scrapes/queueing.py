"""Why requests piled up: a full KV cache, a cap, uneven routing, or more work than the GPU can do."""

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.scrapes.account import Account
from taillens_diagnosis.scrapes.history import GAUGES
from taillens_diagnosis.scrapes.load import SIGMAS, SMOOTHING_S, Load, ratio
from taillens_diagnosis.scrapes.peers import PeerLoads

KV_FULL = 0.9  # the next request does not fit well before the last block is taken
_KV_ROOMY = 0.5  # above it, memory that is reserved for answers may be what holds requests back
SATURATED_STEPS = 3  # times an empty step: a larger batch would then only make steps longer
_SATURATED_PREFILL = 0.7  # of the time
_CAP_SLACK = 0.08  # of a cap, and at least one: a slot is empty for a step after its request ends
_AT_CAP = 0.75  # of the scrapes that saw a queue, the share that must be at the cap
_MIN_AT_CAP = 3  # scrapes that must see the queue at the cap
_PLAIN_QUEUE = 0.25  # of the cap: with so long a queue, two scrapes are enough
_ROUTING_S = 30  # over which a replica's share of the arrivals is measured
HOT = 1.35  # times an even share of the requests
HOT_STEP = 1.3  # times the peers' step
_PILED = 3  # times the usual requests in flight
_LONG_QUEUE = 16  # requests waiting
_BACKLOG_TTFTS = 3  # of waiting: chance queues a few prompts behind each other on any busy engine


def saturated(account: Account) -> Mask:
    load = account.load
    prefill = 1 - load.pace / load.step
    return (np.fmax(account.step, load.step) >= SATURATED_STEPS * load.empty_step) | (
        prefill >= _SATURATED_PREFILL
    )


def take_limits(account: Account) -> None:
    load, history = account.load, account.load.history
    _, waiting, usage = (history.gauge(each)[1:] for each in GAUGES)
    preempted, full = history.gained(Signal.PREEMPTIONS), saturated(account)
    queued = (waiting >= 1) & history.unbroken
    short = ((queued & (usage >= KV_FULL)) | (preempted > 0)) & ~(
        full & history.near(load.surge, load.lifetime_s)
    )
    if short.any():
        signs = (
            f"the KV cache reached {usage.max():.0%}" if usage.max() >= KV_FULL else None,
            f"up to {count(round(waiting.max()), 'request')} waited" if queued.any() else None,
            f"there were {count(round(preempted.sum()), 'preemption')}" if preempted.any() else None,
        )
        # A gauge misses most of the moments at which the cache is full.
        mostly = (short & queued).sum() >= queued.sum() / 2
        where = history.near(short, load.lifetime_s) | (mostly & ~full)
        account.take_waiting(Cause.KV_PRESSURE, where, "; ".join(filter(None, signs)))
    if history.from_log:  # without output, the queue may be behind one long prefill
        queued &= ~np.isnan(load.step)
    if (queued := queued & ~short & ~full).any():
        _take_cap(account, queued, full)


def _take_cap(account: Account, queued: Mask, full: Mask) -> None:
    history = account.load.history
    running, waiting, usage = (history.gauge(each)[1:] for each in GAUGES)
    cap = np.quantile(running[queued], _AT_CAP, method="higher")
    slack = max(1, _CAP_SLACK * cap) if cap > 3 else 0
    at_cap = queued & (running >= cap - slack) & (running <= cap)
    first, last = np.flatnonzero(at_cap)[[0, -1]]
    # The cap held since the last scrape above it, and until the next: a restart can change the setting.
    above, capped = np.flatnonzero(running > cap), np.zeros(len(running), dtype=np.bool_)
    capped[above[above < first].max(initial=-1) + 1 : above[above > last].min(initial=len(running))] = True
    # Two scrapes can meet the same count by chance, but not with a long queue and an empty cache.
    plain = at_cap & (running == running.max()) & (waiting >= _PLAIN_QUEUE * cap) & (usage < _KV_ROOMY)
    enough = at_cap.sum() >= _MIN_AT_CAP or plain.sum() >= 2
    flat = at_cap.sum() >= _AT_CAP * queued.sum() and running[first : last + 1].max() <= cap
    # In a log, the same few long requests can be running at every line.
    roomy = _KV_ROOMY if np.ptp(running[at_cap]) or history.from_log else KV_FULL
    if cap and enough and flat and usage[at_cap].mean() < roomy:
        evidence = f"running requests stopped at {cap:.0f} while up to {waiting[at_cap].max():,.0f} waited"
        if Signal.KV_USAGE in history.gauges:
            evidence += f", with the KV cache at most {usage[at_cap].max():.0%} full"
        account.take_waiting(Cause.SLOT_LIMIT, capped & ~full, evidence)


def take_imbalance(account: Account, group: PeerLoads) -> None:
    load, history = account.load, account.load.history
    if len(group.loads) < 2 or not all(each.counted for each in group.loads):
        return
    even = group.even_arrivals(load)
    got, due = history.around(load.arrived, _ROUTING_S), history.around(even, _ROUTING_S)
    peers_step = group.quickest_half_step(load)
    hot = (got >= HOT * due) & (got - due >= SIGMAS * np.sqrt(due * (1 - 1 / len(group.loads))))
    hot &= (load.step >= HOT_STEP * peers_step) | account.noticed(np.zeros(len(got)), account.waiting_s)
    if (times := load.arrived[hot].sum() / max(even[hot].sum(), 1)) >= HOT:
        evidence = f"it got {times:.1f} times an even share of the requests"
        where = history.near(hot, max(load.lifetime_s, _ROUTING_S / 2))
        account.take(Cause.IMBALANCE, where, evidence, np.fmin(peers_step, load.usual_step))


def piled_up(load: Load, in_flight: Floats, waiting: Floats) -> Mask:
    return (in_flight >= _PILED * (load.local_median(in_flight) + 1)) | (waiting >= _LONG_QUEUE)


def take_overload(account: Account) -> None:
    """Long steps alone are the price of throughput. It takes a backlog, or a surge that slowed them."""
    load, history = account.load, account.load.history
    full, surge = saturated(account), history.near(load.surge, load.lifetime_s)
    reach_s = max(SMOOTHING_S, load.lifetime_s)
    wait = ratio(
        history.around(account.waiting_s, reach_s),
        history.around(np.maximum(load.admitted, load.arrived), reach_s),
    )
    most = [np.maximum(each[:-1], each[1:]) for each in (load.in_flight, history.gauge(Signal.WAITING))]
    piled = piled_up(load, *most)
    slowed = account.step >= 2 * load.local_median(load.step)
    over = (full & piled & (wait > _BACKLOG_TTFTS * load.usual_ttft)) | (
        surge & (full | slowed | (wait > load.usual_ttft))
    )
    if over.any():
        peak = np.nanmax(np.where(over, np.fmax(account.step, 0), 0))
        evidence = (
            f"work arrived faster than the GPU can do it, with up to {load.in_flight.max():,.0f} requests in "
            f"flight and steps of {duration(1000 * peak)}, against {duration(1000 * load.empty_step)} at best"
        )
        usual = min(load.usual_step, SATURATED_STEPS * load.empty_step / 2)
        account.take(Cause.OVERLOAD, history.near(over, load.lifetime_s), evidence, usual)
