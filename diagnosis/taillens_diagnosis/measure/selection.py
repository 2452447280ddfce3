"""Picks the requests that an analysis is about, and the time that they cover."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.errors import NoDataError
from taillens_data.joins.gateways import unserved
from taillens_data.tables import DURATION_KEY, STAGE_KEY, Boundary, Rows, Signal
from taillens_data.window import Window
from taillens_diagnosis.core.arrays import SECOND, Floats, Mask
from taillens_diagnosis.core.options import AnalysisOptions, Lengths
from taillens_diagnosis.core.results import Period
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import count
from taillens_diagnosis.measure.lengths import long_above
from taillens_diagnosis.measure.samples import watermarks


@dataclass(frozen=True)
class Scope:
    """The filters, resolved on the whole window."""

    boundary: Boundary
    window: Window  # without the warm-up
    length_class: Lengths | None
    long_prompt_tokens: int | None  # None where none is long
    long_output_tokens: int | None

    def long(self, traffic: Traffic) -> tuple[Mask, Mask]:
        """Whose prompt is long, and whose output."""
        return (
            traffic.prompt_tokens > (self.long_prompt_tokens or np.inf),
            traffic.output_tokens > (self.long_output_tokens or np.inf),
        )

    def selects(self, traffic: Traffic) -> Mask:
        chosen = arriving(traffic, self.window.since_ns, self.window.until_ns)
        for column, wanted in (("model", self.window.model), ("replica", self.window.replica)):
            if wanted is not None:
                chosen &= traffic.where(column, wanted)
        if self.window.where:
            chosen &= traffic.has_attributes(self.window.where)
        if self.length_class is not None:
            prompt, output = self.long(traffic)
            classes = {Lengths.LONG_PROMPT: prompt, Lengths.LONG_OUTPUT: output}
            chosen &= classes.get(self.length_class, ~prompt & ~output)
        return chosen


@dataclass(frozen=True)
class Selection:
    rows: Rows  # that it was made from
    scope: Scope
    everything: Traffic  # all requests at that boundary: the ledger needs the unselected ones too
    chosen: Mask
    traffic: Traffic  # the chosen ones
    long_prompt: Mask  # of the chosen ones
    long_output: Mask
    clients: Traffic | None  # the client's side, where the statistics are the server's
    period: Period
    unserved: Traffic  # the selected calls that failed at a gateway, and that no engine reported

    @property
    def boundary(self) -> Boundary:
        return self.scope.boundary


def select(rows: Rows, options: AnalysisOptions) -> Selection:
    if not rows.requests.num_rows:
        reasons = [*rows.warnings, *_peaks(rows)]
        raise NoDataError(" ".join(["There are no requests to diagnose.", *reasons]))
    everything, clients = sides(rows.requests)
    for column, wanted in (("model", options.window.model), ("replica", options.window.replica)):
        if wanted is not None:
            _require(everything, column, wanted)
    for key, value in options.window.where:
        _require_attribute(everything, key, value)
    scope = Scope(
        Boundary.SERVER if everything.where("boundary", Boundary.SERVER).any() else Boundary.CLIENT,
        _after_warm_up(everything, options),
        options.length_class,
        options.long_prompt_tokens or _long_above(everything.prompt_tokens),
        options.long_output_tokens or _long_above(everything.output_tokens[everything.completed]),
    )
    chosen = scope.selects(everything)
    if not chosen.any():
        raise NoDataError(f"None of the {len(everything):,} requests read lies in the selection; widen it.")
    traffic = everything.take(chosen)
    period = _period(everything, traffic, *_moments(everything, scope.window), rows)
    return Selection(
        rows,
        scope,
        everything,
        chosen,
        traffic,
        *scope.long(traffic),
        clients,
        period,
        _unserved(rows, scope),
    )


def sides(requests: pa.Table) -> tuple[Traffic, Traffic | None]:
    """The requests that the figures are of, which are the server's if it has any; and then the client's."""
    both = Traffic.of(requests)
    served = both.where("boundary", Boundary.SERVER)
    return (both.take(served), both.take(~served)) if served.any() and not served.all() else (both, None)


def arriving(traffic: Traffic, since_ns: int | None, until_ns: int | None) -> Mask:
    if since_ns is None and until_ns is None:
        return np.ones(len(traffic), dtype=np.bool_)
    since, until = _moments(traffic, Window(since_ns, until_ns))
    return (traffic.arrival >= since) & (traffic.arrival < until)


def _unserved(rows: Rows, scope: Scope) -> Traffic:
    """They have no model, replica or length, so a filter by those leaves them out."""
    calls, window = Traffic.of(unserved(rows.gateway_calls)), scope.window
    chosen = arriving(calls, window.since_ns, window.until_ns) & calls.has_attributes(window.where)
    return calls.take(np.flatnonzero(chosen & (not (window.model or window.replica or scope.length_class))))


def _peaks(rows: Rows) -> Iterator[str]:
    if not rows.samples.num_rows:
        return
    peaks = [
        f"{name.removesuffix('_bytes')} {mark.peak / 2**30:.1f} GiB"
        if name.endswith("_bytes")
        else f"{name} {mark.peak:{'.0%' if name == Signal.KV_USAGE else ',.0f'}}"
        for name, mark in watermarks(rows.samples).items()
    ]
    found = f"Found {count(rows.samples.num_rows, 'sample')}"
    yield f"{found}, with these peaks: {', '.join(peaks)}." if peaks else f"{found}."
    yield "Add the engine's spans, its /metrics, or a benchmark's results."


def _moments(traffic: Traffic, window: Window) -> tuple[float, float]:
    return (
        -np.inf if window.since_ns is None else float(window.since_ns - traffic.origin_ns),
        np.inf if window.until_ns is None else float(window.until_ns - traffic.origin_ns),
    )


def _long_above(tokens: Floats) -> int | None:
    return int(above) if np.isfinite(above := long_above(tokens)) else None


def _after_warm_up(traffic: Traffic, options: AnalysisOptions) -> Window:
    window = options.window
    if not (options.warmup_s or window.since_ns is not None or window.until_ns is not None):
        return window
    if np.isnan(traffic.arrival).all():
        raise NoDataError(
            "These requests have no start times, so a time range or warm-up cannot select among them."
        )
    if not options.warmup_s:
        return window
    arrivals = traffic.arrival[arriving(traffic, window.since_ns, window.until_ns)]
    if not len(arrivals):
        return window
    return replace(window, since_ns=traffic.epoch_ns(np.nanmin(arrivals) + options.warmup_s * SECOND))


def _require(traffic: Traffic, column: str, wanted: str) -> None:
    if not traffic.where(column, wanted).any():
        names = list(traffic.tally(column))
        there = f"there is {', '.join(map(repr, names[:10]))}" if names else f"none names its {column}"
        raise NoDataError(f"No request has the {column} {wanted!r}; {there}.")


def _require_attribute(traffic: Traffic, key: str, wanted: str) -> None:
    if traffic.has_attributes([(key, wanted)]).any():
        return
    if not (values := sorted(pc.unique(traffic.attribute(key)).drop_null().to_pylist())):
        raise NoDataError(no_such_attribute(traffic, key))
    raise NoDataError(f"No request has the {key} {wanted!r}; there is {', '.join(map(repr, values[:10]))}.")


def no_such_attribute(traffic: Traffic, key: str) -> str:
    keys = [] if traffic.slim else sorted(traffic.attributes.commonest_first()[:10])
    there = f" There is {', '.join(keys)}." if keys else ""
    return f"No request has the attribute {key!r}.{there} If a gateway sets it, add the gateway's spans."


def _stated_duration(everything: Traffic, traffic: Traffic, rows: Rows) -> float | None:
    """A load tester states it for a whole test, and for a whole level."""
    if (stated := rows.conditions.get("duration_s")) and len(traffic) == len(everything):
        return float(stated)
    stages = traffic.attribute(STAGE_KEY).unique().to_pylist()
    if len(stages) == 1 and everything.has_attributes([(STAGE_KEY, stages[0])]).sum() == len(traffic):
        return float(np.nan_to_num(traffic.number([DURATION_KEY])[0])) or None
    return None


def _period(everything: Traffic, traffic: Traffic, since: float, until: float, rows: Rows) -> Period:
    """First arrival to last finish, or the window's own edge where the traffic goes on beyond it."""
    first = np.fmin.reduce(traffic.arrival, initial=np.nan)
    if np.isnan(first):
        return Period(None, None, _stated_duration(everything, traffic, rows))
    start = since if (everything.arrival < since).any() else first
    last = np.fmax.reduce(traffic.arrival)
    late = np.flatnonzero(traffic.arrival >= last - np.fmax.reduce(traffic.e2e))
    last_finish = np.fmax.reduce(traffic.arrival[late] + traffic.e2e[late], initial=last)
    end = until if (everything.arrival >= until).any() else last_finish
    return Period(traffic.epoch_ns(start), traffic.epoch_ns(end), float(end - start) / SECOND or None)
