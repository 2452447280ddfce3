import json
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from taillens_collectors.scrape import Scraper, TargetDownError
from taillens_data.errors import InputError
from taillens_data.tables import Signal
from taillens_probe import Probe
from tests.collectors.builders import values
from tests.collectors.examples import ITERATION, SCRAPE


@pytest.fixture
def target():
    """Answers each GET with the next of its `answers`, or hangs up for None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if answer := server.answers.pop(0):
                self.send_response(answer[0] if self.path == "/metrics" else 404)
                self.end_headers()
                self.wfile.write(answer[1].encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        server.address = f"127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def test_polls_go_on_through_an_outage_and_a_reset(target):
    counter = "vllm:num_preemptions_total {}"
    target.answers = [(200, counter.format(9)), None, (503, ""), (200, "<html>"), (200, counter.format(1))]
    with closing(Scraper(f"user:password@{target.address}", "r1")) as scraper:
        before = time.time_ns()
        (sample,) = scraper.poll().rows.samples.to_pylist()
        assert (sample["replica"], sample["series"], sample["value"]) == ("r1", target.address, 9)
        assert sample["time_ns"] >= before
        for reason in ("cannot be reached", "answered 503", "no metric of a known engine"):
            with pytest.raises(TargetDownError, match=f"^http://{target.address}/metrics .*{reason}"):
                scraper.poll()
        assert values(scraper.poll().rows, "preemptions_total") == [1]


def test_histograms_are_kept_less_often_than_gauges(target, monkeypatch):
    target.answers = [(200, SCRAPE)] * 3
    counts = []
    with closing(Scraper(target.address)) as scraper:
        for seconds in (100, 101, 115):
            clock = SimpleNamespace(time_ns=lambda at=seconds: at * 10**9, monotonic=time.monotonic)
            monkeypatch.setattr("taillens_collectors.scrape.time", clock)
            rows = scraper.poll().rows
            counts.append((len(values(rows, "kv_usage")), len(values(rows, Signal.TTFT_BUCKET))))
    assert counts == [(2, 2), (2, 0), (2, 2)]


def test_loopback_is_not_scraped_through_a_proxy(target, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{target.address}")  # which would be asked for the whole URL
    monkeypatch.setenv("no_proxy", "")
    target.answers = [(200, "vllm:num_requests_running 3")]
    with closing(Scraper(target.address)) as scraper:
        assert values(scraper.poll().rows, "running") == [3]


def test_trtllms_iterations_keep_their_peak(target):
    target.answers = [
        (200, json.dumps([{**ITERATION, "numActiveRequests": n} for n in (1, 8, 2)])),
        (200, "[]"),
    ]
    with closing(Scraper(target.address)) as scraper:
        assert values(scraper.poll().rows, "running") == [8]
        assert scraper.poll().rows.samples.num_rows == 0


@pytest.mark.parametrize("url", ["", "file:///tmp/metrics", "http://", "http://127.0.0.1:port"])
def test_a_bad_address_is_refused_at_once(url):
    with pytest.raises(InputError, match="cannot be scraped"):
        Scraper(url)


def pulled(scraper, at_least):
    deadline = time.monotonic() + 30
    while (table := scraper.poll().rows.requests).num_rows < at_least and time.monotonic() < deadline:
        time.sleep(0.01)
    return dict(zip(table["request_id"].to_pylist(), table["span_id"].to_pylist(), strict=True))


def test_a_probe_is_pulled_without_loss_or_doubles():
    with Probe(port=0, interval_s=0.01) as probe, closing(Scraper(f"127.0.0.1:{probe.port}")) as scraper:
        probe.arrive("a", 1)
        probe.finish("a", "refused")
        first = pulled(scraper, 1)
        assert pulled(scraper, 0) == first  # not acknowledged, so given again
        scraper.acknowledge()
        probe.arrive("b", 1)
        probe.finish("b", "refused")
        second = pulled(scraper, 1)
        assert (list(first), list(second)) == (["a"], ["b"])
        with closing(Scraper(scraper.name)) as restarted:
            assert pulled(restarted, 2) == first | second
        probe.close(timeout_s=0)
