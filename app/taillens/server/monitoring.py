"""What the server says of itself: /healthz, /metrics, and the state of each source for the page."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow.compute as pc
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Gauge, generate_latest
from prometheus_client.process_collector import ProcessCollector
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from taillens.base.escaping import for_terminal
from taillens.base.times import SECOND
from taillens.server.tasks import Task
from taillens_collectors.receivers.exports import Reason, RefusedError
from taillens_data.errors import ArchiveError, TaillensError
from taillens_data.store.writes import Counts
from taillens_data.tables import Rows, count_requests
from taillens_diagnosis.alerts.rules import Component

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceState:
    name: str
    problem: str | None
    last_ns: int | None  # when it last delivered
    component: Component | None = None  # where the problem lies, if it is not an engine's


@dataclass(frozen=True)
class Loss:
    """Exports that were refused for one reason, or stored only in part."""

    exports: int
    last_ns: int
    why: str  # of the last


class Monitor:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.accepted = self._counter("accepted_spans", "Spans acknowledged, resent ones included.")
        self.rejected = self._counter("rejected_records", "Records left out of an acknowledged export.")
        self._skipped = self._counter("skipped_records", "Records that could not be used as requests.")
        self._stored = self._counter("stored_rows", "Rows added to the store.", "table")
        self._duplicates = self._counter("duplicate_requests", "Requests that were stored already.")
        self._refused = self._counter("refused_exports", "Exports refused whole.", "reason")
        self._lag = self.gauge("ingest_lag_seconds", "From the newest request's end to its commit.")
        self.queued = self.gauge("queued_exports", "Exports waiting for the store.")
        self.pending = self.gauge("pending_spans", "Spans waiting for their root.")
        self._up = self.gauge("source_up", "Whether the last try of a source worked.", "source")
        self.backlog_s: Callable[[], float] = lambda: 0.0  # of the background diagnosis
        self.diagnosed_ns: int | None = None  # the live run's last write that its latest round saw
        backlog = self.gauge("diagnosis_backlog_seconds", "How far the background diagnosis is behind.")
        backlog.set_function(lambda: self.backlog_s())
        for reason in Reason:
            self._refused.labels(reason)
        self._lag.set(float("nan"))
        self.store_problem: str | None = None
        self.check_store: Callable[[], None] = lambda: None  # brings `store_problem` up to date
        self._sources: dict[str, SourceState] = {}
        self.losses: dict[Reason | None, Loss] = {}  # since the start; None is for those stored in part
        self.spans = self.requests = 0  # since the start

    def exports_waiting(self) -> bool:
        return any(sample.value for family in self.queued.collect() for sample in family.samples)

    def refused(self, refusal: RefusedError) -> None:
        self._refused.labels(refusal.reason).inc()
        self.lost(refusal.reason, str(refusal))

    def lost(self, reason: Reason | None, why: str) -> None:
        before = self.losses.get(reason)
        self.losses[reason] = Loss(before.exports + 1 if before else 1, time.time_ns(), why)

    def committed(self, rows: Rows, added: Counts) -> None:
        for table, count in vars(added).items():
            self._stored.labels(table).inc(count)
        self.requests += len(rows.requests)
        self._duplicates.inc(count_requests(rows.requests) - added.requests)
        self._skipped.inc(rows.skipped)
        newest_ns = pc.max(pc.add(rows.requests["arrival_ns"], rows.requests["e2e_ns"])).as_py()
        if newest_ns is not None:
            self._lag.set((time.time_ns() - newest_ns) / SECOND)

    def report_source(
        self, name: str, problem: str | None = None, component: Component | None = None
    ) -> None:
        before = self._sources.get(name, SourceState(name, None, None))
        if bool(problem) != bool(before.problem):
            _log.warning("%s", for_terminal(problem or f"{name} works again."))
        last_ns = before.last_ns if problem else time.time_ns()
        self._sources[name] = SourceState(name, problem, last_ns, component)
        self._up.labels(name).set(problem is None)

    def task(
        self, name: str, interval_s: float, work: Callable[[], str | None], component: Component | None = None
    ) -> Task:
        """It shows among the sources once `work` returns a problem, or fails with one."""

        def run() -> None:
            try:
                problem, where = work(), component
            except TaillensError as error:
                problem, where = str(error), Component.ARCHIVE if isinstance(error, ArchiveError) else None
            if problem or name in self._sources:
                self.report_source(name, problem, where)

        return Task(name, interval_s, run)

    def report_store(self, problem: str | None) -> None:
        if bool(problem) != bool(self.store_problem):
            _log.warning("%s", problem or "The store takes writes again.")
        self.store_problem = problem

    def sources(self) -> list[SourceState]:
        return list(self._sources.values())

    def problems(self) -> list[str]:
        return list(filter(None, [self.store_problem, *(state.problem for state in self.sources())]))

    def own_problems(self) -> dict[Component, str]:
        """The server's own problems, which are sent to the alerts' receivers."""
        found = [(each.component, each.problem) for each in self.sources()]
        found.append((Component.STORE, self.store_problem))
        return {component: problem for component, problem in found if component and problem}

    def routes(self) -> list[Route]:
        def health(_: Request) -> Response:
            self.check_store()
            if self.store_problem:
                return JSONResponse({"status": "failing", "reason": self.store_problem}, 503)
            return JSONResponse({"status": "ok"})

        def metrics(_: Request) -> Response:
            return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

        return [Route("/healthz", health), Route("/metrics", metrics)]

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"taillens_server_{name}", meaning, labels, registry=self.registry)

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"taillens_server_{name}", meaning, labels, registry=self.registry)
