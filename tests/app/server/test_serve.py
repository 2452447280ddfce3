"""A real server process, with a token."""

import gzip
import json
import os
import socket
import stat
import time

import grpc
import httpx
import msgspec
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import taillens as package
from taillens.query import rpc
from taillens_data.recordings import FOLDER
from taillens_data.store import StoreAccess
from tests.app.servers import FREE_PORTS, PROTOBUF, TRACE_SERVICE, Server
from tests.app.spans import add_span, empty_export, export, vllm_attributes
from tests.data.rows import EPOCH

TOKEN = "a-token-for-these-tests"
RUNS = rpc.path_of(StoreAccess, "runs")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("serve") / "data", token=TOKEN) as running:
        yield running
        assert running.stop() == 0
    assert "Traceback" not in running.log()
    assert sorted(path.name for path in running.data_dir.iterdir()) == ["counters.msgpack", "taillens.duckdb"]


@pytest.fixture
def stranger():
    with httpx.Client(trust_env=False) as client:
        yield client


def stored(server, replica):
    requests = package.load(run="live", data_dir=server.data_dir, since="1971-01-01").requests
    return requests[requests["replica"].str.startswith(replica)]


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_the_sdks_own_exporters_deliver(server, transport, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", f"authorization=Bearer%20{TOKEN}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    exporter = GrpcExporter(server.grpc_url) if transport == "grpc" else HttpExporter(server.traces_url)
    provider = TracerProvider(resource=Resource({"service.name": f"sdk-{transport}"}))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer, start = provider.get_tracer("vllm"), time.time_ns() - 10**9
    tracer.start_span("Load model").end()
    for number in range(25):
        tracer.start_span("llm_request", start_time=start, attributes=vllm_attributes(str(number))).end()
    provider.shutdown()
    assert stored(server, f"sdk-{transport}")["ttft_ns"].tolist() == [10**8] * 25


def test_the_sdks_metrics_become_samples(server):
    exporter = OTLPMetricExporter(server.traces_url.replace("traces", "metrics"), headers=server.headers)
    provider = MeterProvider([PeriodicExportingMetricReader(exporter)], Resource({"service.name": "gauges"}))
    provider.get_meter("taillens_probe").create_gauge("taillens_kv_usage").set(0.625)
    provider.shutdown()
    samples = package.load(run="live", data_dir=server.data_dir, since="1971-01-01").samples
    assert samples[samples["replica"] == "gauges"][["name", "value"]].to_numpy().tolist() == [
        ["kv_usage", 0.625]
    ]


def test_a_span_resent_by_any_route_counts_once(server):
    before = server.metric("taillens_server_duplicate_requests_total")
    body = export(range(1000, 1010), "resent")
    assert server.post(body).status_code == 200
    assert server.post(gzip.compress(body), **{"content-encoding": "gzip"}).status_code == 200
    with server.channel() as channel:
        channel.unary_unary(TRACE_SERVICE)(body, metadata=list(server.headers.items()))
    assert len(stored(server, "resent")) == 10
    assert server.metric("taillens_server_duplicate_requests_total") == before + 20


def test_json_from_a_real_engine_with_one_bad_span_is_a_partial_success(server):
    with gzip.open(FOLDER / "healthy-a" / "spans.jsonl.gz") as lines:
        message = json.loads(lines.readline())
    spans = message["resourceSpans"][0]["scopeSpans"][0]["spans"]
    spans[0]["startTimeUnixNano"] = "soon"
    answer = server.http.post(server.traces_url, json=message).json()
    assert answer["partialSuccess"]["rejectedSpans"] == "1"
    assert stored(server, "")["span_id"].isin([span["spanId"] for span in spans]).sum() == len(spans) - 1


def test_children_acknowledged_before_their_root_are_joined_to_it(server):
    children, spans = empty_export("phases")
    for number, (name, at, seconds) in enumerate([("queue", 0, 1), ("prefill", 1, 2), ("decode", 3, 4)]):
        add_span(spans, name, 2000, 2001 + number, EPOCH + at * 10**9, seconds, {}, parent=2000)
    root, spans = empty_export("phases")
    add_span(spans, "request", 2000, 2000, EPOCH, 7, {"gen_ai.usage.output_tokens": 5})
    for message in (children, children, root, root, children):
        assert server.post(message.SerializeToString()).status_code == 200
    [row] = stored(server, "phases").itertuples()
    assert (row.queue_ns, row.prefill_ns, row.decode_ns) == (10**9, 2 * 10**9, 4 * 10**9)


def test_garbage_and_deep_nesting_are_invalid(server):
    message, spans = empty_export()
    value = spans.add().attributes.add(key="deep").value
    for _ in range(200):
        value = value.array_value.values.add()
    for body in (b"\xff\xff\xff", message.SerializeToString()):
        assert server.post(body).status_code == 400
    deep = b'{"resourceSpans":' + b"[" * 100_000
    assert server.post(deep, **{"content-type": "application/json"}).status_code == 400
    assert server.http.get(f"{server.url}/healthz").json() == {"status": "ok"}


def test_no_prompt_or_answer_reaches_the_disk(server):
    secret = {"gen_ai.prompt": "PRIVATE", "gen_ai.completion": "PRIVATE", "custom": "PRIVATE " * 500}
    server.post(export([3000], "private", more=secret | {"tenant": "VISIBLE"}))
    orphan, spans = empty_export("private")
    add_span(spans, "decode", 3001, 3002, EPOCH, 1, secret, parent=3001)
    server.post(orphan.SerializeToString())
    disk = b"".join(path.read_bytes() for path in [*server.data_dir.iterdir(), server.log_path])
    assert (b"VISIBLE" in disk, b"PRIVATE" in disk, TOKEN.encode() in disk) == (True, False, False)


def test_commands_go_through_the_server_without_knowing_its_token(server, taillens, tmp_path):
    data = ("--data-dir", server.data_dir)
    (tmp_path / "file.pb").write_bytes(export(range(30)))
    assert "Added 30 requests" in taillens("import", tmp_path / "file.pb", *data).out
    assert taillens("runs", "rename", "file", "a/b?&=é", *data).status == 0
    assert "30 completed" in taillens("diagnose", "--run", "a/b?&=é", *data).out
    assert taillens("runs", "delete", "a/b?&=é", "--yes", *data).status == 0
    assert "no run named 'file'" in taillens("runs", "rename", "file", "other", *data).err
    if os.name == "posix":
        assert stat.S_IMODE((server.data_dir / "server.json").stat().st_mode) == 0o600


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong"}, {"cookie": "taillens_session=x"}])
def test_every_route_needs_the_token(server, stranger, headers):
    for path in ("/", "/data", "/healthz", "/metrics", RUNS, "/_stcore/health", "/favicon.png"):
        assert stranger.get(server.url + path, headers=headers).status_code == 401
    for url in (server.traces_url, server.traces_url.replace("traces", "metrics"), f"{server.url}/v1/traces"):
        assert stranger.post(url, content=b"", headers=PROTOBUF | headers).status_code == 401
    with server.channel() as channel, pytest.raises(grpc.RpcError) as refused:
        channel.unary_unary(TRACE_SERVICE)(b"", metadata=list(headers.items()))
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert not opens_websocket(server, headers)


def opens_websocket(server, headers):
    try:
        with connect(f"ws{server.url[4:]}/_stcore/stream", additional_headers=headers, proxy=None):
            return True
    except InvalidStatus:
        return False


def test_signing_in_returns_to_the_link_and_never_leaves_the_server(server, stranger):
    form = stranger.get(f"{server.url}/data?run=a&b=1", headers={"accept": "text/html"}).text
    assert 'value="/data?run=a&amp;b=1"' in form
    assert stranger.post(f"{server.url}/login", data={"token": "wrong"}).status_code == 401
    answer = stranger.post(f"{server.url}/login", data={"token": TOKEN, "next": "/\\/other.invalid?run=a"})
    assert answer.headers["location"] == "/other.invalid?run=a"
    assert ("HttpOnly" in answer.headers["set-cookie"], TOKEN in answer.headers["set-cookie"]) == (
        True,
        False,
    )
    assert stranger.get(server.url).status_code == 200


def test_foreign_hosts_and_origins_are_refused_even_with_the_token(server):
    for headers in ({"host": "other.invalid"}, {"origin": "http://other.invalid"}, {"origin": "null"}):
        assert server.http.get(server.url, headers=headers).status_code == 403
        assert server.post(b"", **headers).status_code == 403
    assert not opens_websocket(server, server.headers | {"origin": "http://localhost:1"})
    assert opens_websocket(server, server.headers | {"origin": server.url})


def test_the_otlp_port_serves_neither_pages_nor_the_store(server):
    base = server.traces_url.removesuffix("/v1/traces")
    assert [server.http.get(base + path).status_code for path in ("/", "/healthz")] == [404, 200]
    assert [server.http.post(url + RUNS, content=b"\x80").status_code for url in (base, server.url)] == [
        404,
        200,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "set TAILLENS_TOKEN"),
        (["--port", "70000"], "`server.port`"),
        (["--slo", "fast"], "The SLO"),
        (["--scrape", "ftp://localhost"], "cannot be scraped"),
    ],
)
def test_a_bad_setting_stops_the_start(taillens, tmp_path, arguments, message):
    done = taillens("serve", "--data-dir", tmp_path, *FREE_PORTS, *arguments)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert message in done.err


@pytest.mark.parametrize("flag", FREE_PORTS[::2])
def test_a_taken_port_names_its_flag(taillens, tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = taillens("serve", "--data-dir", tmp_path, *FREE_PORTS, flag, taken.getsockname()[1])
    assert (done.status, f"choose another with {flag}." in done.err) == (2, True)


def test_a_command_can_call_only_the_interface_and_only_with_its_types(server):
    for method in ("close", "live_commit", "__init__"):
        assert not server.http.post(server.url + rpc.path_of(StoreAccess, method), content=b"\x80").is_success
    for body in (b"", b"\x80", msgspec.msgpack.encode({"run": b"7"})):
        answer = server.http.post(server.url + rpc.path_of(StoreAccess, "markers"), content=body)
        assert (answer.status_code, answer.text[:31]) == (400, "A parameter is missing or wrong")


def test_alerts_are_silenced_through_the_server(server, taillens):
    def alerts(*arguments):
        return taillens("alerts", *arguments, "--data-dir", server.data_dir)

    silence = alerts("silence", "rule=errors", "--comment", "upgrade").out.split()[1]
    assert "upgrade" in alerts("list").out
    assert "There is no rule 'nope'" in alerts("silence", "rule=nope").err
    assert alerts("unsilence", silence).status == 0
    assert "upgrade" not in alerts("list").out
