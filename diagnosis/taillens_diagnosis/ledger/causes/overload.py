"""Time that passed because work arrived faster than the engine can do it."""

import math

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask, lower_quantile
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.intervals import Intervals, concurrency_at, union
from taillens_diagnosis.ledger.explanation import Advice, Changes, Deployment, Explanation, TailFacts
from taillens_diagnosis.ledger.remainder import Remainder

_BACKLOG_PREFILLS = 20  # a backlog of this many usual prefills is an overload, however long the answers are
_PREFILL_SHARES = (0, 0.25, 0.5, 0.75)  # of the replicas, that are tried as a prefill pool


def _more_replicas(run: Deployment) -> list[Changes]:
    return [{"replicas": run.replicas + max(run.replicas // 4, 1)}]


def _more_prefill(run: Deployment) -> list[Changes]:
    return [{"prefill_replicas": run.prefill_replicas + 1}] if run.prefill_replicas else []


def other_splits(run: Deployment) -> list[Changes]:
    """Of the same GPUs into prefill and decode pools. A closed loop cannot be replayed on those."""
    now, total = run.prefill_replicas, run.prefill_replicas + run.replicas
    tried = {now - 1, now + 1, *(round(total * share) for share in _PREFILL_SHARES)} - {now}
    sizes = [] if run.clients else sorted(each for each in tried if 0 <= each < total)
    return [{"prefill_replicas": each, "replicas": total - each} for each in sizes]


OTHER_SPLIT = Advice(
    "Move replicas between the prefill and decode pools.",
    "Restarts. The pool that shrinks gets busier.",
    propose=lambda run: [
        each for each in other_splits(run) if run.prefill_replicas and each["prefill_replicas"]
    ],
    needs_values=True,
    reroutes=True,
    only_if="disaggregated",
)


def _most_in_flight(run: Deployment) -> list[Changes]:
    """For one replica: the most that any of the quicker half of the requests met on arriving."""
    requests = run.requests
    met = concurrency_at(requests.arrival, requests.finish, requests.arrival)
    ttft = requests.first - requests.arrival
    return [{"max_in_flight": math.ceil(met[ttft <= np.median(ttft)].max() / run.replayed_replicas)}]


class Overload(Explanation):
    cause, name, order = Cause.OVERLOAD, "overload", 100
    remedies = (
        Advice(
            "Refuse requests while the engine is full (admission control).",
            "The refused requests fail, and their clients must retry.",
            "max_in_flight",
            _most_in_flight,
            predictable=False,
        ),
        OTHER_SPLIT,
        Advice(
            "Add a prefill replica.",
            "More GPUs.",
            propose=_more_prefill,
            needs_values=True,
            buys_gpus=True,
            only_if="prefill_pool",
        ),
        Advice("Add replicas.", "More GPUs.", propose=_more_replicas, buys_gpus=True),
    )

    def detect(self) -> bool:
        long, self._prefills_only = self.replays.long, not self.model.fitted.timeline.decode_steps.any()
        self._by_short = self._overloaded(~long, ~long)
        self._by_all = self._overloaded(np.ones_like(long), long)
        return True

    def claim(self, time: Remainder) -> Floats:
        by_all, by_short = (each.covered(time.since, time.until) for each in (self._by_all, self._by_short))
        overloaded = np.where(self.replays.long[time.rows], by_all, by_short)
        lost = time.left * np.minimum(overloaded / np.maximum(time.observed, 1e-12), 1)
        if not self.model.batches and not self._prefills_only:
            # Nobody shares steps while in the queue: a wait that no other cause claims is for the GPU itself.
            lost = np.maximum(time.unclaimed_wait, lost)
        # The replay lacks the work of the attempts that were given up, and so the time that it cost.
        unseen = self.model.abandoned.covered(time.since, time.until) / np.maximum(time.observed, 1e-12)
        # The clients of a closed loop wait for the engine, so their work never comes faster than it is done.
        is_open = np.isinf(time.requests.clients)
        return time.take(lost * is_open) + time.take_residual(time.residual * unseen * is_open)

    def _overloaded(self, who: Mask, judge: Mask) -> Intervals:
        """When the work of `who` came faster than the GPU could do it.

        Their marginal GPU time goes through a fluid queue. A busy period of that queue is an overload
        if its backlog grows past what the usual `judge` request needs alone.
        """
        if not judge.any():
            return Intervals()
        own, entry = self.replays.own, self.replays.current.timeline.entry
        rows = np.flatnonzero(who)[np.argsort(entry[who], kind="stable")]
        # What a hot replica got beyond an even share is imbalance.
        entry, work = entry[rows], own.marginal[rows] / self.replays.peers.load[rows]
        total = np.cumsum(work)
        done = total + np.maximum.accumulate(entry - (total - work))
        busy = union(entry, done)
        usual, prefill = (
            lower_quantile(each[judge], 0.5) for each in (own.prefill + own.decode, own.prefill)
        )
        piled = np.unique(busy.holding(entry[done - work - entry > min(usual, _BACKLOG_PREFILLS * prefill)]))
        if self._prefills_only:  # where any two prompts queue, only a long busy period shows a lack of GPUs
            piled = np.flatnonzero(np.bincount(busy.holding(entry).clip(0)) > _BACKLOG_PREFILLS)
        return union(*np.c_[np.array(busy)[:, piled], np.array(self.model.abandoned)])

    @classmethod
    def lost_to(cls, tail: TailFacts) -> str:
        return "to overload: work arrived faster than the engine can do it"
