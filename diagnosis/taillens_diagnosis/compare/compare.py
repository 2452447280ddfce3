"""The whole answer for two runs, from the most that both sides know."""

from dataclasses import replace

from taillens_data.errors import InputError
from taillens_diagnosis.compare import outcomes
from taillens_diagnosis.compare.conditions import conditions, unlike
from taillens_diagnosis.compare.next_step import named, next_step, warnings_of
from taillens_diagnosis.compare.pairs import same_records
from taillens_diagnosis.compare.replays import usual_cached_tokens
from taillens_diagnosis.compare.requests import OfRequests
from taillens_diagnosis.compare.results import UNKNOWN, Comparison
from taillens_diagnosis.compare.scraped import OfScrapes, ScrapedSide
from taillens_diagnosis.compare.side import AnySide, Side
from taillens_diagnosis.compare.summaries import Noise, OfSummaries
from taillens_diagnosis.compare.verdict import Differences, decide
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.thresholds import MATERIAL, MIN_EFFECT

MIN_CHANGE = round(MIN_EFFECT - 1, 9)  # the default minimum effect, as a share
_LEAST_RATIO = 2  # to the base's cached tokens: a smaller difference may be the traffic's own


def check_min_effect(min_effect: float) -> None:
    if not 0 < min_effect <= 10:
        raise InputError(f"The minimum effect must be above 0% and up to 1000%, not {min_effect * 100:g}%.")


def against(other: Side, options: AnalysisOptions) -> AnalysisOptions:
    """A side's ledger can see cache misses only if it knows what hit on the other side."""
    if other.analysis is None:
        return options
    return replace(options, usual_cached_tokens=usual_cached_tokens(other.analysis))


def options_if_base_misses(base: Side, candidate: Side, options: AnalysisOptions) -> AnalysisOptions | None:
    """The options to analyse the base with again, if the candidate finds clearly more in the cache."""
    own, theirs = (against(side, options) for side in (base, candidate))
    prompt_tokens = base.figures.prompt_tokens_per_request or 0
    least = max(_LEAST_RATIO * own.usual_cached_tokens, MATERIAL * prompt_tokens)
    return theirs if theirs.usual_cached_tokens > least else None


def compare(
    base: AnySide, candidate: AnySide, min_effect: float = MIN_CHANGE, noise: Noise | None = None
) -> Comparison:
    """With `noise`, which a grid knows from all its cells, few requests are judged by their medians."""
    check_min_effect(min_effect)
    evidence: OfRequests | OfScrapes | OfSummaries
    if isinstance(base, Side) and isinstance(candidate, Side) and noise is None:
        evidence = OfRequests(base, candidate, min_effect)
    elif isinstance(base, ScrapedSide) and isinstance(candidate, ScrapedSide):
        evidence = OfScrapes(base, candidate, min_effect)
    else:
        evidence = OfSummaries(base, candidate, min_effect, noise)
    found = evidence.added_to(
        Differences(
            failures=outcomes.failures([base], [candidate]),
            conditions=conditions(base, candidate),
            requests=min(side.figures.requests.completed or 0 for side in (base, candidate)),
            same_run=same_records(base.records, candidate.records),
            min_effect=min_effect,
        )
    )
    decision, met = decide(found), found.attainment
    result = Comparison(
        verdict=decision.verdict,
        summary=decision.summary,
        more_requests=decision.more_requests,
        min_effect=min_effect,
        base=base.figures,
        candidate=candidate.figures,
        failures=found.failures.proportion,
        attainment=met.proportion if met else UNKNOWN,
        slo=met.figures if met else None,
        conditions=tuple(found.conditions),
        comparable=not unlike(found.conditions),
        warnings=tuple(warnings_of(found, base.warnings, candidate.warnings)),
    )
    result = evidence.explained(result, found, decision)
    where = f" Most of the change is on {named(result.replicas)}." if result.replicas else ""
    return replace(result, summary=result.summary + where, next_step=next_step(found, decision, result))
