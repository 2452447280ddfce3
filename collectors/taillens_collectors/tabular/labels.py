"""The columns that hold no field: labels such as a tenant are kept, and the others are named."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.core.options import ReadOptions
from taillens_collectors.core.sink import Sink
from taillens_collectors.tabular import numbers
from taillens_collectors.tabular.columns import field_of
from taillens_collectors.tabular.table import TextTable, known, matching
from taillens_data.errors import quoted
from taillens_data.joins.arrays import mask
from taillens_data.privacy.keys import LABELS, Kind, words
from taillens_data.privacy.text import quotable, without_addresses
from taillens_data.tables import MAX_TOKENS_KEYS, PRIORITY_KEYS, REQUESTS, SESSION_KEYS, TENANT_KEYS

_MAX_WORDS = 4

_EXAMPLES = 50
_NUMBER = r"(?i)^[-+]?(?:(?:\d(?:_?\d)*\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|infinity|nan)$"
_KNOWN_KEYS = (*TENANT_KEYS, *SESSION_KEYS, *PRIORITY_KEYS, *MAX_TOKENS_KEYS, "route", "class", "stage")


def label_columns(table: TextTable, taken: Collection[str], sink: Sink) -> dict[str, pa.Array]:
    """The columns that the sink's filter is offered as attributes."""
    free = [name for name in table.columns if name and name not in taken]
    numeric = [
        name for name in free if _holds_numbers(cells := table.given(name)) and not _holds_addresses(cells)
    ]
    if unread := [name for name in numeric if not _is_no_measure(name, sink.options)]:
        noun = "columns" if len(unread) > 1 else "column"
        sink.note(
            f"the numbers in {noun} {quoted(map(quotable, unread))} were not read as times or token counts; "
            "to use a column, give --column FIELD=COLUMN."
        )
    offered: dict[str, pa.Array] = {}
    for name in free:
        kind, cells, key = sink.privacy.kind(name), table.given(name), _usual_key(name)
        if kind is Kind.LISTED or (kind in LABELS and name not in numeric) or _holds_labels(cells):
            offered[name if key in (*table.columns, *offered) else key] = pc.replace_substring(
                cells, "\xa0", " "
            )
        elif name not in numeric:
            sink.privacy.drop([name])
    return offered


def attributes_of(labels: Mapping[str, pa.Array], rows: int) -> pa.Array:
    """A map for each row."""
    present = np.array([known(cells) for cells in labels.values()], np.bool_).reshape(len(labels), rows).T
    row, label = np.nonzero(present)
    offsets = np.concatenate([[0], present.sum(axis=1).cumsum()]).astype(np.int32)
    keys = pa.array(list(labels), pa.string()).take(label)
    items = pa.concat_arrays([*labels.values(), pa.array([], pa.string())]).take(label * rows + row)
    return pa.MapArray.from_arrays(offsets, keys, items, REQUESTS.field("attributes").type)


def _usual_key(name: str) -> str:
    """As diagnosis looks for it: tenant for TENANT, and tenant_id for "Tenant ID" or tenantId."""
    spellings = (name.lower(), "_".join(words(name)) if re.fullmatch("[A-Za-z _-]+", name) else name)
    return next((key for key in spellings if key in _KNOWN_KEYS), name)


def _holds_labels(cells: pa.Array) -> bool:
    """Measurements and prose say nothing about who sent a request. A few long names among short ones do."""
    texts = pc.unique(cells).drop_null()
    is_measure = matching(texts, _NUMBER) & ~matching(texts, r"^-?\d+$")
    short = int((mask(pc.less(pc.count_substring(texts, " "), _MAX_WORDS)) & ~is_measure).sum())
    if short == len(texts):
        return True
    repeats = 2 * len(texts) <= len(cells) - cells.null_count
    return repeats and 2 * short >= len(texts) and not _holds_numbers(cells)


def _holds_numbers(cells: pa.Array) -> bool:
    given = cells.drop_null()[:: len(cells) // _EXAMPLES + 1].to_pylist()
    return 2 * sum(numbers.split(text) is not None for text in given) > len(given)


def _holds_addresses(cells: pa.Array) -> bool:
    """An IPv4 address looks like a number with separators."""
    first = cells.drop_null()[0].as_py()
    return bool(without_addresses(first) != first)


def _is_no_measure(name: str, options: ReadOptions) -> bool:
    if name in (options.replica_from, *options.labels) or _usual_key(name) in _KNOWN_KEYS:
        return True
    if words(name)[-1:] == ["id"]:
        return True
    return field_of(name, options) in ("tpot", "status", "error")  # TPOT is worked out from the rest
