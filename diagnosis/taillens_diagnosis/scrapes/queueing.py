"""Why requests piled up: a full KV cache, a cap, uneven routing, or more work than the engine can do."""

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask, true_ranges
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import (
    FEW,
    HOT,
    KV_FULL,
    KV_ROOMY,
    MATERIAL,
    MIN_REPEATS,
    MOST,
    SIGMAS,
    SLOW,
)
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.scrapes.account import Account
from taillens_diagnosis.scrapes.history import GAUGES, higher_end
from taillens_diagnosis.scrapes.load import SHARE_S, SMOOTHING_S, Load
from taillens_diagnosis.scrapes.peers import PeerLoads
from taillens_diagnosis.scrapes.pools import BACKLOG_S

SATURATED_STEPS = 3  # times an empty step: a larger batch would then only make steps longer
_SATURATED_PREFILL = 0.7  # of a prefill replica's time: random arrivals queue up from about this load
PILED = 3  # times the usual requests in flight, from which they are a backlog
_LONG_QUEUE = 16  # waiting requests, which are a backlog at any load
_NOTICED_WAIT_S = 0.1  # short prompts at a high rate share each step, and wait for little more than one


def saturated(account: Account) -> Mask:
    load = account.load
    return np.fmax(account.step, load.step) >= SATURATED_STEPS * load.empty_step


def take_limits(account: Account) -> None:
    load, history = account.load, account.load.history
    running, waiting, usage = (history.gauge(each)[1:] for each in GAUGES)
    deferred = np.maximum(*(history.gauge(each)[1:] for each in (Signal.DEFERRED, Signal.TRANSFERRING)))
    preempted, full = history.gained(Signal.PREEMPTIONS), saturated(account)
    queued = (waiting - deferred >= 1) & history.unbroken
    # SGLang's decode replica keeps memory in reserve, so it makes requests wait well before it is full.
    no_room = (usage >= KV_FULL) | ((history.gauge(Signal.PREALLOCATING)[1:] >= 1) & (usage >= KV_ROOMY))
    short = ((queued & no_room) | (preempted > 0)) & ~(full & load.near(load.surge))
    short &= deferred <= running  # or else it is slow transfers that hold the memory
    if short.any():
        signs = (
            f"the KV cache reached {usage.max():.0%}" if no_room.any() else None,
            f"up to {count(round(waiting.max()), 'request')} waited" if queued.any() else None,
            f"there were {count(round(preempted.sum()), 'preemption')}" if preempted.any() else None,
        )
        # A gauge misses most of the moments at which the cache is full.
        mostly = (short & queued).sum() >= queued.sum() / 2
        where = load.near(short) | (mostly & ~full)
        account.take_waiting(Cause.KV_PRESSURE, where, "; ".join(filter(None, signs)))
    if history.from_log:  # without output, the queue may be behind one long prefill
        queued &= ~np.isnan(load.step)
    if (queued := queued & ~short & ~full).any() and not load.only_prefills:
        _take_cap(account, queued, full)


def _take_cap(account: Account, queued: Mask, full: Mask) -> None:
    history = account.load.history
    running, waiting, usage = (history.gauge(each)[1:] for each in GAUGES)
    cap = np.quantile(running[queued], MOST, method="higher")
    # A slot is empty for a step after its request ends.
    slack = max(1, FEW * cap) if cap > 3 else 0
    if history.role == "decode":  # a slow link keeps a queue at every scrape, so only the peak can be a cap
        cap, slack = running.max(), slack * (Signal.TRANSFERRING in history.gauges)
    at_cap = queued & (running >= cap - slack) & (running <= cap)
    if not at_cap.any():
        return
    first, last = np.flatnonzero(at_cap)[[0, -1]]
    # The cap held since the last scrape above it, and until the next: a restart can change the setting.
    above, capped = np.flatnonzero(running > cap), np.zeros(len(running), dtype=np.bool_)
    capped[above[above < first].max(initial=-1) + 1 : above[above > last].min(initial=len(running))] = True
    # Two scrapes can meet the same count by chance, but not with a long queue and an empty cache.
    plain = at_cap & (running == running.max()) & (waiting >= MATERIAL * cap) & (usage < KV_ROOMY)
    enough = at_cap.sum() >= MIN_REPEATS or plain.sum() >= 2
    flat = at_cap.sum() >= MOST * queued.sum() and running[first : last + 1].max() <= cap
    if cap and enough and flat and usage[at_cap].mean() < KV_ROOMY:
        evidence = f"running requests stopped at {cap:.0f} while up to {waiting[at_cap].max():,.0f} waited"
        if Signal.KV_USAGE in history.gauges:
            evidence += f", with the KV cache at most {usage[at_cap].max():.0%} full"
        account.take_waiting(Cause.SLOT_LIMIT, capped & ~full, evidence)


def take_imbalance(account: Account, group: PeerLoads) -> None:
    load, history = account.load, account.load.history
    if len(group.loads) < 2 or not all(each.counted for each in group.loads):
        return
    even = group.even_arrivals(load)
    got, due = history.around(load.arrived, SHARE_S), history.around(even, SHARE_S)
    peers_step = group.quickest_half_step(load)
    hot = (got >= HOT * due) & (got - due >= SIGMAS * np.sqrt(due * (1 - 1 / len(group.loads))))
    hot &= (load.step >= SLOW * peers_step) | account.noticed(np.zeros(len(got)), account.waiting_s)
    if (times := load.arrived[hot].sum() / max(even[hot].sum(), 1)) >= HOT:
        evidence = f"it got {times:.1f} times an even share of the requests"
        where = history.near(hot, max(load.lifetime_s, SHARE_S / 2))
        account.take(Cause.IMBALANCE, where, evidence, np.fmin(peers_step, load.usual_step))


def piled_up(load: Load, in_flight: Floats, waiting: Floats) -> Mask:
    return (in_flight >= PILED * (load.local_median(in_flight) + 1)) | (waiting >= _LONG_QUEUE)


def take_overload(account: Account) -> None:
    """Large batches make steps long, which is no fault. It takes a backlog, or a surge that slowed them."""
    load, history = account.load, account.load.history
    full, surge = saturated(account), load.near(load.surge)
    reach_s = max(SMOOTHING_S, load.lifetime_s)
    wait = history.ratio_around(account.waiting_s, np.maximum(load.admitted, load.arrived), reach_s)
    piled = piled_up(load, higher_end(load.in_flight), higher_end(history.gauge(Signal.WAITING)))
    slowed = account.step >= 2 * load.local_median(load.step)
    queued = wait > load.usual_ttft
    over = (full & piled & queued) | (surge & (full | slowed | queued))
    _take_overload(account, load.near(over))


def take_retries(account: Account) -> None:
    """A backlog in which clients gave up while the GPU got more prompts than usual. In a stall it gets fewer.

    Few counters show the work of those attempts, so the other causes would find the steps too long.
    """
    load, history = account.load, account.load.history
    waiting, full = history.gauge(Signal.WAITING), saturated(account)
    work, over = load.rate(load.computed + load.abandoned.tokens), np.zeros(len(full), dtype=np.bool_)
    more = full & (work >= HOT * load.local_median(work))
    for first, stop in zip(*true_ranges(higher_end(waiting) >= _LONG_QUEUE), strict=True):
        given_up = _given_up(account)[first:stop]
        many = (given_up * more[first:stop]).sum() >= max(MATERIAL * load.admitted[first:stop].sum(), 1)
        over[first:stop] = many
    over = load.near(over)
    _take_overload(account, over)
    account.settled |= over


def _given_up(account: Account) -> Floats:
    return account.load.abandoned.attempts + account.load.history.gained(Signal.CANCELLED)


def _take_overload(account: Account, over: Mask) -> None:
    if not over.any():
        return
    load, peak = account.load, np.nanmax(np.where(over, np.fmax(account.step, 0), 0))
    evidence = (
        f"work arrived faster than the engine can do it, with up to {load.in_flight.max():,.0f} requests in "
        f"flight and steps of {duration(1000 * peak)}, against {duration(1000 * load.empty_step)} at best"
    )
    usual = min(load.usual_step, SATURATED_STEPS * load.empty_step / 2)
    account.take(Cause.OVERLOAD, over, evidence + _retries(account, over), usual)


def _retries(account: Account, over: Mask) -> str:
    if (attempts := round(_given_up(account)[over].sum())) <= MATERIAL * account.load.admitted[over].sum():
        return ""
    return f". Clients gave up on {count(attempts, 'attempt')} or more, and their retries add to the load"


def take_prefill_overload(account: Account) -> None:
    load, history = account.load, account.load.history
    per_s = history.ratio_around(load.computed, history.seconds, BACKLOG_S)
    if (over := (per_s * load.token_s >= _SATURATED_PREFILL) & prefills_wait(account)).any():
        evidence = (
            "prompts arrived about as fast as the GPU can compute them, or faster: up to "
            f"{per_s.max():,.0f} tokens a second, with up to "
            f"{load.in_flight.max():,.0f} requests in flight"
        )
        where = history.near(over, BACKLOG_S)
        account.take_waiting(Cause.OVERLOAD, where, evidence + _retries(account, where))


def prefills_wait(account: Account) -> Mask:
    """Where prompts wait for long enough to double their time."""
    load = account.load
    wait_s = load.history.ratio_around(account.waiting_s, load.admitted, BACKLOG_S)
    return wait_s > max(load.usual_ttft, _NOTICED_WAIT_S)
