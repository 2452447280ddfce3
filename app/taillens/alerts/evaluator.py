"""A pass of the rules over the live run: read what is new, move the alerts on, and fill the outbox."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from taillens.alerts import settings
from taillens.alerts.explain import explain
from taillens.alerts.feed import RuleFeed
from taillens.alerts.formats import title
from taillens.alerts.incidents import Incidents
from taillens.alerts.notifier import Notifier
from taillens.alerts.status import ACCEPT_ASKED, Notice, Record, records_of
from taillens.base.alert_settings import Receiver, ReceiverKind
from taillens.base.config import Config
from taillens.base.escaping import for_terminal
from taillens.base.times import SECOND
from taillens.query.loading import Trace, load_stored
from taillens_data.errors import ArchiveError, InputError, StoreWriteError, TaillensError
from taillens_data.runs import find_run
from taillens_data.store import Store
from taillens_data.store import alerts as tables
from taillens_data.store.alerts import Silence
from taillens_data.window import Window
from taillens_diagnosis.alerts.rounds import Round
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.rules import SELF_CHECKS, Component, Rule
from taillens_diagnosis.alerts.slots import memory_s
from taillens_diagnosis.alerts.states import State

_log = logging.getLogger(__name__)
_REPEAT_S = 60  # Alertmanager forgets an alert that is not repeated
_PRUNE_S = 3600
_HISTORY_S = 90 * 86400


class Evaluator:
    def __init__(
        self,
        store: Store,
        config: Config,
        url: str | None,
        now_ns: int | None = None,
        own_problems: Callable[[], Mapping[Component, str]] = dict,
    ) -> None:
        """Fails if a pinned baseline is missing, so that the server does not start."""
        self._store, self.config, self.url = store, config, url
        self._own_problems = own_problems
        self._changing = threading.Lock()  # the settings change only between passes
        self.saved = settings.read(store.folder)
        in_force = self.saved.under(config)
        self.slo, self.rules = in_force.slo, _rules(in_force)
        self.notifiers: list[Notifier] = []
        self._connect(in_force.alerts.receivers)
        with store.database.reading() as cursor:
            stored = records_of(tables.active(cursor))
        self.pin_problems: dict[str, str] = {}
        self._start(stored, now_ns or time.time_ns())
        for rule in self.rules:
            with suppress(ArchiveError):  # each pass tries again
                self._pin(rule)
        self._history: list[tables.Row] = []  # until the store has taken them
        self._silences: Sequence[Silence] = ()
        self._stored: Sequence[tables.Row] | None = None
        self._repeated_ns = self._pruned_ns = 0
        self.evaluated_ns: int | None = None
        self.problem: str | None = None

    def change(self, edit: Callable[[settings.Saved], settings.Saved], now_ns: int | None = None) -> None:
        """Saves settings made in the browser, and puts them in force. Wrong ones change nothing."""
        with self._changing:
            saved, now_ns = edit(self.saved), now_ns or time.time_ns()
            rules = _rules(in_force := saved.under(self.config))
            settings.write(self._store.folder, saved)
            self.saved, self.slo = saved, in_force.slo
            if rules != self.rules:
                self.rules = rules
                self._start(list(self.incidents.records.values()), now_ns)
            # A new receiver will hear of an open incident's end, so it hears of its start.
            for notifier in self._connect(in_force.alerts.receivers):
                entries = list(notifier.entries(self.incidents.open(), now_ns))
                with suppress(StoreWriteError), self._store.database.writing() as cursor:
                    tables.enqueue(cursor, entries)
                notifier.waiting += entries

    def _connect(self, receivers: Sequence[Receiver]) -> list[Notifier]:
        """Returns the notifiers that are new."""
        database, kept = self._store.database, {each.receiver: each for each in self.notifiers}
        self.notifiers = [kept.get(receiver) or Notifier(receiver, database) for receiver in receivers]
        with suppress(StoreWriteError), database.writing() as cursor:
            tables.discard_others(cursor, (receiver.label for receiver in receivers))
        return [each for each in self.notifiers if each.receiver not in kept]

    def _start(self, records: Sequence[Record], now_ns: int) -> None:
        """The alerts go on from their records, and the next pass reads the rules' past from the store."""
        with self._store.database.reading() as cursor:
            since_ns = now_ns - round(memory_s(self.rules) * SECOND)
            past = records_of(tables.history(cursor, since_ns, 100_000, State.RESOLVED))
        lag_s = self.config.fleet.lag_s
        self.rule_engine = RuleEngine(self.rules, now_ns, lag_s, (record.alert for record in records))
        for record in reversed(past):
            self.rule_engine.baselines.remember(record.alert, record.alert.since_ns)
        self._pinned: dict[str, tuple[int, int]] = {}  # each rule's baseline run, and its revision
        explained = partial(explain, self.rule_engine, self._read)
        self.incidents = Incidents(self.rules, self.config.sources.run, self.url, explained, records)
        self._feed = RuleFeed(self.rule_engine, lag_s)

    def judge(self, found: Round) -> None:
        """Called on the background diagnosis's thread. The next pass of the rules uses the result."""
        self._feed.joins = found.joins
        self.rule_engine.rounds.judge(found)

    def evaluate(self, now_ns: int | None = None) -> None:
        try:
            with self._changing:
                self._evaluate(now_ns or time.time_ns())
        except Exception as error:
            self.problem = f"The latest pass of the rules failed. {_error_text(error)}"
            raise
        self.problem = None

    def _evaluate(self, now_ns: int) -> None:
        self._follow_pins()
        self.rule_engine.problems = problems = dict(self._own_problems())
        accepted = set[str]()
        try:
            with self._store.database.reading() as cursor:
                self._silences = tables.silences(cursor, now_ns)
                if self.incidents.records:
                    accepted = {each.key for each in tables.history(cursor, 0, 100, ACCEPT_ASKED)}
                if self.config.fleet.evaluates_alerts:
                    self._feed.refresh(cursor, find_run(cursor, self.config.sources.run), now_ns)
        except Exception as error:
            problems.setdefault(
                Component.STORE, f"The alert rules cannot read the store. {_error_text(error)}"
            )
            raise
        finally:
            self._advance(accepted, now_ns)
        self.evaluated_ns = now_ns

    def _advance(self, accepted: set[str], now_ns: int) -> None:
        """The receivers are told even if the store cannot record it."""
        changed = [
            self.rule_engine.accept(key, now_ns)
            for key, record in self.incidents.records.items()
            if record.incident in accepted and record.can_accept
        ]
        changed += self.rule_engine.evaluate(now_ns)
        alive = self.rule_engine.alerts.values()
        moved, notices = self.incidents.update(alive, changed, self._silences, now_ns)
        for notice in notices:
            _log.warning("%s", for_terminal(f"{title(notice)}. {notice.ending or notice.summary}"))
        entries = list(self._entries(notices, now_ns))
        self._history += [record.row() for record in moved]
        try:
            self._save(entries, now_ns)
        finally:
            for notifier in self.notifiers:
                notifier.waiting += [each for each in entries if each.receiver == notifier.receiver.label]

    def _entries(self, notices: Sequence[Notice], now_ns: int) -> Iterator[tables.OutboxEntry]:
        """A resolution is sent even during a silence, or the incident would stay open at the receiver."""
        repeats = []
        if now_ns - self._repeated_ns >= _REPEAT_S * SECOND:
            self._repeated_ns, told = now_ns, {notice.incident for notice in notices}
            repeats = [notice for notice in self.incidents.open() if notice.incident not in told]
        for notifier in self.notifiers:
            every = [*(() if notifier.waiting else repeats), *notices]
            yield from notifier.entries(
                every if notifier.receiver.kind is ReceiverKind.ALERTMANAGER else notices, now_ns
            )

    def _save(self, entries: Sequence[tables.OutboxEntry], now_ns: int) -> None:
        """In one commit, so that a crash can neither lose a notice nor repeat it."""
        active = [record.row() for record in self.incidents.records.values()]
        prune = now_ns - self._pruned_ns >= _PRUNE_S * SECOND
        if active == self._stored and not (self._history or entries or prune):
            return
        with self._store.database.writing() as cursor:
            tables.replace_active(cursor, active)
            tables.add_history(cursor, self._history)
            tables.enqueue(cursor, entries)
            if prune:
                tables.prune(cursor, now_ns - _HISTORY_S * SECOND, now_ns)
        self._stored, self._history = active, []
        self._pruned_ns = now_ns if prune else self._pruned_ns

    def _follow_pins(self) -> None:
        """Reloads a baseline that was pinned again. A deleted one stays in use until a restart."""
        for rule in self.rules:
            try:
                self._pin(rule)
                self.pin_problems.pop(rule.name, None)
            except TaillensError as error:
                kept = "It keeps the baseline that it last read. " if rule.name in self._pinned else ""
                self.pin_problems[rule.name] = f"{kept}{error}"

    def _pin(self, rule: Rule) -> None:
        if rule.baseline is None:
            return
        run = next((each for each in self._store.runs() if each.name == rule.baseline), None)
        if run is None:
            raise InputError(
                f"The rule {rule.name!r} has the baseline {rule.baseline!r}, but the store has no such run; "
                "make it with `taillens import` or `taillens runs pin`."
            )
        if run.name == self.config.sources.run:
            raise InputError(
                f"The rule {rule.name!r} has the live run as its baseline; leave that out for a rolling one."
            )
        if self._pinned.get(rule.name) != (run.run_id, run.revision):
            self.rule_engine.baselines.pin(rule, self._read(Window(), run.name).rows.requests)
            self._pinned[rule.name] = (run.run_id, run.revision)

    def _read(self, window: Window, run: str | None) -> Trace:
        return load_stored(self._store, run or self.config.sources.run, window, self.config.fleet.cluster)


def _rules(config: Config) -> tuple[Rule, ...]:
    every = config.alerts.resolve(config.slo)
    return tuple(rule for rule in every if config.fleet.evaluates_alerts or rule.kind in SELF_CHECKS)


def _error_text(error: Exception) -> str:
    return str(error) if isinstance(error, TaillensError) else "The server's log says why."
