"""What a prediction needs of one replica: its requests and its engine, with times in ms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from taillens_data.tables import SESSION_KEYS
from taillens_diagnosis.core.arrays import MS, Ints, Mask, hashed
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.jitter import drift, with_jitter
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.ledger.counterfactuals import Counterfactuals
from taillens_diagnosis.measure.metrics import worst_gaps
from taillens_diagnosis.simulator.engine import Engine, Settings

MOST_REQUESTS = 30_000  # in one replay, so that the dozens of a prediction take seconds
MOST_REPLAYED = 200_000  # in all the cases of a run
_MOST_REPLICAS = 30  # that are replayed together; with more, each one's interval would be too short
_LATE_START = 0.1  # of an interval: a replica whose requests start later or end sooner does not cover it
_MOMENTS = 1000  # at which the usual batch is measured


class Usual(NamedTuple):
    """The steps that the costs were fitted on."""

    sequences: float  # that decode together
    context: float  # their tokens
    chunk: float  # of the step that the average prompt token is computed in
    drift: float  # the spread of the engine's speed over the run


@dataclass(frozen=True)
class PrefillPool:
    engine: Engine
    replicas: int
    routing: str
    handover: float  # from the end of a prefill until its decoder can admit it, at the least
    us_per_token: float | None  # of a transfer; None if each takes as long as it did


@dataclass(frozen=True)
class ReplayCase:
    replica: str
    requests: RequestTimeline  # `timed` marks those that count in the statistics
    pinned: Mask  # of the requests as they were
    engine: Engine
    usual: Usual
    tail_ns: Ints  # when the tail's requests among them arrived
    model: str | None  # requests can move only between replicas that serve the same one
    session_keys: Ints  # for each number in `requests.session`, one that is the same on every replica
    pool: PrefillPool | None = None  # that prefilled its `split` requests

    @property
    def in_tail(self) -> int:
        return len(self.tail_ns)

    @property
    def arrival_ns(self) -> Ints:
        return self.requests.clock.origin_ns + (self.requests.arrival * MS).astype(np.int64)


def replay_case(replays: Counterfactuals, traffic: Traffic, steps: pa.Table) -> ReplayCase:
    """Of all its requests, whichever are selected and slow. `for_tail` narrows it."""
    fitted, timeline, misses = replays.model.fitted, replays.model.fitted.workload, replays.misses
    requests = replace(
        timeline,
        finish=fitted.finish,
        reusable=np.where(misses.evicted, misses.usually_cached, timeline.cached),
        worst_gap=worst_gaps(traffic, steps)[timeline.row] / timeline.clock.unit_ms,
    )
    return ReplayCase(
        traffic.table["replica"][0].as_py(),
        requests.in_ms(),
        fitted.pinned,
        with_jitter(fitted).in_units_of(timeline.clock.unit_ms),
        usual_of(fitted.workload, fitted.settings, drift(fitted)),
        np.empty(0, dtype=np.int64),
        traffic.table["model"][0].as_py(),
        _session_keys(traffic, timeline),
    )


def for_tail(case: ReplayCase, chosen: Mask, tail: Mask) -> ReplayCase:
    """Of a long trace, the interval that holds most of the tail. Only the `chosen` requests count."""
    rows = _densest(tail, chosen)
    if (
        len(clients := np.unique(case.requests.clients[chosen])) == 1
    ):  # one level of a sweep is replayed alone
        rows = rows[case.requests.clients[rows] == clients[0]]
    requests = replace(case.requests, timed=case.requests.timed & chosen).take(rows)
    return replace(
        case, requests=requests, pinned=case.pinned[rows], tail_ns=case.arrival_ns[rows][tail[rows]]
    )


def within_limit(cases: Sequence[ReplayCase], replicas: int) -> tuple[ReplayCase, ...]:
    """One for each replica, preferring the first. Rerouting needs all of them to cover the same time."""
    by_replica: dict[str, ReplayCase] = {}
    for case in cases:
        by_replica.setdefault(case.replica, case)
    firsts = list(by_replica.values())
    too_many = sum(len(case.requests) for case in firsts) > MOST_REQUESTS
    if too_many and len(firsts) == replicas <= _MOST_REPLICAS and (shared := _same_interval(firsts)):
        return shared
    taken: list[ReplayCase] = []
    for case in firsts:
        if too_many and not _overlap(case, firsts[0]):
            continue  # it would seem idle beside the first
        if sum(len(each.requests) for each in (*taken, case)) <= MOST_REQUESTS:
            taken.append(case)
    return tuple(taken)


def _overlap(one: ReplayCase, other: ReplayCase) -> bool:
    own, others = (case.arrival_ns[case.requests.timed] for case in (one, other))
    return bool(own[0] <= others[-1] and others[0] <= own[-1])


def _same_interval(cases: Sequence[ReplayCase]) -> tuple[ReplayCase, ...]:
    """Of the time that holds most of the first one's tail. Empty if a replica's case lies elsewhere."""
    arrivals = np.sort(np.concatenate([case.arrival_ns for case in cases]))
    tail = np.zeros(len(arrivals), dtype=np.bool_)
    tail[np.minimum(np.searchsorted(arrivals, cases[0].tail_ns), len(tail) - 1)] = True
    since, until = arrivals[_densest(tail, np.ones_like(tail))[[0, -1]]]
    slack, cut = (until - since) * _LATE_START, []
    for case in cases:
        inside = (case.arrival_ns >= since) & (case.arrival_ns <= until)
        own = case.arrival_ns[inside & case.requests.timed]
        if not len(own) or own[0] > since + slack or own[-1] < until - slack:
            return ()
        cut.append(replace(case, requests=case.requests.take(inside), pinned=case.pinned[inside]))
    return tuple(cut)


def _session_keys(traffic: Traffic, timeline: RequestTimeline) -> Ints:
    """A hash of each session's id, above 0. Session 0 is none."""
    numbers, first = np.unique(timeline.session, return_index=True)
    names = traffic.first_attribute(SESSION_KEYS).take(timeline.row[first]).fill_null("")
    keys = np.zeros(numbers[-1] + 1, dtype=np.int64)
    keys[numbers] = (hashed(names) >> 2).astype(np.int64) + 1
    keys[0] = 0
    return keys


def usual_of(timeline: RequestTimeline, settings: Settings, speed_drift: float) -> Usual:
    moments = timeline.first[:: len(timeline) // _MOMENTS + 1]
    sequences, context = (
        float(concurrency_at(timeline.first, timeline.finish, moments, each).mean())
        for each in (None, timeline.prompt + timeline.output / 2)
    )
    most = min(settings.max_num_batched_tokens, settings.long_prefill_token_threshold)
    chunk = float(np.average(np.minimum(timeline.computed, most), weights=timeline.computed))
    return Usual(sequences, context, chunk, speed_drift)


def _densest(tail: Mask, chosen: Mask) -> Ints:
    if len(tail) <= MOST_REQUESTS:
        return np.arange(len(tail))
    # A little before the first of them must be replayed too, and so must the selected ones.
    worth = np.cumsum(np.r_[0, tail + chosen / len(tail)])
    held = worth[MOST_REQUESTS:] - worth[:-MOST_REQUESTS]
    best = np.flatnonzero(held >= held.max() - 1e-9)
    return np.arange(MOST_REQUESTS) + int(best[len(best) // 2])
