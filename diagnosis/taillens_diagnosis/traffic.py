"""A table of requests as arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Outcome
from taillens_diagnosis.arrays import MS, Floats, Ints, Mask, floats, mask
from taillens_diagnosis.slo import Metric


@dataclass(frozen=True)
class Traffic:
    """Times are float nanoseconds, NaN where unknown.

    Moments count from `origin_ns`, because a double cannot hold epoch nanoseconds.
    """

    table: pa.Table
    origin_ns: int

    @classmethod
    def of(cls, requests: pa.Table) -> "Traffic":
        return cls(requests, pc.min(requests["arrival_ns"]).as_py() or 0)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def take(self, rows: Mask | Ints) -> "Traffic":
        if rows.dtype != np.bool_:
            return Traffic(self.table.take(rows), self.origin_ns)
        return self if rows.all() else Traffic(self.table.filter(rows), self.origin_ns)

    def where(self, column: str, value: str) -> Mask:
        return mask(pc.equal(self.table[column], value))

    def attribute(self, key: str) -> pa.ChunkedArray:
        return pc.map_lookup(self.table["attributes"], pa.scalar(key), "first")

    def moments(self, epoch_ns: pa.ChunkedArray) -> Floats:
        """Any column of epoch times, on this traffic's clock."""
        return floats(pc.subtract(epoch_ns, self.origin_ns))

    def epoch_ns(self, moment: float) -> int:
        return self.origin_ns + round(moment)

    def metric_ms(self, metric: Metric) -> Floats:
        """Unknown for a request that did not complete: those stay out of every latency figure."""
        values = {Metric.E2E: self.e2e, Metric.TTFT: self.ttft}.get(metric)
        if values is None:
            values = (self.e2e - self.ttft) / self.token_gaps
        return np.where(self.completed, values / MS, np.nan)

    @cached_property
    def completed(self) -> Mask:
        return self.where("outcome", Outcome.COMPLETED)

    @cached_property
    def arrival(self) -> Floats:
        return self.moments(self.table["arrival_ns"])

    @cached_property
    def e2e(self) -> Floats:
        return floats(self.table["e2e_ns"])

    @cached_property
    def ttft(self) -> Floats:
        ttft = floats(self.table["ttft_ns"])
        return np.where(ttft > self.e2e, self.e2e, ttft)

    @cached_property
    def queue(self) -> Floats:
        return floats(self.table["queue_ns"])

    @cached_property
    def prefill(self) -> Floats:
        return floats(self.table["prefill_ns"])

    @cached_property
    def decode(self) -> Floats:
        """Capped at what the front end saw, whose clock is not the engine's."""
        after_first = self.e2e - self.ttft
        return np.where(np.isnan(after_first), np.nan, np.fmin(floats(self.table["decode_ns"]), after_first))

    @cached_property
    def prompt_tokens(self) -> Floats:
        return floats(self.table["prompt_tokens"])

    @cached_property
    def output_tokens(self) -> Floats:
        return floats(self.table["output_tokens"])

    @cached_property
    def token_gaps(self) -> Floats:
        """TPOT's denominator, undefined for a single token."""
        return np.where(self.output_tokens > 1, self.output_tokens - 1, np.nan)
