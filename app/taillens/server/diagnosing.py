"""Diagnoses the live run's latest traffic in the background, which keeps its stretches and feeds /metrics."""

import threading
import time
from contextlib import suppress
from dataclasses import replace

from taillens.base.config import Config
from taillens.base.times import SECOND
from taillens.query import evidence, kept, pipeline
from taillens.query.stored import StoredWindow
from taillens.query.streamed import background_dataset
from taillens.server.exporter import Exporter, Round
from taillens.server.monitoring import Monitor
from taillens_data.errors import NoDataError
from taillens_data.runs import Run
from taillens_data.store import Store
from taillens_data.store.derived import Derived
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from taillens_diagnosis.findings.record import LedgerRecord
from taillens_diagnosis.findings.running import Completed

ROUND_S = 30
SETTLE_NS = 20 * SECOND  # after a request's end: most of those that ran beside it have reported by then
LONGEST_NS, SHORTEST_NS = 1800 * SECOND, 480 * SECOND  # of a round's window, which must hold a stretch
MOST_REQUESTS = 1_000_000  # a window with more is shortened

_YIELD_RATIO = 3  # to ingest, at most so many times as long as the work took
_LOOK_S = 0.02


class _StoppedError(Exception):
    pass


class _Collecting:
    """Takes what the counters need of each record, and then lets ingest go first."""

    def __init__(self, monitor: Monitor, stopping: threading.Event) -> None:
        self._monitor, self._stopping = monitor, stopping
        self.begin()

    def begin(self) -> None:
        self.completed: list[Completed] = []
        self._worked_from_s = time.monotonic()

    def see(self, record: LedgerRecord) -> None:
        self.completed.append(Completed.of(record))
        now = time.monotonic()
        until = now + _YIELD_RATIO * (now - self._worked_from_s)
        while self._monitor.exports_waiting() and time.monotonic() < until and not self._stopping.is_set():
            time.sleep(_LOOK_S)
        if self._stopping.is_set():
            raise _StoppedError
        self._worked_from_s = time.monotonic()


class BackgroundDiagnosis:
    """It uses one thread, rests as long as it worked, and waits while exports queue for the store."""

    def __init__(self, store: Store, config: Config, monitor: Monitor) -> None:
        self._store, self._config, self._monitor = store, config, monitor
        self._slo = parse_slo(config.slo) if config.slo else None
        self.exporter = Exporter(store.folder, self._slo)
        # Without saved counters, what is stored already may have been counted before.
        self._earlier = self._run() if self.exporter.is_new else None
        self._stopping = threading.Event()
        self._due_s = self._read_s = time.monotonic()
        monitor.registry.register(self.exporter)
        monitor.backlog_s = lambda: max(time.monotonic() - self._read_s - ROUND_S, 0)

    def stop(self) -> None:
        self._stopping.set()

    def run_if_due(self) -> None:
        if (started := time.monotonic()) < self._due_s:
            return
        busy = True
        try:
            busy = self.run_once(time.time_ns())
            self._read_s = started
        except _StoppedError:
            pass
        finally:
            self._due_s = started + max(ROUND_S * busy, 2 * (time.monotonic() - started))

    def run_once(self, now_ns: int) -> bool:
        """Returns whether there was anything to diagnose."""
        if self._earlier is not None:
            found = self._diagnose(self._earlier, now_ns)
            self.exporter.publish(replace(found, ended_by_ns=now_ns), count=False)
            self._earlier = None
        self.exporter.publish(found := self._diagnose(run := self._run(), now_ns))
        if run is not None:
            # A page may still be reading those of the round before.
            kept.remove_open(Derived(self._store.folder, run), self._monitor.diagnosed_ns or run.updated_ns)
        self._monitor.diagnosed_ns = run.updated_ns if run and found.completed else None
        return found.busy

    def _run(self) -> Run | None:
        return next((run for run in self._store.runs() if run.name == self._config.sources.run), None)

    def _diagnose(self, run: Run | None, now_ns: int) -> Round:
        since_ns = max(now_ns - LONGEST_NS, self.exporter.since_ns)
        lag_ns = round(self._config.fleet.lag_s * SECOND)
        found = Round(now_ns, since_ns, now_ns - SETTLE_NS - lag_ns)
        if run is None or run.updated_ns < now_ns - LONGEST_NS:
            return found
        crowded_ns = self._store.window_stats(run.name, Window(since_ns)).start_of_last(MOST_REQUESTS)
        behind_ns = round(self._monitor.backlog_s() * SECOND)
        found = replace(found, since_ns=max(since_ns, min(crowded_ns, now_ns - SHORTEST_NS - behind_ns)))
        window = Window(found.since_ns)
        stats = self._store.window_stats(run.name, window).as_of(run.updated_ns)
        dataset = background_dataset(StoredWindow(self._store, stats, window))
        options = AnalysisOptions(slo=self._slo, window=window, now_ns=now_ns - lag_ns, any_metric=True)
        watch = _Collecting(self._monitor, self._stopping)
        try:
            if scraped := evidence.of_scrapes_alone(dataset, options):
                return replace(found, incidents=scraped.incidents, busy=True)
            analysis = evidence.analyze(dataset, options, watch=watch)
        except NoDataError:
            with suppress(NoDataError):  # if every request failed, that still shows in the attainment
                found = replace(found, traffic=pipeline.selection(dataset, options).traffic)
            return replace(found, busy=bool(stats.requests or run.samples))
        traffic, incidents = analysis.selection.traffic, analysis.diagnosis.incidents
        return replace(found, completed=watch.completed, traffic=traffic, incidents=incidents, busy=True)
