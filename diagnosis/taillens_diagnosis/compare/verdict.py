"""One verdict from any kind of evidence. Failures decide first, then the SLO, then the latencies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from taillens_diagnosis.compare import outcomes
from taillens_diagnosis.compare.conditions import OTHER_MEASURE, unlike, unlike_text
from taillens_diagnosis.compare.percentiles import BEYOND_CHANCE, Z_95
from taillens_diagnosis.compare.results import (
    UNKNOWN,
    Condition,
    Outcome,
    Percentile,
    Proportion,
    SloAttainment,
    Verdict,
)
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.results import Remedy
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.thresholds import MIN_FOR_P99
from taillens_diagnosis.core.words import count, share

THROUGHPUT = "throughput"  # the name of its change, which only a closed loop has
_TARGET_Z = BEYOND_CHANCE + 0.84  # a change of this many standard errors is proven four times in five
_SUSPECT_P_VALUE = 0.25  # a p-value of more failures, up to which more requests are asked for
_MOST_TIMES = 20  # times the requests at hand: the most that are asked for
_VERDICTS = {Outcome.WORSE: Verdict.REGRESSION, Outcome.BETTER: Verdict.IMPROVEMENT}
_OPPOSITE = {Outcome.WORSE: Outcome.BETTER, Outcome.BETTER: Outcome.WORSE}


@dataclass(frozen=True)
class Change:
    """In one figure of latency: a percentile, a mean, or a fault that only one side shows."""

    name: str
    text: str
    metric: Metric | None
    change: float
    outcome: Outcome
    percentile: int | None = None
    figure: Percentile | None = None
    z: float = BEYOND_CHANCE / 2  # in standard errors; the default asks for several times the requests
    unjudged: bool = False  # it stands for the tail, and even a doubling of it could go unseen
    of_a_class: bool = False
    remedy: Remedy | None = None  # for a fault outside the server, which has no ledger to give a cause
    overrules: bool = False  # the server's own figures leave this time out, so they do not count against it

    @property
    def may_have_risen(self) -> bool:
        return self.outcome is Outcome.UNPROVEN and self.change > 0 and not self.of_a_class


@dataclass(frozen=True)
class Attainment:
    slo: Slo
    base: Bounds | None  # equal bounds, unless they come from a histogram; None if unknown
    candidate: Bounds | None
    proportion: Proportion = UNKNOWN
    direction: Outcome | None = None  # of a change of over a point that drift does not explain
    z: float = 0.0  # that change, in standard errors
    may_be_drift: bool = False  # the change lies within one bucket of a histogram

    @property
    def moved(self) -> Outcome | None:
        return self.direction if self.z >= BEYOND_CHANCE and not self.may_be_drift else None

    @property
    def likely(self) -> Outcome | None:
        """A change that may be chance, but matters: across the target, or a probable fall below it."""
        base, candidate = self.is_met(self.base), self.is_met(self.candidate)
        probable = self.z >= Z_95 and not self.may_be_drift
        fell_below = probable and self.direction is Outcome.WORSE and not candidate
        return self.direction if fell_below or {base, candidate} == {True, False} else None

    @property
    def figures(self) -> SloAttainment:
        return SloAttainment(str(self.slo), self.slo.target, self.base, self.candidate)

    def is_met(self, side: Bounds | None) -> bool | None:
        if side is None or side.low < self.slo.target <= (side.high or 0):
            return None
        return side.low >= self.slo.target


@dataclass(frozen=True, kw_only=True)
class Differences:
    """All that a verdict rests on."""

    changes: Sequence[Change] = ()  # the strongest evidence first
    failures: outcomes.Failures
    attainment: Attainment | None = None  # None without an SLO
    conditions: Sequence[Condition]
    requests: int  # completed, on the side with fewer
    same_run: bool  # most of one side's records are also the other's
    min_effect: float
    unpaired: bool = False  # the runs hold different requests
    shorter_answers: str | None = None  # how the candidate's answers were cut short
    doubt: str | None = None  # why the evidence could miss a change, beyond its number of requests
    chance_known: bool = True  # not from a summary

    def having(self, outcome: Outcome) -> list[Change]:
        return [each for each in self.changes if each.outcome is outcome]


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str  # a sentence, without its capital letter and full stop
    moved: Sequence[Change] = ()  # those behind the verdict; of a trade-off, the worse ones
    by_slo: bool = False
    outweighs: bool = False  # what decided counts for more than any latency that rose
    more_requests: int | None = None  # on each side, if more would settle it
    to_settle: str | None = None  # what to do where more requests would not

    @property
    def summary(self) -> str:
        return f"{self.reason[0].upper()}{self.reason[1:]}."


def decide(found: Differences) -> Decision:
    failed, met = found.failures.proportion, found.attainment
    if failed.outcome is Outcome.WORSE:
        return _decided(found, Outcome.WORSE, _failures(failed))
    if other := [each for each in unlike(found.conditions) if each.name in OTHER_MEASURE]:
        return _not_comparable(other[0])
    if outside := next((each for each in found.changes if each.overrules), None):
        decision = _decided(found, outside.outcome, outside.text)
    # A failed request misses the SLO, so attainment that fell has already counted any fall in failures.
    elif met and met.moved and (met.moved is Outcome.WORSE or failed.outcome is not Outcome.BETTER):
        decision = replace(_decided(found, met.moved, _attainment(met)), by_slo=True)
    elif failed.outcome is Outcome.BETTER:
        decision = _decided(found, Outcome.BETTER, _failures(failed))
    else:
        decision = _by_latencies(found)
    passes = decision.verdict in (Verdict.IMPROVEMENT, Verdict.NO_CHANGE)
    return (passes and (_unfair(found, decision) or _unjudged(found, decision))) or decision


def _decided(found: Differences, direction: Outcome, reason: str) -> Decision:
    """By something that counts for more than the latencies that went the other way."""
    against = found.having(_OPPOSITE[direction])
    reason += f", while {against[0].text}" if against else ""
    return Decision(_VERDICTS[direction], reason, found.having(direction), outweighs=True)


def _by_latencies(found: Differences) -> Decision:
    met = found.attainment
    directions = [each for each in _VERDICTS if found.having(each)]
    if met and met.likely and met.likely not in directions and (directions or met.likely is Outcome.WORSE):
        if met.may_be_drift:
            reason = f"{_attainment(met)}, but the buckets cannot tell that from the drift between runs"
            return _inconclusive(reason, "Record spans on both sides.")
        reason = f"{_attainment(met)}, but that may be chance"
        return Decision(Verdict.INCONCLUSIVE, reason, more_requests=_more(found.requests, met.z))
    if not directions:
        slo = ", nor did attainment of the SLO" if met else ""
        chance = " and by more than chance" if found.chance_known else ""
        reason = f"no latency moved by more than {found.min_effect:.0%}{chance}{slo}"
        return Decision(Verdict.NO_CHANGE, reason)
    e2e = _e2e_change(found)
    if len(directions) == 1:
        moved = found.having(directions[0])
        if directions[0] is Outcome.WORSE and (gain := _unproven_throughput(found)):
            reason = f"{moved[0].text}, but {gain.text}, which may be chance"
            return Decision(Verdict.INCONCLUSIVE, reason, more_requests=_more(found.requests, gain.z))
        return Decision(_VERDICTS[directions[0]], moved[0].text, moved, outweighs=e2e is not None)
    if met and met.likely:
        reason = f"{found.having(met.likely)[0].text} and {_attainment(met)}"
        return _decided(found, met.likely, reason)
    if e2e:
        return _decided(found, e2e.outcome, e2e.text)
    worse, better = found.having(Outcome.WORSE), found.having(Outcome.BETTER)
    return Decision(Verdict.TRADE_OFF, f"{better[0].text}, but {worse[0].text}", worse)


def _unproven_throughput(found: Differences) -> Change | None:
    """A gain. The larger batches that give it also make each token slower."""
    return next((e for e in found.having(Outcome.UNPROVEN) if e.name == THROUGHPUT and e.change < 0), None)


def _e2e_change(found: Differences) -> Change | None:
    """Of all requests, unless another figure of E2E went the other way: overall, or proven in a class."""
    e2e = [each for each in found.changes if each.metric is Metric.E2E and each.outcome is not Outcome.SAME]
    rose = {each.change > 0 for each in e2e if each.outcome in _VERDICTS or not each.of_a_class}
    proven = [each for each in e2e if each.outcome in _VERDICTS and not each.of_a_class]
    return proven[0] if proven and len(rose) == 1 else None


def _unfair(found: Differences, passing: Decision) -> Decision | None:
    """Dropping the slow requests, cutting them short or sending less makes a candidate look fast."""
    failed, reason = found.failures.proportion, passing.reason
    if found.shorter_answers:
        return _inconclusive(
            f"{reason}, but {found.shorter_answers}",
            "Check the output limit and the answers, and compare again at equal answer lengths.",
        )
    if passing.verdict is Verdict.NO_CHANGE:
        if found.same_run:
            return _inconclusive("both sides are the same run", "Compare two runs, or two separate windows.")
        # Under a heavier load, no change is still good news.
        if other := [each for each in unlike(found.conditions) if (each.change or 0) <= 0]:
            return _not_comparable(other[0])
    if failed.candidate and failed.base is None:
        return _inconclusive(
            f"{reason}, but {_percent(failed.candidate)} failed, and the base's failures are not visible",
            "Record the base's failures too, with a /metrics scrape or the client's file.",
        )
    if passing.verdict is Verdict.IMPROVEMENT and found.failures.chance <= _SUSPECT_P_VALUE:
        # The logarithm of a binomial chance grows in proportion to the count.
        more = found.requests * (math.log(outcomes.MAX_P_VALUE) / math.log(found.failures.chance) - 1)
        reason += f", but {_failures(failed)}, which may be chance"
        return Decision(Verdict.INCONCLUSIVE, reason, more_requests=_rounded_up(more))
    return None


def _unjudged(found: Differences, passing: Decision) -> Decision | None:
    """A candidate passes only on evidence that could have shown harm."""
    met, unchanged = found.attainment, passing.verdict is Verdict.NO_CHANGE
    if unchanged and not found.changes:
        return _inconclusive(
            "the two sides have no latency in common",
            "Record both sides the same way, with requests that complete.",
        )
    if met and met.candidate is None:
        return _inconclusive(
            "the candidate does not record the latencies that the SLO bounds",
            "Record them with spans or a streaming client, or leave them out of --slo.",
        )
    if unchanged and found.doubt:
        return _inconclusive(found.doubt, "Compare longer windows, or record spans on both sides.")
    if unchanged and found.requests < MIN_FOR_P99:
        reason = f"with {count(found.requests, 'completed request')} on one side, a doubling could go unseen"
        more = max(
            [MIN_FOR_P99 - found.requests, *(_more(found.requests, e.z) for e in found.changes if e.unjudged)]
        )
        return Decision(Verdict.INCONCLUSIVE, reason, more_requests=_rounded_up(more))
    # A rise beyond the minimum effect counts if it is a doubling, or if even that could not be proven.
    risen = [
        each
        for each in found.changes
        if each.may_have_risen
        and each.change > (found.min_effect if each.unjudged else max(1, found.min_effect))
    ]
    if risen and not passing.outweighs:
        gain = "" if unchanged else f"{passing.reason}, but "
        reason = f"{gain}{risen[0].text}, which may be chance"
        return Decision(Verdict.INCONCLUSIVE, reason, more_requests=_more(found.requests, risen[0].z))
    if unchanged and (blind := [each for each in found.changes if each.unjudged]):
        reason = f"the slow requests are too few, or too close together, to judge {names_of(blind)}"
        more = _more(found.requests, min(each.z for each in blind))
        return Decision(Verdict.INCONCLUSIVE, reason, more_requests=more)
    return None


def names_of(changes: Sequence[Change]) -> str:
    *first, last = (each.name for each in changes)
    return f"{', '.join(first)} and {last}" if first else last


def share_between(met: Bounds | None) -> str:
    if met is None:
        return "unknown"
    low, high = share(met.low), share(met.high or 0)
    return low if low == high else f"between {low} and {high}"


def _not_comparable(condition: Condition) -> Decision:
    return _inconclusive(unlike_text(condition), "Compare runs that differ only in the change under test.")


def _inconclusive(reason: str, to_settle: str) -> Decision:
    return Decision(Verdict.INCONCLUSIVE, reason, to_settle=to_settle)


def _attainment(met: Attainment) -> str:
    verb = "fell" if met.direction is Outcome.WORSE else "rose"
    return f"attainment of the SLO {verb} from {share_between(met.base)} to {share_between(met.candidate)}"


def _failures(failed: Proportion) -> str:
    verb = "rose" if (failed.candidate or 0) > (failed.base or 0) else "fell"
    return f"failures {verb} from {_percent(failed.base)} to {_percent(failed.candidate)}"


def _percent(fraction: float | None) -> str:
    return f"{(fraction or 0) * 100:.3g}%"


def _more(requests: int, z: float) -> int:
    """Standard errors shrink with the square root of the count."""
    return _rounded_up(requests * (min((_TARGET_Z / max(z, 1e-9)) ** 2, _MOST_TIMES) - 1))


def _rounded_up(requests: float) -> int:
    scale = 10 ** max(len(str(int(requests))) - 2, 1)
    return int(max(math.ceil(requests / scale), 1) * scale)
