"""Searches an engine's settings for the most goodput inside an SLO."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from taillens_diagnosis.ledger.flags import flag_for
from taillens_diagnosis.slo import Slo
from taillens_diagnosis.whatif.bench import Bench
from taillens_diagnosis.whatif.capacity import Judge, far_capacity
from taillens_diagnosis.whatif.changes import Changes, texts
from taillens_diagnosis.whatif.engines import changed_engine
from taillens_diagnosis.whatif.predict import predict
from taillens_diagnosis.whatif.proposals import bucket, queue
from taillens_diagnosis.whatif.results import Trial, Tuning
from taillens_diagnosis.words import count

# A restart is worth only a gain beyond the replay's noise.
_MORE_ATTAINMENT, _MORE_CAPACITY = 0.01, 1.05


def tune(bench: Bench, slo: Slo) -> Tuning:
    judge, best = Judge(bench, slo), dict[str, Any]()
    trials = {"": judge.trial(best)}

    def tried(changes: Changes) -> Trial:
        key = ",".join(f"{name}={value}" for name, value in sorted(texts(changes).items()))
        if key not in trials:
            trials[key] = judge.trial(changes)
        return trials[key]

    def rank(trial: Trial) -> tuple[float, float]:
        return min(trial.attainment, slo.target), trial.capacity_per_s

    # One setting at a time, twice over, since each moves the best value of the others.
    for _ in range(2):
        for choices in (_policies, _budgets, _sequences, _prefill_caps, _waits, _queues):
            options = [_tidy(bench, {**best, **choice}) for choice in choices(bench, best)]
            rival = max(options, key=lambda changes: rank(tried(changes)), default=best)
            if _clearly_better(tried(rival), tried(best), slo.target):
                best = rival

    current, chosen = trials[""], tried(best)
    meets = chosen.attainment >= slo.target
    needed = judge.replicas_needed(best)
    named = {"queue_prompts_over": "separate_queues"}
    flags = (
        flag_for(named.get(name, name), bench.engine_name, None, value) for name, value in texts(best).items()
    )
    prediction = predict(bench, best, slo)
    return Tuning(
        text=_verdict(bench, slo, current, chosen, needed),
        slo=str(slo),
        offered_per_s=bench.offered_per_s,
        meets_slo=meets,
        current=current,
        best=chosen,
        flags=tuple(filter(None, flags)),
        replicas=bench.replicas,
        replicas_needed=needed,
        current_curve=judge.curve({}, current, chosen),
        best_curve=judge.curve(best, current, chosen),
        trials=tuple(sorted(_distinct(trials.values()), key=rank, reverse=True)),
        prediction=prediction,
        warnings=(*far_capacity(bench, chosen), *prediction.warnings),
    )


def _distinct(trials: Iterable[Trial]) -> Iterable[Trial]:
    """Of those that came out the same, the one that changes least."""
    outcomes: dict[tuple[float, ...], Trial] = {}
    for trial in sorted(trials, key=lambda trial: len(trial.changes)):
        outcomes.setdefault((trial.attainment, trial.capacity_per_s, *trial.p99_ms.values()), trial)
    return outcomes.values()


def _clearly_better(trial: Trial, than: Trial, target: float) -> bool:
    if than.attainment < target:
        return trial.attainment > than.attainment + _MORE_ATTAINMENT
    return trial.attainment >= target and trial.capacity_per_s > than.capacity_per_s * _MORE_CAPACITY


def _has(bench: Bench, setting: str) -> bool:
    """An engine that nothing names is taken to be like vLLM."""
    return flag_for(setting, bench.engine_name or "vllm") is not None


def _tidy(bench: Bench, changes: dict[str, Any]) -> dict[str, Any]:
    """Without what a move to continuous batching has left with no effect."""
    static_only = ("max_wait_ms", "bucket_edges") if "policy" in changes else ()
    return {name: value for name, value in changes.items() if name not in static_only}


def _powers(low: float, high: float, now: float) -> list[int]:
    return [2**power for power in range(22) if low <= 2**power <= high and 2**power != now]


def _policies(bench: Bench, best: Changes) -> Iterator[Changes]:
    if changed_engine(bench.engine, best).settings.static and _has(bench, "policy"):
        yield from (
            {"policy": "chunked", "max_num_batched_tokens": each} for each in _budget_values(bench, 0)
        )


def _budget_values(bench: Bench, now: float) -> list[int]:
    prompts = bench.as_is.requests.prompt
    # Below the usual prompt, or the number of running requests, a budget only starves the engine.
    return _powers(
        max(np.median(prompts) / 4, 2 * bench.engine.usual_batch[0], 16), max(2 * prompts.max(), 64), now
    )


def _budgets(bench: Bench, best: Changes) -> Iterator[Changes]:
    settings = changed_engine(bench.engine, best).settings
    if not settings.static and _has(bench, "max_num_batched_tokens"):
        policy = (
            {"policy": "chunked"}
            if bench.engine_name == "taillens" and "static" in bench.engine.stated
            else {}
        )
        policy = policy if np.isinf(bench.engine.settings.max_num_batched_tokens) else {}
        for budget in _budget_values(bench, settings.max_num_batched_tokens):
            yield {**policy, "max_num_batched_tokens": budget}


def _sequences(bench: Bench, best: Changes) -> Iterator[Changes]:
    settings, usual = changed_engine(bench.engine, best).settings, max(bench.engine.usual_batch[0], 1)
    most = min(max(16 * usual, 64), settings.max_num_batched_tokens)
    for cap in _powers(usual / 2, most, settings.max_num_seqs):
        yield {"max_num_seqs": cap}


def _prefill_caps(bench: Bench, best: Changes) -> Iterator[Changes]:
    settings = changed_engine(bench.engine, best).settings
    largest = min(settings.max_num_batched_tokens, bench.as_is.requests.prompt.max())
    if np.isfinite(settings.max_num_batched_tokens) and _has(bench, "long_prefill_token_threshold"):
        for cap in _powers(max(largest / 16, 16), largest / 2, settings.long_prefill_token_threshold):
            yield {"long_prefill_token_threshold": cap}


def _waits(bench: Bench, best: Changes) -> Iterator[Changes]:
    if changed_engine(bench.engine, best).settings.static:
        usual_ms = np.median(bench.as_is.requests.e2e)
        yield from (
            {"max_wait_ms": wait} for wait in {round(usual_ms * each) for each in (0, 0.03, 0.1, 0.3)}
        )
        yield from bucket(bench)


def _queues(bench: Bench, _: Changes) -> Iterator[Changes]:
    """Only where requests already carry their class: `tune` changes the engine, not its clients."""
    if _has(bench, "separate_queues") and bench.as_is.requests.offline.any() and queue(bench):
        yield {"separate_queues": True}


def _verdict(bench: Bench, slo: Slo, current: Trial, best: Trial, needed: int | None) -> str:
    rate = f"{bench.offered_per_s:.3g} requests/s"
    if best.attainment < slo.target:
        enough = (
            f"{count(needed, 'replica')} would"
            if needed
            else "no number of replicas would, since too many requests miss it even on an idle engine"
        )
        return (
            f"No setting meets the SLO at {rate}: the best reaches {best.attainment:.0%} of requests, "
            f"where the target is {slo.target:.0%}; {enough}."
        )
    capacity = f"capacity is {best.capacity_per_s:.3g} requests/s"
    if not best.changes:
        met = f"{best.attainment:.0%} meet the SLO at {rate}"
        return f"Keep the settings: none is clearly better. {met}, and {capacity}."
    settings = ", ".join(f"{name}={value}" for name, value in best.changes.items())
    return (
        f"Set {settings}: {best.attainment:.0%} would meet the SLO at {rate} (now {current.attainment:.0%}), "
        f"and {capacity} (now {current.capacity_per_s:.3g})."
    )
