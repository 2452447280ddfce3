import pyarrow as pa
import pytest

from taillens_data.joins.owners import with_owner
from taillens_data.tables import Signal
from tests.collectors.builders import export, read, vllm_span

SCRAPE = 'vllm:num_requests_running{engine="0"} 3\n'


def test_the_only_replica_owns_the_samples():
    assert read(export(vllm_span()), SCRAPE).samples["replica"].to_pylist() == ["vllm"]


def test_among_several_replicas_nobody_does():
    other = export(vllm_span("b"), resource={"service.name": "other"})
    assert read(export(vllm_span()), other, SCRAPE).samples["replica"].to_pylist() == [None]


def owners(resources, *labels):
    spans = [export(vllm_span(str(place)), resource=each) for place, each in enumerate(resources)]
    scrape = "".join(f"vllm:num_requests_running{{{each}}} {n}\n" for n, each in enumerate(labels))
    return read(*spans, scrape).samples.sort_by("value")["replica"].to_pylist()


def test_a_pod_label_names_the_owner():
    pods = [{"service.name": "vllm", "k8s.pod.name": name} for name in ("p-1", "p-10")]
    labels = ('pod="p-10",instance="10.0.0.1:8000"', 'pod="p-1"', 'instance="p-1:8000"', 'pod="p-2"')
    assert owners(pods, *labels) == ["vllm/p-10", "vllm/p-1", "vllm/p-1", None]


def test_the_only_replica_does_not_own_the_scrapes_of_other_pods():
    alone = [{"service.name": "vllm", "k8s.pod.name": "p-1"}]
    assert owners(alone, 'pod="p-1"', 'pod="p-2"') == ["vllm/p-1", None]
    assert owners(alone, 'instance="10.0.0.1:8000"') == ["vllm/p-1"]
    assert owners(alone, 'pod="p-2"', 'pod="p-3"') == [None, None]
    assert owners(alone, 'pod="p-2",engine="0"', 'pod="p-2",engine="1"') == ["vllm/p-1"] * 2


def test_the_only_replica_does_not_take_targets_that_the_user_named():
    samples = pa.table({"name": [Signal.RUNNING.value] * 2, "replica": ["a", "b"], "series": ["h:1", "h:2"]})
    assert with_owner(samples, ["a"])["replica"].to_pylist() == ["a", "b"]


@pytest.mark.parametrize("replicas", [["a"], ["a", "b"]])
def test_an_engine_that_has_a_probe_and_is_scraped_counts_once(replicas):
    of_probe = [Signal.RUNNING, Signal.FAILED, Signal.PROBE_DROPPED]
    rows = [{"name": each.value, "replica": "a", "series": ""} for each in of_probe]
    rows += [{"name": each.value, "replica": None, "series": "pod=a"} for each in of_probe[:2]]
    owned = with_owner(pa.Table.from_pylist(rows), replicas)
    assert owned.to_pylist() == [each | {"replica": "a"} for each in rows[1:]]


def test_an_instance_label_names_a_host_only_if_one_replica_runs_there():
    hosts = [{"service.name": "s", "host.name": host, "process.pid": pid} for pid, host in enumerate("abb")]
    assert owners(hosts, 'instance="a:8000"', 'instance="b:8000"') == ["s/a:0", None]


def test_the_engine_label_picks_a_pods_rank():
    ranks = [{"service.name": "s", "k8s.pod.name": "p", "dp_rank": rank} for rank in (0, 1)]
    assert owners(ranks, 'pod="p",engine="1"', 'pod="p",engine="0"', 'pod="p"') == [
        "s/p/dp1",
        "s/p/dp0",
        None,
    ]
