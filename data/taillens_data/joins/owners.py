"""Assigns samples to their replica."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import distinct_pairs, joined, with_column
from taillens_data.joins.targets import labels_of, target_of, without_repeated_targets
from taillens_data.tables import Boundary, Signal

_PORT_OR_PID = re.compile(r":\d+$")
_RANK = re.compile(r"/dp(\d+)$")


def replicas_of(requests: pa.Table) -> frozenset[str]:
    """The servers' replicas or, if there are none, the clients'."""
    seen = distinct_pairs(requests["boundary"], requests["replica"])
    servers = frozenset(replica for boundary, replica in seen if boundary == Boundary.SERVER)
    return servers or frozenset(replica for _, replica in seen)


def with_owner(samples: pa.Table, replicas: Collection[str]) -> pa.Table:
    """A `pod` or `instance` label can name one. A run's only replica owns all, unless they are a fleet's."""
    samples = without_repeated_targets(samples)
    if not samples.num_rows or not replicas:
        return samples
    if len(replicas) == 1 and len(_engines(samples)) < 2:
        return _from_one_source(_all_under(samples, *replicas))
    by_name = defaultdict[str, set[str]](set)
    for replica in replicas:
        instance = _RANK.sub("", replica).rpartition("/")[2]
        for name in (instance, _PORT_OR_PID.sub("", instance)):  # a label may lack the process id
            by_name[name].add(replica)
    samples = _under_traced_names(samples, replicas, by_name)
    series = pc.unique(samples["series"])
    owners = pa.array([_named_by(each, by_name) for each in series.to_pylist()], pa.string())
    labelled = owners.take(pc.index_in(samples["series"], value_set=series))
    return _from_one_source(with_column(samples, "replica", pc.coalesce(samples["replica"], labelled)))


def of_traced_engines(samples: pa.Table, replicas: Collection[str]) -> pa.Table:
    """Where more engines were scraped than traced, the others' failures and peaks would mislead."""
    if len(_engines(samples)) <= len(replicas):
        return samples
    names_a_target = pc.match_substring_regex(pc.field("series"), r"\b(pod|instance)=")
    own_gpu = pc.field("replica").is_null() & pc.starts_with(pc.field("name"), "gpu_") & ~names_a_target
    return samples.filter(pc.field("replica").isin(list(replicas)) | own_gpu)


def unmatched_warning(samples: pa.Table, sole: str) -> str | None:
    """If `with_owner` found a fleet's scrapes, and gave none of them to the run's only replica."""
    engines = _engines(samples)
    if not engines or any(owner == sole for owner, _ in engines):
        return None
    labels = labels_of(min(engines.values()))
    selector = next((f" '{key}={labels[key]}'" for key in ("pod", "instance") if key in labels), "")
    return (
        f"The requests are of one replica, {sole!r}, and the scrapes of {len(engines):,} engines, none of "
        f"that name, so no cause was taken from them. Choose one, such as with --selector{selector} or "
        "--scrape REPLICA=URL, or give each engine's spans its k8s.pod.name."
    )


def _from_one_source(samples: pa.Table) -> pa.Table:
    """A probe repeats what its engine's scrapes say, and the two would be summed, or taken for two engines.

    Its series have no labels. Only its count of failures stays, since vLLM's lacks the aborts.
    """
    unlabelled = pc.equal(samples["series"], "")
    own = pc.and_(unlabelled, pc.not_equal(samples["name"], Signal.FAILED.value))
    if not pc.any(own).as_py():
        return samples
    keys = joined(samples["name"], " ", samples["replica"])
    scraped = pc.unique(keys.filter(pc.invert(unlabelled))).drop_null()
    return samples.filter(pc.invert(pc.and_(own, pc.is_in(keys, scraped)).fill_null(False)))


def _engines(samples: pa.Table) -> dict[tuple[str | None, str], str]:
    """A series of each scraped engine, by its owner and its target."""
    running = samples.select(["name", "replica", "series"]).filter(pc.field("name") == Signal.RUNNING.value)
    pairs = sorted(distinct_pairs(running["replica"], running["series"]), key=lambda pair: pair[1])
    found = {(owner, target_of(series)): series for owner, series in pairs}
    # One with an owner and no target is a probe's own report, of an engine that may be scraped as well.
    return {(owner, target): series for (owner, target), series in found.items() if target or not owner}


def _under_traced_names(
    samples: pa.Table, replicas: Collection[str], by_name: Mapping[str, set[str]]
) -> pa.Table:
    """A Collector gives its scrapes the job's name as their service, so only their pod matches the spans'."""
    pairs, renamed = distinct_pairs(samples["replica"], samples["series"]), dict[str, str]()
    for owner, series in pairs:
        if owner and owner not in replicas:
            traced = _named_by(f"{series},pod={owner.rpartition('/')[2]}", by_name)
            if traced and (traced, series) not in pairs:  # or it is a pod of that name in another namespace
                renamed[f"{owner} {series}"] = traced
    if not renamed:
        return samples
    places = pc.index_in(joined(samples["replica"], " ", samples["series"]), pa.array(list(renamed)))
    owners = pa.array(list(renamed.values())).take(places)
    return with_column(samples, "replica", pc.coalesce(owners, samples["replica"]))


def _named_by(series: str, by_name: Mapping[str, set[str]]) -> str | None:
    """The replica that a series' labels name, if exactly one fits."""
    labels = labels_of(series)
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
