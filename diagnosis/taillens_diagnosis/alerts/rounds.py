"""A round is one diagnosis of the latest traffic. The server's pages, /metrics and alert rules share it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from taillens_data.errors import TaillensError
from taillens_data.joins.stats import JoinStats
from taillens_diagnosis.alerts.rules import DIAGNOSING, Rule, Scope
from taillens_diagnosis.alerts.slots import LATE_S
from taillens_diagnosis.alerts.states import CALM, STAYS, Alert, Reading
from taillens_diagnosis.compare.scraped import ScrapedSide
from taillens_diagnosis.core.arrays import SECOND
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis, Disruption, Incident
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.analysis import Analysis

# A breach counts once it shows again in the next minute. The ends of two rounds' windows vary by seconds.
CONFIRMED_S = 50
SCRAPED_BASELINE_S = 900  # of scrapes, up to where the trouble began
_MOST_SCRAPED_NS = 7200 * 10**9  # read in one round, which must take no more than seconds


@dataclass(frozen=True)
class Round:
    now_ns: int
    since_ns: int
    analysis: Analysis | None = None
    traffic: Traffic | None = None  # also if every request failed, and there is no analysis
    joins: JoinStats = field(default_factory=JoinStats)
    scrapes: ScrapedSide | None = None  # only where spans are missing or a sample
    problem: str | None = None  # why its requests have no analysis

    @property
    def incidents(self) -> tuple[Incident, ...]:
        found = self.analysis or self.scrapes
        return found.diagnosis.incidents if found else ()


@dataclass(frozen=True)
class Fault:
    """What a diagnosis says of one replica."""

    cause: Cause
    text: str
    diagnosis: Diagnosis
    figures: tuple[str, ...] = ()  # of the rule's window, which is shorter than the diagnosis's


@dataclass(frozen=True)
class Judgement:
    """What one rule makes of one scope in one round."""

    strength: float = 0  # 1 at the rule's threshold
    reading: Reading = CALM
    fault: Fault | None = None
    confirmed_s: float = CONFIRMED_S  # how long it must stay above the threshold
    breached_ns: int | None = None  # since when it has
    began_ns: int = 0  # of scrapes: where the baseline ends, for as long as the trouble lasts
    stalls: tuple[Disruption, ...] = ()  # those in the rule's long window

    def read(self, firing: bool) -> Reading:
        if firing:
            return self.reading if self.strength >= STAYS else CALM
        lasted_ns = -1 if self.breached_ns is None else self.reading.until_ns - self.breached_ns
        return self.reading if lasted_ns >= self.confirmed_s * SECOND else CALM


Judgements = Mapping[Scope, Judgement]


class RoundCheck:
    """The rules that read the latest round. A round takes seconds, so no pass waits for one.

    `judge` runs on the rounds' thread, so every change replaces a whole entry.
    """

    def __init__(self, judge: Callable[[Rule, Round, Judgements], Iterable[tuple[Scope, Judgement]]]) -> None:
        self._judge = judge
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
        if now_ns - judged_ns > LATE_S * SECOND:
            return {}
        return {scope: each.read(scope in firing) for scope, each in judgements.items()}

    def fault(self, alert: Alert) -> Fault | None:
        return self._of(alert.rule).get(alert.scope, Judgement()).fault

    def scrapes_since(self, now_ns: int) -> int | None:
        """From when the next round must read the scrapes. None if no rule judges them."""
        starts = []
        for rule in list(self.wanted.values()):
            if rule.kind not in DIAGNOSING:
                began_ns = min((e.began_ns or now_ns for e in self._of(rule.name).values()), default=now_ns)
                starts.append(began_ns - round(max(SCRAPED_BASELINE_S, rule.long_window_s) * SECOND))
        return max(min(starts), now_ns - _MOST_SCRAPED_NS) if starts else None

    def is_about_to_fire(self) -> bool:
        """Only then are the predicted gains of remedies worth their time."""
        own = (self._of(name).values() for name, rule in list(self.wanted.items()) if rule.kind in DIAGNOSING)
        return any(each.strength >= 1 and each.read(False) is CALM for every in own for each in every)

    def judge(self, found: Round) -> None:
        for rule in list(self.wanted.values()):
            before, judged = self._of(rule.name), {}
            try:
                for scope, each in self._judge(rule, found, before):
                    since_ns = before.get(scope, each).breached_ns or each.reading.until_ns
                    judged[scope] = replace(each, breached_ns=since_ns) if each.strength >= 1 else each
                self.notes.pop(rule.name, None)
            except TaillensError as error:
                self.notes[rule.name] = str(error)
            self._latest[rule.name] = found.now_ns, judged

    def _of(self, rule: str) -> Judgements:
        return self._latest.get(rule, (0, {}))[1]
