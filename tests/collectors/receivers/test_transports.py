import asyncio
import gzip
import zlib

import grpc
import httpx
import pytest
import zstandard
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.applications import Starlette

from taillens_collectors.receivers.exports import MIB, Export, Intake, Reason, Receipt, RefusedError
from taillens_collectors.receivers.otlp_grpc import grpc_server
from taillens_collectors.receivers.otlp_http import JSON, PROTOBUF, otlp_routes
from taillens_data.errors import InputError

PACKERS = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}
LIMIT = 6 * MIB


class Sink:
    def __init__(self):
        self.exports, self.refusals, self.answer = [], [], Receipt()
        self.intake = Intake(
            self.handle,
            on_refused=lambda refusal: self.refusals.append(refusal.reason),
            max_export_bytes=LIMIT,
            max_buffered_bytes=2 * LIMIT,
        )

    def handle(self, export):
        if isinstance(self.answer, Exception):
            raise self.answer
        self.exports.append(export)
        return self.answer

    def post(self, body, media_type=PROTOBUF, encoding="identity", path="/v1/traces"):
        async def send():
            transport = httpx.ASGITransport(Starlette(routes=otlp_routes(self.intake)))
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
                headers = {"content-type": media_type, "content-encoding": encoding}
                return await client.post(path, content=body, headers=headers)

        return asyncio.run(send())


@pytest.fixture
def sink():
    return Sink()


@pytest.fixture
def call(sink):
    def authorize(header):
        if header != "right":
            raise RefusedError(Reason.UNAUTHORIZED, "no")

    server = grpc_server(sink.intake, authorize)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")

        def send(body, key="right", **options):
            try:
                return export(body, timeout=20, metadata=[("authorization", key)], **options)
            except grpc.RpcError as error:
                return error.code()

        yield send
    server.stop(0)


@pytest.mark.parametrize("encoding", PACKERS)
def test_a_body_arrives_unpacked(sink, encoding):
    body = bytes(range(256)) * 9000
    response = sink.post(PACKERS[encoding](body), encoding=encoding)
    assert (response.status_code, response.content, response.headers["content-type"]) == (200, b"", PROTOBUF)
    assert sink.exports == [Export("traces", body)]


@pytest.mark.parametrize("encoding", PACKERS)
def test_an_empty_body_is_an_empty_export(sink, encoding):
    assert sink.post(b"", encoding=encoding).status_code == 200
    assert sink.exports == [Export("traces", b"")]


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "zstd"])
def test_packed_parts_one_after_another_are_all_read(sink, encoding):
    sink.post(PACKERS[encoding](b"one") + PACKERS[encoding](b"two"), encoding=encoding)
    assert sink.exports[0].body == b"onetwo"


def test_the_answer_is_in_the_type_received(sink):
    assert sink.post(b"{}", "application/json; charset=utf-8").json() == {}
    sink.answer = Receipt(2, "why")
    assert sink.post(b"{}", JSON).json() == {"partialSuccess": {"rejectedSpans": "2", "errorMessage": "why"}}
    metrics = ExportMetricsServiceResponse.FromString(sink.post(b"", path="/v1/metrics").content)
    assert metrics.partial_success.rejected_data_points == 2
    assert [(export.telemetry, export.is_json) for export in sink.exports[1:]] == [
        ("traces", True),
        ("metrics", False),
    ]


@pytest.mark.parametrize("encoding", PACKERS)
def test_too_large_is_refused_packed_or_not(sink, encoding):
    response = sink.post(PACKERS[encoding](bytes(LIMIT + 1)), encoding=encoding)
    assert response.status_code == 413
    assert "over 6 MiB" in Status.FromString(response.content).message
    assert (sink.exports, sink.refusals) == ([], [Reason.TOO_LARGE])


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(sink):
    async def endless():
        while True:
            yield bytes(MIB)

    assert sink.post(endless()).status_code == 413


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "zstd"])
def test_a_cut_or_mislabelled_body_is_invalid(sink, encoding):
    for body in (PACKERS[encoding](bytes(range(256)))[:-20], b"plain text"):
        assert sink.post(body, encoding=encoding).status_code == 400
    assert sink.exports == []


def test_other_types_and_encodings_are_unsupported(sink):
    assert sink.post(b"{}", "text/plain").status_code == 415
    assert sink.post(b"", encoding="br").status_code == 415


@pytest.mark.parametrize(
    ("failure", "status", "code"),
    [
        (InputError("bad"), 400, grpc.StatusCode.INVALID_ARGUMENT),
        (RefusedError(Reason.BUSY, "slow"), 503, grpc.StatusCode.UNAVAILABLE),
        (RuntimeError("a bug"), 503, grpc.StatusCode.UNAVAILABLE),
    ],
)
def test_only_bad_data_gets_a_status_that_is_not_retried(sink, call, failure, status, code):
    sink.answer = failure
    response = sink.post(b"x")
    assert (response.status_code, "retry-after" in response.headers) == (status, status == 503)
    assert call(b"x") == code


def test_a_full_buffer_is_busy_until_it_drains(sink, call):
    with sink.intake.buffering() as claim:
        claim(2 * LIMIT - 1)
        assert (sink.post(b"xx").status_code, call(b"xx")) == (503, grpc.StatusCode.UNAVAILABLE)
    assert [sink.post(bytes(LIMIT)).status_code for _ in range(3)] == [200] * 3


def test_grpc_takes_more_than_its_usual_four_mebibytes_up_to_the_limit(sink, call):
    sink.answer = Receipt(1, "why")
    answer = call(bytes(LIMIT), compression=grpc.Compression.Gzip)
    assert ExportTraceServiceResponse.FromString(answer).partial_success.rejected_spans == 1
    for compression in (grpc.Compression.NoCompression, grpc.Compression.Gzip):
        assert call(bytes(LIMIT + 1), compression=compression) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert len(sink.exports) == 1


def test_grpc_checks_the_caller_first(sink, call):
    assert call(b"x", key="wrong") == grpc.StatusCode.UNAUTHENTICATED
    assert call(b"") == b""
    assert (len(sink.exports), sink.refusals) == (1, [Reason.UNAUTHORIZED])
