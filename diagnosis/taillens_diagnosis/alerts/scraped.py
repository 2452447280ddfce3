"""The rules that judge a round's scrapes, where spans are missing or a sample."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from taillens_diagnosis.alerts.reference import LEARNS_IN_S
from taillens_diagnosis.alerts.rounds import Fault, Judgement, Judgements, Round
from taillens_diagnosis.alerts.rules import OF_SCRAPES, SEEN_IN_METRICS, Kind, Rule, Scope
from taillens_diagnosis.alerts.states import STAYS, Reading
from taillens_diagnosis.compare.histograms import change_of, histogram_changes
from taillens_diagnosis.compare.results import Outcome
from taillens_diagnosis.compare.scraped import ScrapedSide
from taillens_diagnosis.core.arrays import SECOND
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_FOR_MEDIAN
from taillens_diagnosis.core.words import duration, sentence
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.scrapes import figures
from taillens_diagnosis.scrapes.leads import MIN_SCRAPES
from taillens_diagnosis.scrapes.load import Load
from taillens_diagnosis.scrapes.selection import Scrapes

_FEWEST_SCRAPES = 2  # intervals in a window, so that one late scrape does not empty it


def can_judge(rule: Rule) -> bool:
    """Scrapes have no attributes, classes or lengths, and a pinned baseline is one of requests."""
    plain = not (rule.where or rule.baseline) and set(rule.labels) <= {"model", "replica"}
    return rule.kind in OF_SCRAPES and plain


def judge(rule: Rule, latest: Round, before: Judgements) -> Iterator[tuple[Scope, Judgement]]:
    side, now_ns = latest.scrapes, latest.now_ns
    if side is None:
        return
    groups = defaultdict[Scope, list[Load]](list)
    for load in side.scrapes.loads:
        labels = {name: value for name in rule.labels if (value := getattr(load.history, name))}
        groups[tuple(sorted([*labels.items(), SEEN_IN_METRICS]))].append(load)
    for scope, loads in groups.items():
        whole = replace(side.scrapes, loads=loads)
        scrapes = MIN_SCRAPES if rule.kind is Kind.REGRESSION else _FEWEST_SCRAPES
        since_ns = now_ns - round(max(rule.window_s, scrapes * whole.spacing_s) * SECOND)
        if not (recent := whole.between(since_ns, now_ns)):
            continue
        began_ns = before.get(scope, Judgement()).began_ns or since_ns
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
        if text and len(pools := {load.history.role for load in loads}) == 1 and (pool := pools.pop()):
            text = f"{text} This is in the {pool} pool."
        reading = Reading(True, text, since_ns, now_ns)
        began_ns = began_ns if strength >= STAYS else 0
        yield scope, Judgement(strength, reading, _leading(side, recent), began_ns=began_ns)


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
    losses = [each for each in side.scrapes.faults if id(each.load) in own]
    share = min(sum(each.lost_s[later.chosen(each.load)].sum() for each in losses) / spent, 1)
    evidence = next(each.evidence for each in losses if each.cause is leading.cause)
    text = f"Its requests lose about {share:.0%} of their time, led by {NAMES[leading.cause]}: {evidence}."
    return share / rule.above, text


def _burn(rule: Rule, short: Scrapes, long: Scrapes | None) -> tuple[float, str] | None:
    """Only the requests that the buckets prove to have missed count."""
    if not (rule.slo and long) or long.requests < MIN_FOR_MEDIAN:
        return None
    now, lately = (figures.attainment(each, rule.slo) for each in (short, long))
    if not (now and lately):
        return None
    missed, allowed = [1 - (each.high or 0) for each in (now, lately)], max(1 - rule.slo.target, 1e-9)
    text = f"At least {missed[0]:.0%} of requests miss the SLO, whose target allows {allowed * 100:.3g}%."
    return min(missed) / allowed / rule.above, text


def _regression(rule: Rule, usual: Scrapes | None, recent: Scrapes) -> tuple[float, str] | None:
    if not usual or (usual.period.duration_s or 0) < LEARNS_IN_S or recent.requests < MIN_FOR_MEDIAN:
        return None
    watched = {*rule.metrics, "itl"} if Metric.TPOT in rule.metrics else set(rule.metrics)
    for strength, effect in ((1, rule.above), (STAYS, STAYS * rule.above)):
        for change in histogram_changes(usual, recent, effect):
            if change.outcome is Outcome.WORSE and change.latency in watched:
                over = duration((recent.until_ns - recent.since_ns) / 1e6)
                text = sentence(change_of(change).text)
                return strength, f"{text} That is over the last {over}, by the engines' metrics."
    return 0.0, ""
