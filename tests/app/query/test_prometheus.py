"""Prometheus beside files and the store, in the commands, the server and the Data page."""

import json
from dataclasses import replace

import pytest

import taillens as package
from taillens.base.config import load_config
from taillens.base.times import timestamp
from taillens.dashboard.context import Context
from taillens.server import following
from taillens.server.ingest import Ingest
from taillens_collectors.prometheus.credentials import TOKEN
from taillens_collectors.prometheus.following import SETTLE_MS
from taillens_data.window import Window
from tests.app.dashboard.pages import Site, button, text
from tests.collectors.prometheus.fake import START_MS, URL, FakePrometheus, failure

RUNNING = "vllm:num_requests_running"
HOUR = range(15, 3601, 15)


def at(second):
    return timestamp(START_MS * 10**6 + second * 10**9)


@pytest.fixture
def server(monkeypatch):
    server = FakePrometheus(monkeypatch)
    for pod in "ab":
        server.add(RUNNING, HOUR, pod=pod)
    return server


def requests_of(tmp_path, *replicas):
    rows = [f"{at(600 + 60 * n)},1000,10,{replica}\n" for n in range(2) for replica in replicas]
    (path := tmp_path / "requests.csv").write_text(f"timestamp,e2e_ms,queue_ms,replica\n{''.join(rows)}")
    return path


def scraped(trace):
    return sorted(set(zip(trace.samples["series"], trace.samples["value"], strict=True)))


def test_alone_it_reads_the_window_with_a_margin(server):
    trace = package.load(prometheus=URL, selector="pod=a", since=at(600), until=at(630))
    assert scraped(trace) == [("pod=a", second) for second in range(555, 691, 15)]
    assert trace.origin.label == f'Prometheus at {URL} {{pod="a"}}'


def test_beside_requests_it_reads_their_time_and_gives_each_replica_its_own(server, tmp_path):
    trace = package.load(requests_of(tmp_path, "a", "b"), prometheus=URL)
    assert scraped(trace) == [(f"pod={pod}", second) for pod in "ab" for second in range(555, 721, 15)]
    assert list("pod=" + trace.samples["replica"]) == list(trace.samples["series"])


def test_one_replica_is_not_given_the_whole_fleets_metrics(server, tmp_path):
    def diagnosed(replica, **options):
        return package.diagnose(package.load(requests_of(tmp_path, replica), prometheus=URL, **options))

    server.add("vllm:num_requests_waiting", HOUR, pod="a")
    assert set(diagnosed("a").watermarks) == {"running", "waiting"}
    assert set((other := diagnosed("b")).watermarks) == {"running"}
    assert any("leave out scraped engines" in each for each in other.warnings)
    assert not (unnamed := diagnosed("vllm")).watermarks
    assert any("--selector 'pod=a'" in each for each in unnamed.warnings)
    assert set(diagnosed("vllm", selector="pod=a").watermarks) == {"running", "waiting"}


def test_a_stored_runs_own_copy_of_a_metric_is_not_added_to_prometheuss(server, tmp_path):
    (scrape := tmp_path / "m.prom").write_text(f'{RUNNING}{{engine="0"}} 7 {START_MS + 600_000}\n')
    package.import_files(requests_of(tmp_path, "a"), scrape, run="r", data_dir=tmp_path / "store")
    trace = package.load(run="r", data_dir=tmp_path / "store", prometheus=URL)
    assert (len(trace.requests), set(trace.samples["series"])) == (2, {"pod=a", "pod=b"})
    assert any("only Prometheus's were used" in each for each in trace.rows.warnings)


def test_importing_again_adds_nothing_and_the_token_is_kept_nowhere(server, taillens, tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN, "s3cret-token")
    command = ["import", "--prometheus", URL, "--since", at(0), "--until", at(3600), "--data-dir", tmp_path]
    first, second = (json.loads(taillens(*command, "--json").out) for _ in range(2))
    assert (first["run"], first["added"]["samples"]) == ("prometheus", 2 * len(HOUR))
    assert (second["run"], second["added"]["samples"]) == ("prometheus", 0)
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["diagnose", "--prometheus", URL], 2, "such as --since 2h"),
        (["diagnose", "--selector", "a=b"], 2, "give --prometheus URL too"),
        (["diagnose", "--prometheus", URL, "--since", "60d"], 2, "At most 31 days"),
        (["diagnose", "--prometheus", URL, "--since", at(9000), "--until", at(9600)], 3, "at other times"),
        (["import", "file.csv", "--since", "2h"], 2, "Files are imported whole"),
        (["import"], 2, "No file was given"),
    ],
)
def test_what_cannot_be_read(server, taillens, arguments, status, said):
    done = taillens(*arguments)
    assert (done.status, said in done.err) == (status, True)


def follow(services, ticks=1):
    """As a server that starts, polls and stops."""
    ingest = Ingest(services.store, services.config, services.monitor)
    follower = following.Following(services, ingest)
    with ingest.running():
        for _ in range(ticks):
            follower.tick()
    follower.close()


def test_after_a_restart_nothing_is_skipped_or_stored_twice(server, store):
    config = load_config(None, {"sources.prometheus": URL, "sources.prometheus_backfill_s": 60})
    services = replace(Site(store).services, config=config)
    server.now_ms = START_MS + 600_000 + SETTLE_MS
    follow(services)
    server.now_ms += 1_500_000
    server.interfere = lambda *_: failure(500, "internal", "out of disk")
    follow(services)
    assert "out of disk" in services.monitor.problems()[0]
    server.interfere = lambda *_: None
    follow(services, ticks=3)
    assert sorted(store.read("live", Window()).samples["value"].to_pylist()) == sorted(
        [*range(435, 2101, 15)] * 2
    )
    assert not services.monitor.problems()


def connect(site, url, selector=""):
    app = site.open("data")
    for label, value in (("Prometheus URL", url), ("Label selector", selector)):
        next(each for each in app.text_input if each.label == label).set_value(value)
    return button(app, "Connect").click().run()


def test_the_data_page_connects_one_and_sends_it_no_credentials(server, store, monkeypatch):
    monkeypatch.setenv(TOKEN, "s3cret-token")
    server.now_ms, site = START_MS + 600_000, Site(store)
    assert "They have pod = a, b" in text(connect(site, URL, "pod=c"))
    assert following.followed(site.services) is None
    assert "fills the run 'live'" in text(connect(site, URL, "pod=a"))
    follow(site.services)
    assert set(store.read("live", Window()).samples["series"].to_pylist()) == {"pod=a"}
    assert not any("authorization" in request.headers for request in server.requests)
    app = site.open("data")
    assert any(
        "working" in each.value.to_string() and URL in each.value.to_string() for each in app.dataframe
    )
    button(app, "Disconnect").click().run()
    assert following.followed(site.services) is None


def test_a_damaged_connection_file_is_named(store):
    site = Site(store)
    (store.folder / following.CONNECTION_FILE).write_text('{"url": "ht')
    assert "prometheus.json is damaged" in text(site.open("data"))


def test_connecting_needs_full_access(server, store, monkeypatch):
    server.now_ms, app = START_MS + 600_000, (site := Site(store)).open("data")
    next(each for each in app.text_input if each.label == "Prometheus URL").set_value(URL)
    button(app, "Connect").click()
    monkeypatch.setattr(Context, "read_only", True)
    app.run()
    assert button(app, "Connect").disabled
    assert (server.requests, following.followed(site.services)) == ([], None)
