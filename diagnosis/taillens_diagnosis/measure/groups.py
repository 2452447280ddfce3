"""The latencies and the attainment of groups of requests, such as a replica's, a tenant's or a class's."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from taillens_diagnosis.core.arrays import Ints
from taillens_diagnosis.core.results import Distribution
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.metrics import distribution, meets

_Key = TypeVar("_Key")


class Figures(NamedTuple):
    requests: int
    failed: int
    latencies: Mapping[Metric, Distribution | None]
    met: int
    judged: int

    @property
    def attainment(self) -> float | None:
        return self.met / self.judged if self.judged else None

    def p99_ms(self, metric: Metric) -> float | None:
        return found.p99 if (found := self.latencies[metric]) else None


def figures_of(traffic: Traffic, groups: Mapping[_Key, Ints], slo: Slo | None) -> dict[_Key, Figures]:
    """Each group is some rows of the traffic."""
    met, judged = meets(traffic, slo) if slo else np.zeros((2, len(traffic)), dtype=np.bool_)
    return {
        key: Figures(
            len(rows),
            len(rows) - int(np.count_nonzero(traffic.completed[rows])),
            {metric: distribution(traffic.metric_ms(metric, rows)) for metric in Metric},
            int(np.count_nonzero(met[rows])),
            int(np.count_nonzero(judged[rows])),
        )
        for key, rows in groups.items()
    }
