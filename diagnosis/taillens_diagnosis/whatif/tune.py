"""Searches an engine's settings, and a fleet's routing, for the most goodput inside an SLO."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from taillens_data.errors import InputError
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.core.thresholds import DRIFT
from taillens_diagnosis.core.words import count, share
from taillens_diagnosis.ledger.causes.imbalance import even_routings
from taillens_diagnosis.ledger.causes.mixed_batch import bucket_by_length, queue_by_length
from taillens_diagnosis.ledger.causes.overload import other_splits
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.simulator.profiles import profile_of
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.capacity import STEADY, CapacitySearch, far_capacity
from taillens_diagnosis.whatif.changes import texts
from taillens_diagnosis.whatif.engines import changed_engine
from taillens_diagnosis.whatif.predict import predict
from taillens_diagnosis.whatif.results import Prediction, Trial, Tuning, per_second

_MORE_ATTAINMENT = 0.01  # a restart is worth only a gain beyond the replay's noise
_NO_FLAGS = ("routing", "replicas", "prefill_replicas")


def tune(baseline: Baseline, slo: Slo, held: Changes | None = None) -> Tuning:
    """Every trial has the changes in `held`, and the search is over the other settings."""
    if "concurrency" in (held := held or {}):
        raise InputError("The search scales the recorded load, so set rate_scale in place of concurrency.")
    search, best = CapacitySearch(baseline, slo), dict(held)
    trials: dict[frozenset[tuple[str, str]], Trial] = {}

    def tried(changes: Changes) -> Trial:
        if (key := frozenset(texts(changes).items())) not in trials:
            trials[key] = search.trial(changes)
        return trials[key]

    def rank(trial: Trial) -> tuple[float, float]:
        return min(trial.attainment, slo.target), trial.capacity_per_s

    tried(held)  # first, so that it stands for the trials that come out the same
    # One setting at a time, twice over, since each moves the best value of the others.
    for _ in range(2):
        for choices in (_routings, _splits, _policies, _budgets, _sequences, _prefill_caps, _waits, _queues):
            options = [{**_usable(baseline, {**best, **each}), **held} for each in choices(baseline, best)]
            candidate = max(options, key=lambda changes: rank(tried(changes)), default=best)
            if _clearly_better(tried(candidate), tried(best), slo.target):
                best = candidate

    prediction = predict(baseline, best, slo)
    for shown in filter(None, [held, best]):
        beside = prediction if shown == best else predict(baseline, shown, slo)
        trials[frozenset(texts(shown).items())] = _as_predicted(tried(shown), beside, slo.target)
    current, chosen = tried(held), tried(best)
    meets = chosen.attainment >= slo.target
    needed = search.replicas_needed(best)
    settings = {name: value for name, value in texts(best).items() if name not in _NO_FLAGS}
    flags = (baseline.profile.flags_for({name: value}, None) for name, value in settings.items())
    text = _verdict(baseline, slo, current, chosen, needed)
    if best and meets and (met := prediction.rates.attainment) and met.low < slo.target:
        text += f" But as few as {share(met.low)} might meet it, so test it first."
    if not meets and search.holds({**best, **STEADY}):
        text += " But first diagnose the run: without its stalls or slow steps, these replicas would meet it."
    return Tuning(
        text=text,
        slo=str(slo),
        offered_per_s=baseline.offered_per_s,
        meets_slo=meets,
        current=current,
        best=chosen,
        flags=tuple(filter(None, flags)),
        replicas=baseline.replicas,
        replicas_needed=needed,
        current_curve=search.curve({}, current, chosen),
        best_curve=search.curve(best, current, chosen),
        trials=tuple(sorted(_distinct(trials.values()), key=rank, reverse=True)),
        prediction=prediction,
        warnings=(*far_capacity(baseline, chosen), *baseline.profile.caveats_for(best), *prediction.warnings),
    )


def _as_predicted(trial: Trial, prediction: Prediction, target: float) -> Trial:
    """With its prediction's figures, which rest on more replays, unless they would undo the verdict."""
    p99_ms = {key: each.p99 for key in trial.p99_ms if (each := getattr(prediction.predicted, key))}
    if (met := prediction.rates.attainment) and (met.predicted >= target) == (trial.attainment >= target):
        trial = replace(trial, attainment=met.predicted)
    return replace(trial, p99_ms=p99_ms)


def _distinct(trials: Iterable[Trial]) -> Iterable[Trial]:
    """Of those that came out the same, the one that changes least."""
    outcomes: dict[tuple[float, ...], Trial] = {}
    for trial in sorted(trials, key=lambda trial: len(trial.changes)):
        outcomes.setdefault((trial.attainment, trial.capacity_per_s, *trial.p99_ms.values()), trial)
    return outcomes.values()


def _clearly_better(trial: Trial, than: Trial, target: float) -> bool:
    if than.attainment < target and trial.attainment > than.attainment + _MORE_ATTAINMENT:
        return True
    no_worse = trial.attainment >= min(than.attainment, target)
    return no_worse and trial.capacity_per_s > than.capacity_per_s * (1 + DRIFT)


def _has(baseline: Baseline, setting: str) -> bool:
    """An engine that nothing names is taken to be like vLLM."""
    return profile_of(baseline.engine_name or "vllm").flag(setting) is not None


def _usable(baseline: Baseline, changes: dict[str, Any]) -> dict[str, Any]:
    """Without what a move to continuous batching has left with no effect, and as the engine allows."""
    static_only = ("max_wait_ms", "bucket_edges") if "policy" in changes else ()
    used = {name: value for name, value in changes.items() if name not in static_only}
    return baseline.profile.allowed(used, baseline.engine.settings)


def _powers(low: float, high: float, now: float) -> list[int]:
    return [2**power for power in range(22) if low <= 2**power <= high and 2**power != now]


def _routings(baseline: Baseline, _: Changes) -> list[Changes]:
    """Only where the replay can tell what moving requests would do."""
    movable = len(baseline.cases) > 1 and baseline.ran_together and not baseline.hits_may_not_move
    return even_routings(baseline) if movable else []


def _splits(baseline: Baseline, _: Changes) -> list[Changes]:
    """An ordinary fleet gains by pools only where long prompts delay the others."""
    worth = baseline.prefill_replicas or (
        baseline.requests.long.any() and not baseline.engine.settings.static
    )
    return other_splits(baseline) if worth and baseline.ran_together else []


def _policies(baseline: Baseline, best: Changes) -> Iterator[Changes]:
    if changed_engine(baseline.engine, best).settings.static and _has(baseline, "policy"):
        yield from (
            {"policy": "chunked", "max_num_batched_tokens": each} for each in _budget_values(baseline, 0)
        )


def _budget_values(baseline: Baseline, now: float) -> list[int]:
    prompts = baseline.requests.prompt
    # Below the usual prompt, or the number of running requests, a budget only starves the engine.
    return _powers(
        max(np.median(prompts) / 4, 2 * baseline.usual_batch_size, 16), max(2 * prompts.max(), 64), now
    )


def _budgets(baseline: Baseline, best: Changes) -> Iterator[Changes]:
    settings = changed_engine(baseline.engine, best).settings
    if not settings.static and _has(baseline, "max_num_batched_tokens"):
        stated = baseline.engine_name == "taillens" and "static" in baseline.engine.stated
        unchunked = np.isinf(baseline.engine.settings.max_num_batched_tokens)
        policy = {"policy": "chunked"} if stated and unchunked else {}
        for budget in _budget_values(baseline, settings.max_num_batched_tokens):
            yield {**policy, "max_num_batched_tokens": budget}


def _sequences(baseline: Baseline, best: Changes) -> Iterator[Changes]:
    settings, usual = changed_engine(baseline.engine, best).settings, max(baseline.usual_batch_size, 1)
    most = min(max(16 * usual, 64), settings.max_num_batched_tokens)
    for cap in _powers(usual / 2, most, settings.max_num_seqs) if _has(baseline, "max_num_seqs") else ():
        yield {"max_num_seqs": cap}


def _prefill_caps(baseline: Baseline, best: Changes) -> Iterator[Changes]:
    settings = changed_engine(baseline.engine, best).settings
    largest = min(settings.max_num_batched_tokens, baseline.requests.prompt.max())
    if np.isfinite(settings.max_num_batched_tokens) and _has(baseline, "long_prefill_token_threshold"):
        for cap in _powers(max(largest / 16, 16), largest / 2, settings.long_prefill_token_threshold):
            yield {"long_prefill_token_threshold": cap}


def _waits(baseline: Baseline, best: Changes) -> Iterator[Changes]:
    if changed_engine(baseline.engine, best).settings.static:
        usual_ms = np.median(baseline.observed.e2e)
        yield from (
            {"max_wait_ms": wait} for wait in {round(usual_ms * each) for each in (0, 0.03, 0.1, 0.3)}
        )
        yield from bucket_by_length(baseline)


def _queues(baseline: Baseline, _: Changes) -> Iterator[Changes]:
    """Only where requests already carry their class: `tune` changes the engine, not its clients."""
    if _has(baseline, "separate_queues") and baseline.requests.offline.any() and queue_by_length(baseline):
        yield {"separate_queues": True}


def _verdict(baseline: Baseline, slo: Slo, current: Trial, best: Trial, needed: int | None) -> str:
    def most(trial: Trial) -> str:
        users = f"{count(trial.max_concurrency, 'user')} and " if trial.max_concurrency else ""
        return users + per_second(trial.capacity_per_s)

    scale, clients = float(current.changes.get("rate_scale", 1)), baseline.clients
    rate = count(round(scale * clients), "user") if clients else per_second(scale * baseline.offered_per_s)
    if best.attainment < slo.target:
        enough = (
            f"{count(needed, 'replica')} would"
            if needed
            else "no number of replicas would, since too many requests miss it even on an idle engine"
        )
        return (
            f"No setting meets the SLO at {rate}: the best reaches {share(best.attainment)} of requests, "
            f"where the target is {share(slo.target)}; {enough}."
        )
    capacity = f"capacity is {most(best)}"
    if best.changes == current.changes:
        met = f"{share(best.attainment)} meet the SLO at {rate}"
        return f"Keep the settings: none is clearly better. {met}, and {capacity}."
    settings = ", ".join(
        f"{name}={value}" for name, value in best.changes.items() if name not in current.changes
    )
    return (
        f"Set {settings}: {share(best.attainment)} would meet the SLO at {rate} "
        f"(now {share(current.attainment)}), and {capacity} (now {most(current)})."
    )
