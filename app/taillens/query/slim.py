"""Reads the numbers and labels of a large window's requests from its ledger: all that percentiles need."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from taillens.query.partitions import Stored
from taillens_data.joins.arrays import translated
from taillens_data.joins.clients import with_server_ids
from taillens_data.joins.gateways import GATEWAY_COLUMNS
from taillens_data.window import Window
from taillens_diagnosis.core.attributes import Attributes
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.selection import arriving
from taillens_diagnosis.table.ledger import sole_tenant_key
from taillens_diagnosis.table.survey import Map

_DURATIONS = ("e2e_ns", "ttft_ns", "queue_ns", "prefill_ns", "decode_ns")
_NUMBERS = ("arrival_ns", "transfer_ns", "prompt_tokens", "cached_tokens", "output_tokens", "preemptions")
_LABELS = ("replica", "model", "engine", "boundary", "outcome", "finish_reason", "tenant", GATEWAY_COLUMNS[1])
_OTHERS = ("failures_visible", "discarded", GATEWAY_COLUMNS[0])
_FOR_CLIENTS = ("request_id", "trace_id", "chunk_gaps_ns")  # to set their side beside the server's


def read_slim(
    stored: Sequence[Stored],
    window: Window,
    reach: Window,
    keys: Collection[str],
    names: Mapping[str, str],
    spread: Map,
) -> pa.Table:
    """Reads the requests that arrive within `reach`, with the attributes `keys` and the replicas renamed.

    Those in the `window` come first, so that selecting them needs no copy.
    """
    both_sides = len({side for each in stored for side in each.partition.boundaries}) > 1
    columns = [*_DURATIONS, *_NUMBERS, *_LABELS, *_OTHERS, *(_FOR_CLIENTS if both_sides else ())]
    known = {key for each in stored for key in each.partition.attributes}
    tenant = set(keys) & {sole_tenant_key(known)}
    keys = sorted(set(keys) & known - tenant)
    inside, around = zip(
        *(_parts(each.folder / "ledger.parquet", window, reach) for each in stored), strict=True
    )
    parts = [*inside, *(each for each in around if each.wanted.true_count)]
    # Column by column, so that the table is never in memory twice.
    read = spread(lambda name: _as_one(each.column(name, names) for each in parts), columns)
    found = dict(zip(columns, read, strict=True))
    found |= {f"attributes.{key}": found["tenant"] for key in tenant}
    by_key = [each.attributes(keys) for each in parts if keys]
    table = pa.table(found | {f"attributes.{key}": _as_one(each[key] for each in by_key) for key in keys})
    pa.default_memory_pool().release_unused()
    return with_server_ids(table) if both_sides else table


class _Part(NamedTuple):
    """Some of a file's rows."""

    path: Path
    metadata: pq.FileMetaData
    wanted: pa.BooleanArray

    def column(self, name: str, names: Mapping[str, str]) -> pa.ChunkedArray:
        with pq.ParquetFile(self.path, metadata=self.metadata, read_dictionary=_LABELS) as file:
            found = file.read([name], use_threads=False)[name]
        found = found.filter(self.wanted) if self.wanted.false_count else found
        if name in _DURATIONS:  # with NaN for unknown, numpy uses them without a copy
            return found.cast(pa.float64(), safe=False).fill_null(np.nan)
        if name == "replica" and names:
            old, new = pa.array(list(names)), pa.array(list(names.values()))
            return translated(found.cast(pa.string()), old, new).dictionary_encode()
        return found

    def attributes(self, keys: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        attributes = Attributes(self.column("attributes", {}))
        return {key: pa.chunked_array([attributes.of(key).dictionary_encode()]) for key in keys}


def _parts(path: Path, window: Window, reach: Window) -> tuple[_Part, _Part]:
    """The rows in the window, and the others within reach."""
    with pq.ParquetFile(path) as file:
        traffic, metadata = Traffic.of(file.read(["arrival_ns"], use_threads=False)), file.metadata
    inside, near = (arriving(traffic, each.since_ns, each.until_ns) for each in (window, reach))
    return _Part(path, metadata, pa.array(inside)), _Part(path, metadata, pa.array(near & ~inside))


def _as_one(parts: Iterable[pa.ChunkedArray]) -> pa.Array:
    every = list(parts)
    column = pa.chunked_array([chunk for each in every for chunk in each.chunks], every[0].type)
    if pa.types.is_integer(column.type) and column.null_count == len(column):
        zeros = pa.py_buffer(np.zeros(len(column), np.int64))  # pages that nobody writes take no memory
        return pa.Array.from_buffers(column.type, len(column), [zeros, zeros], len(column))
    if not pa.types.is_dictionary(column.type):
        return column.combine_chunks()
    whole = column.unify_dictionaries().combine_chunks()
    few = len(whole.dictionary) <= np.iinfo(np.int8).max
    return whole.cast(pa.dictionary(pa.int8(), pa.string())) if few else whole
