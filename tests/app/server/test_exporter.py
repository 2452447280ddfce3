"""The findings on /metrics, from a store that is written to directly."""

import time
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from taillens.base.config import load_config
from taillens.server import diagnosing, exporter
from taillens.server.diagnosing import BackgroundDiagnosis
from taillens.server.monitoring import Monitor
from taillens_collectors.files import read_paths
from taillens_data.errors import StoreWriteError
from taillens_data.recordings import FOLDER
from taillens_data.tables import Rows
from tests.app.query.runs import changed
from tests.data.upkeep import add_live
from tests.diagnosis.simulated import START_NS, chats, requests_table, served, slowdown_of

SECOND = 10**9
NOW_NS = time.time_ns()


class Running:
    """The background diagnosis of one server process."""

    def __init__(self, store):
        self.monitor = Monitor()
        self.diagnosis = BackgroundDiagnosis(store, load_config(None, {"slo": "e2e=1.5s"}), self.monitor)

    def at(self, seconds):
        self.diagnosis.run_once(NOW_NS + seconds * SECOND)
        return self

    def samples(self, name, **labels):
        every = (each for family in self.monitor.registry.collect() for each in family.samples)
        return [each for each in every if each.name == name and labels.items() <= each.labels.items()]

    def sum(self, name, **labels):
        return sum(each.value for each in self.samples(name, **labels))

    @property
    def counted(self):
        return self.sum("taillens_diagnosed_requests_total"), self.sum("taillens_cause_seconds_total")


def plain(seconds, replica="a", e2e_s=None, **columns):
    """Requests that arrive at these seconds from now. They have no token counts, so nothing is fitted."""
    arrival = NOW_NS + np.array(seconds) * SECOND
    e2e = np.array(e2e_s or [1] * len(arrival)) * SECOND
    return requests_table(len(arrival), replica, arrival_ns=arrival, e2e_ns=e2e.astype(np.int64), **columns)


def test_each_request_counts_once_through_late_spans_resent_spans_and_a_restart(store):
    requests = plain([-200, -100, -100, -90, -80, -10], e2e_s=[1, 2, 4, 8, 16, 32])
    server = Running(store)
    add_live(store, Rows(requests.take([1, 3, 5])))
    assert server.at(0).counted == (2, 10)  # the last has not ended long enough
    add_live(store, Rows(requests.take([1, 2, 3])))  # a late one that arrived with a counted one
    assert server.at(30).counted == (3, 14)
    add_live(store, Rows(requests.take([0])))
    server = Running(store)
    assert server.counted == (3, 14)
    add_live(store, Rows(requests))
    assert server.at(60).counted == server.at(90).counted == (6, 63)


def test_without_saved_counters_what_was_stored_before_is_not_counted_again(store, caplog):
    add_live(store, Rows(plain([-100, -90])))
    (store.folder / exporter.FILE_NAME).write_bytes(b"\x93damaged")
    server = Running(store)
    assert "start at 0" in caplog.text
    add_live(store, Rows(plain([-95], "b")))
    assert server.at(0).counted == (1, 1)


def test_counters_that_cannot_be_saved_do_not_move(store):
    server, path = Running(store), store.folder / exporter.FILE_NAME
    add_live(store, Rows(plain([-100])))
    path.mkdir()
    with pytest.raises(StoreWriteError, match="could not be written"):
        server.at(0)
    assert server.counted == (0, 0)
    path.rmdir()
    assert server.at(30).counted == (1, 1)


def test_percentiles_are_exact_for_each_replica_and_for_the_model_and_failures_miss_the_slo(store):
    a, b = [1, 2, 3], [1, 1, 10]
    server = Running(store)
    old, failed = plain([-400], "a", [50], span_id="old"), plain([-50], "b", outcome="failed", span_id="f")
    add_live(store, Rows(pa.concat_tables([old, failed, plain([-99] * 3, "a", a), plain([-60] * 3, "b", b)])))
    server.at(0)
    for replica, values, attainment in (("a", a, 1 / 3), ("b", b, 2 / 4), ("", a + b, 3 / 7)):
        labels = {"model": "model", "replica": replica}
        found = server.samples("taillens_latency_seconds", metric="e2e", **labels)
        assert [each.value for each in found] == pytest.approx(np.percentile(values, [50, 95, 99]))
        assert server.sum("taillens_slo_attainment_ratio", **labels) == pytest.approx(attainment)


def test_series_are_bounded_and_those_of_a_pod_that_is_gone_end(store, monkeypatch):
    monkeypatch.setattr(exporter, "MOST_SOURCES", 2)
    server = Running(store)

    def replicas():
        return {e.labels["replica"]: e.value for e in server.samples("taillens_diagnosed_requests_total")}

    pods = [plain([-100 - n - 10 * k for k in range(5 - n)], f"pod-{n}") for n in range(4)]
    add_live(store, Rows(pa.concat_tables(pods)))
    server.at(0)
    assert replicas() == {"pod-0": 5, "pod-1": 4, "(others)": 5}
    assert len(server.samples("taillens_latency_seconds", percentile="99")) == 4
    server.at(1801)
    assert not [each for family in server.diagnosis.exporter.collect() for each in family.samples]


@pytest.mark.slow
def test_a_stall_is_counted_and_is_open_for_a_while_and_a_scrape_diagnoses_nothing(store, monkeypatch):
    server = Running(store)
    rows = served(chats(1, 40, rate=10), slowdown=slowdown_of((20, 23, np.inf)))
    shifted = pc.add(rows.requests["arrival_ns"], NOW_NS - START_NS - 70 * SECOND)
    add_live(store, replace(rows, requests=changed(rows.requests, arrival_ns=shifted)))
    assert server.at(0).counted[1] == pytest.approx(pc.sum(rows.requests["e2e_ns"]).as_py() / SECOND)
    # Those that arrived in it waited for the rest of it, and those in flight for all of it.
    arrival, e2e = (rows.requests[name].to_numpy() / SECOND for name in ("arrival_ns", "e2e_ns"))
    arrival = arrival - START_NS / SECOND
    waited = np.clip(np.minimum(arrival + e2e, 23) - np.maximum(arrival, 20), 0, None).sum()
    assert server.sum("taillens_cause_seconds_total", cause="stall") == pytest.approx(waited, rel=0.15)
    with monkeypatch.context() as patch:
        patch.setattr(
            diagnosing, "diagnose_round", lambda *_, **__: pytest.fail("a scrape started a diagnosis")
        )
        assert [e.labels["cause"] for e in server.samples("taillens_open_incidents") if e.value] == ["stall"]
    assert server.at(120).sum("taillens_open_incidents") == 0


def test_it_waits_while_exports_queue_and_ends_early_when_the_server_stops(store, monkeypatch):
    monkeypatch.setattr(diagnosing, "_YIELD_RATIO", 10**6)
    server, queued = Running(store), [3, 2, 1]
    add_live(store, Rows(plain([-100])))
    server.monitor.queued.set_function(lambda: queued.pop() if queued else 0)
    server.at(0)
    assert (queued, server.counted) == ([], (1, 1))
    add_live(store, Rows(plain([-100], "b")))
    server.diagnosis.stop()
    server.diagnosis.run_if_due()
    assert server.counted == (1, 1)


@pytest.mark.slow
def test_scrapes_alone_give_open_incidents_and_no_more(store):
    samples = read_paths([FOLDER / "kv-pressure"]).rows.samples
    shifted = pc.add(samples["time_ns"], NOW_NS - pc.max(samples["time_ns"]).as_py())
    server = Running(store)
    add_live(store, Rows(samples=changed(samples, time_ns=shifted)))
    server.at(0)
    assert [e.labels["cause"] for e in server.samples("taillens_open_incidents") if e.value] == [
        "kv_pressure"
    ]
    assert not server.samples("taillens_cause_seconds_total")


def test_the_backlog_grows_while_no_round_ends(store, monkeypatch):
    server = Running(store)
    assert server.sum("taillens_server_diagnosis_backlog_seconds") == 0
    later = time.monotonic() + 100
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert server.sum("taillens_server_diagnosis_backlog_seconds") == pytest.approx(70, abs=5)
    server.diagnosis.run_if_due()
    assert server.monitor.backlog_s() == 0
