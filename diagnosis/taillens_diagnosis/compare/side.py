"""One side of a comparison. It may know its requests, its histograms, or only a load tester's summary."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.summaries import LoadSummary
from taillens_data.tables import SAMPLES, Boundary, Signal
from taillens_diagnosis.compare.clusters import Shares, blocks_of
from taillens_diagnosis.compare.pairs import Records
from taillens_diagnosis.compare.results import Figures
from taillens_diagnosis.core.arrays import SECOND, Floats, Ints, Mask, floats, known
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.results import Counts, Period, Throughput
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.thresholds import LARGEST_TEST
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.core.words import listed
from taillens_diagnosis.findings.analysis import Analysis
from taillens_diagnosis.measure import metrics, samples
from taillens_diagnosis.measure.closed_loop import closed_loop
from taillens_diagnosis.measure.selection import Selection
from taillens_diagnosis.measure.summary import counts

SIGNALS = (Signal.GPU_MEMORY_USED, Signal.GPU_MEMORY_CAPACITY, Signal.KV_USAGE, Signal.WAITING)
_STATED = (50, 90, 95, 99)  # the percentiles that load testers state by default


@dataclass(frozen=True)
class AnySide:
    """What every side knows. Its subclasses add requests, scrapes or a summary."""

    label: str
    options: AnalysisOptions
    conditions: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # as they were stated
    notes: tuple[str, ...] = field(default=(), kw_only=True)  # the warnings from reading it

    @property
    def figures(self) -> Figures:
        raise NotImplementedError

    @property
    def summary(self) -> LoadSummary:
        """Its latencies as a load tester would state them, to be set against a side that knows no more."""
        return LoadSummary(tool="taillens")

    @property
    def seen(self) -> dict[str, str]:
        """The conditions that show in its data."""
        return {"boundary": str(Boundary.SERVER)}

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.notes

    @property
    def records(self) -> Records:
        """Figures that no other run has, to tell whether both sides are the same run."""
        stated = [ms for each in self.summary.latencies_ms.values() for ms in each.values()]
        return np.zeros(len(stated)), np.array(stated)

    @property
    def arrival_rate(self) -> float | None:
        """Requests offered per second."""
        return self.figures.throughput.requests_per_s if self.figures.throughput else None

    @property
    def failed(self) -> Shares | None:
        """By a count, so where they fell is not known."""
        seen = self.figures.requests
        failed = seen.failed_in_scrapes if seen.failed is None else seen.failed
        if failed is None or seen.completed is None or not failed + seen.completed:
            return None
        return Shares.of_counts(failed, failed + seen.completed)


@dataclass(frozen=True)
class SummarySide(AnySide):
    stated: LoadSummary

    @property
    def summary(self) -> LoadSummary:
        return self.stated

    @property
    def figures(self) -> Figures:
        own, rate = self.stated, self.stated.requests_per_s
        return Figures(
            self.label,
            Period(None, None, own.duration_s),
            Counts(own.completed, own.failed),
            None if rate is None else Throughput(rate, own.output_tokens_per_s, None),
            None,
            own.mean_prompt_tokens,
            own.mean_output_tokens,
            {},
            None if own.request_rate else own.concurrency,
        )

    @property
    def seen(self) -> dict[str, str]:
        model = {"model": self.stated.model} if self.stated.model else {}
        return {"boundary": str(Boundary.CLIENT), **model}

    @property
    def arrival_rate(self) -> float | None:
        """Not its throughput, which is the server's own limit once that is reached."""
        return self.stated.request_rate


@dataclass(frozen=True)
class Side(AnySide):
    """It has a row for each request."""

    selection: Selection
    analysis: Analysis | None = None  # not if no request completed, which must still get a verdict
    samples: pa.Table = field(default_factory=SAMPLES.empty_table)

    @classmethod
    def of(cls, analysis: Analysis, label: str = "", readings: pa.Table | None = None) -> "Side":
        readings = SAMPLES.empty_table() if readings is None else readings
        stated = analysis.diagnosis.conditions
        return cls(label, analysis.options, analysis.selection, analysis, readings, conditions=stated)

    def within(self, rows: Mask) -> "Side":
        """Some of its requests, over their own time, and without a model."""
        whole, traffic = self.selection, self.traffic.take(rows)
        period, first = Period(None, None, None), np.fmin.reduce(traffic.arrival)
        if (last := np.fmax.reduce(traffic.arrival + traffic.e2e)) > first:
            period = Period(traffic.epoch_ns(first), traffic.epoch_ns(last), float(last - first) / SECOND)
        chosen = whole.chosen.copy()
        chosen[chosen] = rows
        prompt, output = whole.long_prompt[rows], whole.long_output[rows]
        selection = replace(
            whole, chosen=chosen, traffic=traffic, period=period, long_prompt=prompt, long_output=output
        )
        return replace(self, selection=selection, analysis=None)

    @property
    def traffic(self) -> Traffic:
        return self.selection.traffic

    @cached_property
    def block(self) -> Ints:
        return blocks_of(self.traffic.arrival, self.traffic.e2e)

    @cached_property
    def readings(self) -> pa.Table:
        return samples.within(self.samples, self.selection.period, self.options.window.replica)

    @cached_property
    def figures(self) -> Figures:
        traffic, period = self.traffic, self.selection.period
        found = self.analysis.diagnosis if self.analysis else None
        loop = closed_loop(traffic) if len(traffic) <= LARGEST_TEST else None
        return Figures(
            self.label,
            period,
            found.requests if found else counts(traffic, None, self.readings, 0),
            found.throughput if found else metrics.throughput(traffic, period.duration_s),
            found.goodput if found else metrics.goodput(traffic, self.options.slo, period.duration_s),
            _mean(traffic.prompt_tokens),
            _mean(traffic.output_tokens[traffic.completed]),
            found.watermarks if found else samples.watermarks(self.readings),
            loop.clients if loop else None,
        )

    @cached_property
    def summary(self) -> LoadSummary:
        latencies = {
            str(metric): {"mean": float(ms.mean())}
            | {f"p{at}": float(np.percentile(ms, at)) for at in _STATED}
            for metric in Metric
            if len(ms := known(self.traffic.metric_ms(metric)))
        }
        seen = self.figures.requests
        return LoadSummary(
            tool="taillens", completed=seen.completed, failed=seen.failed, latencies_ms=latencies
        )

    @property
    def seen(self) -> dict[str, str]:
        traffic = self.traffic
        seen = {"boundary": str(self.selection.boundary)}
        if traffic.completed.any():
            seen["streaming"] = "no" if np.isnan(traffic.ttft).all() else "yes"
        for column in {"model", "engine"} & set(traffic.table.column_names):
            if names := traffic.tally(column):
                seen[column] = listed(sorted(names))
        return seen | {"replicas": str(len(pc.unique(traffic.table["replica"])))}

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.analysis:
            return self.analysis.diagnosis.warnings
        untimed = () if self.summary.latencies_ms else ("No request completed with a known latency.",)
        return (*self.notes, *untimed)

    @property
    def records(self) -> Records:
        return floats(self.traffic.table["arrival_ns"]), self.traffic.e2e

    @cached_property
    def arrival_rate(self) -> float | None:
        """Failed ones included. Without start times, as the load tester states it."""
        arrivals, stated = known(self.traffic.arrival), self.conditions.get("request_rate", "")
        if len(arrivals) and (span := float(np.ptp(arrivals))):
            return (len(arrivals) - 1) / span * SECOND
        return float(stated) if stated.replace(".", "", 1).isdecimal() else None

    @property
    def failed(self) -> Shares | None:
        flags, counted = ~self.traffic.completed, super().failed
        if counted and round(counted.share[0] * counted.requests) == flags.sum():
            return Shares.of_flags(flags, self.block)
        return counted


def _mean(tokens: Floats) -> float | None:
    tokens = known(tokens)
    return float(tokens.mean()) if len(tokens) else None
