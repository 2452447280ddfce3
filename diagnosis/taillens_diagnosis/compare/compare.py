"""The whole answer for two runs."""

from collections.abc import Iterator
from dataclasses import replace

from taillens_data.errors import InputError
from taillens_diagnosis.compare import outcomes
from taillens_diagnosis.compare.attribution import guessed_cache_change, leading_cause, origin_of, tail_change
from taillens_diagnosis.compare.conditions import conditions, incomparable
from taillens_diagnosis.compare.latencies import METRICS, latency_table
from taillens_diagnosis.compare.onsets import onsets
from taillens_diagnosis.compare.replays import replays, usual_cached_tokens
from taillens_diagnosis.compare.replicas import replicas_behind
from taillens_diagnosis.compare.results import Comparison, Origin, Proportion, Verdict
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.compare.speed import observed_slowdown
from taillens_diagnosis.compare.verdict import Decision, decide, warnings_of
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Evidence, Remedy
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings.remedies import remedies
from taillens_diagnosis.ledger.causes import OWN_WORK

MIN_EFFECT = 0.2  # identical runs on one GPU differ by up to 9%
_MOST_NAMED = 3  # replicas in a sentence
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
    table = latency_table(base, candidate, min_effect, replayed)
    failures, truncated = outcomes.failures(base, candidate), outcomes.truncated(base, candidate)
    decision = decide(base, candidate, table, failures, truncated, min_effect)

    cause, tails, guesses = None, [], []
    if base.analysis and candidate.analysis:
        tails = [tail_change(base.analysis, candidate.analysis, metric, replayed) for metric in METRICS]
        if decision.moved:
            cause = leading_cause(decision.moved, base.analysis, candidate.analysis, replayed)
        if (
            cause is Cause.PREFIX_CACHE_MISS
            and replayed
            and guessed_cache_change(base.analysis, candidate.analysis, replayed.slowdown)
        ):
            guesses = [_GUESSED_CACHE]
    origin, reason = None, None
    if decision.verdict in (Verdict.REGRESSION, Verdict.IMPROVEMENT):
        origin, reason = origin_of(decision.moved, cause, base, candidate, replayed)
    if cause is Cause.UNEXPLAINED:
        quick, slow = (base, candidate) if decision.moved[0].change > 0 else (candidate, base)
        if slowdown := observed_slowdown(quick.traffic, slow.traffic):
            cause, origin, who = Cause.SLOW_STEPS, Origin.ENGINE, "base" if slow is base else "candidate"
            reason = (
                f"On like requests, the {who}'s {slowdown}: a slower GPU, one that is shared, "
                "or a setting that adds work to every step."
            )
        else:
            cause = _new_fault(quick, slow) or cause
    replicas = replicas_behind(decision.moved[0], base, candidate) if decision.moved else ()

    regressed = decision.verdict is Verdict.REGRESSION
    # Where the engine made the same prompts or answers slower, shortening them is not the cure.
    curable = cause and not (cause in OWN_WORK and origin is Origin.ENGINE)
    found = conditions(base, candidate)
    unlike = list(incomparable(found))
    return Comparison(
        verdict=decision.verdict,
        cause=cause,
        origin=origin,
        metric=decision.moved[0].metric if decision.moved else None,
        summary=decision.summary + f" Most of the change is on {_named(replicas)}." * bool(replicas),
        origin_reason=reason,
        replicas=replicas,
        paired_requests=table.paired_requests,
        next_step=_next_step(decision, origin if replayed and cause else None, replicas),
        more_requests=decision.more_requests,
        min_effect=min_effect,
        base=base.figures,
        candidate=candidate.figures,
        percentiles=tuple(each.figure for each in table.overall),
        failures=failures.proportion,
        truncated=truncated,
        attainment=outcomes.attainment(base, candidate),
        long_prompt_tokens=table.long_prompt_tokens,
        long_output_tokens=table.long_output_tokens,
        classes=table.classes,
        tails=tuple(filter(None, tails)),
        onsets=onsets(base, candidate) if regressed else (),
        remedies=remedies_for(cause, candidate, decision.moved[0].metric) if regressed and curable else (),
        conditions=found,
        comparable=not unlike,
        warnings=(
            *unlike,
            *guesses,
            *warnings_of(table, decision),
            *_warnings(base, candidate, failures.proportion),
        ),
    )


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


def _next_step(decision: Decision, origin: Origin | None, replicas: tuple[str, ...]) -> str:
    if decision.instead:
        return decision.instead
    if decision.verdict is Verdict.INCONCLUSIVE:
        return f"Collect about {decision.more_requests:,} more requests on each side."
    if decision.verdict is not Verdict.REGRESSION:
        if origin is Origin.TRAFFIC:
            return "Ship, but the gain comes from lighter traffic: do not credit it to the engine."
        return "Ship."
    if origin is Origin.TRAFFIC:
        return (
            "Roll back whatever changed the traffic, or apply a remedy: the base's engine would be as slow."
        )
    return f"Roll back or drain {_named(replicas)}." if replicas else "Roll back."


def _named(replicas: tuple[str, ...]) -> str:
    more = f" and {len(replicas) - _MOST_NAMED:,} more" * (len(replicas) > _MOST_NAMED)
    return f"replica{'s' * (len(replicas) > 1)} {', '.join(replicas[:_MOST_NAMED])}{more}"


def _warnings(base: Side, candidate: Side, failed: Proportion) -> Iterator[str]:
    sides = {"Base": base, "Candidate": candidate}
    own = {name: side.analysis.diagnosis.warnings if side.analysis else () for name, side in sides.items()}
    shared = set(own["Base"]) & set(own["Candidate"])
    yield from (f"Both: {text}" for text in own["Base"] if text in shared)
    for name, texts in own.items():
        yield from (f"{name}: {text}" for text in texts if text not in shared)
        if not sides[name].analysis:
            yield f"{name}: No request completed with a known latency."
    if (failed.base is None) != (failed.candidate is None):
        yield "Only one side can see its failures, so they are not compared."
    old, new = base.selection.period, candidate.selection.period
    if base.label == candidate.label and old.start_ns is not None and old == new:
        yield "Both sides are the same requests."
