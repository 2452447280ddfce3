"""OTLP/gRPC, which is what engines send unless told otherwise."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc

from taillens_collectors.receivers.exports import (
    MAX_EXPORTS_IN_FLIGHT,
    Export,
    Intake,
    Reason,
    RefusedError,
    Telemetry,
)

_SERVICES = {
    Telemetry.TRACES: "opentelemetry.proto.collector.trace.v1.TraceService",
    Telemetry.METRICS: "opentelemetry.proto.collector.metrics.v1.MetricsService",
}

# Takes the `authorization` header, empty if there is none, and raises RefusedError to turn it away.
Authorize = Callable[[str], None]


def grpc_server(intake: Intake, authorize: Authorize) -> grpc.Server:
    """A server that has no port yet and is not started."""
    server = grpc.server(
        ThreadPoolExecutor(MAX_EXPORTS_IN_FLIGHT, thread_name_prefix="otlp-grpc"),
        options=[
            ("grpc.so_reuseport", 0),  # or a second server would silently take half of the spans
            ("grpc.max_receive_message_length", intake.max_export_bytes),
        ],
    )
    for telemetry, service in _SERVICES.items():
        # Handled as a stream, which is the same on the wire, so that the body is read after authorisation.
        export: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_unary_rpc_method_handler(
            partial(_export, intake, authorize, telemetry)
        )
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {"Export": export})])
    return server


def _export(
    intake: Intake,
    authorize: Authorize,
    telemetry: Telemetry,
    bodies: Iterator[bytes],
    context: grpc.ServicerContext,
) -> bytes:
    try:
        authorize(str(dict(context.invocation_metadata()).get("authorization", "")))
        body = next(bodies, None)
        if body is None:
            raise RefusedError(Reason.INVALID, "The call carried no export that could be read.")
        with intake.buffering() as claim:
            claim(len(body))
            return intake.deliver(Export(telemetry, body)).response(telemetry).SerializeToString()
    except RefusedError as refusal:
        intake.on_refused(refusal)
        context.abort(grpc.StatusCode[refusal.code], str(refusal))
