import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as trace_grpc
from prometheus_client.parser import text_string_to_metric_families

from taillens_probe import Probe, pull, push
from taillens_probe.pull import Backlog
from tests.probe.recording import answer, eventually


def request_ids(body):
    export = trace_pb.ExportTraceServiceRequest.FromString(body)
    return [
        pair.value.string_value
        for owner in export.resource_spans
        for span in owner.scope_spans[0].spans
        for pair in span.attributes
        if pair.key == "gen_ai.request.id"
    ]


def metric_names(body):
    export = metrics_pb.ExportMetricsServiceRequest.FromString(body)
    return {metric.name for owner in export.resource_metrics for metric in owner.scope_metrics[0].metrics}


@pytest.fixture(scope="module")
def get():
    with httpx.Client(trust_env=False) as client:
        yield lambda probe, path, **query: client.get(f"http://127.0.0.1:{probe.port}{path}", params=query)


def test_pulling_goes_on_from_the_cursor_and_removes_nothing(get, monkeypatch):
    monkeypatch.setattr(pull, "DRAIN_GRACE_S", 0)
    with Probe(port=0, interval_s=0.01) as probe:
        answer(probe, "a")
        eventually(lambda: request_ids(get(probe, "/v1/traces").content))
        first = get(probe, "/v1/traces")
        cursor = first.headers["Taillens-Cursor"]
        assert get(probe, "/v1/traces", cursor=cursor).content == b""
        answer(probe, "b")
        assert eventually(lambda: request_ids(get(probe, "/v1/traces", cursor=cursor).content)) == ["b"]
        again = get(probe, "/v1/traces").content
        assert again.startswith(first.content)
        assert request_ids(again) == ["a", "b"]
        assert "taillens_running" in metric_names(get(probe, "/v1/metrics").content)
        assert get(probe, "/elsewhere").status_code == 404

    with Probe(port=0, interval_s=0.01) as restarted:
        answer(restarted, "c")
        assert eventually(lambda: request_ids(get(restarted, "/v1/traces", cursor=cursor).content)) == ["c"]


def test_closing_waits_for_a_reader_to_store_the_last_records(get, monkeypatch):
    monkeypatch.setattr(pull, "DRAIN_GRACE_S", 60)
    probe = Probe(port=0, interval_s=3600)
    eventually(lambda: get(probe, "/metrics").text)
    cursor = get(probe, "/v1/traces").headers["Taillens-Cursor"]
    answer(probe, "last")
    closing = threading.Thread(target=probe.close, args=(60,))
    closing.start()
    eventually(lambda: request_ids(get(probe, "/v1/traces", cursor=cursor).content) == ["last"])
    assert closing.is_alive()
    cursor = get(probe, "/v1/traces", cursor=cursor).headers["Taillens-Cursor"]
    get(probe, "/v1/traces", cursor=cursor)
    closing.join(30)
    assert (closing.is_alive(), probe.dropped) == (False, 0)


def test_what_nobody_pulled_counts_as_dropped():
    with Probe(port=0) as probe:
        answer(probe, "a")
    assert probe.dropped == 2  # the request and its step


def test_gauges_are_prometheus_text(get):
    def scrape():
        families = text_string_to_metric_families(get(probe, "/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    with Probe(port=0, interval_s=0.01, conditions={"kv_cache_tokens": 4096}) as probe:
        probe.arrive("a", 5)
        probe.arrive("b", 5)
        probe.end_step(probe.begin_step({"a": 5}, kv_usage=0.25), {"a": 1})
        expected = {
            "taillens_running": 1,
            "taillens_waiting": 1,
            "taillens_kv_usage": 0.25,
            "taillens_kv_capacity_tokens": 4096,
            "taillens_output_tokens_total": 1,
            "taillens_probe_dropped_total": 0,
        }
        eventually(lambda: expected.items() <= scrape().items())
        probe.finish("a")
        eventually(lambda: scrape()["taillens_kv_usage"] == 0)


def test_a_long_backlog_comes_in_pages(monkeypatch):
    monkeypatch.setattr(pull, "PAGE_BYTES", 4)
    backlog = Backlog(100)
    for export in (b"aa", b"bb", b"cccccc", b"d"):
        backlog.append(export, 1)
    pages = [backlog.read("")]
    while pages[-1].more:
        pages.append(backlog.read(pages[-1].cursor))
    assert [page.body for page in pages] == [b"aabb", b"cccccc", b"d"]


def test_only_what_no_reader_has_stored_counts_as_dropped():
    backlog = Backlog(2)
    backlog.append(b"a", 1)
    cursor = backlog.read("").cursor
    backlog.append(b"b", 10)
    backlog.read(cursor)  # a is stored; b is handed out, but the reader may still lose it
    backlog.append(b"c", 100)
    backlog.append(b"d", 1000)
    assert backlog.dropped == 10
    assert backlog.read(cursor).body == b"cd"


@pytest.mark.parametrize("number", ["", "-1", "x", "2", "²", "9" * 5000])
def test_a_cursor_that_was_never_given_out_starts_over(number):
    backlog = Backlog(10)
    backlog.append(b"a", 1)
    epoch = backlog.read("").cursor.partition("-")[0]
    assert backlog.read(f"{epoch}-{number}").body == b"a"


@pytest.fixture
def http_backend():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.bodies[self.path] += body
            self.send_response(server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.status = {"/v1/traces": b"", "/v1/metrics": b""}, 200
        server.url = f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_pushes_over_http(http_backend):
    with Probe(endpoint=http_backend.url) as probe:
        answer(probe, "a")
    assert request_ids(http_backend.bodies["/v1/traces"]) == ["a"]
    assert "taillens_completed_total" in metric_names(http_backend.bodies["/v1/metrics"])
    assert probe.dropped == 0


def test_otlps_http_port_means_http_even_without_a_path(http_backend, monkeypatch):
    monkeypatch.setattr(push, "HTTP_PORT", http_backend.server_port)
    with Probe(endpoint=f"127.0.0.1:{http_backend.server_port}") as probe:
        answer(probe, "a")
    assert request_ids(http_backend.bodies["/v1/traces"]) == ["a"]


def test_a_rejected_push_is_counted(http_backend):
    http_backend.status = 400
    with Probe(endpoint=http_backend.url, interval_s=0.05) as probe:
        answer(probe, "a")
        eventually(lambda: probe.dropped == 2)
    assert probe.dropped == 2


def test_pushes_over_grpc():
    bodies = {}

    class Service:
        def __init__(self, reply):
            self.reply = reply

        def Export(self, request, context):
            bodies[self.reply] = bodies.get(self.reply, b"") + request.SerializeToString()
            return self.reply()

    server = grpc.server(ThreadPoolExecutor(2))
    trace_grpc.add_TraceServiceServicer_to_server(Service(trace_pb.ExportTraceServiceResponse), server)
    metrics_grpc.add_MetricsServiceServicer_to_server(
        Service(metrics_pb.ExportMetricsServiceResponse), server
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with Probe(endpoint=f"http://127.0.0.1:{port}") as probe:
        answer(probe, "a")
    server.stop(None)
    assert request_ids(bodies[trace_pb.ExportTraceServiceResponse]) == ["a"]
    assert "taillens_waiting" in metric_names(bodies[metrics_pb.ExportMetricsServiceResponse])
