"""One side of a comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from taillens_data.tables import SAMPLES, Signal
from taillens_diagnosis.compare.clusters import blocks_of
from taillens_diagnosis.compare.pairs import Records
from taillens_diagnosis.compare.results import Figures
from taillens_diagnosis.core.arrays import SECOND, Floats, Ints, floats, known
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.findings.analysis import Analysis
from taillens_diagnosis.measure import metrics, samples
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.measure.summary import counts

SIGNALS = (Signal.GPU_MEMORY_USED, Signal.GPU_MEMORY_CAPACITY, Signal.KV_USAGE, Signal.WAITING)


@dataclass(frozen=True)
class Side:
    label: str
    options: AnalysisOptions
    selection: Selection
    analysis: Analysis | None  # None if no request completed, which a gate must still be able to judge
    conditions: Mapping[str, str] = field(default_factory=dict)
    samples: pa.Table = field(default_factory=SAMPLES.empty_table)

    @classmethod
    def of(cls, analysis: Analysis, label: str = "", readings: pa.Table | None = None) -> "Side":
        readings = SAMPLES.empty_table() if readings is None else readings
        return cls(
            label, analysis.options, analysis.selection, analysis, analysis.diagnosis.conditions, readings
        )

    @property
    def traffic(self) -> Traffic:
        return self.selection.traffic

    @cached_property
    def block(self) -> Ints:
        return blocks_of(self.traffic.arrival, self.traffic.e2e)

    @property
    def records(self) -> Records:
        return floats(self.traffic.table["arrival_ns"]), self.traffic.e2e

    @cached_property
    def readings(self) -> pa.Table:
        return samples.within(self.samples, self.selection.period, self.options.window.replica)

    @cached_property
    def arrival_rate(self) -> float | None:
        """Requests offered per second, failed ones included."""
        arrivals = known(self.traffic.arrival)
        span = float(np.ptp(arrivals)) if len(arrivals) else 0
        return (len(arrivals) - 1) / span * SECOND if span else None

    @cached_property
    def figures(self) -> Figures:
        traffic, period = self.traffic, self.selection.period
        found = self.analysis.diagnosis if self.analysis else None
        return Figures(
            self.label,
            period,
            found.requests if found else counts(traffic, None, self.readings, 0),
            found.throughput if found else metrics.throughput(traffic, period.duration_s),
            found.goodput if found else metrics.goodput(traffic, self.options.slo, period.duration_s),
            _mean(traffic.prompt_tokens),
            _mean(traffic.output_tokens[traffic.completed]),
            found.watermarks if found else samples.watermarks(self.readings),
        )


def _mean(tokens: Floats) -> float | None:
    tokens = known(tokens)
    return float(tokens.mean()) if len(tokens) else None
