"""The read-only JSON API. A query has its command's options, but none that names a file or a host."""

from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

import anyio
import msgspec
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from taillens.api import comparing, diagnosing, predicting
from taillens.base.arguments import (
    Changes,
    CompareFlags,
    DiagnoseFlags,
    Filters,
    OneWindow,
    PredictFlags,
    Slo,
    TwoWindows,
    pairs,
)
from taillens.base.json_text import json_text
from taillens.query.loading import RUN_PREFIX, Trace, load_stored, make_window
from taillens.render.tables.runs import run_records
from taillens.server.services import Services
from taillens_data.errors import InputError, NoDataError, TaillensError

_RETRY_AFTER_S = 2  # about one diagnosis


@dataclass(frozen=True)
class Runs:
    def answer(self, services: Services) -> str:
        runs = services.store.runs()
        return json_text(run_records(runs, {run.name: services.store.markers(run.name) for run in runs}))


@dataclass(frozen=True)
class Diagnose(OneWindow, DiagnoseFlags):
    def answer(self, services: Services) -> str:
        trace = _load(services, self, self.run, self.since, self.until)
        return json_text(diagnosing.diagnose(trace, **self.arguments()), source=trace.origin)


@dataclass(frozen=True)
class Whatif(OneWindow, PredictFlags):
    set: Changes = None
    slo: Slo = None

    def answer(self, services: Services) -> str:
        changes, arguments = pairs("--set", self.set), self.arguments()
        trace = _load(services, self, self.run, self.since, self.until)
        return json_text(predicting.whatif(trace, changes, slo=self.slo, **arguments), source=trace.origin)


@dataclass(frozen=True)
class Compare(TwoWindows, CompareFlags):
    base: str | None = None
    candidate: str | None = None

    def answer(self, services: Services) -> str:
        before, after = self.bounds(self.base, self.candidate)
        if self.marker is not None:
            sides = comparing.around_marker(
                services.store, self, self.marker, self.span, services.config.fleet.cluster
            )
        else:
            base, candidate = self._run_of(self.base), self._run_of(self.candidate)
            sides = _load(services, self, base, *before), _load(services, self, candidate, *after)
        return json_text(comparing.compare(*sides, **self.arguments()))

    def _run_of(self, side: str | None) -> str | None:
        if side is None:
            return self.run
        if not side.startswith(RUN_PREFIX):
            raise InputError(f"{side!r} is not a stored run, and the API reads no files; write run:NAME.")
        if self.run is not None:
            raise InputError("Give either BASE and CANDIDATE or --run, not both.")
        return side.removeprefix(RUN_PREFIX)


def _load(
    services: Services, filters: Filters, run: str | None, since: str | None, until: str | None
) -> Trace:
    window = make_window(since, until, filters.model, filters.replica, filters.where)
    return load_stored(services.store, run, window, services.config.fleet.cluster)


Query = Diagnose | Compare | Whatif | Runs
QUERIES: dict[str, type[Query]] = {"diagnose": Diagnose, "compare": Compare, "whatif": Whatif, "runs": Runs}


def api_routes(services: Services) -> list[Route]:
    most = services.config.limits.max_api_requests
    # Threads of its own: deploy markers, commands and /metrics share the default ones.
    slots, threads = anyio.Semaphore(most), anyio.CapacityLimiter(most)

    async def endpoint(kind: type[Query], request: Request) -> Response:
        try:
            slots.acquire_nowait()
        except anyio.WouldBlock:
            busy = f"The API is at its limit of {most} at once; retry, or raise limits.max_api_requests."
            return _reply(json_text({"error": busy}), 429, {"Retry-After": str(_RETRY_AFTER_S)})
        try:
            query = parse_query(kind, request.query_params)
            return _reply(await anyio.to_thread.run_sync(query.answer, services, limiter=threads), 200)
        except TaillensError as error:  # any other is the archive or the cluster, out of reach
            status = 400 if isinstance(error, InputError) else 422 if isinstance(error, NoDataError) else 503
            return _reply(json_text({"error": str(error)}), status)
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
        elif name in values:
            raise InputError(f"{flag} is given more than once; give one value.")
        else:
            try:
                values[name] = msgspec.convert(text, types[name], strict=False)
            except msgspec.ValidationError as error:
                raise InputError(f"Invalid value for '{flag}': {text!r} is not a valid number.") from error
    return kind(**values)


def _reply(text: str, status: int, headers: dict[str, str] | None = None) -> Response:
    return Response(text + "\n", status, headers, "application/json")
