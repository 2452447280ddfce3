"""Predicts the run under a change, beside the run as it was."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from taillens_data.errors import InputError
from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.core.slo import Slo
from taillens_diagnosis.core.thresholds import DRIFT
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.whatif.baseline import REPLAYS, Baseline
from taillens_diagnosis.whatif.changes import texts
from taillens_diagnosis.whatif.engines import settings_of
from taillens_diagnosis.whatif.perturbations import perturbations
from taillens_diagnosis.whatif.results import ClassPrediction, Estimates, Prediction, Rate, Rates, Setting
from taillens_diagnosis.whatif.scenario import Scenario
from taillens_diagnosis.whatif.shift_resampling import shifted_replays, spread_between_shifts
from taillens_diagnosis.whatif.stats import KEYS, Runs, corrected, corrected_share, estimate, rate
from taillens_diagnosis.whatif.warnings import Caveat, caveats, prefill_spread

TOO_UNCERTAIN = "This prediction is too uncertain to act on. Try the change, or a smaller one."

_MOST_STEPS = 5_000_000  # in one replay; a prediction makes dozens, and would take minutes
_NEED_ROOM = {"kv_cache_tokens", "prompt_scale"}
_NOTABLE_SPREAD = 0.25  # between engines that fit alike; a smaller one hardly widens an interval
_MAX_INTERVAL_RATIO = 8  # of the ends of a P99's interval; a wider one is no use


@dataclass(frozen=True)
class _Group:
    """The same requests as they were and in each kind of replay."""

    observed: Runs
    as_is: Runs
    changed: Runs
    shifted: Runs  # changed, with the slow intervals at other moments

    def take(self, before: Mask, after: Mask) -> "_Group":
        unchanged = self.observed.take(before), self.as_is.take(before)
        return _Group(*unchanged, self.changed.take(after), self.shifted.take(after))

    def estimates(self, spread: float, unpinned: Mapping[str, tuple[float, float]]) -> Estimates:
        shifts = spread_between_shifts(self.shifted)
        found = {
            key: estimate(
                key,
                self.changed,
                self.as_is,
                self.observed,
                math.hypot(spread, shifts.get(key, 0)),
                unpinned.get(key, (0, 0)),
            )
            for key in KEYS
        }
        return Estimates(itl_ms=None, **found)


def predict(baseline: Baseline, changes: Changes, slo: Slo | None = None) -> Prediction:
    before, after = baseline.as_is, baseline.under(changes)
    if not after.stay.any():
        over = changes["isolate_prompts_over"]
        raise InputError(
            f"Every prompt is longer than {over:,} tokens, so none would stay; set replicas instead."
        )
    _require_an_end(after, changes)
    perturbed = perturbations(REPLAYS, baseline.usual.drift, prefill_spread(baseline, after))
    everyone = _Group(
        Runs(before.requests, [baseline.observed]),
        baseline.as_is_replayed,
        Runs(after.requests, [after.run(each) for each in perturbed]) if changes else baseline.as_is_replayed,
        shifted_replays(after),
    )
    observed, replayed = everyone.observed.metrics(), everyone.as_is.metrics()
    observed = replace(observed, **dict.fromkeys(baseline.unobserved))
    errors = {
        key: getattr(replayed, key).p99 / real.p99 - 1
        for key in KEYS
        if (real := getattr(observed, key)) and real.p99 > 0
    }
    found = list(caveats(baseline, changes, after, everyone.changed, perturbed, errors))
    spread = float(np.linalg.norm([0.0, *(each.spread for each in found)]))

    unpinned = _between_alternatives(baseline, changes) if changes else {}
    unknown = max((max(each) for key, each in unpinned.items() if key != "worst_gap_ms"), default=0)
    if unknown > _NOTABLE_SPREAD:
        found.append(
            Caveat(
                "The trace leaves some of the engine's costs open, and this change depends on them. "
                "The likely ranges allow for that."
            )
        )

    over = changes.get("isolate_prompts_over")
    stayed = before.requests.prompt <= (over or np.inf)
    long_before, long_after = (~stayed, ~after.stay) if over else (before.requests.long, after.requests.long)
    groups = {
        "short": everyone.take(~long_before, ~long_after),
        "long": everyone.take(long_before, long_after),
    }

    doubt = math.hypot(spread, DRIFT, unknown) if changes else 0.0

    def rates(group: _Group) -> Rates:
        return _rates(group, everyone, slo, baseline.fleet({}), baseline.fleet(changes), doubt)

    predicted = everyone.take(stayed, after.stay).estimates(spread, unpinned)
    if any(
        each and each.p99_high > _MAX_INTERVAL_RATIO * each.p99_low
        for each in (predicted.ttft_ms, predicted.e2e_ms)
    ):
        found.insert(0, Caveat(TOO_UNCERTAIN))
    return Prediction(
        changes=texts(changes),
        current=settings_of(baseline.engine) + _routing(baseline, changes),
        observed=observed,
        replayed=replayed,
        replay_error=errors,
        predicted=predicted,
        rates=rates(everyone),
        slo=None if slo is None else str(slo),
        classes=tuple(
            ClassPrediction(
                name,
                replace(each.observed.metrics(), **dict.fromkeys(KEYS * bool(baseline.synthetic))),
                each.as_is.metrics(),
                each.estimates(spread, unpinned),
                rates(each),
            )
            for name, each in groups.items()
            if len(each.changed.requests)
        ),
        warnings=tuple(each.text for each in found),
        estimated=bool(baseline.synthetic),
    )


def _routing(baseline: Baseline, changes: Changes) -> tuple[Setting, ...]:
    sizes = {"prefill_replicas": baseline.prefill_replicas, "replicas": baseline.replicas}
    pools = tuple(
        Setting(name, str(size), "inferred") for name, size in sizes.items() if baseline.prefill_replicas
    )
    if len(baseline.cases) > 1:
        return (*pools, Setting("routing", baseline.routing, "inferred"))
    return pools + (Setting("routing", baseline.routing, "assumed"),) * ("replicas" in changes)


def _require_an_end(after: Scenario, changes: Changes) -> None:
    steps = 0.0
    for case in after.cases:
        requests, settings = case.requests, case.engine.settings
        longest = (requests.prompt + requests.output).max(initial=0)
        if longest > settings.kv_cache_tokens and changes.keys() & _NEED_ROOM:
            raise InputError(
                f"A request of {longest:,.0f} tokens would never fit in a KV cache of "
                f"{settings.kv_cache_tokens:,.0f}; raise kv_cache_tokens, or set max_prompt_tokens."
            )
        budget = settings.max_num_batched_tokens
        steps += requests.computed.sum() / min(budget, settings.long_prefill_token_threshold)
        steps += requests.decode_steps.sum() / budget
    if steps > _MOST_STEPS and changes:
        raise InputError(
            f"Steps this small would need {steps:,.0f} of them, and a replay takes at most {_MOST_STEPS:,}; "
            "raise the tokens of a step, or lower rate_scale or prompt_scale."
        )


def _between_alternatives(baseline: Baseline, changes: Changes) -> dict[str, tuple[float, float]]:
    """For each metric, how far below and above the other engines that fit put its P99, as logarithms."""

    def p99s(each: Baseline, made: Changes) -> Floats:
        runs = each.quick_runs(made)
        return np.array([runs.percentile(key, 99) for key in KEYS])

    real = np.array([Runs(baseline.requests, [baseline.observed]).percentile(key, 99) for key in KEYS])
    logs = np.log(
        [
            np.maximum(corrected(p99s(each, changes), p99s(each, {}), real), 1e-9)
            for each in baseline.alternatives
        ]
    )
    low, high = (
        np.nan_to_num(np.maximum(side - DRIFT, 0))
        for side in (logs[0] - logs.min(axis=0), logs.max(axis=0) - logs[0])
    )
    return {key: (float(low[k]), float(high[k])) for k, key in enumerate(KEYS)}


def _rates(
    group: _Group, everyone: _Group, slo: Slo | None, fleet_before: float, fleet_after: float, doubt: float
) -> Rates:
    """`doubt` is the relative uncertainty of the latencies, beyond that between the replays."""

    def per_second(before: float, after: float) -> tuple[Floats, Rate]:
        observed = before * fleet_before / everyone.observed.seconds()[0]
        replayed = np.median(before * fleet_before / everyone.as_is.seconds())
        runs = after * fleet_after / everyone.changed.seconds()
        return runs, rate(
            runs, float(corrected(*map(np.array, (np.median(runs), replayed, observed)))), observed.item()
        )

    runs, requests = per_second(len(group.observed.requests), len(group.changed.requests))
    _, tokens = per_second(group.observed.requests.output.sum(), group.changed.requests.output.sum())
    if slo is None:
        return Rates(requests, tokens, None, None)
    real, shares = float(group.observed.attainment(slo)[0]), group.changed.attainment(slo)
    met = corrected_share(float(np.median(shares)), float(np.median(group.as_is.attainment(slo))), real)
    shares = np.r_[shares, *(group.changed.attainment(slo, math.exp(side)) for side in (-doubt, doubt))]
    goodput = rate(np.resize(runs, len(shares)) * shares, requests.predicted * met, requests.observed * real)
    return Rates(requests, tokens, goodput, rate(shares, met, real, most=1.0))
