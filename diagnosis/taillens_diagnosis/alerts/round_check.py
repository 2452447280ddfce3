"""The rules that read the latest round. A round takes seconds, so no pass waits for one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from taillens_data.errors import TaillensError
from taillens_diagnosis.alerts import findings, scraped
from taillens_diagnosis.alerts.checks import STAYS
from taillens_diagnosis.alerts.rounds import Fault, Judgement, Round
from taillens_diagnosis.alerts.rules import DIAGNOSING, Rule, Scope
from taillens_diagnosis.alerts.states import CALM, NO_DATA_S, Alert, Reading
from taillens_diagnosis.core.arrays import SECOND

Judgements = Mapping[Scope, Judgement]


class RoundCheck:
    """`judge` runs on the rounds' thread, so every change replaces a whole entry."""

    def __init__(self, lag_s: float) -> None:
        self._lag_s = lag_s
        self.notes: dict[str, str] = {}  # why a rule could not judge the latest round
        self.wanted: dict[str, Rule] = {}  # the rules that have something for a round to judge
        self._latest: dict[str, tuple[int, Judgements]] = {}

    def read(
        self, rule: Rule, wanted: bool, firing: Mapping[Scope, Alert], now_ns: int
    ) -> dict[Scope, Reading | None]:
        if not wanted:
            self.wanted.pop(rule.name, None)
            self._latest.pop(rule.name, None)
            return {}
        self.wanted[rule.name] = rule
        judged_ns, judgements = self._latest.get(rule.name, (0, {}))
        if now_ns - judged_ns > NO_DATA_S * SECOND:
            return {}
        return {
            scope: each.reading if (each.strength >= STAYS if scope in firing else _confirmed(each)) else CALM
            for scope, each in judgements.items()
        }

    def fault(self, alert: Alert) -> Fault | None:
        return self._of(alert.rule).get(alert.scope, Judgement()).fault

    def scrapes_since(self, now_ns: int) -> int | None:
        """From when the next round must read the scrapes. None if no rule judges them."""
        rules = (rule for rule in self._rules() if rule.kind not in DIAGNOSING)
        return min((scraped.earliest_ns(rule, self._of(rule.name), now_ns) for rule in rules), default=None)

    def is_about_to_fire(self) -> bool:
        """Only then are the predicted gains of remedies worth their time."""
        own = (self._of(rule.name).values() for rule in self._rules() if rule.kind in DIAGNOSING)
        return any(each.strength >= 1 and not _confirmed(each) for every in own for each in every)

    def judge(self, found: Round) -> None:
        for rule in self._rules():
            before = self._of(rule.name)
            try:
                new = (
                    findings.judge(rule, found, before, self._lag_s)
                    if rule.kind in DIAGNOSING
                    else scraped.judge(rule, found, before)
                )
                self._latest[rule.name] = found.now_ns, dict(_with_onsets(new, before))
                self.notes.pop(rule.name, None)
            except TaillensError as error:
                self._latest.pop(rule.name, None)
                self.notes[rule.name] = str(error)

    def _rules(self) -> list[Rule]:
        return list(self.wanted.values())

    def _of(self, rule: str) -> Judgements:
        return self._latest.get(rule, (0, {}))[1]


def _with_onsets(
    new: Iterable[tuple[Scope, Judgement]], before: Judgements
) -> Iterator[tuple[Scope, Judgement]]:
    for scope, each in new:
        since_ns = before.get(scope, each).breached_ns or each.reading.until_ns
        yield scope, replace(each, breached_ns=since_ns) if each.strength >= 1 else each


def _confirmed(judgement: Judgement) -> bool:
    since_ns = judgement.breached_ns
    return since_ns is not None and judgement.reading.until_ns - since_ns >= judgement.confirmed_s * SECOND
