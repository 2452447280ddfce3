"""Divides each replica's delay among the causes, in the ledger's order."""

from collections.abc import Sequence

import numpy as np

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import SLOW
from taillens_diagnosis.scrapes.account import Account, Delay
from taillens_diagnosis.scrapes.deferred import excuse_usual_wait, take_passed_over, take_transfers
from taillens_diagnosis.scrapes.load import Load
from taillens_diagnosis.scrapes.logged import take_logged
from taillens_diagnosis.scrapes.peers import PeerLoads
from taillens_diagnosis.scrapes.prompts import take_prompts
from taillens_diagnosis.scrapes.queueing import (
    prefills_wait,
    take_imbalance,
    take_limits,
    take_overload,
    take_prefill_overload,
    take_retries,
)
from taillens_diagnosis.scrapes.speed import (
    behind_prefills,
    longest_gaps,
    slowdown,
    take_slow_prefills,
    take_slow_steps,
    take_stalls,
)


def delays_of(groups: Sequence[PeerLoads]) -> list[Delay]:
    return [delay for group in groups for load in group.loads for delay in _delays(load, group)]


def _delays(load: Load, group: PeerLoads) -> list[Delay]:
    account = Account(load)
    if load.history.from_log:
        take_logged(account, group)
        return account.delays
    if load.only_prefills:
        _take_prefills(account, group)
        return account.delays
    gaps = longest_gaps(load)
    prefilling = behind_prefills(load, gaps)
    own, peers = (np.where(load.near(prefilling), np.nan, each) for each in slowdown(load, group, gaps))
    excused = excuse_usual_wait(account, group)
    take_retries(account)
    take_stalls(account, gaps * ~prefilling)
    take_slow_steps(account, group, own, peers)
    if load.computed.any():
        take_prompts(account, gaps)
    take_limits(account)
    may_transfer = take_transfers(account, group, excused)
    take_passed_over(account)
    take_imbalance(account, group)
    take_overload(account)
    queue = "requests queued where they wait for their KV from a prefill replica, and no limit explains it"
    account.take_waiting(Cause.KV_TRANSFER, may_transfer, queue)
    everywhere = np.ones(len(gaps), dtype=np.bool_)
    account.take_waiting(Cause.UNEXPLAINED, everywhere, "requests waited in the queue")
    odd = np.fmax(own, peers) >= SLOW
    account.take(Cause.UNEXPLAINED, odd, "steps took far longer than usual for a while")
    return account.delays


def _take_prefills(account: Account, group: PeerLoads) -> None:
    take_slow_prefills(account, group)
    take_prompts(account, np.zeros(len(account.step)))
    take_limits(account)
    take_passed_over(account)
    take_imbalance(account, group)
    take_prefill_overload(account)
    account.take_waiting(Cause.UNEXPLAINED, prefills_wait(account), "prefills took far longer than usual")
