"""The rules that judge scrapes where spans are missing or a sample: faults, regressions and the SLO.

As in `findings`, the caller diagnoses apart from the passes, and each pass reads the latest result.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from taillens_data.errors import TaillensError
from taillens_data.window import Window
from taillens_diagnosis.alerts.checks import STAYS
from taillens_diagnosis.alerts.findings import EVERY_S, Fault
from taillens_diagnosis.alerts.rules import Kind, Rule, Scope
from taillens_diagnosis.alerts.states import CALM, NO_DATA_S, Alert, Reading
from taillens_diagnosis.compare.histograms import histogram_changes
from taillens_diagnosis.compare.results import Outcome
from taillens_diagnosis.compare.scraped import ScrapedSide, moved
from taillens_diagnosis.core.arrays import SECOND
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.incidents import faults
from taillens_diagnosis.scrapes.load import Load
from taillens_diagnosis.scrapes.selection import Scrapes

ReadScrapes = Callable[[Window], ScrapedSide]

KINDS = (Kind.SCRAPED_FAULT, Kind.REGRESSION, Kind.SLO_BURN)
SEEN_IN_METRICS = ("seen_in", "metrics")
_HISTORY_S, _MOST_HISTORY_S = 900, 7200  # read for what is usual; an open alert keeps what came before it
_FEWEST_SCRAPES, _FEWEST_REQUESTS = 2, 20  # in a window
_COMPARED_SCRAPES = 6  # for chance to be judged
_IN_A_ROW = 2


@dataclass(frozen=True)
class _Judged:
    strength: float  # 1 at the threshold
    reading: Reading
    fault: Fault | None = None
    began_ns: int = 0  # of the first window in a row that breached
    in_a_row: int = 0


@dataclass(frozen=True)
class _Latest:
    until_ns: int = 0
    scopes: Mapping[Scope, _Judged] = field(default_factory=dict)


def can_judge(rule: Rule) -> bool:
    """Scrapes have no attributes, classes or lengths, and a pinned baseline is one of requests."""
    plain = not (rule.where or rule.baseline) and set(rule.labels) <= {"model", "replica"}
    return rule.kind in KINDS and plain


class ScrapeCheck:
    """`refresh` may run on a thread of its own: it only replaces whole entries."""

    def __init__(self) -> None:
        self._wanted: dict[str, int] = {}  # each rule that needs it, with the time of its latest pass
        self._latest: dict[str, _Latest] = {}

    def read(
        self, rule: Rule, needed: bool, firing: Mapping[Scope, Alert], now_ns: int
    ) -> dict[Scope, Reading | None]:
        if not needed:
            self._wanted.pop(rule.name, None)
            self._latest.pop(rule.name, None)
            return {}
        self._wanted[rule.name] = now_ns
        latest = self._latest.get(rule.name, _Latest())
        if now_ns - latest.until_ns > NO_DATA_S * SECOND:
            return {}
        return {
            scope: each.reading
            if (each.strength >= STAYS if scope in firing else each.in_a_row >= _IN_A_ROW)
            else CALM
            for scope, each in latest.scopes.items()
        }

    def fault(self, alert: Alert) -> Fault | None:
        judged = self._latest.get(alert.rule, _Latest()).scopes.get(alert.scope)
        return judged.fault if judged else None

    def refresh(self, rules: Iterable[Rule], read: ReadScrapes) -> None:
        wanted = dict(self._wanted)
        before = {rule: self._latest.get(rule, _Latest()) for rule in wanted}
        if all(now_ns - before[name].until_ns < EVERY_S * SECOND for name, now_ns in wanted.items()):
            return
        due, now_ns = [rule for rule in rules if rule.name in wanted], max(wanted.values())
        began = [each.began_ns for own in before.values() for each in own.scopes.values() if each.began_ns]
        history_s = max(_HISTORY_S, *(rule.long_window_s for rule in due))
        since_ns = max(min([now_ns, *began]) - round(history_s * SECOND), now_ns - _MOST_HISTORY_S * 10**9)
        try:
            side = read(Window(since_ns, now_ns))
        except TaillensError:
            self._latest |= dict.fromkeys(wanted, _Latest(now_ns))
            return
        for rule in due:
            self._latest[rule.name] = _Latest(now_ns, dict(_judge(rule, side, now_ns, before[rule.name])))


def _judge(rule: Rule, side: ScrapedSide, now_ns: int, before: _Latest) -> Iterator[tuple[Scope, _Judged]]:
    groups = defaultdict[Scope, list[Load]](list)
    for load in side.scrapes.loads:
        labels = {name: value for name in rule.labels if (value := getattr(load.history, name))}
        groups[tuple(sorted([*labels.items(), SEEN_IN_METRICS]))].append(load)
    for scope, loads in groups.items():
        whole, last = replace(side.scrapes, loads=loads), before.scopes.get(scope)
        scrapes = _COMPARED_SCRAPES if rule.kind is Kind.REGRESSION else _FEWEST_SCRAPES
        since_ns = now_ns - round(max(rule.window_s, scrapes * whole.spacing_s) * SECOND)
        if not (recent := whole.between(since_ns, now_ns)):
            continue
        began_ns = last.began_ns if last and last.began_ns else since_ns
        found: tuple[float, str] | None
        if rule.kind is Kind.SCRAPED_FAULT:
            found = _fault(rule, side, recent)
        elif rule.kind is Kind.SLO_BURN:
            found = _burn(rule, recent, whole.between(now_ns - round(rule.long_window_s * SECOND), now_ns))
        else:
            found = _regression(rule, whole.between(whole.since_ns, began_ns), recent)
        if found is None:
            continue
        strength, text = found
        reading = Reading(True, text, since_ns, now_ns)
        in_a_row = (last.in_a_row if last else 0) + 1 if strength >= 1 else 0
        yield (
            scope,
            _Judged(strength, reading, _leading(side, recent), began_ns * (strength >= STAYS), in_a_row),
        )


def _leading(side: ScrapedSide, recent: Scrapes) -> Fault | None:
    """The worst incident that these replicas have now."""
    names = {each.history.replica for each in recent.loads}
    going_on = (e for e in side.diagnosis.incidents if e.end_ns > recent.since_ns and names & set(e.replicas))
    return next((Fault(each.cause, each.text, side.diagnosis) for each in going_on), None)


def _fault(rule: Rule, side: ScrapedSide, recent: Scrapes) -> tuple[float, str]:
    """It must still go on in the window's later half, or one brief incident would fill two windows."""
    later = recent.between((recent.since_ns + recent.until_ns) // 2, recent.until_ns) or recent
    spent, leading = later.total(lambda load: load.spent_s), _leading(side, later)
    if not (spent and leading):
        return 0.0, ""
    own = {id(load) for load in later.loads}
    losses = [each for each in faults(side.scrapes) if id(each.load) in own]
    share = min(sum(each.lost_s[later.chosen(each.load)].sum() for each in losses) / spent, 1)
    evidence = next(each.evidence for each in losses if each.cause is leading.cause)
    text = f"Its requests lose about {share:.0%} of their time, led by {NAMES[leading.cause]}: {evidence}."
    return share / rule.above, text


def _burn(rule: Rule, short: Scrapes, long: Scrapes | None) -> tuple[float, str] | None:
    """Only the requests that the buckets prove to have missed count."""
    if not (rule.slo and long) or long.requests < _FEWEST_REQUESTS:
        return None
    now, lately = (figures.attainment(each, rule.slo) for each in (short, long))
    if not (now and lately):
        return None
    missed, allowed = [1 - (each.high or 0) for each in (now, lately)], max(1 - rule.slo.target, 1e-9)
    text = f"At least {missed[0]:.0%} of requests miss the SLO, whose target allows {allowed * 100:.3g}%."
    return min(missed) / allowed / rule.above, text


def _regression(rule: Rule, usual: Scrapes | None, recent: Scrapes) -> tuple[float, str] | None:
    if not usual or (usual.period.duration_s or 0) < _HISTORY_S / 3 or recent.requests < _FEWEST_REQUESTS:
        return None
    watched = {*rule.metrics, "itl"} if Metric.TPOT in rule.metrics else set(rule.metrics)
    for strength, effect in ((1, rule.above), (STAYS, STAYS * rule.above)):
        for change in histogram_changes(usual, recent, effect):
            if change.outcome is Outcome.WORSE and change.latency in watched:
                over = duration((recent.until_ns - recent.since_ns) / 1e6)
                return strength, f"{moved(change)} That is over the last {over}, by the engines' metrics."
    return 0.0, ""
