"""Picks the requests that a question is about, and the time that they cover."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from taillens_data.errors import NoDataError
from taillens_data.tables import Boundary, Rows
from taillens_diagnosis.arrays import SECOND, Mask, known
from taillens_diagnosis.histograms import describe_bounds
from taillens_diagnosis.question import Question
from taillens_diagnosis.results import Period
from taillens_diagnosis.traffic import Traffic


@dataclass(frozen=True)
class Selection:
    boundary: Boundary
    everything: Traffic  # all requests at that boundary: the ledger needs the unselected ones too
    chosen: Mask
    traffic: Traffic  # the chosen ones
    clients: Traffic | None  # the client's side, where the figures are the server's
    period: Period


def select(rows: Rows, question: Question) -> Selection:
    if not rows.requests.num_rows:
        reasons = [*rows.warnings, *describe_bounds(rows.samples, question.percentile)]
        raise NoDataError(" ".join(["There are no requests to diagnose.", *reasons]))
    both = Traffic.of(rows.requests)
    served = both.where("boundary", Boundary.SERVER)
    boundary = Boundary.SERVER if served.any() else Boundary.CLIENT
    everything = both.take(served) if served.any() else both
    since, until = _bounds(everything, question)
    chosen = _arriving(everything, since, until)
    for column, wanted in (("model", question.window.model), ("replica", question.window.replica)):
        if wanted is not None:
            chosen &= _named(everything, column, wanted)
    if not chosen.any():
        raise NoDataError(f"None of the {len(everything):,} requests read lies in the selection; widen it.")
    traffic = everything.take(chosen)
    clients = both.take(~served) if served.any() and not served.all() else None
    return Selection(
        boundary, everything, chosen, traffic, clients, _period(everything, traffic, since, until, rows)
    )


def _bounds(traffic: Traffic, question: Question) -> tuple[float, float]:
    window, arrivals = question.window, known(traffic.arrival)
    since = -np.inf if window.since_ns is None else float(window.since_ns - traffic.origin_ns)
    until = np.inf if window.until_ns is None else float(window.until_ns - traffic.origin_ns)
    if not len(arrivals) and (question.warmup_s or np.isfinite([since, until]).any()):
        raise NoDataError(
            "These requests have no start times, so a time range or warm-up cannot select among them."
        )
    if question.warmup_s:
        since = max(since, arrivals.min() + question.warmup_s * SECOND)
    return since, until


def _arriving(traffic: Traffic, since: float, until: float) -> Mask:
    if np.isinf([since, until]).all():
        return np.ones(len(traffic), dtype=np.bool_)
    return (traffic.arrival >= since) & (traffic.arrival < until)


def _named(traffic: Traffic, column: str, wanted: str) -> Mask:
    matches = traffic.where(column, wanted)
    if not matches.any():
        names = sorted(pc.unique(traffic.table[column]).drop_null().to_pylist())
        there = f"there is {', '.join(map(repr, names[:10]))}" if names else f"none names its {column}"
        raise NoDataError(f"No request has the {column} {wanted!r}; {there}.")
    return matches


def _period(everything: Traffic, traffic: Traffic, since: float, until: float, rows: Rows) -> Period:
    """First arrival to last finish, or the window's own edge where the traffic goes on beyond it."""
    arrivals = known(traffic.arrival)
    if not len(arrivals):
        stated = rows.conditions.get("duration_s")
        return Period(None, None, float(stated) if stated and len(traffic) == len(everything) else None)
    start = since if (everything.arrival < since).any() else arrivals.min()
    last_finish = np.nanmax(traffic.arrival + np.nan_to_num(traffic.e2e))
    end = until if (everything.arrival >= until).any() else last_finish
    return Period(traffic.epoch_ns(start), traffic.epoch_ns(end), float(end - start) / SECOND or None)
