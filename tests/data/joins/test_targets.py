"""An engine that is scraped directly, and that a Prometheus scrapes too."""

import pytest

from taillens_data.joins.owners import with_owner
from taillens_data.joins.targets import target_of
from taillens_diagnosis.alerts.gauges import Gauges
from tests.data.rows import EPOCH, SECOND, rows, sample


def scrapes(series, seconds, rate=10.0, start=1000, **more):
    counted = [sample(start + rate * at, at, name="completed_total", series=series, **more) for at in seconds]
    return counted + [sample(3, at, name="running", series=series, **more) for at in seconds]


def sources(*every, replicas=()):
    """For each target that is left: its replica, and how many scrapes it has."""
    found = {}
    for row in with_owner(
        rows(samples=[each for some in every for each in some]).samples, replicas
    ).to_pylist():
        key = target_of(row["series"]), row["replica"]
        found[key] = found.get(key, 0) + (row["name"] == "running")
    return found


EACH_SECOND, EVERY_15 = range(120), range(0, 120, 15)
A, B = (f"instance=10.0.0.{n}:8000,pod={pod},engine=0" for n, pod in enumerate("ab"))


@pytest.mark.parametrize("address", ["10.0.0.0:8000", "localhost:8000"])
def test_it_counts_once_under_any_address_and_keeps_its_pod(address):
    direct = scrapes(f"{address} engine=0", EACH_SECOND)
    stored = scrapes(A, EVERY_15, start=1012), scrapes(B, EVERY_15, start=1020)
    assert sources(direct, *stored, replicas=["vllm/a", "vllm/b"]) == {
        ("a", "vllm/a"): 120,
        ("b", "vllm/b"): 8,
    }


def test_the_longer_history_is_kept_under_the_replica_that_the_scrape_names():
    direct = scrapes("localhost:8000 engine=0", range(900, 1020), replica="mine")
    assert sources(direct, scrapes(A, range(0, 1020, 15))) == {("a", "mine"): 68}


@pytest.mark.parametrize("other", [{"start": 1100}, {"rate": 11}])
def test_another_engine_is_kept(other):
    direct = scrapes("localhost:8000 engine=0", EACH_SECOND)
    assert sources(direct, scrapes(A, EVERY_15, **other)) == {("localhost:8000", None): 120, ("a", None): 8}


def test_two_engines_that_served_nothing_are_not_taken_for_one():
    direct = scrapes("localhost:8000 engine=0", EACH_SECOND, 0, 0)
    assert len(sources(direct, scrapes(A, EVERY_15, 0, 0))) == 2


def test_the_alerts_count_it_once_and_still_hear_both_sources():
    gauges = Gauges(
        rows(samples=scrapes("localhost:8000 engine=0", EACH_SECOND) + scrapes(A, EVERY_15)).samples
    )
    now_ns = EPOCH + 120 * SECOND
    assert (gauges.completed(EPOCH - 1, now_ns), len(gauges.last_samples(now_ns))) == (1190, 2)
