"""OTLP/HTTP: protobuf or JSON, plain, gzip, deflate or zstd."""

import asyncio
import io
from collections.abc import Callable
from functools import partial

import anyio
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from taillens_collectors.core.compression import DAMAGE_ERRORS, DECOMPRESSORS
from taillens_collectors.receivers.exports import (
    MAX_EXPORTS_IN_FLIGHT,
    RETRY_AFTER_S,
    Export,
    Intake,
    Reason,
    Receipt,
    RefusedError,
    Telemetry,
)

PROTOBUF, JSON = "application/x-protobuf", "application/json"
BODY_TIMEOUT_S = 30


def otlp_routes(intake: Intake) -> list[Route]:
    # Threads of their own, so that a slow store cannot starve whatever else the process serves.
    threads = anyio.CapacityLimiter(MAX_EXPORTS_IN_FLIGHT)

    async def receive(telemetry: Telemetry, request: Request) -> Response:
        try:
            with intake.buffering() as claim:
                receipt = await _handle(intake, telemetry, request, claim, threads)
        except RefusedError as refusal:
            intake.on_refused(refusal)
            return refusal_response(request, refusal)
        return _respond(request, receipt.response(telemetry), 200)

    return [Route(f"/v1/{each}", partial(receive, each), methods=["POST"]) for each in Telemetry]


def refusal_response(request: Request, refusal: RefusedError) -> Response:
    status = status_pb2.Status(code=code_pb2.Code.Value(refusal.code), message=str(refusal))
    response = _respond(request, status, refusal.status)
    if refusal.reason is Reason.BUSY:
        response.headers["Retry-After"] = str(RETRY_AFTER_S)
    return response


async def _handle(
    intake: Intake,
    telemetry: Telemetry,
    request: Request,
    claim: Callable[[int], None],
    threads: anyio.CapacityLimiter,
) -> Receipt:
    media_type = _media_type(request)
    if media_type not in (PROTOBUF, JSON):
        raise RefusedError(Reason.UNSUPPORTED, f"Set Content-Type to {PROTOBUF} or {JSON}.")
    encoding = request.headers.get("content-encoding", "identity").strip().lower() or "identity"
    if encoding != "identity" and encoding not in DECOMPRESSORS:
        raise RefusedError(Reason.UNSUPPORTED, f"Set Content-Encoding to one of {', '.join(DECOMPRESSORS)}.")
    packed = await _read_body(intake, request, claim)

    def unpack_and_deliver() -> Receipt:
        body = packed if encoding == "identity" or not packed else _unpack(intake, packed, encoding, claim)
        return intake.deliver(Export(telemetry, body, media_type == JSON))

    return await anyio.to_thread.run_sync(unpack_and_deliver, limiter=threads)


async def _read_body(intake: Intake, request: Request, claim: Callable[[int], None]) -> bytes:
    intake.check_size(int(request.headers.get("content-length", 0)))
    body = io.BytesIO()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                intake.check_size(body.tell() + len(chunk))
                claim(len(chunk))
                body.write(chunk)
    except (TimeoutError, ClientDisconnect) as error:
        raise RefusedError(Reason.BUSY, f"The body did not arrive within {BODY_TIMEOUT_S} s.") from error
    return body.getvalue()


def _unpack(intake: Intake, packed: bytes, encoding: str, claim: Callable[[int], None]) -> bytes:
    body = io.BytesIO()
    try:
        for chunk in DECOMPRESSORS[encoding]([packed]):
            intake.check_size(body.tell() + len(chunk))
            claim(len(chunk))
            body.write(chunk)
    except DAMAGE_ERRORS as error:
        raise RefusedError(Reason.INVALID, f"The body is not valid {encoding}: {error}") from error
    return body.getvalue()


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _respond(request: Request, message: Message, status: int) -> Response:
    if _media_type(request) == PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=PROTOBUF)
    return Response(json_format.MessageToJson(message, indent=None), status, media_type=JSON)
