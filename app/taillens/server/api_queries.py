"""What the JSON API answers. A query has its command's options, but none that names a file or a host."""

from dataclasses import dataclass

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
from taillens_data.errors import InputError


@dataclass(frozen=True)
class Query:
    def answer(self, services: Services) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Runs(Query):
    def answer(self, services: Services) -> str:
        runs = services.store.runs()
        return json_text(run_records(runs, {run.name: services.store.markers(run.name) for run in runs}))


@dataclass(frozen=True)
class Diagnose(Query, OneWindow, DiagnoseFlags):
    def answer(self, services: Services) -> str:
        trace = _load(services, self, self.run, self.since, self.until)
        return json_text(diagnosing.diagnose(trace, **self.arguments()), source=trace.origin)


@dataclass(frozen=True)
class Whatif(Query, OneWindow, PredictFlags):
    set: Changes = None
    slo: Slo = None

    def answer(self, services: Services) -> str:
        changes, arguments = pairs("--set", self.set), self.arguments()
        trace = _load(services, self, self.run, self.since, self.until)
        return json_text(predicting.whatif(trace, changes, slo=self.slo, **arguments), source=trace.origin)


@dataclass(frozen=True)
class Compare(Query, TwoWindows, CompareFlags):
    base: str | None = None
    candidate: str | None = None

    def answer(self, services: Services) -> str:
        return json_text(comparing.compare(*self._sides(services), **self.arguments()))

    def _sides(self, services: Services) -> tuple[Trace, Trace]:
        before, after = self.bounds(self.base, self.candidate)
        if self.marker is not None:
            return comparing.around_marker(
                services.store, self, self.marker, self.span, services.config.fleet.cluster
            )
        base, candidate = self._run_of(self.base), self._run_of(self.candidate)
        return _load(services, self, base, *before), _load(services, self, candidate, *after)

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


QUERIES: dict[str, type[Query]] = {"diagnose": Diagnose, "compare": Compare, "whatif": Whatif, "runs": Runs}
