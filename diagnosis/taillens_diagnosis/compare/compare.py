"""The whole answer for two runs."""

from dataclasses import replace

from taillens_data.errors import InputError
from taillens_diagnosis.compare import attainment, outcomes
from taillens_diagnosis.compare.attribution import guessed_cache_change, leading_cause, origin_of, tail_change
from taillens_diagnosis.compare.conditions import conditions, unlike
from taillens_diagnosis.compare.latencies import METRICS, latency_table
from taillens_diagnosis.compare.next_step import named, next_step, warnings_of
from taillens_diagnosis.compare.onsets import onsets
from taillens_diagnosis.compare.pairs import same_records, same_requests
from taillens_diagnosis.compare.replays import replays, usual_cached_tokens
from taillens_diagnosis.compare.replicas import replicas_behind
from taillens_diagnosis.compare.results import Comparison, Origin, Outcome, Verdict
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.compare.speed import observed_slowdown
from taillens_diagnosis.compare.verdict import Change, Differences, decide
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Evidence, Remedy
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings.remedies import remedies
from taillens_diagnosis.ledger.causes import OWN_WORK

MIN_EFFECT = 0.2  # identical runs on one GPU differ by up to 9%
_GUESSED_CACHE = (
    "Prefill changed speed and decode did not. That is put down to the prefix cache, whose hits are not "
    "recorded here; a /metrics scrape would confirm it."
)


def check_min_effect(min_effect: float) -> None:
    if not 0 < min_effect <= 10:
        raise InputError(f"The minimum effect must be above 0% and up to 1000%, not {min_effect * 100:g}%.")


def against(other: Side, options: AnalysisOptions) -> AnalysisOptions:
    """A side's ledger can see cache misses only if it knows what hit on the other side."""
    return (
        replace(options, usual_cached_tokens=usual_cached_tokens(other.analysis))
        if other.analysis
        else options
    )


def compare(base: Side, candidate: Side, min_effect: float = MIN_EFFECT) -> Comparison:
    check_min_effect(min_effect)
    replayed = replays(base.analysis, candidate.analysis) if base.analysis and candidate.analysis else None
    pairs, slo = same_requests(base.traffic, candidate.traffic), candidate.options.slo
    table = latency_table(base, candidate, pairs, min_effect, replayed)
    truncated = outcomes.truncated(base, candidate)
    found = Differences(
        changes=table.changes,
        failures=outcomes.failures(base, candidate),
        attainment=attainment.of_requests(base, candidate, slo, pairs, min_effect) if slo else None,
        conditions=conditions(base, candidate),
        requests=min(side.figures.requests.completed or 0 for side in (base, candidate)),
        same_run=same_records(base.records, candidate.records),
        min_effect=min_effect,
        unpaired=pairs is None,
        shorter_answers=outcomes.shorter_answers(base, candidate, truncated),
    )
    decision = decide(found)
    better = decision.verdict is Verdict.IMPROVEMENT
    quick, slow = (candidate, base) if better else (base, candidate)
    behind = decision.moved
    if slo and decision.by_slo:
        behind = _behind_the_misses(found, attainment.most_missed(quick, slow, slo), better)
    overall = [each for each in behind if not each.of_a_class]
    moved = [each.figure for each in overall or behind if each.figure]

    cause, tails, guesses = None, [], []
    if base.analysis and candidate.analysis:
        tails = [tail_change(base.analysis, candidate.analysis, metric, replayed) for metric in METRICS]
        if moved:
            cause = leading_cause(moved, base.analysis, candidate.analysis, replayed)
        if (
            cause is Cause.PREFIX_CACHE_MISS
            and replayed
            and guessed_cache_change(base.analysis, candidate.analysis, replayed.slowdown)
        ):
            guesses = [_GUESSED_CACHE]
    origin, reason = None, None
    if decision.verdict not in (Verdict.NO_CHANGE, Verdict.INCONCLUSIVE):
        origin, reason = origin_of(moved, better, cause, base, candidate, replayed)
    if cause is Cause.UNEXPLAINED:
        if slowdown := observed_slowdown(quick.traffic, slow.traffic):
            cause, origin, who = Cause.SLOW_STEPS, Origin.ENGINE, "base" if slow is base else "candidate"
            reason = (
                f"On like requests, the {who}'s {slowdown}: a slower GPU, one that is shared, "
                "or a setting that adds work to every step."
            )
        else:
            cause = _new_fault(quick, slow) or cause
    replicas = replicas_behind(moved[0], base, candidate) if moved else ()

    regressed = decision.verdict is Verdict.REGRESSION
    # Where the engine made the same prompts or answers slower, shortening them is not the cure.
    curable = cause and not (cause in OWN_WORK and origin is Origin.ENGINE)
    return Comparison(
        verdict=decision.verdict,
        cause=cause,
        origin=origin,
        metric=moved[0].metric if moved else None,
        summary=decision.summary + (f" Most of the change is on {named(replicas)}." if replicas else ""),
        origin_reason=reason,
        replicas=replicas,
        paired_requests=len(pairs.base) if pairs else 0,
        next_step=next_step(found, decision, origin if better or (replayed and cause) else None, replicas),
        more_requests=decision.more_requests,
        min_effect=min_effect,
        base=base.figures,
        candidate=candidate.figures,
        percentiles=tuple(each.figure for each in table.overall),
        failures=found.failures.proportion,
        truncated=truncated,
        attainment=found.attainment.proportion if found.attainment else outcomes.UNKNOWN,
        slo=found.attainment.figures if found.attainment else None,
        long_prompt_tokens=table.long_prompt_tokens,
        long_output_tokens=table.long_output_tokens,
        classes=table.classes,
        tails=tuple(filter(None, tails)),
        onsets=onsets(base, candidate) if regressed else (),
        remedies=remedies_for(cause, candidate, moved[0].metric) if regressed and curable else (),
        conditions=tuple(found.conditions),
        comparable=not unlike(found.conditions),
        warnings=(*guesses, *warnings_of(found, _own_warnings(base), _own_warnings(candidate))),
    )


def _behind_the_misses(found: Differences, metric: Metric, better: bool) -> list[Change]:
    """The percentiles of that latency which went the way of attainment, though none need have moved."""
    same_way = [each for each in found.changes if each.metric is metric and (each.change < 0) == better]
    return [each for each in same_way if each.change and each.outcome is not Outcome.SAME] or same_way[:1]


def _new_fault(quick: Side, slow: Side) -> Cause | None:
    """That only the slower side's scrapes show, where its requests got no causes of their own."""
    if not (quick.analysis and slow.analysis):
        return None
    found, usual = slow.analysis.diagnosis.finding, quick.analysis.diagnosis.finding
    seen = found.fault and found.evidence in (Evidence.SAMPLED, Evidence.METRICS)
    return found.cause if seen and found.cause is not usual.cause else None


def remedies_for(cause: Cause | None, side: Side, metric: Metric) -> tuple[Remedy, ...]:
    """With their predicted gains in the tail of `metric`."""
    if cause is None or side.analysis is None:
        return ()
    return remedies([cause], side.analysis.shards, replace(side.options, metric=metric), side.traffic)


def _own_warnings(side: Side) -> tuple[str, ...]:
    return (
        side.analysis.diagnosis.warnings if side.analysis else ("No request completed with a known latency.",)
    )
