"""From the levels of a load test to the knee, what a replica takes inside the SLO, and the cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from operator import itemgetter

from taillens_data.errors import InputError
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.core.words import count
from taillens_diagnosis.ledger.causes.overload import other_splits
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.capacity import MAX_TRUSTED_SCALE, CapacitySearch
from taillens_diagnosis.whatif.knee import Ladder, are_repeats, knee_of
from taillens_diagnosis.whatif.results import Capacity, Level, per_second

_OTHER_LENGTHS = 1.5  # times the mean answer of another level: more than chance gives


@dataclass(frozen=True)
class Measured:
    level: Level
    models: frozenset[str]
    warnings: Sequence[str]  # on reading it
    replicas: int | None = None  # a client cannot see them
    baseline: Baseline | None = None
    why_no_baseline: str = ""


@dataclass(frozen=True)
class Plan:
    """What the user states."""

    traffic_per_s: float | None = None
    traffic_times: float | None = None  # the highest measured rate
    price: float | None = None  # of one replica for an hour
    replicas: int | None = None  # that served the levels


def size(measured: Sequence[Measured], slo: Slo | None, plan: Plan) -> Capacity:
    if len(models := sorted({name for each in measured for name in each.models})) > 1:
        raise InputError(
            f"A capacity is of one model, and there is {', '.join(models)}; give the levels of one."
        )
    if len(seen := {each.replicas for each in measured if each.replicas}) > 1:
        raise InputError("The levels ran on different numbers of replicas; give those of one deployment.")
    replicas, measured = plan.replicas or max(seen, default=1), _in_order(measured)
    if replicas != max(seen, default=1):
        why = "The requests do not say which replica served them, so no engine can be fitted."
        measured = [replace(each, baseline=None, why_no_baseline=why) for each in measured]
    levels = [each.level for each in measured]
    notes, busiest_per_s = list[str](), max(each.requests_per_s or 0 for each in levels)
    if not (seen or plan.replicas):
        notes.append("The server is taken to be one replica; if not, state how many (--current replicas=N).")
    # The busiest level shows the most of the engine's limits.
    baseline = next((each.baseline for each in measured[::-1] if each.baseline), None)
    ladder = Ladder(baseline, slo) if baseline else None
    replicas += baseline.prefill_replicas if baseline else 0
    if are_repeats(levels):
        if ladder:
            levels = ladder.around(levels)
            notes += ladder.doubts()
        else:
            notes.append(f"No other level can be predicted, so measure more. {measured[0].why_no_baseline}")

    knee, flag, on_the_knee = _knee(levels, ladder)
    best, missed = _edge(levels)
    users = best and (best.concurrency or best.in_flight)
    users, per_s = (each / replicas if each else None for each in (users, best and best.requests_per_s))
    at_least, tokens = bool(best and not missed), best and best.output_tokens_per_s
    traffic = plan.traffic_per_s or (plan.traffic_times or 0) * busiest_per_s
    needed = math.ceil(round(traffic / per_s, 6)) if traffic and per_s else None
    cost = plan.price * replicas / (tokens * 3600) * 1e6 if plan.price and tokens else None

    said = [_headline(levels, best, users, per_s, at_least, replicas)] if slo else []
    if needed:
        said.append(f"{per_second(traffic)} need {count(needed, 'replica')}, each at that capacity.")
    if cost:
        price = f"{cost:,.2f}" if cost >= 1 else f"{cost:.2g}"
        said.append(f"A million output tokens then cost {price}, at {plan.price:g} an hour for a replica.")
    text, *details = *said, *on_the_knee
    if replicas > 1:
        details.append(f"The levels and the knee are of all {replicas:,} replicas together.")
    if baseline and baseline.prefill_replicas and slo:
        details.append(_best_split(baseline, slo))
    # The first level that missed the SLO, or else the busiest.
    if diagnosed := [each for each in (missed, *levels[::-1]) if each and each.finding]:
        details.append(f"At {diagnosed[0].load}: {diagnosed[0].finding}")
    warnings = [*_doubts(levels, slo), *notes, *(text for each in measured for text in each.warnings)]
    return Capacity(
        text=text,
        details=tuple(details),
        slo=None if slo is None else str(slo),
        levels=tuple(levels),
        knee=knee,
        flag=flag,
        max_concurrency=users and round(users, 1),
        max_requests_per_s=per_s,
        at_least=at_least,
        measured=bool(best and best.measured),
        replicas=needed,
        cost_per_million_tokens=cost,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _best_split(baseline: Baseline, slo: Slo) -> str:
    search = CapacitySearch(baseline, slo)
    now: Changes = {"prefill_replicas": baseline.prefill_replicas, "replicas": baseline.replicas}
    scale, best = max(
        ((search.highest_load(each), each) for each in (now, *other_splits(baseline))), key=itemgetter(0)
    )
    split = f"{best['prefill_replicas']} that prefill and {best['replicas']} that decode"
    split = split if best["prefill_replicas"] else "no pools at all"
    rate = per_second(scale * baseline.offered_per_s)
    return f"Of the same replicas, the best split is predicted to be {split}: {rate} in all."


def _in_order(measured: Sequence[Measured]) -> list[Measured]:
    """By what the tester set. A sweep of closed and open levels goes by the requests in flight."""
    alike = len({each.level.concurrency is None for each in measured}) == 1

    def load(level: Level) -> tuple[float, float]:
        if alike:
            return level.concurrency or 0, level.offered_per_s or math.inf
        return level.in_flight or level.concurrency or math.inf, 0

    return sorted(measured, key=lambda each: load(each.level))


def _edge(levels: Sequence[Level]) -> tuple[Level | None, Level | None]:
    """The highest level inside the SLO, and the next one, if it is known to miss it.

    A light level can miss by its cold start. From the first that meets the SLO, every level and repeat must.
    Of repeats, the slowest counts.
    """
    failing = {each.load: each for each in levels if each.meets_slo is False}
    rest = list(dropwhile(lambda each: not each.meets_slo or each.load in failing, levels))
    if not rest:
        return None, next(iter(failing.values()), None)
    inside = list(takewhile(lambda each: each.meets_slo and each.load not in failing, rest))
    best = min(
        (each for each in inside if each.load == inside[-1].load), key=lambda each: each.requests_per_s or 0
    )
    return best, failing.get(rest[len(inside)].load) if inside != rest else None


def _headline(
    levels: Sequence[Level],
    best: Level | None,
    users: float | None,
    per_s: float | None,
    at_least: bool,
    replicas: int,
) -> str:
    if best is None:
        undecided = any(each.meets_slo is None for each in levels)
        return f"No level {'is known to meet' if undecided else 'meets'} the SLO, from {levels[0].load} up."
    figures = [f"{round(users, 1):,g} user{'s' * (users != 1)}"] if users and best.concurrency else []
    figures += [per_second(per_s)] if per_s else []
    hedge = "at least " if at_least else "" if best.measured else "about "
    text = f"One replica takes {hedge}{' and '.join(figures) or best.load} inside the SLO"
    source = next(each for each in levels if each.measured)
    if best.measured:
        return f"{text}."
    times = (best.concurrency or best.offered_per_s or 0) / (source.concurrency or source.offered_per_s or 1)
    far = f" That is {times:.1f} times the load, so load-test it before you rely on it."
    load = f"{source.load} on {replicas:,} replicas" if replicas > 1 else source.load
    return f"{text}, as predicted from {load}.{far * (times > MAX_TRUSTED_SCALE)}"


def _knee(levels: Sequence[Level], ladder: Ladder | None) -> tuple[Level | None, str | None, list[str]]:
    """With the flag that moves it, and the sentences on both."""
    if (knee := knee_of(levels)) is None:
        return None, None, ["These levels cannot show the knee."]
    if knee.load == levels[-1].load:
        below = [each for each in levels if each.load != knee.load][-1]
        return None, None, [f"These levels do not show the knee: it lies above {below.load}."]
    place = knee.load + " or below" * (knee.load == levels[0].load and knee.concurrency != 1)
    predicted = "" if all(each.measured for each in levels) else "predicted "
    text = f"The knee is {predicted}at {place}: above it, latency grows faster than throughput."
    if ladder is None:
        return knee, None, [text]
    if (moved := ladder.moved_knee()) and (moved[1].requests_per_s or 0) > (knee.requests_per_s or 0):
        return knee, moved[0], [text, f"With {moved[0]} it is predicted at {moved[1].load}."]
    return knee, None, [text, "Raising a limit is not predicted to move it."]


def _doubts(levels: Sequence[Level], slo: Slo | None) -> Iterator[str]:
    rates = [(each.output_tokens_per_s, each.requests_per_s) for each in levels]
    answers = [tokens / requests for tokens, requests in rates if tokens and requests]
    if answers and max(answers) > _OTHER_LENGTHS * min(answers):
        yield (
            f"The levels' mean answers are of {min(answers):,.0f} to {max(answers):,.0f} tokens, so they are "
            "not one sweep. Give those of one workload."
        )
    later = {each.load for each in dropwhile(lambda each: each.meets_slo is not False, levels)}
    if any(each.meets_slo and each.load in later for each in levels):
        yield "A level missed the SLO that a repeat or a higher level met. Run each for longer."
    _, missed = _edge(levels)
    burst = missed.concurrency / missed.requests if missed and missed.concurrency and missed.requests else 0
    if slo and missed and burst > 1 - slo.target and (missed.attainment or 0) + burst >= slo.target:
        yield (
            f"At {missed.load}, the opening burst is {burst:.0%} of the requests, and may be why the SLO "
            "is missed. Run for longer, or leave it out with --warmup."
        )
