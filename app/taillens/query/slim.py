"""Reads the numbers and labels of a large window's requests from its ledger: all that percentiles need."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from taillens.query.partitions import Stored
from taillens_data.joins.arrays import translated
from taillens_data.joins.clients import with_server_ids
from taillens_data.joins.gateways import GATEWAY_COLUMNS
from taillens_diagnosis.core.attributes import Attributes

_DURATIONS = ("e2e_ns", "ttft_ns", "queue_ns", "prefill_ns", "decode_ns")
_NUMBERS = ("arrival_ns", "transfer_ns", "prompt_tokens", "cached_tokens", "output_tokens", "preemptions")
_LABELS = ("replica", "model", "engine", "boundary", "outcome", "finish_reason", "tenant", GATEWAY_COLUMNS[1])
_OTHERS = ("failures_visible", "discarded", GATEWAY_COLUMNS[0])
_FOR_CLIENTS = ("request_id", "trace_id", "chunk_gaps_ns")  # to set their side beside the server's


def read_slim(
    stored: Sequence[Stored], reach: tuple[int, int], keys: Collection[str], names: Mapping[str, str]
) -> pa.Table:
    """Of the arrivals within `reach`, with the attributes `keys`, and with the replicas renamed."""
    both_sides = len({side for each in stored for side in each.partition.boundaries}) > 1
    columns = [*_DURATIONS, *_NUMBERS, *_LABELS, *_OTHERS, *(_FOR_CLIENTS if both_sides else ())]
    keys = sorted(set(keys) & {key for each in stored for key in each.partition.attributes})
    parts = [_read(each, columns, keys, reach, names) for each in stored]
    # A column at a time, so that the table is never in memory twice.
    table = pa.table({name: _as_one(part.pop(name) for part in parts) for name in list(parts[0])})
    return with_server_ids(table) if both_sides else table


def _read(
    stored: Stored, columns: list[str], keys: Sequence[str], reach: tuple[int, int], names: Mapping[str, str]
) -> dict[str, pa.ChunkedArray]:
    with pq.ParquetFile(stored.folder / "ledger.parquet", read_dictionary=_LABELS) as file:
        table = file.read([*columns, "attributes"] if keys else columns)
    if keys:
        attributes, table = Attributes(table["attributes"]), table.drop_columns("attributes")
        for key in keys:
            table = table.append_column(f"attributes.{key}", attributes.of(key).dictionary_encode())
    arrival = table["arrival_ns"]
    outside = pc.or_(pc.less(arrival, reach[0]), pc.greater(arrival, reach[1])).fill_null(False)
    table = table.filter(pc.invert(outside)) if pc.any(outside).as_py() else table
    found = dict(zip(table.column_names, table.columns, strict=True))
    for name in _DURATIONS:  # with NaN for unknown, numpy uses them without a copy
        found[name] = found[name].cast(pa.float64(), safe=False).fill_null(np.nan)
    if names.keys() & {fit.model.replica for fit in stored.partition.fits}:
        old, new = pa.array(list(names)), pa.array(list(names.values()))
        found["replica"] = translated(found["replica"].cast(pa.string()), old, new).dictionary_encode()
    return found


def _as_one(parts: Iterable[pa.ChunkedArray]) -> pa.Array:
    every = list(parts)
    column = pa.chunked_array([chunk for each in every for chunk in each.chunks], every[0].type)
    if not pa.types.is_dictionary(column.type):
        return column.combine_chunks()
    whole = column.unify_dictionaries().combine_chunks()
    few = len(whole.dictionary) <= np.iinfo(np.int8).max
    return whole.cast(pa.dictionary(pa.int8(), pa.string())) if few else whole
