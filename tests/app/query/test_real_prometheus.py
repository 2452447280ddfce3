"""A real Prometheus and VictoriaMetrics: backfilled, and scraping a stand-in for an engine."""

import gzip
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

import taillens as package
from taillens.base.times import timestamp
from taillens_data.recordings import FOLDER
from tests.app.prometheus import backfill, prometheus, victoria_metrics
from tests.app.servers import Server, wait_for

pytestmark = pytest.mark.slow

RUN = FOLDER / "kv-pressure"
SCRAPES, SPANS = RUN / "metrics.prom.gz", RUN / "spans.jsonl.gz"


@pytest.fixture(scope="module")
def backfilled(tmp_path_factory):
    """Under a path prefix, and with so low a limit on samples that the queries have to be split."""
    folder = tmp_path_factory.mktemp("prometheus")
    backfill(folder, SCRAPES)
    with prometheus(folder, "--query.max-samples=200", prefix="/a/prometheus") as url:
        yield url


@pytest.fixture(scope="module")
def window():
    times = package.load(SCRAPES).rows.samples["time_ns"].to_pylist()
    return {"since": timestamp(min(times)), "until": timestamp(max(times) + 10**6)}


def in_order(trace):
    samples = trace.rows.samples
    return samples.sort_by([(name, "ascending") for name in samples.column_names]).to_pylist()


def report(done):
    assert done.status == 0, done.err
    return {key: value for key, value in json.loads(done.out).items() if key != "source"}


def test_the_rows_are_the_files(backfilled, window):
    read, saved = package.load(prometheus=backfilled, **window), package.load(SCRAPES)
    assert in_order(read) == in_order(saved) != []
    assert (read.rows.conditions, read.rows.warnings) == (saved.rows.conditions, ())


def test_alone_the_report_is_the_files(taillens, backfilled, window):
    flags = [*(f"--{key}={value}" for key, value in window.items()), "--json"]
    read = report(taillens("diagnose", "--prometheus", backfilled, *flags))
    assert read == report(taillens("diagnose", SCRAPES, *flags))
    assert (read["finding"]["cause"], read["finding"]["evidence"]) == ("kv_pressure", "metrics")


def test_two_windows_compare_as_the_files_do(taillens, backfilled, window):
    sides = [f"--{side}-{key}={value}" for side in ("base", "candidate") for key, value in window.items()]
    read = taillens("compare", "--prometheus", backfilled, *sides, "--json")
    saved = taillens("compare", SCRAPES, SCRAPES, *sides, "--json")
    assert json.loads(read.out)["verdict"] == json.loads(saved.out)["verdict"] != "regression"
    assert backfilled in read.out


def test_beside_spans_the_report_is_the_files(taillens, backfilled):
    read = report(taillens("diagnose", SPANS, "--prometheus", backfilled, "--json"))
    assert read == report(taillens("diagnose", SPANS, SCRAPES, "--json"))
    assert read["finding"]["cause"] == "kv_pressure"
    assert "kv_usage" in read["watermarks"]  # which the spans do not have


def test_a_selector_that_matches_nothing(taillens, backfilled, window):
    flags = [f"--{key}={value}" for key, value in window.items()]
    done = taillens("diagnose", "--prometheus", backfilled, "--selector", "model_name=x", *flags)
    assert done.status == 3
    assert 'matches {model_name="x"}. They have model_name = llama-8b-shape' in done.err
    done = taillens("diagnose", "--prometheus", backfilled.removesuffix("/a/prometheus"), *flags)
    assert (done.status, "path prefix" in done.err) == (2, True)


def counted_seconds(end_s):
    """Two pods' counters, scraped every 15 s for two hours, whose value is the time of the scrape."""
    return "".join(
        f'{name}{{job="vllm",pod="{pod}"}} {second} {second * 1000}\n'
        for pod, last_s in (("stays", end_s), ("goes", end_s - 3600))
        for name in ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
        for second in range(end_s - 7200, last_s, 15)
    )


@pytest.mark.parametrize("kind", ["prometheus", "victoria-metrics"])
def test_too_many_scrapes_are_read_on_a_grid_that_repeats_none(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("taillens_collectors.prometheus.history.MAX_VALUES", 600)
    text = counted_seconds(end_s := 1_700_000_047)  # 7 s after a whole minute
    if kind == "prometheus":
        (tmp_path / "scrapes.gz").write_bytes(gzip.compress(text.encode()))
        backfill(tmp_path, tmp_path / "scrapes.gz")
    with prometheus(tmp_path) if kind == "prometheus" else victoria_metrics(tmp_path, text) as url:
        since, until = (timestamp(each * 10**9) for each in (end_s - 7200, end_s + 600))
        trace = package.load(prometheus=url, since=since, until=until)
    samples = trace.samples
    assert "one every 2 min was read" in trace.rows.warnings[0]
    assert set(samples["time_ns"] // 10**9 - samples["value"]) == {8}
    assert samples.groupby("series").size().to_dict() == {"pod=goes": 2 * 30, "pod=stays": 2 * 60}


def test_a_server_follows_victoria_metrics(tmp_path):
    text, store = counted_seconds(end_s := int(time.time()) - 45), tmp_path / "store"

    def stored():
        samples = None if package.runs(store).empty else package.load(data_dir=store, since="1h").samples
        return [samples] if samples is not None and samples["value"].max() == end_s - 15 else []

    with victoria_metrics(tmp_path, text) as url, Server(store, "--prometheus", url):
        [samples] = wait_for(stored)
    seconds = sorted(samples["time_ns"] // 10**9)
    assert seconds == sorted([*range(seconds[0], end_s, 15)] * 2) == sorted(samples["value"])
    assert len(seconds) > 2 * 40


@pytest.fixture
def engine():
    """Its counter counts the scrapes. At the tenth it is down, which leaves stale markers, and restarts."""
    scrapes = itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            count = next(scrapes)
            self.send_response(500 if count == 10 else 200)
            self.send_header("content-type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(
                f'vllm:prompt_tokens_total{{pod="vllm-0"}} {count - 10 * (count > 10)}\n'.encode()
            )

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_server_that_is_killed_stores_every_scrape_once(tmp_path, engine):
    targets = [{"targets": [engine], "labels": {"pod": "sidecar"}}]
    config = {"scrape_configs": [{"job_name": "vllm", "scrape_interval": "250ms", "static_configs": targets}]}
    store, settings = tmp_path / "store", tmp_path / "taillens.toml"
    settings.write_text("[sources]\nprometheus_interval_s = 0.5\n")

    def stored_until(time_ns):
        time.sleep(0.5)
        if package.runs(store).empty:
            return []
        samples = package.load(data_dir=store, since="1h").samples.sort_values("time_ns")
        return [samples] if len(samples) > 10 and samples["time_ns"].max() > time_ns else []

    with prometheus(tmp_path, config=config) as url:
        flags = ["--config", settings, "--prometheus", url, "--selector", "job=vllm"]
        with Server(store, *flags) as server:
            wait_for(lambda: stored_until(0))
            server.kill()
        killed_ns = time.time_ns()
        with Server(store, *flags) as server:
            [samples] = wait_for(lambda: stored_until(killed_ns + 10**9))
            assert server.metric("taillens_server_source_up", source="Prometheus") == 1
        query = {"query": "vllm:prompt_tokens_total[1h]"}
        [held] = httpx.get(f"{url}/api/v1/query", params=query, trust_env=False).json()["data"]["result"]
    assert set(samples["series"]) == {f"instance={engine},pod=vllm-0"}
    assert list(samples["value"]) == [float(value) for _, value in held["values"][: len(samples)]]
    assert (samples["value"].diff() < 0).sum() == 1
