"""The groups of slow requests that a finding can be about, and how much faults cost each of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Summary
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import MIN_EFFECT
from taillens_diagnosis.findings.culprits import culprits_of
from taillens_diagnosis.findings.impact import FAULT_SHARE, Group, Impact, Levels, Percentiles
from taillens_diagnosis.findings.incidents import is_hiccup
from taillens_diagnosis.findings.shard import ShardResult
from taillens_diagnosis.ledger.blame import Culprits
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.table.ledger import Ledger, among, exact
from taillens_diagnosis.table.partition import Fit

_RIVAL = 0.75  # of the unexplained time: a smaller fault may be only a part of what that is
_MIN_OWN_PERCENTILE = 50  # a replica with too few requests for this is not judged by itself


@dataclass(frozen=True, eq=False)
class Tail:
    """The slowest requests by one metric, of the run or of one replica, or those that missed its bound."""

    metric: Metric
    percentile: float | None  # None for those that missed
    shards: Sequence[ShardResult]
    groups: Sequence[Group]  # on each of the shards
    ledger: Ledger
    levels: Levels
    replica: str | None = None

    @cached_property
    def group(self) -> Group:
        return Group.total(self.groups)

    @cached_property
    def impacts(self) -> list[Impact]:
        return [shard.impacts[self.metric] for shard in self.shards]

    @property
    def fault(self) -> Cause:
        return max(FAULTS, key=self.group.share)

    @property
    def names_a_fault(self) -> bool:
        """Whether faults took enough of its time, and the largest stands out from what is unexplained."""
        # A hiccup can fill a short run's tail. It counts only against an SLO that it breaks.
        hiccups = self.fault is Cause.STALL and all(is_hiccup(each.model.stalls) for each in self.shards)
        if hiccups and self.percentile is not None:
            return False
        share = self.group.share
        return share(*FAULTS) >= FAULT_SHARE and share(self.fault) > _RIVAL * share(Cause.UNEXPLAINED)

    def most(self, cause: Cause | None = None) -> ShardResult:
        """The shard that holds most of it, or of its time lost to a cause."""
        return self.shards[
            int(np.argmax([each.causes_ms[cause] if cause else each.count for each in self.groups]))
        ]

    @property
    def holder(self) -> Fit:
        """Where its fault struck most, which may be a replica that prefilled its requests."""
        worst = self.most(self.fault)
        return next((fit for fit in self.ledger.fits if fit.key == worst.upstream.get(self.fault)), worst)

    @property
    def culprits(self) -> Culprits:
        """Of its requests, and of any others that missed the bound."""
        ms, fits = f"{self.metric}_ms", among([self.holder.key, *(shard.key for shard in self.shards)])
        victims = f"({ms} >= {exact(self.figures.observed_ms)} OR {ms} > {self.metric}_limit_ms)"
        return culprits_of(self.ledger, f"{fits} AND {victims}")

    @property
    def figures(self) -> Percentiles:
        return self.levels.run if self.replica is None else self.levels.replicas[self.replica]

    @cached_property
    def by_faults(self) -> float:
        """How many times as high faults made its percentile; or the number that missed."""
        if self.percentile is None:
            return self.group.count / max(sum(each.missed_without_faults for each in self.impacts), 1)
        # Unexplained time can hold a percentile up by itself, and so hide what the faults add.
        _, observed, without_faults, explained, ordinary = self.figures
        return max(self._ratio(observed, without_faults), self._ratio(explained, ordinary))

    @cached_property
    def by_unexplained(self) -> float:
        """Likewise for the unexplained time, once the faults are gone."""
        if self.percentile is None:
            return 1.0
        return self._ratio(self.figures.without_faults_ms, self.figures.ordinary_ms)

    def _ratio(self, more_ms: float, less_ms: float) -> float:
        noise_ms = float(np.median([each.noise_ms for each in self.impacts]))
        return more_ms / max(less_ms, more_ms / 1000) if more_ms - less_ms > noise_ms else 1.0


@dataclass(frozen=True)
class Spans:
    """A window's requests, summed by fit and by tail."""

    options: AnalysisOptions
    summary: Summary
    ledger: Ledger
    levels: Mapping[Metric, Levels]  # of every metric that is known
    shards: Sequence[ShardResult]  # in the order of their replicas

    @cached_property
    def replicas(self) -> int:
        return len({shard.model.replica for shard in self.shards})

    @cached_property
    def run_tails(self) -> list[Tail]:
        """The one that is shown comes first."""
        shards, percentile = self.shards, self.options.percentile
        return [
            Tail(metric, percentile, shards, [each.tail[metric] for each in shards], self.ledger, levels)
            for metric, levels in sorted(self.levels.items(), key=lambda each: each[0] != self.options.metric)
        ]

    @property
    def weighed(self) -> list[Tail]:
        """Those of the run's tails that the finding may be about."""
        return self.run_tails if self.options.any_metric else self.run_tails[:1]

    @cached_property
    def missed(self) -> list[Tail]:
        """For each bound of an SLO that is not met, the requests over it. The most come first."""
        goodput = self.summary.goodput
        if goodput is None or goodput.attainment >= goodput.target:
            return []
        over = (replace(run, percentile=None, groups=[e.missed for e in run.impacts]) for run in self.weighed)
        return sorted((each for each in over if each.group.count), key=lambda each: -each.group.count)

    @cached_property
    def tails(self) -> list[Tail]:
        return [
            *self.weighed,
            *(each for run in self.weighed for each in _of_slow_replicas(run)),
            *self.missed,
        ]


def noticed(shard: ShardResult) -> list[Cause]:
    """The faults that delayed any of its requests noticeably."""
    return [cause for cause in FAULTS if any(each.noticed_ms[cause] for each in shard.impacts.values())]


def of_replicas(run: Tail) -> Iterator[Tail]:
    """Of each one that has enough requests. The shards are in the replicas' order."""
    for name, members in groupby(run.shards, lambda shard: shard.model.replica):
        if (own := run.levels.replicas.get(name)) and own.percentile >= _MIN_OWN_PERCENTILE:
            shards = list(members)
            groups = [each.impacts[run.metric].own_tail for each in shards]
            yield replace(run, percentile=own.percentile, shards=shards, groups=groups, replica=name)


def _of_slow_replicas(run: Tail) -> Iterator[Tail]:
    """Of those that are clearly slower than the usual replica."""
    tails = list(of_replicas(run))
    usual_ms = np.quantile([each.figures.observed_ms for each in tails] or [0], 0.5, method="lower")
    return (each for each in tails if each.figures.observed_ms >= MIN_EFFECT * usual_ms)
