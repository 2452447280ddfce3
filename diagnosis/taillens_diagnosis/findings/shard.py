"""Each fit with the sums over its selected requests, and the requests that predictions replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from taillens_data.errors import NoDataError
from taillens_diagnosis.core.arrays import mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Disruption, ReplicaModel
from taillens_diagnosis.core.slo import CLASS_ATTRIBUTE, Metric
from taillens_diagnosis.findings.impact import Group, Impact, Levels, by_cause, impacts
from taillens_diagnosis.measure.shards import MOST_REQUESTS
from taillens_diagnosis.measure.short_lived import TOO_FEW
from taillens_diagnosis.table import replays
from taillens_diagnosis.table.ledger import Ledger, exact
from taillens_diagnosis.table.partition import Fit
from taillens_diagnosis.whatif.baseline import Baseline
from taillens_diagnosis.whatif.replay_case import MOST_REPLAYED, for_tail, within_limit

_INTERVALS = ("stalls", "slow_steps", "frontend_pauses")  # the fields of a model that list some
_SPAN = "count(*), min(arrival_ns), max(arrival_ns), max(arrival_ns + coalesce(e2e_ns, 0))"


@dataclass(frozen=True)
class ShardResult(Fit):
    impacts: Mapping[Metric, Impact]
    total: Group  # of E2E

    @property
    def tail(self) -> dict[Metric, Group]:
        return {metric: each.tail for metric, each in self.impacts.items()}

    @property
    def typical(self) -> dict[Metric, Group]:
        return {metric: each.typical for metric, each in self.impacts.items()}


def shard_results(ledger: Ledger, levels: Mapping[Metric, Levels]) -> list[ShardResult]:
    """Of the fits that have a selected request, by replica and then by time."""
    found = {metric: impacts(ledger, metric, each) for metric, each in levels.items()}
    causes, fits, shards = ledger.causes(Metric.E2E), {fit.key: fit for fit in ledger.fits}, []
    # A prefill replica has no rows of its own, and so no share of any tail.
    prefilled = (
        f"""UNION ALL SELECT prefill_fit, 0, {[0] * len(causes)}, {_SPAN} FROM requests
        WHERE prefill_fit IS NOT NULL GROUP BY prefill_fit"""
        if any(fit.pool for fit in ledger.fits)
        else ""
    )
    for key, measured, sums, *figures in ledger.sql(f"""
        SELECT fit, count(e2e_ms), [{", ".join(f"sum(e2e_{cause})" for cause in causes)}]::DOUBLE[],
            {_SPAN}
        FROM requests GROUP BY fit {prefilled}"""):
        fit = replace(fits[key], model=_of_selected(fits[key].model, *figures))
        own = {metric: each[key] for metric, each in found.items()}
        shards.append(ShardResult(**vars(fit), impacts=own, total=Group(measured, by_cause(causes, sums))))
    shards.sort(key=lambda shard: (shard.model.replica, shard.key))
    return shards[:1] + [_after(before.model, shard) for before, shard in pairwise(shards)]


def _of_selected(
    model: ReplicaModel, requests: int, first_ns: int | None, last_ns: int | None, end_ns: int | None
) -> ReplicaModel:
    def felt(every: Sequence[Disruption]) -> tuple[Disruption, ...]:
        return tuple(
            each for each in every if each.end_ns > (first_ns or 0) and each.start_ns < (end_ns or 0)
        )

    model = replace(model, requests=requests, start_ns=first_ns, end_ns=last_ns)
    return replace(model, **{name: felt(getattr(model, name)) for name in _INTERVALS})  # type: ignore[arg-type]


def _after(before: ReplicaModel, shard: ShardResult) -> ShardResult:
    """Two neighbouring fits both see what happened at their border. The first keeps it."""
    model = shard.model
    for name in _INTERVALS if before.replica == model.replica else ():
        if seen_ns := max((each.end_ns for each in getattr(before, name)), default=None):
            rest = (
                each
                for each in getattr(model, name)
                if (each.end_ns if each.slower else each.start_ns) > seen_ns
            )
            cut = tuple(replace(each, start_ns=max(each.start_ns, seen_ns)) for each in rest)
            model = replace(model, **{name: cut})  # type: ignore[arg-type]
    return replace(shard, model=model)


def most_affected(shards: Sequence[ShardResult], cause: Cause, metric: Metric) -> ShardResult:
    """The one whose tail lost most to the cause; failing that, whose requests did."""

    def lost(shard: ShardResult) -> tuple[float, float]:
        tail = shard.tail.get(metric)
        return tail.causes_ms[cause] if tail else 0.0, shard.total.causes_ms[cause]

    return max(shards, key=lost)


def with_cases(
    ledger: Ledger,
    shards: Sequence[ShardResult],
    levels: Mapping[Metric, Levels],
    options: AnalysisOptions,
    main: ShardResult,
) -> list[ShardResult]:
    """Reads the requests of `main`, of those that ran beside it, and of the fits with most of the tail."""
    metrics = [metric for metric in levels if options.any_metric or metric == options.metric]
    ranked = [shard for shard in shards if shard.case]
    ranked.sort(key=lambda shard: -sum(shard.tail[metric].count for metric in metrics))
    ranked.sort(key=lambda shard: (shard is not main, not _beside(shard, main)))
    sizes = {fit.key: fit.model.requests for fit in ledger.fits}  # the unselected ones are replayed too
    before = np.cumsum([0, *(sizes[shard.key] for shard in ranked)])
    cases = {
        shard.key: shard.case
        for shard, read in zip(ranked, before, strict=False)
        if shard.case and read < (MOST_REPLAYED if _beside(shard, main) else MOST_REQUESTS)
    }
    in_tail = " OR ".join(f"{metric}_ms >= {exact(levels[metric].run.observed_ms)}" for metric in metrics)
    slo_class = ledger.attribute(options.slo.by if options.slo else CLASS_ATTRIBUTE)
    selected = dict(
        ledger.by_fit(
            f"SELECT fit, row, {in_tail} AS in_tail, {slo_class} AS slo_class FROM requests WHERE $fits",
            cases,
        )
    )
    scope = ledger.selection.scope
    for key, table in ledger.by_fit("FROM replays WHERE $fits", cases):
        case = replays.with_requests(cases[key], table)
        own, requests = selected[key].take(pc.index_in(table["row"], selected[key]["row"])), case.requests
        long = requests.prompt > (scope.long_prompt_tokens or np.inf)
        long |= requests.output > (scope.long_output_tokens or np.inf)
        requests = replace(requests, long=long, slo_class=own["slo_class"].to_numpy())
        cases[key] = for_tail(
            replace(case, requests=requests), mask(own["row"].is_valid()), mask(own["in_tail"])
        )
    return [replace(shard, case=cases.get(shard.key)) for shard in shards]


def baseline_of(shards: Sequence[ShardResult], main: ShardResult | None = None) -> Baseline:
    """All of a small run. Of a large one, the time that holds most of its tail, or else `main`'s time."""
    modelled = [(shard.case, shard) for shard in shards if shard.case and shard.case.requests.timed.any()]
    if not modelled:
        reason = next((shard.unmodelled for shard in shards if shard.unmodelled), "")
        raise NoDataError(f"There is no model of the engine to predict with. {reason}".strip())
    modelled.sort(key=lambda each: (each[1] is not main, -each[0].in_tail))
    first = modelled[0][1]
    modelled.sort(key=lambda each: not _beside(each[1], first))  # rerouting needs them all at one time
    # Short-lived pods came and went, so they are no measure of the fleet's size.
    names = tuple(
        sorted(
            {
                shard.model.replica
                for shard in shards
                if shard.unmodelled != TOO_FEW and shard.pool != "prefill"
            }
        )
    )
    return Baseline(
        within_limit([case for case, _ in modelled], len(names)),
        len(names),
        sum(shard.total.count for shard in shards),
        first.engine,
        names,
    )


def _beside(shard: ShardResult, other: ShardResult) -> bool:
    """Whether it is that one, or ran on another replica in the middle of its time."""
    middle_ns = ((other.model.start_ns or 0) + (other.model.end_ns or 0)) // 2
    return shard is other or (shard.model.start_ns or 0) <= middle_ns <= (shard.model.end_ns or 0)
