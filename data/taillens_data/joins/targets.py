"""Scrape targets. An engine that is both scraped and read from Prometheus counts once."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.joins.arrays import with_column
from taillens_data.tables import Signal

_LABEL = re.compile(r"([\w.]+)=([^,]*),?")
_TARGET_LABELS = ("instance", "pod")
_COUNTERS = (Signal.PROMPT_TOKENS, Signal.OUTPUT_TOKENS, Signal.COMPLETED)
EVENTS = (Signal.COMPILATION, Signal.OUT_OF_MEMORY)
_SKEW_NS = 3 * 10**9  # between two scrapers' stamps for one reading: their clocks, and a slow scrape
_LONGER_NS = 30 * 10**9  # Prometheus's scrapes are used if they cover two of its usual intervals more

# A target's counters, by their name and the engine's own labels: the times and the values.
Counters = dict[tuple[str, ...], tuple[NDArray[np.int64], NDArray[np.float64]]]


def labels_of(series: str) -> dict[str, str]:
    return dict(_LABEL.findall(series))


def target_of(series: str) -> str:
    """What was scraped: the pod, the instance, or the address that a live scrape puts before the labels."""
    labels = labels_of(series)
    return labels.get("pod") or labels.get("instance") or _address_of(series)


def without_repeated_targets(samples: pa.Table) -> pa.Table:
    """Of two sources for one engine, keeps the direct scrape unless Prometheus covers more time."""
    samples = _without_repeated_logs(samples)
    direct, stored = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for series in sorted(pc.unique(samples["series"]).drop_null().to_pylist()):
        if address := _address_of(series):
            direct[address].append(series)
        elif target := target_of(series):
            stored[target].append(series)
    if not (direct and stored):
        return samples
    counters = _counters(samples)
    for address, own in direct.items():
        if (twin := _same_engine(address, stored, counters)) is not None:
            samples = _merged(samples, own, stored.pop(twin))
    return samples


def _without_repeated_logs(samples: pa.Table) -> pa.Table:
    """Where scrapes cover the same time, only a log's events are kept, labelled with their pod alone."""
    logs = {each: labels_of(each) for each in pc.unique(samples["series"]).drop_null().to_pylist()}
    if not (logs := {series: labels for series, labels in logs.items() if "log" in labels}):
        return samples
    logged, running = pc.field("series").isin(list(logs)), pc.field("name") == Signal.RUNNING.value
    log, scraped = (pc.min_max(samples.filter(e & running)["time_ns"]).as_py() for e in (logged, ~logged))
    if log["min"] is None or scraped["min"] == scraped["max"]:
        return samples
    if log["min"] > scraped["max"] or scraped["min"] > log["max"]:
        return samples
    events = samples.filter(logged & pc.field("name").isin(list(map(str, EVENTS))))
    pods = [
        f"pod={logs[each]['pod']}" if "pod" in logs[each] else "" for each in events["series"].to_pylist()
    ]
    events = with_column(events, "series", pa.array(pods, pa.string()))
    return pa.concat_tables([samples.filter(~logged), events])


def _address_of(series: str) -> str:
    return _LABEL.sub("", series).strip()


def _counters(samples: pa.Table) -> Mapping[tuple[bool, str], Counters]:
    """By whether the target was scraped directly, and its name."""
    rows = samples.filter(pc.field("name").isin(list(map(str, _COUNTERS))) & pc.field("time_ns").is_valid())
    groups = rows.sort_by("time_ns").group_by(["series", "name"], use_threads=False)
    found = defaultdict[tuple[bool, str], Counters](dict)
    for each in groups.aggregate([("time_ns", "list"), ("value", "list")]).to_pylist():
        address, labels = _address_of(each["series"]), labels_of(each["series"])
        key = (each["name"], *(value for label, value in labels.items() if label not in _TARGET_LABELS))
        values = np.array(each["time_ns_list"], np.int64), np.array(each["value_list"], np.float64)
        found[bool(address), address or target_of(each["series"])][key] = values
    return found


def _same_engine(
    address: str, stored: Mapping[str, list[str]], counters: Mapping[tuple[bool, str], Counters]
) -> str | None:
    """The target with this address, or else with these counts: Prometheus may know it by another name."""
    for target, series in stored.items():
        if any(labels_of(each).get("instance") == address for each in series):
            return target
    errors = {target: _difference(counters[True, address], counters[False, target]) for target in stored}
    return min((target for target in errors if errors[target] < np.inf), key=errors.__getitem__, default=None)


def _difference(direct: Counters, stored: Counters) -> float:
    """The mean relative difference. Infinite unless each count was scraped directly at about its time."""
    differences = []
    for key in direct.keys() & stored.keys():
        (own_ns, own), (times_ns, values) = direct[key], stored[key]
        inside = (times_ns >= own_ns[0] + _SKEW_NS) & (times_ns <= own_ns[-1] - _SKEW_NS) & (values > 0)
        times_ns, values = times_ns[inside], values[inside]
        before = np.searchsorted(own_ns, times_ns - _SKEW_NS, side="right") - 1
        after = np.searchsorted(own_ns, times_ns + _SKEW_NS)
        restarted = own[after] < own[before]
        if not (restarted | ((own[before] <= values) & (values <= own[after]))).all():
            return np.inf
        differences += list(np.abs(np.interp(times_ns, own_ns, own) / values - 1)[~restarted])
    return float(np.mean(differences)) if differences else np.inf


def _merged(samples: pa.Table, direct: list[str], stored: list[str]) -> pa.Table:
    """What is kept gets the other's replica or labels, by which its owner is found."""
    is_direct, is_stored = (pc.is_in(samples["series"], pa.array(each)) for each in (direct, stored))
    ours, theirs = samples.filter(is_direct), samples.filter(is_stored)
    our_times, their_times = (pc.min_max(each["time_ns"]).as_py() for each in (ours, theirs))
    if None in (our_times["min"], their_times["min"]):
        return samples
    if our_times["min"] > their_times["max"] or their_times["min"] > our_times["max"]:
        return samples
    if their_times["max"] - their_times["min"] > our_times["max"] - our_times["min"] + _LONGER_NS:
        kept, other = theirs, ours
    else:
        labels = labels_of(stored[0])
        names = ",".join(f"{label}={labels[label]}" for label in _TARGET_LABELS if label in labels)
        renamed = pa.array([f"{each}{',' if '=' in each else ' '}{names}" for each in direct])
        series = renamed.take(pc.index_in(ours["series"], value_set=pa.array(direct)))
        kept, other = with_column(ours, "series", series), theirs
    kept = with_column(kept, "replica", pc.coalesce(kept["replica"], pc.min(other["replica"])))
    only_other = other.filter(~pc.field("name").isin(pc.unique(kept["name"])))  # such as the pod's GPU's
    return pa.concat_tables([samples.filter(pc.invert(pc.or_(is_direct, is_stored))), kept, only_other])
