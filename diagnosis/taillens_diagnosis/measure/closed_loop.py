"""Finds closed loops: load tests in which a client sends its next request when its last answer ends.

With N clients, the k-th answer to end lets the (k + N)-th request leave. The time between the two is the lag.
"""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from taillens_data.tables import CONCURRENCY_KEY, REQUEST_RATE_KEY, STAGE_KEY, Boundary
from taillens_diagnosis.core.arrays import SECOND, Floats
from taillens_diagnosis.core.intervals import concurrency_at
from taillens_diagnosis.core.thresholds import LARGEST_TEST, MOST
from taillens_diagnosis.core.traffic import Traffic

_MIN_LAGS = 12  # fewer can match by chance
_AT_ONCE = 0.02  # of the usual latency: a shorter lag is only the client's own overhead
_OF_CHANCE = 0.1  # of the error with which ends would predict the arrivals of an open loop
_REGULAR = 0.3  # arrivals whose gaps vary by less than this share follow a clock
_MOST_THINKING = 4  # times the clients in flight, that a search allows for in all
_SAMPLED_LAGS = 300  # for each number of clients that is tried
_MIN_HELD = 0.2  # of the requests must have waited for a client, or the rate alone set the load
_ONE_BURST = 0.1  # of the usual latency: requests that left within this time left together


class Pacing(NamedTuple):
    """For each request, when its client could send it. In the unit of the times that it was found from."""

    clients: Floats  # it waits until fewer than this many are in flight; infinite in an open loop
    think: Floats  # and then for this long
    early: Floats  # it was due this long before it left
    opening: Floats  # 1 if it is in the burst with which several clients began


class ClosedLoop(NamedTuple):
    clients: int


def closed_loop(traffic: Traffic) -> ClosedLoop | None:
    """None for an open loop, and for a test with several numbers of clients."""
    clients = np.unique(pacing_of(traffic).clients)
    return ClosedLoop(int(clients[0])) if len(clients) == 1 and np.isfinite(clients[0]) else None


def pacing_of(traffic: Traffic) -> Pacing:
    """Each level of a test is judged by itself. Without start times, a stated loop is taken at its word."""
    stated, per_s = traffic.number([CONCURRENCY_KEY]), traffic.number([REQUEST_RATE_KEY])
    found = np.zeros((len(Pacing._fields), len(traffic)))
    found[0] = np.where(np.isnan(per_s) & (stated >= 1), stated, np.inf)
    levels = pc.dictionary_encode(traffic.attribute(STAGE_KEY).combine_chunks(), "encode").indices.to_numpy()
    if len(traffic) > LARGEST_TEST:
        return Pacing(*found)
    tested = traffic.where("boundary", Boundary.CLIENT)
    order = np.lexsort((traffic.arrival, levels))
    order = order[~np.isnan(traffic.arrival[order])]
    for rows in np.split(order, np.flatnonzero(np.diff(levels[order])) + 1) if len(order) else ():
        arrival = traffic.arrival[rows]
        e2e, most = np.nan_to_num(traffic.e2e[rows]), stated[rows[0]]
        if tested[rows[0]] and np.ptp(arrival) < _ONE_BURST * np.median(e2e):
            most = len(rows)  # a client for each request
        found[:, rows] = pacing(arrival, arrival + e2e, most, SECOND / per_s[rows[0]])
    return Pacing(*found)


def pacing(arrival: Floats, end: Floats, stated: float = np.nan, interval: float = np.nan) -> Pacing:
    """Of one level, in order of arrival. `interval` is the mean time between requests under a rate limit."""
    size, ends, latency = len(arrival), np.sort(end), float(np.median(end - arrival))
    open_loop = Pacing(np.full(size, np.inf), *np.zeros((3, size)))
    in_flight, stated = concurrency_at(arrival, end, arrival), np.minimum(stated, size)
    reached = stated >= 1 and in_flight.max() >= MOST * stated
    clients = int(stated) if reached else _seen(arrival, ends, in_flight, latency)
    if clients is None:
        return open_loop
    lags = np.maximum(arrival[clients:] - ends[:-clients], 0)
    think = np.r_[np.full(clients, np.median(lags) if len(lags) else 0.0), lags]
    due = np.minimum(arrival, arrival[clients - 1])
    if interval > 0:
        held = np.r_[np.zeros(clients, dtype=np.bool_), lags < _AT_ONCE * latency]
        if held.mean() < _MIN_HELD:
            return open_loop
        # A request that waited for a client was due at the stated rate, after the last that did not wait.
        places = np.arange(size)
        last = np.maximum.accumulate(np.where(held, 0, places))
        due = np.minimum(arrival, arrival[last] + (places - last) * interval)
        think = np.where(held, think, np.median(think[held]))
    at_once = clients > 1 and arrival[clients - 1] - arrival[0] < _ONE_BURST * latency
    return Pacing(
        np.full(size, float(clients)),
        think,
        arrival - due,
        np.where(np.arange(size) < clients, float(at_once), 0.0),
    )


def _seen(arrival: Floats, ends: Floats, in_flight: Floats, latency: float) -> int | None:
    """The number of clients with which the ends predict the arrivals, if any does."""
    busiest = int(in_flight.max())
    most = min(_MOST_THINKING * busiest, (len(arrival) + busiest - _MIN_LAGS) // 2)
    tried, gaps = np.arange(max(int(np.median(in_flight)) // 2, 1), most + 1), np.diff(arrival[most:])
    if not len(tried) or len(gaps) < _MIN_LAGS:
        return None
    later = np.arange(most, len(arrival), len(arrival) // _SAMPLED_LAGS + 1)
    lags = arrival[later] - ends[later - tried[:, None]]
    irregular = float(np.quantile(np.abs(gaps - np.median(gaps)), MOST))
    # At a constant rate equal requests also end just before others start, but only to within a gap.
    by_chance = gaps.mean() if irregular < _REGULAR * np.median(gaps) else latency / np.sqrt(busiest)
    thinking = np.median(lags, axis=1, keepdims=True)
    for errors, chance in ((np.abs(lags), by_chance), (np.abs(lags - thinking), irregular)):
        best = int(errors.mean(axis=1).argmin())
        if np.quantile(errors[best], MOST) < _OF_CHANCE * chance:
            return int(tried[best])
    return None
