"""The one table model. The terminal, Markdown, the HTML report, the pages and their CSV files all show it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Cell = str | float | None  # None is unknown


@dataclass(frozen=True)
class InMs:
    """The heading of a column of milliseconds. A terminal is narrow, so it names the unit in the title."""

    name: str

    def __str__(self) -> str:
        return f"{self.name}, ms"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str | InMs]
    rows: Sequence[Sequence[Cell]]
    left: int | None = None  # where figures are written as text: how many columns come before them
    note: str | None = None

    @classmethod
    def of(
        cls,
        title: str,
        records: Iterable[Mapping[Any, Cell]],
        left: int | None = None,
        note: str | None = None,
    ) -> "Table":
        """From rows that name their own columns. A column that is unknown throughout is left out."""
        rows = list(records)
        return cls(
            title, list(rows[0]) if rows else [], [list(row.values()) for row in rows], left, note
        ).known()

    def known(self) -> "Table":
        """Without the columns that are unknown throughout."""
        columns = zip(self.header, *self.rows, strict=True)
        return self.without(*(str(name) for name, *cells in columns if cells and set(cells) == {None}))

    def without(self, *names: str) -> "Table":
        places = [place for place, name in enumerate(self.header) if str(name) not in names]
        rows = [[row[place] for place in places] for row in self.rows]
        left = self.left and sum(place < self.left for place in places)
        return Table(self.title, [self.header[place] for place in places], rows, left, self.note)

    def right_aligned(self) -> list[bool]:
        places = range(len(self.header))
        if self.left is not None:
            return [place >= self.left for place in places]
        return [any(isinstance(row[place], int | float) for row in self.rows) for place in places]

    def texts(self, unknown: str = "") -> list[list[str]]:
        return [[unknown if cell is None else _text(cell) for cell in row] for row in self.rows]

    def frame(self) -> "pd.DataFrame":
        import pandas as pd  # here, so that a command that only prints a table starts without it

        # A frame needs its untitled columns told apart.
        columns = [str(name) or " " * (place + 2) for place, name in enumerate(self.header)]
        return pd.DataFrame(self.rows, columns=columns)


def rounded(value: float | None) -> float | None:
    """To no more digits than a latency deserves."""
    if value is None:
        return None
    return round(float(value), 0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2)


def in_percent(share: float | None, digits: int | None = 1) -> float | None:
    return None if share is None else round(share * 100, digits)


def _text(cell: str | float) -> str:
    if isinstance(cell, str):
        return str(cell)
    return f"{cell:,}".removesuffix(".0") if abs(cell) >= 100 else f"{cell:,}"
