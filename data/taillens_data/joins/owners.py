"""Assigns samples to their replica."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import joined, with_column
from taillens_data.tables import Boundary, Signal

_PORT_OR_PID = re.compile(r":\d+$")
_LABEL = re.compile(r"([\w.]+)=([^,]*)")
_RANK = re.compile(r"/dp(\d+)$")


def replicas_of(requests: pa.Table) -> frozenset[str]:
    """The servers' replicas or, if there are none, the clients'."""
    seen = (
        requests.select(["boundary", "replica"]).group_by(["boundary", "replica"]).aggregate([]).to_pylist()
    )
    servers = [each for each in seen if each["boundary"] == Boundary.SERVER]
    return frozenset(each["replica"] for each in servers or seen)


def with_owner(samples: pa.Table, replicas: Collection[str]) -> pa.Table:
    """A `pod` or `instance` label can name one. A run's only replica owns all but another engine's."""
    if not samples.num_rows or not replicas:
        return samples
    by_name = defaultdict[str, set[str]](set)
    for replica in replicas:
        for name in label_values(replica):
            by_name[name].add(replica)
    if len(replicas) == 1 and not _among_others(samples, by_name):
        return _all_under(samples, *replicas)
    series = pc.unique(samples["series"])
    owners = pa.array([_named_by(each, by_name) for each in series.to_pylist()], pa.string())
    labelled = owners.take(pc.index_in(samples["series"], value_set=series))
    return with_column(samples, "replica", pc.coalesce(samples["replica"], labelled))


def label_values(replica: str) -> tuple[str, ...]:
    """What a label may call this replica: its pod or instance, and its host without the process id."""
    instance = _RANK.sub("", replica).rpartition("/")[2]
    return tuple(dict.fromkeys([instance, _PORT_OR_PID.sub("", instance)]))


def _among_others(samples: pa.Table, by_name: Mapping[str, set[str]]) -> bool:
    """Whether the scrapes are a fleet's, of which the labels name this replica's."""
    engines = pc.unique(samples["series"].filter(pc.equal(samples["name"], Signal.RUNNING.value)))
    return len({_named_by(each, by_name) for each in engines.to_pylist()}) > 1


def _named_by(series: str, by_name: Mapping[str, set[str]]) -> str | None:
    """Null unless just one replica fits."""
    labels = dict(_LABEL.findall(series))
    names = [labels[key] for key in ("pod", "instance") if key in labels]
    rank = labels.get("dp_rank", labels.get("engine"))
    for name in [*names, *(_PORT_OR_PID.sub("", name) for name in names)]:
        if name in by_name:
            fitting = [each for each in by_name[name] if _rank_of(each) in (None, rank or _rank_of(each))]
            return fitting[0] if len(fitting) == 1 else None
    return None


def _rank_of(replica: str) -> str | None:
    return match[1] if (match := _RANK.search(replica)) else None


def _all_under(samples: pa.Table, sole: str) -> pa.Table:
    if pc.count_distinct(samples["replica"], mode="all").as_py() > 1:
        # Two sources may use one series name, and their counters must not be mixed.
        other = pc.not_equal(samples["replica"], sole).fill_null(False)
        series = pc.if_else(other, joined(samples["replica"], " ", samples["series"]), samples["series"])
        samples = with_column(samples, "series", series)
    return with_column(samples, "replica", pa.repeat(sole, samples.num_rows))
