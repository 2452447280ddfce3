"""Requests that wait while others are admitted: for their KV to arrive, or for an adapter's slot."""

import numpy as np

from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import KV_ROOMY, MAJORITY, MOST, UNDISTURBED
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.measure.unseen import waiting_for_adapters
from taillens_diagnosis.scrapes.account import Account
from taillens_diagnosis.scrapes.history import ratio
from taillens_diagnosis.scrapes.load import SHARE_S, Load, quantile
from taillens_diagnosis.scrapes.peers import PeerLoads
from taillens_diagnosis.scrapes.pools import BACKLOG_S
from taillens_diagnosis.scrapes.queueing import saturated

_FAIR_TRANSFER = 0.5  # of the time of its prefill: a quicker transfer is no fault
_FAIR_AT_ONCE = 2  # times the prefill, which does not include the wait for the step before it


def take_transfers(account: Account, group: PeerLoads, excused: Floats) -> Mask:
    """Takes the waits for KV that the metrics show. Returns the intervals in which they could hide one."""
    load, history = account.load, account.load.history
    decodes = history.role == "decode"
    # SGLang's decode replica waits through the prefill too, so the prefill's own time must be known.
    timed = any(Signal.PREFILL_SUM in each.history.counters for each in group.prefills)
    if not (timed or history.gained(Signal.LOADED_TOKENS).any()):
        return np.zeros(len(history.seconds), dtype=np.bool_)
    each_s = ratio(history.gained(Signal.TRANSFER_SUM), history.gained(Signal.TRANSFER_COUNT))
    moving = history.gauges.get(Signal.TRANSFERRING)
    if moving is None and Signal.ADAPTER_SLOTS not in history.gauges:
        moving = history.gauges.get(Signal.DEFERRED)
    share = each_s * np.nan if moving is None else ratio(_share_of_queue(load, moving) - excused, 1 - excused)
    share = np.where(np.isnan(each_s), share, ratio(each_s * load.admitted, account.waiting_s))
    source = "a prefill replica" if decodes else "outside the GPU"
    evidence = f"requests waited for their KV to come from {source}"
    if (slowest_s := quantile(each_s, 1)) > 0:
        evidence += f", and at worst the mean transfer took {duration(1000 * slowest_s)}"
    elif moving is not None:
        evidence += f", up to {moving.max():,.0f} at once"
    account.take_waiting(Cause.KV_TRANSFER, share >= MAJORITY, evidence)
    crowded = load.near(history.gauge(Signal.KV_USAGE)[1:] >= KV_ROOMY)
    return np.asarray(np.isnan(share) & ~crowded & decodes)


def excuse_usual_wait(account: Account, group: PeerLoads) -> Floats:
    """Takes the wait that any decode replica has out of the account, and returns its share of the queue.

    Where both halves of a request start at once, that wait includes the prefill.
    """
    load, history = account.load, account.load.history
    if history.role != "decode":
        return np.zeros(len(history.seconds))
    prefill_s = group.prefill_s(load) * load.admitted if group.prefills else load.token_s * load.prompt
    prefill_s, steps_s, waiting_s = (
        history.around(np.nan_to_num(each), BACKLOG_S)
        for each in (prefill_s, load.usual_ttft * load.admitted, load.waiting_s)
    )
    # A decode replica that seldom waits for less than the prefill gets its requests when that starts.
    at_once = load.waits_through_prefill or quantile(ratio(waiting_s, prefill_s), UNDISTURBED) >= MOST
    usual_s = _FAIR_AT_ONCE * prefill_s + steps_s if at_once else _FAIR_TRANSFER * prefill_s
    excused = np.minimum(np.nan_to_num(ratio(usual_s, waiting_s)), 1)
    account.waiting_s = account.waiting_s * (1 - excused)
    return excused


def take_passed_over(account: Account) -> None:
    load, history = account.load, account.load.history
    if (held := waiting_for_adapters(history.readings)) is None or not held.any():
        return
    slots, adapters = (history.gauge(each).max() for each in (Signal.ADAPTER_SLOTS, Signal.ADAPTERS))
    evidence = f"up to {count(round(held.max()), 'request')} waited for a LoRA adapter's slot, of {slots:.0f}"
    evidence += (
        f", while up to {adapters:.0f} adapters had requests"
        if adapters
        else " (a wait for a grammar to compile would look the same)"
    )
    # A gauge misses most short waits, so where it saw none, the reason is that of the rest.
    overall = held.sum() / history.gauge(Signal.WAITING).sum()
    where = np.nan_to_num(_share_of_queue(load, held), nan=overall) >= MAJORITY
    account.take_waiting(Cause.PASSED_OVER, where & ~saturated(account), evidence)


def _share_of_queue(load: Load, part: Floats) -> Floats:
    """NaN where no scrape saw a queue."""
    own, whole = (each[:-1] + each[1:] for each in (part, load.history.gauge(Signal.WAITING)))
    return load.history.ratio_around(own, whole, SHARE_S)
