"""A diagnosis of requests with what it was made from, and the warnings about its models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise

from taillens_diagnosis.core.arrays import SECOND
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Diagnosis, Evidence
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import POOR_FIT
from taillens_diagnosis.findings.impact import Group
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.table.ledger import Ledger
from taillens_diagnosis.whatif.baseline import Baseline

_MOST_CHANGES = 5  # named in warnings; a rollout changes every replica


@dataclass(frozen=True)
class Analysis:
    """A diagnosis, with what a comparison, a chart or a prediction needs beyond it."""

    options: AnalysisOptions
    diagnosis: Diagnosis
    ledger: Ledger
    shards: tuple[ShardResult, ...]
    scraped: Callable[[], Baseline] | None = None  # fits one to the scrapes beside a sample of the spans

    @property
    def selection(self) -> Selection:
        return self.ledger.selection

    def tail_causes(self, metric: Metric) -> dict[Cause, float]:
        """The mean ms in the tail of any metric, at the chosen percentile. Empty if it is unknown."""
        return mean_causes(shard.tail[metric] for shard in self.shards if metric in shard.tail)

    def total_causes(self) -> dict[Cause, float]:
        """The mean ms of E2E over all the selected requests."""
        return mean_causes(shard.total for shard in self.shards)


def mean_causes(groups: Iterable[Group]) -> dict[Cause, float]:
    total = Group.total(groups)
    return {cause: total.mean_ms(cause) for cause in Cause} if total.count else {}


def model_warnings(shards: Sequence[ShardResult]) -> Iterator[str]:
    """One sentence for each reason, however many replicas share it."""
    replicas: dict[str, dict[str, None]] = {}
    worst = max(shard.model.fit_error or 0 for shard in shards)
    for shard in shards:
        if shard.undecided:
            warning = f"has time that is left unexplained. {shard.undecided}"
        elif (shard.model.fit_error or 0) > POOR_FIT:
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


def change_warnings(shards: Sequence[ShardResult]) -> Iterator[str]:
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
