"""What to change for each cause, with its cost and its predicted gain."""

from collections.abc import Collection, Mapping, Sequence

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Gain, Remedy
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.shard import ShardResult, baseline_of, most_affected
from taillens_diagnosis.ledger.causes import EXPLANATIONS
from taillens_diagnosis.ledger.explanation import COSTS_NOTHING, Advice
from taillens_diagnosis.simulator.profiles import profile_of
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.changes import texts
from taillens_diagnosis.whatif.gains import Gains, Served

_AFFECTED = 0.01  # of some requests' time: where a cause took less, its remedy has nothing to act on
_UNPREDICTED = 0.95  # a remedy without a prediction ranks as one that leaves this share of the latency
_LEAST_GAIN = 0.03  # a smaller relative gain is within the replay's noise
_LEAST_ATTAINMENT = 0.01  # and so is a smaller rise in attainment


def remedies(
    causes: Sequence[Cause], shards: Sequence[ShardResult], options: AnalysisOptions, traffic: Traffic
) -> tuple[Remedy, ...]:
    """For the tail of `options.metric` in the selected `traffic`. Values suit the first cause's replica."""
    if not causes:
        return ()
    main = most_affected(shards, causes[0], options.metric)
    fleet = len({shard.model.replica for shard in shards}) > 1
    disaggregated = traffic.table["transfer_ns"].null_count < len(traffic)
    conditions = {"engine": main.engine or "", "engine_version": main.engine_version or ""}
    conditions |= {"disaggregated": "yes"} if disaggregated else {}
    if causes[0] is Cause.IMBALANCE and not fleet:  # a view of the hot replica has no peers to replay
        return unpredicted(causes[0], conditions, fleet=True)
    if not (main.case and main.case.requests.timed.any()):
        return unpredicted(causes[0], conditions, fleet)
    baseline = baseline_of(shards, main)
    gains = Gains(baseline, options, traffic, lambda cause: _affected(shards, cause))
    return predicted(causes, baseline, gains, {**main.model.settings, **conditions}, fleet)


def predicted(
    causes: Sequence[Cause], baseline: Baseline, gains: Gains, conditions: Mapping[str, str], fleet: bool
) -> tuple[Remedy, ...]:
    profile = baseline.profile.disaggregated() if "disaggregated" in conditions else baseline.profile
    static, version = baseline.engine.settings.static, conditions.get("engine_version") or None
    met = {*conditions, "modelled", *["prefill_pool"] * bool(baseline.prefill_replicas)}
    found: dict[object, tuple[Advice, Remedy]] = {}
    for cause, advice in [(each, own) for each in causes for own in _advice(each, static, fleet, met)]:
        proposed = advice.propose(baseline)
        values = [own for each in proposed if (own := profile.allowed(each, baseline.engine.settings))]
        if not values and (proposed or advice.needs_values):
            continue
        gain = gains.best(values, cause) if advice.predictable else None
        if gain and not _helps(gain):
            if advice.cost != COSTS_NOTHING:
                continue
            gain = None  # a fault that struck too few requests to move the percentile is still worth a look
        chosen = gain.changes if gain else texts(values[0]) if values and not advice.predictable else {}
        flag = advice.setting and profile.flags_for(chosen, version, advice.setting)
        same = tuple(chosen.items()) or advice.action  # two causes may share a remedy
        cost = " ".join([advice.cost, *profile.caveats_for(chosen)])
        found.setdefault(same, (advice, Remedy(cause, advice.action, flag or None, cost, gain)))
    return _ranked(list(found.values()))


def unpredicted(cause: Cause, conditions: Mapping[str, str], fleet: bool) -> tuple[Remedy, ...]:
    """Without a model of the engine there is no value to suggest, so a flag has N in its place."""
    profile, version = profile_of(conditions.get("engine")), conditions.get("engine_version")
    if "disaggregated" in conditions:
        profile = profile.disaggregated()
    found = []
    for each in _advice(cause, False, fleet, conditions):
        # Gauges show a cap on running requests, and never a small token budget.
        if cause is Cause.SLOT_LIMIT and each.setting == "max_num_batched_tokens":
            continue
        flag = each.setting and profile.flag(each.setting, "N", version)
        cost = " ".join([each.cost, *profile.caveats_for([each.setting or ""])])
        found.append((each, Remedy(cause, each.action, flag, cost)))
    return _ranked(found)


def _advice(cause: Cause, static: bool, fleet: bool, conditions: Collection[str]) -> list[Advice]:
    """That applies to this kind of batching, to this many replicas, and under these conditions."""
    every = (each for each in EXPLANATIONS[cause].remedies if each.only_if in (None, *conditions))
    return [each for each in every if each.static in (None, static) and (fleet or not each.reroutes)]


def _affected(shards: Sequence[ShardResult], cause: Cause) -> list[Served]:
    models = (shard.model for shard in shards if shard.total.share(cause) >= _AFFECTED)
    return [(model.replica, model.start_ns, model.end_ns) for model in models]


def _helps(gain: Gain) -> bool:
    """Not if it lowers the percentile but fewer requests would meet the SLO.

    Where long requests fill the tail themselves, the gain shows among the short ones.
    """
    more = (gain.attainment_after or 0) - (gain.attainment_before or 0)
    for_short = any((each.requests, each.metric) == ("short", f"{gain.metric}_ms") for each in gain.better)
    least = _LEAST_GAIN * (more < _LEAST_ATTAINMENT and not for_short)
    return gain.after_ms < (1 - least) * gain.before_ms and more > -_LEAST_ATTAINMENT


def _ranked(found: Sequence[tuple[Advice, Remedy]]) -> tuple[Remedy, ...]:
    """The largest gain first, but draining and rebalancing come before buying GPUs."""

    def left(remedy: Remedy) -> float:
        return remedy.gain.after_ms / remedy.gain.before_ms if remedy.gain else _UNPREDICTED

    rerouted = max((left(remedy) for advice, remedy in found if advice.reroutes), default=0.0)
    ranked = sorted(
        found, key=lambda each: (max(left(each[1]), rerouted * each[0].buys_gpus), each[0].buys_gpus)
    )
    return tuple(remedy for _, remedy in ranked)
