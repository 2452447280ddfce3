"""Each replica's scrapes, aligned: gauges at every scrape, and what the counters gained between two."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.errors import InputError
from taillens_data.joins.arrays import with_column
from taillens_data.joins.targets import EVENTS, labels_of, target_of
from taillens_data.tables import Signal
from taillens_diagnosis.core.arrays import SECOND, Floats, Ints, Mask, floats
from taillens_diagnosis.measure.samples import increase

GAUGES = (Signal.RUNNING, Signal.WAITING, Signal.KV_USAGE)
_REASONS = (Signal.DEFERRED, Signal.TRANSFERRING, Signal.PREALLOCATING, Signal.ADAPTERS, Signal.ADAPTER_SLOTS)
_EVERY_GAUGE = (*GAUGES, *_REASONS)
COUNTERS = tuple(
    each
    for each in Signal
    if each.endswith(("_total", "_sum", "_count")) and not each.startswith(("spec_", "probe_"))
)
HISTOGRAMS = tuple(each for each in Signal if each.endswith("_bucket"))
SIGNALS = (*_EVERY_GAUGE, *COUNTERS, *HISTOGRAMS, *EVENTS)

_HOLE_SCRAPES = 5  # a wait of more usual intervals than this is a hole in the record
_HOLE_S = 90  # but only beyond this, since frequent scrapes may just have thinned out to one a minute
_UNNAMED = "engine"


class Histogram(NamedTuple):
    edges: Floats  # each bucket's upper one, ascending
    counts: Floats  # a row for each interval, and a column for each bucket; not cumulative
    # Where no histogram holds whole requests, `counts` is the least that they took, and this is the most.
    at_most: "Histogram | None" = None

    @property
    def lower_edges(self) -> Floats:
        return np.concatenate([[0.0], self.edges[:-1]])

    def bucket_of(self, share: float) -> int:
        """The one that holds this quantile of all its rows."""
        below = np.cumsum(self.counts.sum(axis=0))
        return int(np.searchsorted(below, share * below[-1]))


@dataclass(frozen=True)
class History:
    """An interval lies between two neighbouring scrapes, so there is one fewer of them."""

    replica: str
    model: str | None
    role: str | None
    time_ns: Ints
    gauges: Mapping[Signal, Floats]
    counters: Mapping[Signal, Floats]
    histograms: Mapping[Signal, Histogram]
    restarted: Mask
    timed: bool  # otherwise it has one interval, of unknown length
    since_start: bool  # whether that interval is all the time since the engine started
    events: Mapping[Signal, Ints] = field(default_factory=dict)  # their times, as a log gave them
    from_log: bool = False  # whether the gauges and counters are a log's too

    @cached_property
    def seconds(self) -> Floats:
        return np.diff(self.time_ns) / SECOND

    @cached_property
    def spacing_s(self) -> float:
        return float(np.median(self.seconds))

    @cached_property
    def unbroken(self) -> Mask:
        return ~self.restarted & (self.seconds <= max(_HOLE_SCRAPES * self.spacing_s, _HOLE_S))

    @property
    def readings(self) -> Mapping[Signal, Floats]:
        return {**self.gauges, **self.counters}

    def gained(self, *signals: Signal) -> Floats:
        """Of the first of these counters that was scraped, else zeros."""
        found = next((self.counters[each] for each in signals if each in self.counters), None)
        return np.zeros(len(self.seconds)) if found is None else found

    def gauge(self, signal: Signal) -> Floats:
        return self.gauges.get(signal, np.zeros(len(self.time_ns)))

    def total_at(self, values: Floats, time_ns: Ints | Floats) -> Floats:
        """The running total of a value for each interval, at any times."""
        origin = self.time_ns[0]
        return np.asarray(np.interp(time_ns - origin, self.time_ns - origin, _cumulative(values)))

    def around(self, values: Floats, seconds: float) -> Floats:
        """For each interval, the sum over about that much time around it."""
        reach = max(int(np.ceil((seconds / self.spacing_s - 1.1) / 2)), 0)
        total, place = _cumulative(values), np.arange(len(values))
        return np.subtract(
            total[np.minimum(place + reach + 1, len(values))], total[np.maximum(place - reach, 0)]
        )

    def ratio_around(self, above: Floats, below: Floats, seconds: float) -> Floats:
        return ratio(self.around(above, seconds), self.around(below, seconds))

    def near(self, flags: Mask, seconds: float = 0) -> Mask:
        """Within that time of a flagged interval, or next to one."""
        return self.around(flags.astype(np.float64), max(2 * seconds, 2 * self.spacing_s)) > 0

    def earlier(self, values: Floats, seconds: float) -> Floats:
        """Moves back in time what is counted only when a request ends. The sum stays the same."""
        totals = self.total_at(values, self.time_ns[1:] + round(seconds * SECOND))
        return np.asarray(np.diff(totals, prepend=0.0))


def ratio(above: Floats, below: Floats) -> Floats:
    """NaN where there is nothing to divide by."""
    return np.asarray(np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0))


def lower_end(gauge: Floats) -> Floats:
    """Of each interval."""
    return np.minimum(gauge[:-1], gauge[1:])


def higher_end(gauge: Floats) -> Floats:
    return np.maximum(gauge[:-1], gauge[1:])


def _cumulative(values: Floats) -> Floats:
    return np.concatenate([[0.0], np.cumsum(values)])


class _Readings(NamedTuple):
    signal: Signal
    bound: float
    time_ns: Ints
    values: Floats
    saved: float  # rises from one scrape without a time to the next


class _Engine(NamedTuple):
    """What a series says of its engine. A part that it does not say is empty."""

    owner: str  # the replica that the spans or the user gave it to
    target: str
    rank: str
    model: str
    started: str

    def includes(self, other: "_Engine") -> bool:
        return all(mine in ("", theirs) for mine, theirs in zip(self, other, strict=True))


def histories(samples: pa.Table) -> list[History]:
    """In the order of their names."""
    engines, roles = defaultdict[_Engine, list[_Readings]](list), dict[_Engine, str]()
    members, logs = _members(scraped := _scraped(samples)), set[_Engine]()
    for owner, label, series in _each_series(scraped):
        own = members[_engine(owner, label)]
        for engine in own:
            if series.signal in GAUGES and engine != _engine(owner, label):
                continue  # a log repeats what the scrapes say
            # Ranks share their front end's counters evenly, so that the sum stays the same.
            engines[engine].append(series._replace(values=series.values / len(own)))
            if (role := labels_of(label).get("engine_type")) in ("prefill", "decode"):
                roles[engine] = role
            if "log" in labels_of(label):
                logs.add(engine)
    names = _names(list(engines))
    found = (
        replace(_history(names[each], each.model or None, roles.get(each), own), from_log=each in logs)
        for each, own in engines.items()
        if any(series.signal not in EVENTS for series in own)
    )
    return sorted(found, key=lambda each: each.replica)


def _members(scraped: pa.Table) -> dict[_Engine, list[_Engine]]:
    """The engines that each set of labels stands for.

    A front end's metrics lack some of its engines' labels: vLLM's refusals have no `engine`, and SGLang's
    HTTP statuses no `model_name`. Those are no engine of their own. Nor is a log beside its engine's scrapes.
    """
    keys = scraped.group_by(["replica", "series", "name"]).aggregate([]).to_pylist()
    signals = defaultdict[_Engine, set[str]](set)
    for each in keys:
        signals[_engine(each["replica"], each["series"])].add(each["name"])
    every = sorted(signals)
    logs = {e for e in every if not (e.owner or e.target or e.model) and signals[e] <= set(GAUGES)}
    by_name = defaultdict[str, list[_Engine]](list)  # so that a large fleet is not compared pair by pair
    for each in every:
        for name in {"", each.target, each.owner}:
            by_name[name].append(each)
    within = {each: list(filter(each.includes, by_name[each.target or each.owner])) for each in every}
    engines = {e for e in every if within[e] == [e] or (Signal.RUNNING in signals[e] and e not in logs)}
    return {each: [each] if each in engines else [e for e in within[each] if e in engines] for each in every}


def with_replica_names(samples: pa.Table) -> pa.Table:
    """Without spans, only the labels say whose a sample is. It gets the name that its history has."""
    keys = samples.group_by(["replica", "series"]).aggregate([]).to_pylist()
    members = _members(_scraped(samples))
    names = _names(list({engine for own in members.values() for engine in own}))
    unowned = [each["series"] for each in keys if each["replica"] is None]
    fitting = (members.get(_engine(None, each), list(names)) for each in unowned)
    owners = pa.array([names[own[0]] if len(own) == 1 else None for own in fitting], pa.string())
    labelled = owners.take(pc.index_in(samples["series"], value_set=pa.array(unowned, pa.string())))
    return with_column(samples, "replica", pc.coalesce(samples["replica"], labelled))


def _engine(owner: str | None, series: str) -> _Engine:
    """SGLang's ranks have gauges of their own but share their counters, so only vLLM's are told apart."""
    labels = labels_of(series)
    parts = (labels.get(key, "") for key in ("engine", "model_name", "started"))
    return _Engine(owner or "", target_of(series) or labels.get("log", ""), *parts)


def _scraped(samples: pa.Table) -> pa.Table:
    rows = samples.filter(pc.field("name").isin(list(map(str, SIGNALS))) & pc.field("value").is_valid())
    return rows.filter(pc.field("time_ns").is_valid()) if rows["time_ns"].null_count < rows.num_rows else rows


def _each_series(rows: pa.Table) -> list[tuple[str | None, str, _Readings]]:
    keys = ["replica", "series", "name", "bound"]
    lists = rows.group_by(keys, use_threads=False).aggregate([("time_ns", "list"), ("value", "list")])
    found = []
    for key, times, values in zip(
        lists.select(keys).to_pylist(), lists["time_ns_list"], lists["value_list"], strict=True
    ):
        time_ns, first = np.unique(times.values.fill_null(0).to_numpy(), return_index=True)
        saved = float(labels_of(key["series"]).get("saved", 0))
        series = _Readings(
            Signal(key["name"]), key["bound"] or 0.0, time_ns, floats(values.values)[first], saved
        )
        found.append((key["replica"], key["series"], series))
    return found


def _names(engines: Sequence[_Engine]) -> dict[_Engine, str]:
    """The shortest that tells each from the others."""
    names = {each: each.owner or each.target or _UNNAMED for each in engines}
    for prefix, part in (("", "target"), ("dp", "rank"), ("", "model"), ("started-", "started")):
        values = defaultdict[str, set[str]](set)
        for each, name in names.items():
            values[name].add(getattr(each, part))
        for each, name in names.items():
            if len(values[name]) > 1 and getattr(each, part):
                names[each] = f"{name}/{prefix}{getattr(each, part)}"
    return names


def _history(name: str, model: str | None, role: str | None, own: Sequence[_Readings]) -> History:
    events = {each.signal: each.time_ns for each in own if each.signal in EVENTS}
    own = [each for each in own if each.signal not in EVENTS]
    time_ns = max((each.time_ns for each in own), key=len)
    timed, saves = len(time_ns) > 1, len({each.saved for each in own})
    if saves > 1:
        own = _last_less_first(name, own)
    if not timed:
        time_ns = np.repeat(time_ns, 2)
    gauges, counters = dict[Signal, Floats](), dict[Signal, Floats]()
    buckets = defaultdict[Signal, dict[float, Floats]](dict)
    restarted = np.zeros(len(time_ns) - 1, dtype=np.bool_)
    for signal, bound, times, values, _ in own:
        at, known = time_ns - time_ns[0], times - time_ns[0]
        if signal in _EVERY_GAUGE:
            combine = np.maximum if signal is Signal.KV_USAGE else np.add
            gauges[signal] = combine(gauges.get(signal, 0.0), np.interp(at, known, values))
            continue
        total = _cumulative(increase(values))
        gained = np.diff(np.interp(at, known, total)) if timed else values
        if signal in HISTOGRAMS:
            buckets[signal][bound] = buckets[signal].get(bound, 0.0) + gained
        else:
            counters[signal] = counters.get(signal, 0.0) + gained
            restarted[np.clip(np.searchsorted(at, known[1:][np.diff(values) < 0]) - 1, 0, len(at) - 2)] = True
    histograms = {signal: _histogram(each) for signal, each in buckets.items() if np.inf in each}
    since_start = not timed and saves == 1
    return History(
        name, model, role, time_ns, gauges, counters, histograms, restarted, timed, since_start, events
    )


def _last_less_first(name: str, own: Sequence[_Readings]) -> list[_Readings]:
    """Of scrapes without times: the last one's gauges, and what the counters gained since the first."""
    totals = defaultdict[tuple[Signal, float], Counter[float]](Counter)
    for each in own:
        if each.signal not in _EVERY_GAUGE:
            totals[each.signal, each.bound][each.saved] += each.values[0]
    order = sorted({each.saved for each in own})
    found = [each for each in own if each.signal in _EVERY_GAUGE and each.saved == order[-1]]
    for (signal, bound), total in totals.items():
        values = np.array([total[saved] for saved in order], dtype=np.float64)
        if (np.diff(values) < 0).any():
            raise InputError(
                f"The scrapes of {name!r} have no times, and their counters do not all rise: they are of "
                "different engines, or of one that restarted. Give one of them, or scrapes with times."
            )
        found.append(_Readings(signal, bound, own[0].time_ns, values[-1:] - values[0], order[-1]))
    return found


def _histogram(below: Mapping[float, Floats]) -> Histogram:
    edges = sorted(below)
    # A scrape that races with an observation can give a wider bucket less than a narrower one.
    counts = np.diff(np.maximum.accumulate([below[each] for each in edges]), axis=0, prepend=0.0)
    return Histogram(np.array(edges), counts.T)
