"""The read-only JSON API: its parameters, its errors, and the limit on its work."""

from functools import partial
from typing import Any, get_type_hints

import anyio
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from taillens.base.json_text import json_text
from taillens.server.api_queries import QUERIES, Query
from taillens.server.services import Services
from taillens_data.errors import InputError, NoDataError, TaillensError

_RETRY_AFTER_S = 2  # about one diagnosis
_NUMBERS: dict[object, type] = {int | None: int, float: float, float | None: float}


def api_routes(services: Services) -> list[Route]:
    most = services.config.limits.max_api_requests
    # Threads of its own: deploy markers, commands and /metrics share the default ones.
    slots, threads = anyio.Semaphore(most), anyio.CapacityLimiter(most)

    async def endpoint(kind: type[Query], request: Request) -> Response:
        try:
            slots.acquire_nowait()
        except anyio.WouldBlock:
            busy = f"The API is at its limit of {most} at once; retry, or raise limits.max_api_requests."
            return _error(busy, 429, {"Retry-After": str(_RETRY_AFTER_S)})
        try:
            query = parse_query(kind, request.query_params)
            return _reply(await anyio.to_thread.run_sync(query.answer, services, limiter=threads), 200)
        except InputError as error:
            return _error(str(error), 400)
        except NoDataError as error:
            return _error(str(error), 422)
        except TaillensError as error:  # the archive or the cluster is out of reach
            return _error(str(error), 503)
        finally:
            slots.release()  # only now, even if the client has gone, since the work cannot be stopped

    return [
        Route(f"/api/v1/{name}", partial(endpoint, kind), methods=["GET"]) for name, kind in QUERIES.items()
    ]


def parse_query(kind: type[Query], given: QueryParams) -> Query:
    """A parameter is named as its flag is, with dashes or with underscores."""
    types = get_type_hints(kind)
    values: dict[str, Any] = {}
    for written, text in given.multi_items():
        name, flag = written.replace("-", "_"), f"--{written.replace('_', '-')}"
        if name not in types:
            known = ", ".join(sorted(types)).replace("_", "-") or "no parameters"
            raise InputError(f"No such option: {flag}; this route takes {known}.")
        if types[name] == list[str] | None:
            values.setdefault(name, []).append(text)
            continue
        if name in values:
            raise InputError(f"{flag} is given more than once; give one value.")
        convert = _NUMBERS.get(types[name], str)
        try:
            values[name] = convert(text)
        except ValueError as error:
            raise InputError(
                f"Invalid value for '{flag}': {text!r} is not a valid {convert.__name__}."
            ) from error
    return kind(**values)


def _error(sentence: str, status: int, headers: dict[str, str] | None = None) -> Response:
    return _reply(json_text({"error": sentence}), status, headers)


def _reply(text: str, status: int, headers: dict[str, str] | None = None) -> Response:
    return Response(text + "\n", status, headers, "application/json")
