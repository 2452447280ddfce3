"""A projection of requests without ids and attributes: all that percentiles need, at a fifth of the size.

Text columns are slow to scan, so a stored request also has hashes of its ids and of its labels (`kind`).
"""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from taillens_data.database import Cursor
from taillens_data.tables import is_gateway

DURATIONS = ("e2e_ns", "ttft_ns", "queue_ns", "prefill_ns", "decode_ns")
COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens", "preemptions")
NUMBERS = ("arrival_ns", *DURATIONS, "transfer_ns", *COUNTS)
ID_HASHES = ("id_mark", "trace_mark")

# A stored `kind` is a hash of these, so another one needs a migration.
ATTRIBUTES = ("class", "stage")
_TEXTS = {
    **{name: name for name in ("replica", "model", "engine", "boundary", "part", "outcome", "finish_reason")},
    "discarded": "nullif(array_to_string(discarded, ','), '')",
    **{f"attributes.{key}": f"attributes['{key}']" for key in ATTRIBUTES},
}
_FLAGS = {"failures_visible": "failures_visible", "chunked": "chunk_gaps_ns IS NOT NULL"}
_LABELS = f"to_json([{', '.join(f'({each})::TEXT' for each in (_TEXTS | _FLAGS).values())}])::TEXT"
_FEW_KINDS, _MAX_CACHED_KINDS = 200, 100_000

_label_cache: dict[int, str] = {}


def hash32(text: str) -> str:
    """SQL for a 32-bit hash of a text. MD5, because every version of DuckDB gives the same one."""
    return f"(md5_number({text}) >> 96)::UINTEGER"


HASH_COLUMNS = (
    f"hash({_LABELS}) AS kind, {hash32('request_id')} AS id_mark, {hash32('trace_id')} AS trace_mark"
)


def hash_columns(requests: pa.Table) -> str:
    """`HASH_COLUMNS` for these rows. Lists and maps are slow to read, and most batches need neither."""
    columns = HASH_COLUMNS
    keys = {key for chunk in requests["attributes"].chunks for key in chunk.keys.unique().to_pylist()}
    for key in set(ATTRIBUTES) - keys:
        columns = columns.replace(_TEXTS[f"attributes.{key}"], "NULL")
    if not any(len(chunk.flatten()) for chunk in requests["discarded"].chunks):
        columns = columns.replace(_TEXTS["discarded"], "NULL")
    return columns


def read_projected(cursor: Cursor, rows: str) -> pa.Table:
    """`rows` is SQL's FROM and WHERE. `with_labels` expands the dictionary column `labels`."""
    numbers = (
        f"coalesce({name}::DOUBLE, 'nan') AS {name}" if name in DURATIONS else name for name in NUMBERS
    )
    table = cursor.sql(f"SELECT {', '.join([*numbers, *ID_HASHES])}, kind FROM {rows}").to_arrow_table()
    kinds = table["kind"].combine_chunks().dictionary_encode()
    texts = pa.array(_labels_of(cursor, rows, kinds, table["arrival_ns"]), pa.string())
    return table.drop_columns("kind").append_column(
        "labels", pa.DictionaryArray.from_arrays(kinds.indices, texts)
    )


def _labels_of(cursor: Cursor, rows: str, kinds: pa.DictionaryArray, arrivals: pa.ChunkedArray) -> list[str]:
    """Maps hashes back to labels. For a hash that is not in the cache, it reads one request that has it."""
    wanted = kinds.dictionary.to_pylist()
    labels = {kind: text for kind in wanted if (text := _label_cache.get(kind))}
    if len(labels) < len(wanted):
        if len(wanted) <= _FEW_KINDS and not arrivals.null_count:
            examples = np.empty(len(wanted), np.int64)
            examples[kinds.indices.to_numpy()] = arrivals.to_numpy()
            rows += f" AND arrival_ns IN ({', '.join(map(str, examples))})"
        labels = dict(cursor.sql(f"SELECT DISTINCT kind, {_LABELS} FROM {rows}").fetchall())
        if len(_label_cache) > _MAX_CACHED_KINDS:
            _label_cache.clear()
        _label_cache.update(labels)
    return [labels[kind] for kind in wanted]


def kinds_of(labels: pa.Array) -> pa.Table:
    """A row for each entry of the dictionary."""
    kinds = [json.loads(text) for text in labels.dictionary.to_pylist()]
    columns = {
        name: pa.array([kind[place] for kind in kinds], pa.string())
        for place, name in enumerate(_TEXTS | _FLAGS)
    }
    return pa.table(columns)


def without_gateway_rows(table: pa.Table) -> pa.Table:
    """Drops the gateway's rows, but for those from which a request would inherit a projected attribute."""
    labels = table["labels"].unify_dictionaries().combine_chunks()
    kinds = kinds_of(labels)
    kept = ~is_gateway(kinds).to_numpy()
    for key in ATTRIBUTES:
        kept |= kinds[f"attributes.{key}"].is_valid().to_numpy()
    if kept.all():
        return table
    codes = labels.indices.to_numpy()
    rows, renumbered = kept[codes], np.cumsum(kept, dtype=np.int32) - 1
    labels = pa.DictionaryArray.from_arrays(renumbered[codes[rows]], labels.dictionary.filter(kept))
    return table.drop_columns("labels").filter(rows).append_column("labels", labels)


def with_labels(table: pa.Table, kinds: pa.Table) -> pa.Table:
    """`labels` as a column for each: dictionaries of text, and booleans."""
    codes, table = table["labels"].chunk(0).indices.to_numpy(), table.drop_columns("labels")
    for name in _TEXTS:
        table = table.append_column(name, _dictionary(kinds[name].combine_chunks(), codes))
    for name in _FLAGS:
        flags = np.array([value == "true" for value in kinds[name].to_pylist()], np.bool_)
        table = table.append_column(name, pa.array(_expand(flags, codes)))
    return table


def _dictionary(values: pa.Array, codes: np.ndarray) -> pa.DictionaryArray:
    encoded = values.dictionary_encode()
    width: Any = np.int8 if len(encoded.dictionary) < 128 else np.int32
    if len(encoded.dictionary):
        missing = encoded.is_null().to_numpy(zero_copy_only=False)
        places = _expand(encoded.indices.fill_null(0).to_numpy().astype(width), codes)
        indices = pa.array(places, mask=_expand(missing, codes) if missing.any() else None)
    else:
        indices = pa.nulls(len(codes), pa.int8())
    return pa.DictionaryArray.from_arrays(indices, encoded.dictionary, safe=False)


def _expand(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if not values.any():
        return np.zeros(len(codes), values.dtype)  # takes no memory until it is written to
    return np.full(len(codes), values[0]) if (values == values[0]).all() else values.take(codes)
