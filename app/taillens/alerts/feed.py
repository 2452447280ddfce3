"""Gives the rule engine its data: pinned baselines, and the time slots of a live run that changed."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from taillens.alerts.api_servers import ApiServers
from taillens.base.times import SECOND
from taillens.query.loading import Trace
from taillens_data.database import Cursor
from taillens_data.errors import InputError
from taillens_data.joins import join_requests
from taillens_data.joins.processes import may_share_engines
from taillens_data.runs import Run
from taillens_data.store import alerts as tables
from taillens_data.tables import Outcome
from taillens_data.window import Window
from taillens_diagnosis.alerts.baselines import pinned_references
from taillens_diagnosis.alerts.gauges import SIGNALS, Gauges
from taillens_diagnosis.alerts.history import memory_s
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.rules import Kind, Rule
from taillens_diagnosis.alerts.slots import LATE_S, SLOT_NS, slots_in

_AHEAD = slots_in(300)  # of an engine's clock
_MARGIN = slots_in(15)  # a long request reports after those that it delayed
_HALVES_APART_S = 300
_MOST_ROWS = 500_000  # in one read
_RELEARN, _LEARN_FROM = slots_in(60), slots_in(300)  # which processes are one engine


class RuleFeed:
    def __init__(self, rule_engine: RuleEngine, lag_s: float) -> None:
        self._rule_engine, self._late = rule_engine, slots_in(LATE_S + lag_s)
        self._samples_ns = round(
            (max((rule.window_s for rule in rule_engine.rules), default=0) + lag_s) * SECOND
        )
        self._memory = max(slots_in(memory_s(rule_engine.rules)), self._late)
        self._counts: dict[int, tuple[int, int]] = {}
        self._revision: tuple[int, int, int] | None = None
        self._read_at: int | None = None  # the slot of the latest pass
        self._attributes = {name for rule in rule_engine.rules for name in rule.attributes}
        self._clocks_s = max((r.window_s for r in rule_engine.rules if r.kind is Kind.CLOCK_SKEW), default=0)
        self._clocks_s += lag_s * bool(self._clocks_s)
        self._api_servers, self._learned_at = ApiServers(), 0
        self._unpaired: set[str] = set()  # the replicas seen since then, of which no plug-in says more
        self._prefilling: set[str] = set()  # the replicas that have handed a request to another

    def refresh(self, cursor: Cursor, run: Run | None, now_ns: int) -> None:
        """The first time, it reads all the past that the rules look back on."""
        now, starting = now_ns // SLOT_NS, self._read_at is None
        if run is not None and self._clocks_s:
            since_ns = now_ns - round(self._clocks_s * SECOND)
            self._rule_engine.clock_offsets = tables.clock_offsets(cursor, run, since_ns, now_ns)
        if run is not None and (run.run_id, run.revision, run.updated_ns) != self._revision:
            since = now - self._memory
            if self._read_at is not None and self._revision is not None:
                since = max(since, min(self._read_at, now) - self._late)
            self._read(
                cursor, run, tables.endings(cursor, run, SLOT_NS, since, now + _AHEAD), now_ns, starting
            )
            if now - self._learned_at >= _RELEARN:
                self._merge_api_servers(cursor, run, now_ns)
        self._read_at = now

    def _merge_api_servers(self, cursor: Cursor, run: Run, now_ns: int) -> None:
        """When processes turn out to be one engine, the past is read again under its name."""
        now, names, self._unpaired = now_ns // SLOT_NS, self._unpaired, set()
        since, self._learned_at = max(now - self._memory, self._learned_at - _LEARN_FROM), now
        if not may_share_engines(names):
            return
        counts = tables.endings(cursor, run, SLOT_NS, now - self._memory, now + _AHEAD)
        merged = set[str]()
        for first, stop in _stretches(sorted(slot for slot in counts if slot >= since), counts):
            requests = tables.ended(
                cursor, run, first * SLOT_NS, stop * SLOT_NS, ids=False, attributes=self._attributes
            )
            merged |= self._api_servers.learn(requests.filter(pc.field("replica").isin(names)))
        if merged:
            self._rule_engine.history.drop_replicas(merged)
            self._counts = {}
            self._read(cursor, run, counts, now_ns, False)

    def _read(
        self, cursor: Cursor, run: Run, counts: dict[int, tuple[int, int]], now_ns: int, starting: bool
    ) -> None:
        changed = sorted(slot for slot, count in counts.items() if count != self._counts.get(slot))
        for first, stop in _stretches(changed, counts):
            in_parts = any(counts.get(slot, (0, 0))[1] for slot in range(first - _MARGIN, stop + _MARGIN))
            before = slots_in(min(run.longest_ns / SECOND, _HALVES_APART_S)) * in_parts + _MARGIN
            since_ns, until_ns = (first - before) * SLOT_NS, (stop + _MARGIN) * SLOT_NS
            requests = tables.ended(
                cursor, run, since_ns, until_ns, ids=in_parts, attributes=self._attributes
            )
            if in_parts:
                requests, joins = join_requests(requests, Window())
                self._prefilling |= joins.prefilling
                requests = joins.under_engines(_without_waiting_halves(requests, self._prefilling))
            names = frozenset(pc.unique(requests["replica"]).to_pylist())
            self._unpaired |= joins.unpaired(names) if in_parts else names
            self._rule_engine.history.add(
                self._api_servers.under_engines(requests),
                first,
                stop,
                None if starting else now_ns,
                is_static(run.known_conditions),
            )
        samples = tables.sampled(cursor, run, SIGNALS, now_ns - self._samples_ns, now_ns)
        self._rule_engine.gauges = Gauges(self._api_servers.under_engines(samples))
        self._rule_engine.conditions = run.known_conditions
        self._counts, self._revision = counts, (run.run_id, run.revision, run.updated_ns)


def _without_waiting_halves(requests: pa.Table, prefilling: set[str]) -> pa.Table:
    """vLLM does not mark a prefill half, which looks like a whole request until its decode half has ended."""
    if not prefilling:
        return requests
    served = (pc.field("output_tokens") == 1) & (pc.field("outcome") == Outcome.COMPLETED.value)
    waiting = served & pc.field("replica").isin(list(prefilling))
    return requests.filter(~waiting | waiting.is_null())


def is_static(conditions: Mapping[str, str]) -> bool:
    return conditions.get("policy") in ("static", "bucketed")


def _stretches(changed: Sequence[int], counts: dict[int, tuple[int, int]]) -> Iterator[tuple[int, int]]:
    first = stop = rows = 0
    for slot in changed:
        if rows and (slot - stop > 4 * _MARGIN or rows > _MOST_ROWS):
            yield first, stop
            rows = 0
        first = first if rows else max(slot - _MARGIN, stop)
        stop, rows = slot + 1, rows + counts[slot][0]
    if rows:
        yield first, stop


def pin_baseline(rule_engine: RuleEngine, rule: Rule, trace: Trace) -> None:
    references = pinned_references(rule, trace.rows.requests)
    if not references:
        raise InputError(
            f"The baseline of the rule {rule.name!r}, {trace.origin.label}, has too few requests with start "
            "times; it needs 100 or more."
        )
    rule_engine.baselines.pin(rule, references)
