"""The routes through which commands and scripts reach the store and the alerts while the server runs."""

import inspect
from collections.abc import Callable
from functools import partial

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from taillens.alerts.service import AlertService
from taillens.base.config import ROLE_HEADER, Role
from taillens.base.times import parse_time_ns
from taillens.query import rpc
from taillens.server.permissions import PROBE_PATH
from taillens.server.services import Services
from taillens_collectors.receivers.exports import MIB
from taillens_data.errors import ArchiveError, InputError, StoreWriteError
from taillens_data.markers import Marker
from taillens_data.store import StoreAccess

_Action = Callable[[Request, bytes], bytes]  # of the request and its body


def probe_route() -> Route:
    """It needs no token, so it gives no detail. A full disk passes, since a restart would not help."""

    async def alive(_: Request) -> Response:  # on the event loop, so that it waits for no thread
        return PlainTextResponse("ok\n")

    return Route(PROBE_PATH, alive)


def command_routes(services: Services) -> list[Route]:
    store, live_run = services.store, services.config.sources.run

    def mark(run: str | None, label: str, time_ns: int | None) -> Marker:
        if run in (None, live_run):
            with store.live_commit(run := live_run):  # makes the run: a deploy can come before the first span
                pass
        return store.mark(run, label, time_ns)

    def mark_from_script(request: Request, body: bytes) -> bytes:
        given = request.query_params
        # Or a sender could change a baseline, and learn the runs' names from the error.
        if request.headers[ROLE_HEADER] != Role.FULL and given.get("run", live_run) != live_run:
            raise HTTPException(403, "This token can mark only the live run; leave `run` out.")
        label = given.get("label") or body.decode(errors="replace").strip()
        return rpc.encode(mark(given.get("run"), label, parse_time_ns(given.get("at")))) + b"\n"

    actions: dict[str, _Action] = {"/markers": mark_from_script}
    for interface, target in ((StoreAccess, store), (AlertService, services.alerts)):
        for name, signature in rpc.methods_of(interface).items():
            method = mark if (target, name) == (store, "mark") else getattr(target, name)
            actions[rpc.path_of(interface, name)] = partial(_call, method, signature)
    return [_route(path, action, services.config.limits.max_upload_mib) for path, action in actions.items()]


def _call(method: Callable[..., object], signature: inspect.Signature, _: object, body: bytes) -> bytes:
    return rpc.encode(method(**rpc.decode_arguments(body, signature)))


def _route(path: str, action: _Action, limit_mib: int) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            body = await _read_body(request, limit_mib)
            return Response(await run_in_threadpool(action, request, body))
        except (InputError, ArchiveError) as error:
            return PlainTextResponse(str(error), 400)
        except (KeyError, msgspec.DecodeError) as error:
            return PlainTextResponse(f"A parameter is missing or wrong: {error}.", 400)
        except StoreWriteError as error:
            return PlainTextResponse(str(error), 503)

    return Route(path, endpoint, methods=["POST"])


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
