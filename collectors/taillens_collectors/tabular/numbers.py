"""Numbers as spreadsheets write them: either decimal mark, grouped thousands, and perhaps a unit."""

import re

from taillens_collectors.tabular.columns import UNITS

_NUMBER = re.compile(r"([-+]?[\d.,]*\d[.,]?(?:e[-+]?\d+)?)([a-z]*)", re.ASCII)
_GROUPING = re.compile(r"[\s'’_]")
EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as East Asian keyboards type digits
_SIGNS = str.maketrans({"−": "-", "–": "-", "µ": "u", "μ": "u"})


def split(cell: str) -> tuple[str, str | None] | None:
    """A cell's digits and its unit."""
    if ":" in cell:  # a time of day, which is ruled out quickly
        return None
    cell = cell if cell.isascii() else cell.translate(_FULL_WIDTH)
    match = _NUMBER.fullmatch(_GROUPING.sub("", cell).translate(_SIGNS).lower())
    if match is None or (match[2] and match[2] not in UNITS):
        return None
    return match[1], UNITS.get(match[2])


def plain(digits: str, decimal: str) -> str | None:
    """The digits as Python reads them, or None if their marks make no sense."""
    grouping = "," if decimal == "." else "."
    whole, mark, fraction = digits.partition(decimal)
    if grouping in fraction or (
        grouping in whole and not re.fullmatch(r"[-+]?\d{1,3}(\D\d\d\d?)*\D\d{3}", whole)
    ):
        return None
    return whole.replace(grouping, "") + "." * len(mark) + fraction


def shown_mark(cell: str) -> str | None:
    """The decimal mark, if this cell can be read in only one way."""
    if ("." not in cell and "," not in cell) or not (parts := split(cell)) or EITHER_WAY.fullmatch(parts[0]):
        return None
    marks = re.findall("[.,]", parts[0])
    if len(marks) > 1 and len(set(marks)) == 1:
        other = "," if marks[0] == "." else "."
        return other if plain(parts[0], other) else None
    return str(marks[-1]) if marks else None
