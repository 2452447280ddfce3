"""The server's rounds: the one background diagnosis of the live run, for its pages, /metrics and alerts."""

import threading
import time

import pyarrow.compute as pc

from taillens.alerts.evaluator import Evaluator
from taillens.alerts.feed import LONGEST_NS, SHORTEST_NS, diagnose_round
from taillens.base.config import Config
from taillens.base.times import SECOND
from taillens.query.loading import Trace, load_stored
from taillens.query.source import StoredRun
from taillens.server.exporter import Exporter
from taillens.server.monitoring import Monitor
from taillens_data.query import MINUTE_NS, Table
from taillens_data.runs import Run
from taillens_data.store import Store
from taillens_data.window import Window
from taillens_diagnosis.alerts.rounds import Round
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo

ROUND_S = 30
SETTLE_NS = 20 * SECOND  # after a request's end: most of those that ran beside it have reported by then
MOST_REQUESTS = 1_000_000  # a window with more is shortened

_YIELD_RATIO = 3  # the diagnosis waits for ingest at most this many times as long as it has worked
_POLL_S = 0.02


class _StoppedError(Exception):
    pass


class _Yielding:
    """Lets ingest go first, between the shards of a diagnosis."""

    def __init__(self, monitor: Monitor, stopping: threading.Event) -> None:
        self._monitor, self._stopping, self._worked_from_s = monitor, stopping, time.monotonic()

    def __call__(self) -> None:
        now = time.monotonic()
        until = now + _YIELD_RATIO * (now - self._worked_from_s)
        while self._monitor.exports_waiting() and time.monotonic() < until and not self._stopping.is_set():
            time.sleep(_POLL_S)
        if self._stopping.is_set():
            raise _StoppedError
        self._worked_from_s = time.monotonic()


class BackgroundDiagnosis:
    """It uses one thread, rests as long as it worked, and waits while exports queue for the store."""

    def __init__(
        self, store: Store, config: Config, monitor: Monitor, alerts: Evaluator | None = None
    ) -> None:
        self._store, self._config, self._monitor, self._alerts = store, config, monitor, alerts
        self._lag_ns = round(config.fleet.lag_s * SECOND)
        self.exporter = Exporter(store.folder, None)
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
        slo = self._alerts.slo if self._alerts else self._config.slo  # the Alerts page can change it
        self.exporter.slo = parse_slo(slo) if slo else None
        if self._earlier is not None:
            self.exporter.publish(self._diagnose(self._earlier, now_ns), now_ns, count=False)
            self._earlier = None
        found = self._diagnose(run := self._run(), now_ns)
        self._monitor.diagnosed_ns = run.updated_ns if run and found.analysis else None
        try:
            if self._alerts:
                self._alerts.judge(found)
        finally:
            self.exporter.publish(found, now_ns - SETTLE_NS - self._lag_ns)
        return bool(run and (run.samples or found.traffic is not None) and run.updated_ns >= found.since_ns)

    def _run(self) -> Run | None:
        return next((run for run in self._store.runs() if run.name == self._config.sources.run), None)

    def _diagnose(self, run: Run | None, now_ns: int) -> Round:
        since_ns = max(now_ns - LONGEST_NS, self.exporter.since_ns)
        if run is None or run.updated_ns < now_ns - LONGEST_NS:
            return Round(now_ns, since_ns)

        def read(window: Window) -> Trace:
            trace = load_stored(self._store, run.name, window, as_of_ns=run.updated_ns)
            trace.dataset.most_threads, trace.dataset.pause = 1, _Yielding(self._monitor, self._stopping)
            return trace

        counts = StoredRun(self._store, run).count(Table.REQUESTS, Window(since_ns))
        counts = counts.sort_by([("minute", "descending")])
        beyond = counts["minute"].filter(pc.greater(pc.cumulative_sum(counts["rows"]), MOST_REQUESTS))
        crowded_ns = (pc.max(beyond).as_py() or 0) * MINUTE_NS
        shortest_ns = SHORTEST_NS + round(self._monitor.backlog_s() * SECOND)
        window = Window(max(since_ns, min(crowded_ns, now_ns - shortest_ns)))
        options = AnalysisOptions(slo=self.exporter.slo, window=window, now_ns=now_ns - self._lag_ns)
        check = self._alerts.rule_engine.rounds if self._alerts else None
        return diagnose_round(read, options, now_ns, check)
