"""Puts the summary and the answers from the ledger together as the diagnosis."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise

from taillens_diagnosis.core.arrays import SECOND
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis, Evidence, Summary
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.findings import impact
from taillens_diagnosis.findings.culprits import culprit_groups
from taillens_diagnosis.findings.fleet import fleet, unlike_peers
from taillens_diagnosis.findings.headline import MATERIAL, Facts, finding
from taillens_diagnosis.findings.impact import Group
from taillens_diagnosis.findings.incidents import MOST_INCIDENTS, incidents
from taillens_diagnosis.findings.length_classes import length_classes
from taillens_diagnosis.findings.mixed_batches import MOST_BATCHES, mixed_batches
from taillens_diagnosis.findings.remedies import remedies
from taillens_diagnosis.findings.shard import ShardResult, most_affected, shard_results, with_cases
from taillens_diagnosis.findings.tails import of_the_run
from taillens_diagnosis.findings.tenants import tenants
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.measure.selection import Selection, no_such_attribute
from taillens_diagnosis.table.ledger import Ledger

_MOST_CHANGES = 5  # named in warnings; a rollout changes every replica
_WARN_ERROR = 0.1  # a larger fit error gets a warning


@dataclass(frozen=True)
class Analysis:
    """A diagnosis, with what a comparison, a chart or a prediction needs beyond it."""

    options: AnalysisOptions
    diagnosis: Diagnosis
    ledger: Ledger
    shards: tuple[ShardResult, ...]

    @property
    def selection(self) -> Selection:
        return self.ledger.selection

    def tail_causes(self, metric: Metric) -> dict[Cause, float]:
        """The mean ms in the tail of any metric, at the chosen percentile. Empty if it is unknown."""
        return _mean(shard.tail[metric] for shard in self.shards if metric in shard.tail)

    def total_causes(self) -> dict[Cause, float]:
        """The mean ms of E2E over all the selected requests."""
        return _mean(shard.total for shard in self.shards)


def analysis_of(ledger: Ledger, summary: Summary, options: AnalysisOptions) -> Analysis:
    selection, metric = ledger.selection, options.metric
    levels = {each: level for each in Metric if (level := impact.levels(ledger, each, options.percentile))}
    shards = shard_results(ledger, levels)
    tail = replace(summary.tail, causes_ms=_mean(shard.tail[metric] for shard in shards))
    typical = replace(summary.typical, causes_ms=_mean(shard.typical[metric] for shard in shards))
    listed, run_tails = incidents(ledger, shards), of_the_run(ledger, shards, levels, options)
    table = fleet(ledger, run_tails, listed, options.slo)
    weighed = run_tails if options.any_metric else run_tails[:1]
    found = finding(Facts(options, selection, replace(summary, tail=tail), shards, listed, table, weighed))
    led = Group.total(shard.tail[found.metric] for shard in shards if found.metric in shard.tail)
    others = sorted((cause for cause in FAULTS if led.share(cause) >= MATERIAL), key=led.share, reverse=True)
    causes = list(dict.fromkeys([found.cause, *others])) if options.predicts else []
    about = replace(options, metric=found.metric if found.fault else metric)
    if causes:
        shards = with_cases(ledger, shards, levels, options, most_affected(shards, causes[0], about.metric))
    batches = mixed_batches(ledger)
    group_by, by_tenant = tenants(ledger, shards, options)
    warnings = [*summary.warnings, *model_warnings(shards), *_changes(shards)]
    if len(batches) == MOST_BATCHES:
        warnings.append(f"Only the {MOST_BATCHES:,} worst mixed batches are listed.")
    if options.group_by and not group_by:
        warnings.append(no_such_attribute(selection.traffic, options.group_by))
    if len(listed) == MOST_INCIDENTS:
        warnings.append(f"Only the {MOST_INCIDENTS:,} worst incidents are listed.")
    if (unlike := unlike_peers(table)) and unlike != found.doubt:
        warnings.append(f"{unlike}.")
    diagnosis = Diagnosis(
        **vars(replace(summary, tail=tail, typical=typical, warnings=tuple(warnings))),
        finding=found,
        remedies=remedies(causes, shards, about, selection.traffic),
        mixed_batches=batches,
        culprits=culprit_groups(ledger),
        group_by=group_by,
        tenants=by_tenant,
        long_prompt_tokens=selection.scope.long_prompt_tokens,
        long_output_tokens=selection.scope.long_output_tokens,
        classes=length_classes(ledger),
        replicas=tuple(shard.model for shard in shards),
        incidents=listed,
        fleet=table,
    )
    return Analysis(options, diagnosis, ledger, tuple(shards))


def _mean(groups: Iterable[Group]) -> dict[Cause, float]:
    total = Group.total(groups)
    return {cause: total.mean_ms(cause) for cause in Cause} if total.count else {}


def model_warnings(shards: Sequence[ShardResult]) -> Iterator[str]:
    """One sentence for each reason, however many replicas share it."""
    replicas: dict[str, dict[str, None]] = {}
    worst = max(shard.model.fit_error or 0 for shard in shards)
    for shard in shards:
        if shard.undecided:
            warning = f"has time that is left unexplained. {shard.undecided}"
        elif (shard.model.fit_error or 0) > _WARN_ERROR:
            warning = (
                f"is replayed only roughly, with errors of up to {worst:.0%}. Trust only the large causes."
            )
        elif shard.unmodelled and shard.model.evidence is not Evidence.CLIENT_ONLY:
            warning = f"gets no causes beyond a request's own work. {shard.unmodelled}"
        else:
            continue
        replicas.setdefault(warning, {})[shard.model.replica] = None
    alone = len({shard.model.replica for shard in shards}) == 1
    for warning, (name, *rest) in replicas.items():
        who = "The engine" if alone else f"Replica {name}"
        yield f"{who}{f' (like {len(rest):,} more)' if rest else ''} {warning}"


def _changes(shards: Sequence[ShardResult]) -> Iterator[str]:
    alone = len({shard.model.replica for shard in shards}) == 1
    changed = [(before.model, after.model) for before, after in pairwise(shards) if after.model.changed]
    for before, after in changed[:_MOST_CHANGES]:
        if after.changed and before.replica == after.replica:
            was, now = (each.settings.get(after.changed.setting, "not reached") for each in (before, after))
            if was == now or None in (before.fit_error, after.fit_error):
                continue
            when = datetime.fromtimestamp(after.changed.time_ns / SECOND, UTC)
            who = "The engine" if alone else f"Replica {after.replica}"
            yield (
                f"{who} changed at about {when:%Y-%m-%d %H:%M:%S} UTC: "
                f"{after.changed.setting} was {was}, and then {now}. Each side has its own model."
            )
