"""The rules that read a round's diagnosis and ledger: one bad replica, and repeated stalls."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from statistics import median

from taillens_data.errors import NoDataError
from taillens_data.query import texts
from taillens_diagnosis.alerts.rounds import CONFIRMED_S, Fault, Judgement, Judgements, Round
from taillens_diagnosis.alerts.rules import SHORTEST_S, Kind, Rule, Scope
from taillens_diagnosis.alerts.states import Reading
from taillens_diagnosis.core.arrays import MS, SECOND
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis, Disruption
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_FOR_P99, MIN_FOR_PATTERN, MIN_REPEATS
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.ledger.causes import FAULTS, NAMES
from taillens_diagnosis.table.ledger import Ledger

_SETTLED_S = 15  # newer arrivals are left out: the slower requests beside them have not reported yet
_COLD_CACHE_S = 240  # a restarted replica gets this much longer to fill its prefix cache
_NOT_A_REPLICAS_FAULT = (Cause.MIXED_BATCH, Cause.UNEXPLAINED)  # a long prompt lands on any replica by chance


def judge(rule: Rule, found: Round, before: Judgements, lag_s: float) -> Iterator[tuple[Scope, Judgement]]:
    """The window ends near the newest request, so a source that is always late is still judged."""
    if found.analysis is None:
        raise NoDataError(f"The latest minutes cannot be diagnosed. {found.problem or 'No request came.'}")
    ledger, diagnosis = found.analysis.ledger, found.analysis.diagnosis
    own = _filter(ledger, rule)
    [(newest_ns,)] = ledger.sql(f"SELECT max(arrival_ns + e2e_ns) FROM requests WHERE {own}")
    until_ns = min(newest_ns or 0, found.now_ns) - round((_SETTLED_S + lag_s) * SECOND)
    since_ns = until_ns - round(rule.window_s * SECOND)
    in_window = f"FROM requests WHERE {own} AND arrival_ns BETWEEN {since_ns} AND {until_ns}"
    [(requests, lasted_ns)] = ledger.sql(f"SELECT count(*), max(arrival_ns) - min(arrival_ns) {in_window}")
    if requests < MIN_FOR_P99 or lasted_ns < min(SHORTEST_S, rule.window_s / 2) * SECOND:
        raise NoDataError(f"It needs {MIN_FOR_P99} recent requests, over a minute or more.")
    columns = ", ".join(f"quantile_cont({metric}_ms, 0.99)" for metric in Metric)
    p99s = {name: each for name, *each in ledger.sql(f"SELECT replica, {columns} {in_window} GROUP BY ALL")}
    judged: Iterator[tuple[str, Judgement]]
    if rule.kind is Kind.STALLS:
        earlier = {dict(scope)["replica"]: each.stalls for scope, each in before.items() if each.stalls}
        judged = ((r, _stalls(rule, diagnosis, r, earlier.get(r, ()), until_ns)) for r in {*p99s, *earlier})
    elif len(p99s) < 2:
        raise NoDataError("It needs two replicas or more.")
    else:
        judged = _bad_replicas(rule, ledger, diagnosis, since_ns, until_ns)
    for replica, each in judged:
        fault = each.fault and replace(each.fault, figures=tuple(_against_peers(ledger, p99s, replica)))
        yield rule.scope_of({**rule.match, "replica": replica}), replace(each, fault=fault)


def _peers(ledger: Ledger, replica: str, among: Iterable[str]) -> list[str]:
    group = ledger.peer_groups.get
    return [name for name in among if name != replica and group(name) == group(replica)]


def _against_peers(ledger: Ledger, p99s: Mapping[str, list[float | None]], replica: str) -> Iterator[str]:
    rows = (p99s[name] for name in _peers(ledger, replica, p99s))
    for metric, own, *others in zip(Metric, p99s.get(replica, ()), *rows, strict=False):
        if own is not None:
            known = [each for each in others if each is not None]
            peers = f" (peers {duration(median(known))})" if known else ""
            yield f"P99 {metric.upper()} {duration(own)}{peers}"


def _filter(ledger: Ledger, rule: Rule) -> str:
    """An SQL condition. It leaves the rule's replica to the caller, which needs that replica's peers."""
    model = f"model = {texts([rule.match['model']])}" if "model" in rule.match else "true"
    return " AND ".join([model, *ledger.having(rule.where)])


def _faults(found: Diagnosis, replica: str, since_ns: int) -> dict[Cause, Fault]:
    """For each cause, the finding or else the worst incident that names the replica and lasts past a time."""
    finding, faults = found.finding, dict[Cause, Fault]()
    named = replica in finding.replicas or (finding.cause is Cause.STALL and not finding.replicas)
    if finding.fault and named and (finding.end_ns or since_ns) >= since_ns:
        faults[finding.cause] = Fault(finding.cause, finding.text, found)
    for incident in found.incidents:
        if replica in incident.replicas and incident.end_ns >= since_ns:
            faults.setdefault(incident.cause, Fault(incident.cause, incident.text, found))
    return faults


def _bad_replicas(
    rule: Rule, ledger: Ledger, found: Diagnosis, since_ns: int, until_ns: int
) -> Iterator[tuple[str, Judgement]]:
    """By the latest minute alone, so that trouble which is over does not count."""
    rows = ledger.sql(
        f"""SELECT replica, {", ".join(f"sum(e2e_{cause}) / sum(e2e_ms)" for cause in FAULTS)} FROM requests
            WHERE {_filter(ledger, rule)} AND e2e_ms > 0
                AND arrival_ns BETWEEN {max(since_ns, until_ns - SHORTEST_S * 10**9)} AND {until_ns}
            GROUP BY replica HAVING count(*) >= {MIN_FOR_PATTERN}"""
    )
    shares = {name: {c: share or 0 for c, share in zip(FAULTS, own, strict=True)} for name, *own in rows}
    lost = {name: sum(own.values()) for name, own in shares.items()}
    for replica, own in shares.items():
        faults = _faults(found, replica, since_ns)
        causes = [cause for cause in faults if cause in own and cause not in _NOT_A_REPLICAS_FAULT]
        usual = median(lost[name] for name in _peers(ledger, replica, lost) or [replica])
        excess = lost[replica] - usual
        # It must lose twice as much as its peers, and mostly to the causes that the diagnosis names.
        if excess <= usual or sum(own[cause] for cause in causes) < excess / 2:
            yield replica, Judgement()
            continue
        cause = max(causes, key=own.__getitem__)
        text = (
            f"Its requests lose {lost[replica]:.0%} of their time, mostly to {NAMES[cause]}, "
            f"against {usual:.0%} on its peers."
        )
        wait_s = CONFIRMED_S + (_COLD_CACHE_S if cause is Cause.PREFIX_CACHE_MISS else 0)
        reading = Reading(True, text, since_ns, until_ns)
        yield replica, Judgement(excess / rule.above, reading, faults[cause], wait_s)


def _stalls(
    rule: Rule, found: Diagnosis, replica: str, earlier: Iterable[Disruption], until_ns: int
) -> Judgement:
    """Only stalls that a diagnosis calls a fault count. The long window may be longer than a round's."""
    oldest_ns = until_ns - round(rule.long_window_s * SECOND)
    fault = _faults(found, replica, oldest_ns).get(Cause.STALL)
    seen = [each for model in found.replicas if fault and model.replica == replica for each in model.stalls]
    stalls = [each for each in earlier if each.start_ns >= oldest_ns]
    for new in (each for each in seen if each.start_ns >= oldest_ns):
        if not any(new.start_ns <= old.end_ns and old.start_ns <= new.end_ns for old in stalls):
            stalls.append(new)
    if len(stalls) < MIN_REPEATS:
        return Judgement(stalls=tuple(stalls))
    since_ns = min(each.start_ns for each in stalls)
    until_ns = max(until_ns, *(each.end_ns for each in stalls))
    longest_ms = max(each.end_ns - each.start_ns for each in stalls) / MS
    text = (
        f"The engine stood still {len(stalls):,} times in {duration((until_ns - since_ns) / MS)}, "
        f"for up to {duration(longest_ms)}."
    )
    reading = Reading(True, text, since_ns - round(_SETTLED_S * SECOND), until_ns)
    return Judgement(1, reading, fault, confirmed_s=0, stalls=tuple(stalls))
