"""What to do about a verdict, and what to beware of. "Ship" is said only where nothing speaks against it."""

from collections.abc import Iterator, Sequence

from taillens_diagnosis.compare.attribution import BY_ENGINE
from taillens_diagnosis.compare.conditions import unlike, unlike_text
from taillens_diagnosis.compare.results import Comparison, Origin, Verdict
from taillens_diagnosis.compare.verdict import Decision, Differences, names_of, share_between
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.thresholds import MANY_FAILED
from taillens_diagnosis.core.words import listed, share

SHIP = "Ship."
_CURED_BY_DRAINING = (*BY_ENGINE, Cause.KV_TRANSFER)
_SAME_REQUESTS = "Fewer will do if both sides get the same requests, as from `taillens bench --replay`."


def next_step(found: Differences, decision: Decision, result: Comparison) -> str:
    origin, replicas = result.origin, result.replicas
    match decision.verdict:
        case Verdict.INCONCLUSIVE if decision.to_settle:
            return decision.to_settle
        case Verdict.INCONCLUSIVE if not found.chance_known:
            return "Have the load tester save each request's times, and compare those."
        case Verdict.INCONCLUSIVE:
            step = f"Collect about {decision.more_requests:,} more requests on each side."
            return f"{step} {_SAME_REQUESTS}" if found.unpaired else step
        case Verdict.TRADE_OFF:
            bound = "add a bound on it to --slo" if found.attainment else "give its bound with --slo"
            return f"Decide which latency matters more to your users, and {bound}."
        case Verdict.REGRESSION if origin is Origin.TRAFFIC and result.cause not in (None, Cause.UNEXPLAINED):
            return (
                "Roll back what changed the traffic, or apply a remedy: the base's engine would be as slow."
            )
        case Verdict.REGRESSION if origin is Origin.TRAFFIC:
            return "Roll back, or judge the engine on the base's requests: the candidate had a heavier load."
        case Verdict.REGRESSION:
            # Draining a replica that is short of capacity would only move its load to the others.
            drain = replicas and result.cause in _CURED_BY_DRAINING
            return f"Roll back or drain {named(replicas)}." if drain else "Roll back."
    reservation = _reservation(found, decision, origin)
    return f"There is no reason to roll back, but {reservation}." if reservation else SHIP


def warnings_of(found: Differences, base: Sequence[str], candidate: Sequence[str]) -> Iterator[str]:
    """`base` and `candidate` are the warnings of each side's own diagnosis."""
    yield from (f"Not comparable: {unlike_text(each)}." for each in unlike(found.conditions))
    yield from (f"Both: {text}" for text in base if text in candidate)
    yield from (f"Base: {text}" for text in base if text not in candidate)
    yield from (f"Candidate: {text}" for text in candidate if text not in base)
    failed = found.failures.proportion
    if (failed.base is None) != (failed.candidate is None):
        yield "Only one side can see its failures, so they are not compared."


def named(replicas: tuple[str, ...]) -> str:
    return f"{'replicas' if len(replicas) > 1 else 'replica'} {listed(replicas)}"


def _reservation(found: Differences, decision: Decision, origin: Origin | None) -> str | None:
    """What a candidate that passes has still not shown."""
    if (met := found.attainment) and not (is_met := met.is_met(met.candidate)):
        figures = f"{share_between(met.candidate)}, against a target of {share(met.slo.target)}"
        if is_met is None:
            return f"these figures do not say whether the SLO is met ({figures}): each request's times would"
        return f"the candidate misses the SLO ({figures}): `taillens tune` looks for settings that meet it"
    if (failed := found.failures.proportion.candidate or 0) > MANY_FAILED:
        return f"{share(failed)} of the candidate's requests failed"
    differing = unlike(found.conditions)
    if origin is Origin.TRAFFIC or any((each.change or 0) < 0 for each in differing):
        return "the candidate had an easier load: to judge its engine, send it the base's requests"
    if differing:
        return unlike_text(differing[0])
    if blind := [each for each in found.changes if each.unjudged]:
        return f"{names_of(blind)} could not be judged: that takes a longer run"
    if not any(each.percentile == 99 for each in found.changes):
        return "no P99 could be compared: that takes more requests, with their times or histograms"
    if not decision.outweighs and (risen := [each for each in found.changes if each.may_have_risen]):
        return f"{risen[0].text}: a longer run would tell if that is chance"
    return None if found.chance_known else "a summary cannot show what is chance: save each request's times"
