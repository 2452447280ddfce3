"""What the rules would have done with a recording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow.compute as pc

from taillens.alerts.explain import explain
from taillens.alerts.feed import SHORTEST_NS, diagnose_round
from taillens.alerts.incidents import Incidents
from taillens.alerts.status import Entry, Notice
from taillens.query.loading import Trace
from taillens_data.errors import NoDataError
from taillens_data.window import Window
from taillens_diagnosis.alerts.gauges import Gauges
from taillens_diagnosis.alerts.rounds import Round
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.rules import SELF_CHECKS, Kind, Rule
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Period
from taillens_diagnosis.diagnose import scrapes_alone
from taillens_diagnosis.measure.selection import select


@dataclass(frozen=True)
class Replayed:
    period: Period
    requests: int | None  # None from gauges alone
    rules: tuple[str, ...]
    history: tuple[Entry, ...]  # in order of time
    notifications: tuple[Notice, ...]
    never_judged: Mapping[str, str]  # rules that had too little to go on throughout, and why


def replay(trace: Trace, rules: Sequence[Rule], interval_s: float, pinned: Mapping[str, Trace]) -> Replayed:
    """`pinned` has the trace of each rule's baseline."""
    rows = trace.rows
    options = AnalysisOptions(window=trace.origin.window)
    if alone := scrapes_alone(trace.dataset, options):
        period, requests = alone.period, rows.requests[:0]
    else:
        selection = select(rows, options)
        period, requests = selection.period, selection.traffic.table.filter(pc.field("arrival_ns").is_valid())
    if period.start_ns is None or period.end_ns is None:
        raise NoDataError("This run has no times, so no rule can be replayed on it.")
    # A recording has one clock, and no server.
    rules = [rule for rule in rules if rule.kind not in (Kind.CLOCK_SKEW, *SELF_CHECKS)]
    rule_engine = RuleEngine(rules, period.start_ns)
    rule_engine.gauges = Gauges(rows.samples)
    rule_engine.conditions = rows.conditions
    for rule in rules:
        if rule.baseline is not None:
            rule_engine.baselines.pin(rule, pinned[rule.baseline].rows.requests)

    def read(window: Window, baseline: str | None) -> Trace:
        return (trace if baseline is None else pinned[baseline]).over(window)

    def diagnose(now_ns: int) -> Round:
        latest = AnalysisOptions(window=Window(now_ns - SHORTEST_NS, now_ns))
        return diagnose_round(trace.over, latest, now_ns, rule_engine.rounds)

    explained = partial(explain, rule_engine, read)
    incidents = Incidents(rules, trace.origin.run or trace.origin.label, None, explained)
    history, notices = list[Entry](), list[Notice]()
    scraped_ns = (period.start_ns, period.end_ns) if alone else None
    for _, changed in rule_engine.play(requests, interval_s, diagnose, scraped_ns):
        moved, told = incidents.update(rule_engine.alerts.values(), changed, (), changed[0].since_ns)
        history += [record.entry(False) for record in moved]
        notices += told
    never = {
        name: note for name, note in rule_engine.notes.items() if note and name not in rule_engine.judged
    }
    counted = (round(alone.requests) if alone.counted else None) if alone else len(requests)
    return Replayed(period, counted, tuple(r.name for r in rules), tuple(history), tuple(notices), never)
