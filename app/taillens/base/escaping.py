"""Keeps text from traces as text, wherever it is written. Names come from the network."""

import csv
import html
import io
import re
import string
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
# Streamlit makes links, emoji and icons of these even when they are escaped.
_AUTOMATIC = re.compile(r"(?<=:)(?=[^\s\d])|(?<=:)(?=\d+:)(?<!\d:)|(?<=www)(?=\.)|(?<=@)", re.IGNORECASE)
_WORD_JOINER = "\u2060"
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def for_terminal(text: str) -> str:
    """Control and direction characters spelt out, so that they cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def for_markdown(text: str) -> str:
    return _PUNCTUATION.sub(r"\\\g<0>", _AUTOMATIC.sub(_WORD_JOINER, for_terminal(text)))


def for_plotly(text: str) -> str:
    """Plotly reads a subset of HTML, and `%{name}` in hover templates."""
    return html.escape(for_terminal(text), quote=False).replace("%{", "%&#123;")


def for_spreadsheet(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def without_controls(text: str) -> str:
    """Spells out what a terminal would obey. Spaces of any kind, and joiners within words, stay."""
    return _CONTROLS.sub(lambda found: for_terminal(found[0]), text)


def _for_csv(value: object) -> object:
    value = for_spreadsheet(value)
    return without_controls(value) if isinstance(value, str) else value


def to_csv(frame: "pd.DataFrame") -> str:
    # Text is always quoted: where the list separator is a semicolon, one inside a name would start a cell.
    safe = frame.rename(columns=_for_csv)
    for column in safe.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"]):
        safe[column] = safe[column].map(_for_csv)
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def csv_line(cells: Iterable[str]) -> str:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().removesuffix("\r\n")
