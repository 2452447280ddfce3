"""The other end of `taillens.remote`: commands reach the store through these while the server holds it."""

from collections.abc import Callable

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from taillens.remote import PREFIX
from taillens_collectors.receivers.exports import MIB
from taillens_data.errors import InputError, StoreWriteError
from taillens_data.store import Store
from taillens_data.window import Window
from taillens_data.wire import decode_rows, encode_rows

Query = dict[str, str]


def store_routes(store: Store, max_upload_mib: int) -> list[Route]:
    def list_runs(_: Query, __: bytes) -> bytes:
        return msgspec.json.encode(store.runs())

    def read(query: Query, _: bytes) -> bytes:
        return encode_rows(store.read(query["run"], msgspec.convert(query, Window, strict=False)))

    def add(query: Query, body: bytes) -> bytes:
        return msgspec.json.encode(
            store.import_rows(decode_rows(body), query.get("run"), query["suggestion"])
        )

    def rename(query: Query, _: bytes) -> None:
        store.rename_run(query["run"], query["name"])

    def delete(query: Query, _: bytes) -> None:
        store.delete_run(query["run"])

    def route(method: str, path: str, action: Callable[[Query, bytes], bytes | None]) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                body = await _read_body(request, max_upload_mib)
                return Response(await run_in_threadpool(action, dict(request.query_params), body))
            except InputError as error:
                return PlainTextResponse(str(error), 400)
            except (KeyError, msgspec.ValidationError) as error:
                return PlainTextResponse(f"A parameter is missing or wrong: {error}.", 400)
            except StoreWriteError as error:
                return PlainTextResponse(str(error), 503)

        return Route(PREFIX + path, endpoint, methods=[method])

    return [
        route("GET", "/runs", list_runs),
        route("PATCH", "/runs", rename),
        route("DELETE", "/runs", delete),
        route("GET", "/rows", read),
        route("POST", "/rows", add),
    ]


async def _read_body(request: Request, limit_mib: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit_mib * MIB:
            raise InputError(
                f"The import is over {limit_mib:,} MiB of rows; split it, raise limits.max_upload_mib, "
                "or stop the server and import again."
            )
    return bytes(body)
