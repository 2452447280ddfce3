"""A chunk of a table's rows, as Arrow columns of text."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import Mask, mask

MAX_COLUMNS = 1000
CHUNK_ROWS = 100_000
MIN_LAST_CHUNK = 1000
_CHUNK_BYTES = 64 * 2**20  # rows may hold long prompts
_MISSING_WORDS = r"|-|--|–|—|?|na|n/a|#n/a|nan|nat|null|none|nil|\n".split("|")  # noqa: SIM905
_MISSING = sorted(
    {"".join(each) for word in _MISSING_WORDS for each in product(*zip(word, word.upper(), strict=True))}
)


@dataclass(frozen=True)
class TextTable:
    columns: Mapping[str, pa.Array]
    places: pa.Array  # where each row is in its file: `place_word`, then this
    place_word: str = ""
    # Where a file has types: which cells were numbers. They are written as Python writes them.
    numbers: Mapping[str, Mask] = field(default_factory=dict)
    _given: dict[str, pa.Array] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int | np.integer) -> str:
        return f"{self.place_word}{self.places[row].as_py()}"

    def given(self, name: str) -> pa.Array:
        """The column, with null for each way of writing "no value"."""
        if name not in self._given:
            cells = self.columns[name]
            self._given[name] = only(cells, ~mask(pc.is_in(cells, pa.array(_MISSING))))
        return self._given[name]

    def is_number(self, name: str) -> Mask:
        return self.numbers.get(name, np.zeros(len(self), np.bool_))

    def rows(self, which: Mask | slice) -> "TextTable":
        def of(cells: pa.Array) -> pa.Array:
            return cells[which] if isinstance(which, slice) else cells.filter(which)

        columns = {name: of(cells) for name, cells in self.columns.items()}
        numbers = {name: flags[which] for name, flags in self.numbers.items()}
        return TextTable(columns, of(self.places), self.place_word, numbers)


def in_chunks(parts: Iterable[TextTable]) -> Iterator[TextTable]:
    """The last chunk is never tiny, so that a footer can be compared with the rows above it."""
    held: list[TextTable] = []
    rows = size = 0
    for part in parts:
        held.append(part)
        rows, size = rows + len(part), size + sum(cells.nbytes for cells in part.columns.values())
        while rows >= CHUNK_ROWS + MIN_LAST_CHUNK or (size > _CHUNK_BYTES and rows > 1):
            whole, cut = _joined(held), min(CHUNK_ROWS, max(rows - MIN_LAST_CHUNK, rows // 2))
            held, rows, size = [whole.rows(slice(cut, None))], rows - cut, size * (rows - cut) // rows
            yield whole.rows(slice(cut))
    if rows:
        yield _joined(held)


def _joined(parts: list[TextTable]) -> TextTable:
    """A later part may have more columns."""
    columns = {
        name: pa.concat_arrays([part.columns.get(name, pa.nulls(len(part), pa.string())) for part in parts])
        for name in parts[-1].columns
    }
    numbers = {name: np.concatenate([part.is_number(name) for part in parts]) for name in parts[-1].numbers}
    return TextTable(columns, pa.concat_arrays([part.places for part in parts]), parts[0].place_word, numbers)


def known(values: pa.Array) -> Mask:
    return mask(values.is_valid()) if values.null_count else np.ones(len(values), np.bool_)


def matching(cells: pa.Array, pattern: str) -> Mask:
    return mask(pc.match_substring_regex(cells, pattern))


def only(values: pa.Array, kept: Mask) -> pa.Array:
    """The values, with null for each one that is not `kept`."""
    if not kept.any():
        return pa.nulls(len(values), values.type)
    return values if kept.all() else pc.if_else(kept, values, pa.scalar(None, values.type))


def by_spelling(cells: pa.Array, read: Callable[[Any], object], kind: pa.DataType) -> pa.Array:
    """What `read` gives for each cell. It is called once for each distinct text, and null stays null."""
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), kind)
    encoded = cells.dictionary_encode()
    return pa.array([read(text) for text in encoded.dictionary.to_pylist()], kind).take(encoded.indices)
