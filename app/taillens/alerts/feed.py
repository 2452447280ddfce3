"""Gives the rules their data: the slots of a live run that changed, and rounds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens.api.comparing import scraped_side
from taillens.base.times import SECOND
from taillens.query.loading import Trace
from taillens_data.database import Cursor
from taillens_data.errors import NoDataError
from taillens_data.joins import checked_requests, join_requests
from taillens_data.joins.processes import may_share_engines
from taillens_data.joins.stats import JoinStats
from taillens_data.query import Query, Table
from taillens_data.runs import Run
from taillens_data.store import alerts as tables
from taillens_data.store.reads import fetch
from taillens_data.tables import Outcome
from taillens_data.window import Window
from taillens_diagnosis.alerts.gauges import SIGNALS, Gauges
from taillens_diagnosis.alerts.rounds import Round, RoundCheck
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.rules import Kind
from taillens_diagnosis.alerts.slots import LATE_S, SLOT_NS, memory_s, slots_in
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.diagnose import analyze, scrapes_alone

_AHEAD = slots_in(300)  # an engine's clock may be this far ahead
_MARGIN = slots_in(15)  # a long request reports after those that it delayed
_HALVES_APART_S = 300
_MOST_ROWS = 500_000  # in one read
LONGEST_NS = 1800 * SECOND  # of a round's window
SHORTEST_NS = 480 * SECOND  # the five minutes of the gauges on /metrics, and time for slow requests to report


class RuleFeed:
    """It reads the store by itself, so that a slow or failed round delays no rule that needs none."""

    def __init__(self, rule_engine: RuleEngine, lag_s: float) -> None:
        self._engine, self._late = rule_engine, slots_in(LATE_S + lag_s)
        self._samples_s = max((rule.window_s for rule in rule_engine.rules), default=0) + lag_s
        self._memory = max(slots_in(memory_s(rule_engine.rules)), self._late)
        self._counts: dict[int, tuple[int, int]] = {}
        self._revision: tuple[int, int, int] | None = None
        self._read_at: int | None = None  # the slot of the latest pass
        self._attributes = {name for rule in rule_engine.rules for name in rule.attributes}
        skew = (rule.window_s + lag_s for rule in rule_engine.rules if rule.kind is Kind.CLOCK_SKEW)
        self._clocks_s = max(skew, default=0)
        self.joins = JoinStats()  # of the latest round, which has seen enough to link API servers
        self._aliases: dict[str, str] = {}  # of each API-server process, also after it has gone idle
        self._prefilling: set[str] = set()  # the replicas that have handed a request to another

    def refresh(self, cursor: Cursor, run: Run | None, now_ns: int) -> None:
        """The first time, it reads all the past that the rules look back on."""
        now, starting = now_ns // SLOT_NS, self._read_at is None
        if run is not None and self._clocks_s:
            since_ns = now_ns - round(self._clocks_s * SECOND)
            self._engine.clock_offsets = tables.clock_offsets(cursor, run, since_ns, now_ns)
        prefilling, merged = set(self._prefilling), self._merge_api_servers()
        if run is not None and (merged or (run.run_id, run.revision, run.updated_ns) != self._revision):
            since = now - self._memory
            if merged:
                self._forget(merged, now_ns)
            elif self._read_at is not None and self._revision is not None:
                since = max(since, min(self._read_at, now) - self._late)
            self._read(cursor, run, since, now_ns, starting)
            # Until its first pair was seen, a replica's prefill halves were counted as whole requests.
            if not starting and self._prefilling != prefilling:
                self._forget(self._prefilling - prefilling, now_ns)
                self._read(cursor, run, since, now_ns, starting)
        self._read_at = now

    def _merge_api_servers(self) -> set[str]:
        """Returns the names that are no longer replicas of their own."""
        before = dict(self._aliases)
        for process, first in sorted(filter(may_share_engines, self.joins.aliases().items())):
            # An engine keeps the name that it has, since alerts and silences refer to it.
            engine = self._aliases.get(first) or self._aliases.get(process) or first
            merged = {self._aliases.get(process), self._aliases.get(first)}
            self._aliases |= {name: engine for name, old in self._aliases.items() if old in merged}
            self._aliases |= {process: engine, first: engine}
        return {name for name, engine in self._aliases.items() if before.get(name, name) != engine}

    def _forget(self, replicas: set[str], now_ns: int) -> None:
        """Drops these replicas' history. The next read then counts every slot again."""
        self._engine.history.forget(now_ns, replicas)
        self._counts = {}

    def _read(self, cursor: Cursor, run: Run, since: int, now_ns: int, starting: bool) -> None:
        counts = tables.endings(cursor, run, SLOT_NS, since, now_ns // SLOT_NS + _AHEAD)
        self._engine.conditions = run.known_conditions
        engines = JoinStats(frozenset(self._aliases.items()))
        changed = sorted(slot for slot, count in counts.items() if count != self._counts.get(slot))
        for first, stop in _ranges_to_read(changed, counts):
            in_parts = any(counts.get(slot, (0, 0))[1] for slot in range(first - _MARGIN, stop + _MARGIN))
            apart = slots_in(min(run.longest_ns / SECOND, _HALVES_APART_S)) if in_parts else 0
            since_ns, until_ns = (first - apart - _MARGIN) * SLOT_NS, (stop + _MARGIN) * SLOT_NS
            requests = tables.ended(
                cursor, run, since_ns, until_ns, ids=in_parts, attributes=self._attributes
            )
            if in_parts:
                requests, joins, _ = join_requests(requests, Window())
                self._prefilling |= joins.prefilling
                requests = joins.under_engines(_without_waiting_halves(requests, self._prefilling))
            requests = engines.under_engines(checked_requests(requests, Window())[0])
            self._engine.add(requests, first, stop, None if starting else now_ns)
        since_ns = now_ns - round(self._samples_s * SECOND)
        query = Query(Table.SAMPLES, run.run_id, run.updated_ns, since_ns, now_ns, False, signals=SIGNALS)
        samples = fetch(cursor, query).table()
        self._engine.gauges = Gauges(engines.under_engines(samples))
        self._counts, self._revision = counts, (run.run_id, run.revision, run.updated_ns)


def _without_waiting_halves(requests: pa.Table, prefilling: set[str]) -> pa.Table:
    """vLLM does not mark a prefill half, which looks like a whole request until its decode half has ended."""
    if not prefilling:
        return requests
    served = (pc.field("output_tokens") == 1) & (pc.field("outcome") == Outcome.COMPLETED.value)
    waiting = served & pc.field("replica").isin(list(prefilling))
    return requests.filter(~waiting | waiting.is_null())


def _ranges_to_read(changed: Sequence[int], counts: dict[int, tuple[int, int]]) -> Iterator[tuple[int, int]]:
    first = stop = rows = 0
    for slot in changed:
        if rows and (slot - stop > 4 * _MARGIN or rows > _MOST_ROWS):
            yield first, stop
            rows = 0
        first = first if rows else max(slot - _MARGIN, stop)
        stop, rows = slot + 1, rows + counts[slot][0]
    if rows:
        yield first, stop


def diagnose_round(
    read: Callable[[Window], Trace], options: AnalysisOptions, now_ns: int, check: RoundCheck | None
) -> Round:
    """Diagnoses `options.window`. `check` says what else the alert rules need."""
    window = options.window
    options = replace(options, any_metric=True, predicts=bool(check and check.is_about_to_fire()))
    found, scrapes_since = Round(now_ns, window.since_ns or 0), check and check.scrapes_since(now_ns)
    dataset = read(window).dataset
    try:
        if scrapes_alone(dataset, options):
            scrapes_since = scrapes_since or found.since_ns
        else:
            analysis = analyze(dataset, options)
            found = replace(found, analysis=analysis, traffic=analysis.selection.traffic, joins=dataset.joins)
    except NoDataError as error:
        found = replace(found, problem=str(error))
        with suppress(NoDataError):  # if every request failed, that still shows in the attainment
            found = replace(found, traffic=dataset.select(options).traffic)
    if scrapes_since:
        options = replace(options, window=replace(window, since_ns=scrapes_since))
        with suppress(NoDataError):
            found = replace(found, scrapes=scraped_side(read(options.window), options, "window"))
    return found
