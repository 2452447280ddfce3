"""The filter that every row and every waiting span passes before it is stored or analysed."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.errors import quoted
from taillens_data.privacy import text
from taillens_data.privacy.keys import LABELS, Kind, kind_of_key
from taillens_data.tables import Rows

LISTED_KEYS = "labels"  # the condition of a run that says which keys the user listed for it
MAX_ATTRIBUTES = 32  # of a request, not counting its labels
_FEW_VALUES = 100  # in a table's column
_KEYS_IN_A_NOTE = 20
_MAX_NAMED_KEYS = 1000  # a sender may make up a new key for each request
_WORTH_COMPILING = 64  # Python judges fewer values in less time than Arrow takes to compile a pattern

_PLAIN = rf"^[A-Za-z0-9_/-]{{1,{text.MAX_IDENTIFIER}}}$|^\d+\.\d+$"
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_SERIES_VALUE = re.compile(r"(?<==).*?(?=,[\w.]+=|\Z)", re.DOTALL)

Mask = NDArray[np.bool_]
_Value = TypeVar("_Value", bound=str | float)


@lru_cache(maxsize=16384)
def _stored(value: str, kind: Kind, few_values: bool = False) -> str | None:
    match kind:
        case Kind.LISTED:
            return text.without_addresses(value) if len(value) < text.MAX_TEXT else text.pseudonym(value)
        case Kind.MACHINE:
            return text.as_machine(value)
        case Kind.NAME:
            return text.as_name(value)
        case Kind.ID:
            return text.as_id(value)
        case Kind.SECRET:
            return None
    if value in ("True", "False") or (kind is not Kind.CONTENT and _NUMBER.fullmatch(value)):
        return value
    is_label = text.is_phrase(value) if few_values else text.is_identifier(value)
    return value if kind is Kind.UNKNOWN and is_label else None


class DroppedKeys:
    """Names each key once, however many files or exports have it."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def note(self, keys: Iterable[str]) -> str | None:
        names = sorted(set(keys) - self._named)
        if not names or len(self._named) > _MAX_NAMED_KEYS:
            return None
        self._named.update(names[:_KEYS_IN_A_NOTE])
        return (
            f"values under {quoted(names, _KEYS_IN_A_NOTE)} were not kept, since they "
            "may be free text, addresses or credentials; if a key holds labels, give --label KEY."
        )


class Filter:
    """Filtering twice changes nothing more."""

    def __init__(self, listed: Collection[str] = (), replica_key: str | None = None) -> None:
        self._kinds: dict[str | None, Kind] = {
            **dict.fromkeys(listed, Kind.LISTED),
            replica_key: Kind.MACHINE,
        }
        self._listed = sorted(set(listed))
        self.dropped: set[str] = set()  # the keys that lost a value

    @classmethod
    def of_run(cls, conditions: Mapping[str, str], listed: Collection[str] = ()) -> "Filter":
        """The filter for a run's stored rows, which keeps the keys that were listed for that run."""
        return cls([*filter(None, conditions.get(LISTED_KEYS, "").split(",")), *listed])

    def kind(self, key: str) -> Kind:
        return self._kinds.get(key) or kind_of_key(key)

    def drop(self, keys: Iterable[str]) -> None:
        self.dropped.update(map(text.quotable, keys))

    def attributes(self, given: Mapping[str, _Value]) -> dict[str, _Value | str]:
        """Filters a span's attributes. Numbers are kept, since dialects read timings and counts."""
        kept: dict[str, _Value | str] = {}
        for key, value in given.items():
            kind = self.kind(key)
            if not isinstance(value, str) and kind is not Kind.SECRET:
                kept[key] = value
            elif (stored := _stored(str(value), kind)) is not None:
                kept[key] = stored
        return kept

    def label(self, key: str, value: str, otherwise: Kind = Kind.ID) -> str:
        """For a value that cannot be dropped, as it tells a metric's series apart."""
        kind = self.kind(key)
        stored = _stored(value, kind if kind in (*LABELS, Kind.SECRET) else otherwise)
        return text.pseudonym(value) if stored is None else stored

    def pair(self, key: str, value: str) -> str:
        """As KEY=VALUE, for a message about rows that may not have been filtered."""
        return f"{key if text.is_phrase(key) else text.pseudonym(key)}={self.label(key, value)}"

    def conditions(self, given: Mapping[str, str]) -> dict[str, str]:
        """Filters a run's conditions. They were set in order to be shown, so each counts as a name."""
        self.drop(secret := {key for key in given if self.kind(key) is Kind.SECRET})
        kept = {key: self.label(key, value, Kind.NAME) for key, value in given.items() if key not in secret}
        return kept | ({LISTED_KEYS: ",".join(self._listed)} if self._listed else {})

    def rows(self, rows: Rows, *, from_table: bool = False) -> Rows:
        requests = _with_columns(
            rows.requests,
            request_id=_each(text.as_id),
            replica=_each(text.as_machine),
            model=_each(text.as_name),
            engine=_each(text.as_id),
            finish_reason=_each(text.as_id),
            attributes=lambda maps: self._maps(maps, from_table),
        )
        ids = dict.fromkeys(("step_id", "request_ids", "preempted"), _each(text.as_id))
        steps = _with_columns(rows.steps, replica=_each(text.as_machine), **ids)
        samples = _with_columns(rows.samples, replica=_each(text.as_machine), series=_each(_as_series))
        return replace(rows, requests=requests, steps=steps, samples=samples)

    def _maps(self, maps: pa.MapArray, from_table: bool) -> pa.Array:
        offsets = maps.offsets.to_numpy()
        if offsets[0] == offsets[-1]:
            return maps
        entries, offsets = slice(offsets[0], offsets[-1]), offsets - offsets[0]
        keys = maps.keys[entries].dictionary_encode()
        names, codes = keys.dictionary.to_pylist(), keys.indices.to_numpy()
        kinds = [self.kind(name) for name in names]
        values = _stored_values(maps.items[entries], codes, kinds, from_table)
        kept, is_label = np.asarray(values.is_valid()), _among(kinds, LABELS)[codes]
        others = np.cumsum(np.concatenate([[0], kept & ~is_label]))
        place_in_row = others[1:] - np.repeat(others[offsets[:-1]], np.diff(offsets))
        kept = kept & (is_label | (place_in_row <= MAX_ATTRIBUTES))
        self.drop(names[code] for code in np.unique(codes[~kept]))
        offsets = np.cumsum(np.concatenate([[0], kept]), dtype=np.int32)[offsets]
        return pa.MapArray.from_arrays(
            offsets, maps.keys[entries].filter(kept), values.filter(kept), maps.type, mask=maps.is_null()
        )


def _stored_values(
    values: pa.Array, keys: NDArray[np.int32], kinds: list[Kind], from_table: bool
) -> pa.Array:
    """Null for each that is dropped. `keys` are places in `kinds`. Each distinct pair is judged once."""
    encoded = values.fill_null("").dictionary_encode()
    pairs = pa.array(keys.astype(np.int64) * len(values) + encoded.indices.to_numpy()).dictionary_encode()
    key_of, value_of = np.divmod(pairs.dictionary.to_numpy(), len(values))
    texts, distinct = encoded.dictionary.take(value_of), np.bincount(key_of)
    few = (from_table & (distinct <= _FEW_VALUES) & (2 * distinct <= np.bincount(keys))).tolist()
    is_label, is_unknown = _among(kinds, LABELS), _among(kinds, [Kind.UNKNOWN])
    doubtful = ~_is_plain(texts)
    if not doubtful.all():
        doubtful |= ~(is_label[key_of] | (is_unknown[key_of] & ~_matches(texts, text.RANDOM.pattern)))
    judged = [
        _stored(value, kinds[key], few[key])
        for key, value in zip(key_of[doubtful].tolist(), texts.filter(doubtful).to_pylist(), strict=True)
    ]
    texts = pc.replace_with_mask(texts, pa.array(doubtful), pa.array(judged, pa.string()))
    if from_table:  # in a column of free text, the short cells are free text too
        holds_labels = 2 * np.bincount(key_of, np.asarray(texts.is_valid())) > distinct
        texts = pc.if_else(holds_labels[key_of], texts, None)
    return texts.take(pairs.indices)


def _among(kinds: list[Kind], wanted: Collection[Kind]) -> Mask:
    return np.array([kind in wanted for kind in kinds])


def _matches(texts: pa.Array, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def _is_plain(texts: pa.Array) -> Mask:
    """Which texts are plainly identifiers. Nearly all are, and Arrow finds them much faster than Python."""
    if len(texts) < _WORTH_COMPILING:
        return np.zeros(len(texts), np.bool_)
    return _matches(texts, _PLAIN) & ~_matches(texts, text.CREDENTIAL.pattern)


def _as_series(name: str) -> str:
    return _SERIES_VALUE.sub(lambda value: text.as_machine(value[0]), name)


def _each(stored: Callable[[str], str]) -> Callable[[pa.Array], pa.Array]:
    """`stored` for a whole column, of texts or of lists of them."""

    def of(column: pa.Array) -> pa.Array:
        if pa.types.is_list(column.type):
            return pa.ListArray.from_arrays(column.offsets, of(column.values), column.type)
        distinct = pc.unique(column).drop_null()
        doubtful = distinct.filter(~_is_plain(distinct))
        changed = pa.array(map(stored, doubtful.to_pylist()), pa.string())
        return (
            column
            if changed == doubtful
            else pc.coalesce(changed.take(pc.index_in(column, doubtful)), column)
        )

    return of


def _with_columns(table: pa.Table, **changes: Callable[[pa.Array], pa.Array]) -> pa.Table:
    for name, change in changes.items() if table.num_rows else ():
        column = change(table[name].combine_chunks())
        table = table.set_column(table.schema.get_field_index(name), table.field(name), column)
    return table
