"""A table of requests as arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.tables import TENANT_KEYS, Outcome
from taillens_diagnosis.core.arrays import MS, Floats, Ints, Mask, floats, mask
from taillens_diagnosis.core.attributes import Attributes
from taillens_diagnosis.core.slo import Metric

_MAX_CACHED = 2_000_000  # requests, up to which derived arrays are cached
_ALL = slice(None)
_FEW = 16  # values, up to which comparing with each beats counting


@dataclass(frozen=True)
class Traffic:
    """Times are float nanoseconds, NaN where unknown.

    Moments count from `origin_ns`, because a double cannot hold epoch nanoseconds.
    The table of a large window is slim: it has no ids, and only the attributes that were asked for.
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
        taken = int(np.count_nonzero(rows))
        if taken == len(rows):
            return self
        together = slice(first := int(rows.argmax()), first + taken)
        if not rows[together].all():
            return Traffic(self.table.filter(rows), self.origin_ns)
        view = Traffic(self.table[together], self.origin_ns)  # a window within its margins needs no copy
        vars(view).update(
            {name: own[together] for name, own in vars(self).items() if isinstance(own, np.ndarray)}
        )
        return view

    def where(self, column: str, value: str) -> Mask:
        if not pa.types.is_dictionary(self.table[column].type):
            return mask(pc.equal(self.table[column], value))
        codes, names = self.codes(column)
        return np.equal(codes, names.index(value)) if value in names else np.zeros(len(self), dtype=np.bool_)

    def codes(self, column: str) -> tuple[NDArray[np.signedinteger], list[str]]:
        """Each request's place in a list of the column's values, or -1. Some values may be unused."""
        values = self.table[column]
        encoded = values if pa.types.is_dictionary(values.type) else values.dictionary_encode()
        whole = encoded.chunk(0) if encoded.num_chunks == 1 else encoded.unify_dictionaries().combine_chunks()
        if not len(whole.dictionary):
            return np.full(len(self), -1, dtype=np.int8), []
        return whole.indices.fill_null(-1).to_numpy(), whole.dictionary.to_pylist()

    @cached_property
    def rows_by_replica(self) -> Mapping[str, Ints]:
        """In the names' order."""
        codes, names = self.codes("replica")
        order: Any = np.argsort(codes, kind="stable").astype(np.int32)  # half the size, for it is kept
        edges = pairwise(np.searchsorted(codes[order], np.arange(len(names) + 1, dtype=codes.dtype)))
        found = {name: order[first:stop] for name, (first, stop) in zip(names, edges, strict=True)}
        return {name: found[name] for name in sorted(found) if len(found[name])}

    def tally(self, column: str) -> dict[str, int]:
        """How many requests have each value of a column of text, in the values' order."""
        if self.table[column].null_count == len(self):
            return {}
        codes, names = self.codes(column)
        few = len(names) <= _FEW
        counts = (
            [np.count_nonzero(codes == code) for code in range(len(names))]
            if few
            else np.bincount(codes[codes >= 0])
        )
        return {name: int(count) for name, count in sorted(zip(names, counts, strict=False)) if count}

    def attribute(self, key: str) -> pa.ChunkedArray:
        if f"attributes.{key}" in self.table.column_names:
            return self.table[f"attributes.{key}"].cast(pa.string())
        return pa.chunked_array([pa.nulls(len(self), pa.string()) if self.slim else self.attributes.of(key)])

    def attribute_codes(self, keys: Sequence[str]) -> tuple[NDArray[np.signedinteger], list[str]]:
        """As `codes`, of `first_attribute`."""
        column = "tenant" if keys == TENANT_KEYS else f"attributes.{keys[0]}"
        if column in self.table.column_names:
            return self.codes(column)
        return Traffic(pa.table({column: self.first_attribute(keys)}), 0).codes(column)

    @cached_property
    def numbers(self) -> "Traffic":
        """Without the columns that are slow to copy."""
        kept = [each.name for each in self.table.schema if pa.types.is_primitive(each.type)]
        return Traffic(self.table.select([*kept, "outcome"]), self.origin_ns)

    @cached_property
    def attributes(self) -> Attributes:
        return Attributes(self.table["attributes"])

    def has_attributes(self, where: Sequence[tuple[str, str]]) -> Mask:
        """Who has every attribute named, with any of its values."""
        found = np.ones(len(self), dtype=np.bool_)
        for key in {key for key, _ in where}:
            values = pa.array([value for name, value in where if name == key], pa.string())
            found &= mask(pc.is_in(self.attribute(key), values))
        return found

    def first_attribute(self, keys: Sequence[str]) -> pa.ChunkedArray:
        """Each request's value for the first of these keys that it has."""
        return pc.coalesce(*map(self.attribute, keys))

    def number(self, keys: Sequence[str]) -> Floats:
        """As `first_attribute`, with NaN for what is not a number."""
        encoded = self.first_attribute(keys).combine_chunks().dictionary_encode()
        text = encoded.dictionary
        numbers = pc.if_else(pc.match_substring_regex(text, r"^-?\d{1,15}(\.\d+)?$"), text, None)
        return floats(numbers.cast(pa.float64()).take(encoded.indices))

    @property
    def slim(self) -> bool:
        return "attributes" not in self.table.column_names

    def moments(self, epoch_ns: pa.ChunkedArray) -> Floats:
        """Any column of epoch times, on this traffic's clock."""
        return _quick_floats(epoch_ns, self.origin_ns)

    def epoch_ns(self, moment: float) -> int:
        return self.origin_ns + round(moment)

    def metric_ms(self, metric: Metric, rows: Ints | slice = _ALL) -> Floats:
        """Unknown for a request that did not complete: those stay out of every latency statistic."""
        if metric is Metric.TPOT:
            tokens = self.table["output_tokens"]
            values = _gaps(tokens[rows] if isinstance(rows, slice) else tokens.take(rows))
            np.divide(self.e2e[rows] - self.ttft[rows], values, out=values)
            values /= MS
        else:
            values = (self.e2e if metric is Metric.E2E else self.ttft)[rows] / MS
        if not (completed := self.completed[rows]).all():
            values[~completed] = np.nan
        return values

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
        return np.where(late, self.e2e, ttft) if (late := ttft > self.e2e).any() else ttft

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

    @property
    def prompt_tokens(self) -> Floats:
        return self._counted("prompt_tokens")

    @property
    def output_tokens(self) -> Floats:
        return self._counted("output_tokens")

    @property
    def token_gaps(self) -> Floats:
        """TPOT's denominator, undefined for a single token."""
        return _gaps(self.table["output_tokens"])

    def _counted(self, column: str) -> Floats:
        """Cached, unless there are so many that memory matters more."""
        values: Floats | None = vars(self).get(column)
        if values is None:
            values = _quick_floats(self.table[column])
            if len(self) <= _MAX_CACHED:
                vars(self)[column] = values
        return values


def _gaps(output_tokens: pa.ChunkedArray) -> Floats:
    gaps = _quick_floats(output_tokens, 1)
    gaps[gaps < 1] = np.nan
    return gaps


def _quick_floats(column: pa.ChunkedArray, origin: int = 0) -> Floats:
    """Straight into numpy's memory, which is given back as soon as it is freed; Arrow's is not."""
    if column.null_count or column.num_chunks != 1:
        return np.array(floats(pc.subtract(column, origin) if origin else column))
    values = column.chunk(0).to_numpy()
    return np.asarray(np.subtract(values, origin, out=np.empty(len(values)), dtype=values.dtype))
