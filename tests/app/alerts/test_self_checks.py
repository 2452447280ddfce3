"""The receivers hear of the server's own trouble, and no engine is blamed for it."""

import shutil
from dataclasses import replace

import pytest

from taillens.alerts.evaluator import Evaluator
from taillens.base.config import load_config
from taillens.server.following import Following
from taillens.server.ingest import Ingest
from taillens_collectors.prometheus.following import SETTLE_MS
from taillens_data.errors import InputError, StoreWriteError
from taillens_data.store import Store
from taillens_data.window import Window
from taillens_diagnosis.alerts.rules import Component
from tests.app.alerts.test_evaluator import BEGIN_NS, Live
from tests.app.dashboard.pages import Site
from tests.app.servers import Server, wait_for
from tests.app.spans import export
from tests.collectors.prometheus.fake import START_MS, URL, FakePrometheus, failure
from tests.data.upkeep import add_live, counts, flush, traffic

FIRING, RESOLVED = ("firing", "storage"), ("resolved", "storage")


class Troubled(Live):
    def restart(self):
        self.problems = {}
        self.evaluator = Evaluator(self.store, self.config, None, self.now_ns, lambda: self.problems)


def fail(*_):
    raise StoreWriteError("No space left on device.")


def test_refused_spans_are_told_as_that_and_not_as_a_silent_engine(store, inbox):
    live = Troubled(store, inbox).learn()
    live.problems = {Component.STORE: "The disk is full."}
    assert live.at(610) == live.at(1000) == [FIRING]
    assert (inbox.bodies[0]["summary"], inbox.bodies[0]["severity"]) == ("The disk is full.", "critical")
    live.problems = {}
    assert live.at(1010) == [FIRING]
    assert live.at(1080) == [FIRING, RESOLVED]
    assert live.at(1130) == [FIRING, RESOLVED, ("firing", "silent")]


def test_a_notice_goes_out_once_though_the_store_takes_no_write(store, inbox, monkeypatch):
    live = Troubled(store, inbox, defaults=False)
    live.problems, inbox.answers = {Component.STORE: "The disk is full."}, [503]
    with monkeypatch.context() as patch:
        patch.setattr(store.database, "writing", fail)
        for second in (10, 20, 30):
            with pytest.raises(StoreWriteError):
                live.at(second)
            live.evaluator.notifiers[0].deliver(live.now_ns)
    assert live.told() == live.at(40) == [FIRING]
    live.restart()
    assert live.at(50) + live.at(120) == [FIRING, FIRING, RESOLVED]


def test_rules_that_cannot_read_the_store_say_so(store, inbox, monkeypatch):
    def damaged():
        raise InputError("It is damaged.")

    live = Troubled(store, inbox)
    monkeypatch.setattr(store.database, "reading", damaged)
    with pytest.raises(InputError):
        live.at(10)
    live.evaluator.notifiers[0].deliver(live.now_ns)
    assert inbox.bodies[0]["summary"] == "The alert rules cannot read the store. It is damaged."


@pytest.mark.parametrize("trouble", ["partial", "down"])
def test_a_prometheus_that_leaves_out_a_pod_is_asked_again_and_blamed_itself(
    store, inbox, monkeypatch, trouble
):
    server, first_s = FakePrometheus(monkeypatch), (BEGIN_NS // 10**6 - START_MS) // 1000
    live = Troubled(store, inbox)
    config = load_config(None, {"sources.prometheus": URL, "sources.prometheus_interval_s": 0.1})
    services = replace(Site(store).services, config=config)
    ingest = Ingest(store, config, services.monitor)

    def scrape(pod, until_s):
        server.add("vllm:num_requests_running", range(first_s + 15, first_s + until_s + 1, 15), pod=pod)

    with ingest.running():
        for second in range(60, 1021, 60):
            troubled = 420 < second <= 780
            server.stored, server.warnings = {}, ["a store did not answer"] * troubled
            down = troubled and trouble == "down"
            server.interfere = lambda *_, down=down: failure(503, "unavailable", "starting") if down else None
            for pod in "a" if troubled else "ab":
                scrape(pod, second)
            server.now_ms = BEGIN_NS // 10**6 + second * 1000 + SETTLE_MS
            Following(services, ingest).tick()  # as after a restart
            live.problems = services.monitor.own_problems()
            live.at(second)
    assert live.told() == [("firing", "prometheus"), ("resolved", "prometheus")]
    assert store.read("live", Window()).samples.num_rows == 2 * 1020 / 15


def settings(tmp_path, inbox, more):
    receiver = f'[alerts]\ninterval_s = 0.2\n[[alerts.receivers]]\nkind = "webhook"\nurl = "{inbox.url}"\n'
    (tmp_path / "taillens.toml").write_text(receiver + more)
    return "--config", tmp_path / "taillens.toml"


@pytest.mark.slow
@pytest.mark.parametrize("fleet", ["", "[fleet]\nflush_s = 1\n"])
def test_without_its_archive_the_server_starts_ingests_tells_and_deletes_nothing(tmp_path, inbox, fleet):
    with Store(tmp_path / "data") as store:
        add_live(store, traffic([0]))
        flush(store, tmp_path / "archive")
        store.import_rows(traffic([1]), "import")
    (tmp_path / "archive").rename(tmp_path / "away")
    more = f'[archive]\nfolder = "archive"\n[retention]\nmax_gib = 0.001\n{fleet}'
    with Server(tmp_path / "data", *settings(tmp_path, inbox, more)) as server:
        assert server.post(export([0, 1])).status_code == 200
        [notice] = wait_for(lambda: inbox.bodies)
    assert (notice["labels"], str(tmp_path / "archive") in notice["summary"]) == (
        {"component": "archive"},
        True,
    )
    (tmp_path / "away").rename(tmp_path / "archive")
    with Store(tmp_path / "data") as store:
        assert (counts(store), counts(store, "import")) == ([3, 1, 1], [1, 1, 1])


@pytest.mark.slow
def test_short_of_room_the_server_starts_refuses_tells_and_deletes_nothing(tmp_path, inbox):
    with Store(tmp_path / "data") as store:
        store.import_rows(traffic([1]), "import")
    more = f"[limits]\nmin_free_disk_mib = {2 * shutil.disk_usage(tmp_path).total >> 20}\n"
    with Server(tmp_path / "data", *settings(tmp_path, inbox, more)) as server:
        assert server.post(export([0])).status_code == 503
        [notice] = wait_for(lambda: inbox.bodies)
    assert "MiB free; make room" in notice["summary"]
    with Store(tmp_path / "data") as store:
        assert counts(store, "import") == [1, 1, 1]


@pytest.mark.slow
def test_rows_left_out_for_the_limit_on_replicas_are_told(tmp_path, inbox):
    with Server(tmp_path / "data", *settings(tmp_path, inbox, "[limits]\nmax_replicas = 1\n")) as server:
        for number, replica in enumerate("ab"):
            server.post(export([number], replica))
        assert "raise limits.max_replicas" in wait_for(lambda: inbox.bodies)[0]["summary"]
