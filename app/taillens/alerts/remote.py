"""The desk of a running server: its routes, and the client that commands use."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from taillens.access import open_store, require_store
from taillens.alerts.desk import Desk
from taillens.alerts.status import Delivery, Silence, Status
from taillens.remote import PREFIX, Address, RemoteStore
from taillens_data.errors import InputError, StoreBusyError, StoreWriteError
from taillens_data.store import Store

_PATH = "/alerts"


def alert_routes(desk: Desk) -> list[Route]:
    def silence(given: Mapping[str, str]) -> Silence:
        matchers = msgspec.json.decode(given["matchers"], type=dict[str, str])
        return desk.silence(
            matchers, msgspec.convert(given["seconds"], float, strict=False), given["comment"]
        )

    def route(method: str, path: str, action: Callable[[Mapping[str, str]], object]) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                return Response(msgspec.json.encode(await run_in_threadpool(action, request.query_params)))
            except (InputError, KeyError, msgspec.DecodeError) as error:
                return PlainTextResponse(str(error), 400)
            except StoreWriteError as error:
                return PlainTextResponse(str(error), 503)

        return Route(PREFIX + _PATH + path, endpoint, methods=[method])

    return [
        route("GET", "", lambda _: desk.status()),
        route("POST", "/silences", silence),
        route("DELETE", "/silences", lambda given: desk.end_silence(given["id"])),
        route("POST", "/accepted", lambda given: desk.accept(given["incident"])),
        route("POST", "/trials", lambda _: desk.trial()),
    ]


class RemoteDesk(RemoteStore):
    def status(self) -> Status:
        return msgspec.json.decode(self._ask("GET", ""), type=Status)

    def silence(self, matchers: Mapping[str, str], seconds: float, comment: str = "") -> Silence:
        written = msgspec.json.encode(dict(matchers)).decode()
        answer = self._ask("POST", "/silences", matchers=written, seconds=seconds, comment=comment)
        return msgspec.json.decode(answer, type=Silence)

    def end_silence(self, silence_id: str) -> None:
        self._ask("DELETE", "/silences", id=silence_id)

    def accept(self, incident: str) -> None:
        self._ask("POST", "/accepted", incident=incident)

    def trial(self) -> list[Delivery]:
        return msgspec.json.decode(self._ask("POST", "/trials"), type=list[Delivery])

    def _ask(self, method: str, path: str, **given: Any) -> bytes:
        return self._call(method, _PATH + path, given)


@contextmanager
def open_desk(folder: Path, *, write: bool = False) -> Iterator[Desk | RemoteDesk]:
    with open_store(require_store(folder), write=write) as store:
        if isinstance(store, Store):
            yield Desk(store)
            return
    if (address := Address.find(folder)) is None:
        raise StoreBusyError("The store's server has just stopped; try again.")
    with closing(RemoteDesk(address, folder)) as desk:
        yield desk
