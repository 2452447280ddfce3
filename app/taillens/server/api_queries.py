"""What the JSON API answers. A query has its command's options, but none that names a file or a host."""

from dataclasses import dataclass, field
from typing import Any

from taillens.api import comparing, diagnosing, predicting
from taillens.base.arguments import check_sides, pairs, parse_min_effect
from taillens.base.json_text import json_text
from taillens.base.times import parse_duration_s
from taillens.query.loading import RUN_PREFIX, Trace, default_run, load_stored, make_window
from taillens.render.run_list import run_records
from taillens.server.services import Services
from taillens_data.errors import InputError
from taillens_diagnosis.compare.compare import MIN_EFFECT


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
class _Analysis(Query):
    run: str | None = None
    model: str | None = None
    replica: str | None = None
    where: list[str] = field(default_factory=list)
    slo: str | None = None
    warmup: str | None = None
    long_prompt: int | None = None
    long_output: int | None = None

    def load(self, services: Services, run: str | None, since: str | None, until: str | None) -> Trace:
        window = make_window(since, until, self.model, self.replica, self.where)
        return load_stored(services.store, run, window, services.config.fleet.cluster)

    @property
    def shared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("slo", "warmup", "long_prompt", "long_output")}


@dataclass(frozen=True)
class Diagnose(_Analysis):
    since: str | None = None
    until: str | None = None
    metric: str | None = None
    percentile: float = 99
    length_class: str | None = None
    group_by: str | None = None
    sample_rate: float | None = None

    def answer(self, services: Services) -> str:
        trace = self.load(services, self.run, self.since, self.until)
        result = diagnosing.diagnose(
            trace,
            metric=self.metric,
            percentile=self.percentile,
            length_class=self.length_class,
            group_by=self.group_by,
            sample_rate=self.sample_rate,
            **self.shared,
        )
        return json_text(result, source=trace.origin)


@dataclass(frozen=True)
class Whatif(_Analysis):
    since: str | None = None
    until: str | None = None
    current: list[str] = field(default_factory=list)
    set: list[str] = field(default_factory=list)

    def answer(self, services: Services) -> str:
        changes, current = pairs("--set", self.set), pairs("--current", self.current)
        trace = self.load(services, self.run, self.since, self.until)
        result = predicting.whatif(trace, changes, current=current, **self.shared)
        return json_text(result, source=trace.origin)


@dataclass(frozen=True)
class Compare(_Analysis):
    base: str | None = None
    candidate: str | None = None
    base_since: str | None = None
    base_until: str | None = None
    candidate_since: str | None = None
    candidate_until: str | None = None
    marker: str | None = None
    span: str | None = None
    min_effect: str | None = None
    base_condition: list[str] = field(default_factory=list)
    candidate_condition: list[str] = field(default_factory=list)

    def answer(self, services: Services) -> str:
        result = comparing.compare(
            *self._sides(services),
            min_effect=MIN_EFFECT if self.min_effect is None else parse_min_effect(self.min_effect),
            base_conditions=pairs("--base-condition", self.base_condition),
            candidate_conditions=pairs("--candidate-condition", self.candidate_condition),
            **self.shared,
        )
        return json_text(result)

    def _sides(self, services: Services) -> tuple[Trace, Trace]:
        before, after = (self.base_since, self.base_until), (self.candidate_since, self.candidate_until)
        check_sides(self.base, self.candidate, (before, after), self.marker, self.span)
        if self.marker is None:
            base, candidate = self._run_of(self.base), self._run_of(self.candidate)
            return self.load(services, base, *before), self.load(services, candidate, *after)
        store, cluster = services.store, services.config.fleet.cluster
        run = self.run or default_run(store.runs()).name
        span_s = comparing.SPAN_S if self.span is None else parse_duration_s(self.span)
        return comparing.around_marker(
            store, run, self.marker, span_s, self.model, self.replica, cluster, self.where
        )

    def _run_of(self, side: str | None) -> str | None:
        if side is None:
            return self.run
        if not side.startswith(RUN_PREFIX):
            raise InputError(f"{side!r} is not a stored run, and the API reads no files; write run:NAME.")
        if self.run is not None:
            raise InputError("Give either BASE and CANDIDATE or --run, not both.")
        return side.removeprefix(RUN_PREFIX)


QUERIES: dict[str, type[Query]] = {"diagnose": Diagnose, "compare": Compare, "whatif": Whatif, "runs": Runs}
