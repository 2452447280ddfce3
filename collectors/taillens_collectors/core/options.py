"""What a user can tell the readers, and how a reader asks when a file does not say."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from taillens_data.errors import InputError, quoted

NS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
SPREADSHEET_DAYS = "days"  # a unit of times alone
DURATION_FIELDS = ("e2e", "ttft", "queue", "prefill", "decode", "tpot")
TIME_FIELDS = ("arrival", "queued", "admitted", "first_token", "finish")
COUNT_FIELDS = ("prompt_tokens", "cached_tokens", "output_tokens", "preemptions")
TEXT_FIELDS = ("request_id", "model", "replica", "status", "error")
FIELDS = (*DURATION_FIELDS, *TIME_FIELDS, *COUNT_FIELDS, *TEXT_FIELDS)


@dataclass(frozen=True)
class ReadOptions:
    """`columns` maps a field to a column; `units` maps a column, a field or "*" to its unit."""

    replica_from: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    date_order: str | None = None
    time_zone: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    success: Sequence[str] = ()  # the statuses of a table that mean success
    sheet: str | None = None  # of a workbook
    labels: Sequence[str] = ()  # the keys and columns whose text is kept, whatever it looks like

    def __post_init__(self) -> None:
        for name in self.columns:
            _require("field", name, FIELDS)
        for unit in self.units.values():
            _require("unit", unit, (*NS_PER_UNIT, SPREADSHEET_DAYS))
        _require("date order", self.date_order, ("dmy", "mdy"))
        _require("decimal mark", self.decimal, (".", ","))
        self.zone()
        if isinstance(self.success, str):
            raise InputError(f"{self.success!r} is not a list of statuses; write success=[{self.success!r}].")
        if isinstance(self.labels, str):
            raise InputError(f"{self.labels!r} is not a list of keys; write labels=[{self.labels!r}].")
        if self.encoding is not None:
            try:
                codecs.getincrementaldecoder(self.encoding)
                b"text".decode(self.encoding, "replace")
            except (LookupError, ValueError):
                raise InputError(
                    f"{self.encoding!r} is not a text encoding; give one like gbk, shift_jis or cp1251."
                ) from None

    def zone(self) -> tzinfo:
        """The zone of times that carry none."""
        if self.time_zone is None:
            return UTC
        if offset := re.fullmatch(r"(?:UTC)?([+-])([01]?\d)(?::?([0-5]\d))?", self.time_zone):
            size = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
            return timezone(-size if offset[1] == "-" else size)
        try:
            return ZoneInfo(self.time_zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InputError(
                f"{self.time_zone!r} is not a time zone; give one like Europe/Paris or +02:00."
            ) from None


def _require(what: str, value: str | None, valid: Sequence[str]) -> None:
    if value is not None and value not in valid:
        raise InputError(f"{value!r} is not a {what}; choose from {', '.join(map(repr, valid))}.")


DEFAULTS = ReadOptions()
Option = Literal["columns", "units", "date_order", "decimal", "success", "sheet"]


class AmbiguityError(InputError):
    """A file can be read in several ways. Ask `question`, then read again with `answer`."""

    def __init__(self, question: str, option: Option, choices: Sequence[str], key: str = "") -> None:
        self.question, self.option, self.choices, self.key = question, option, tuple(choices), key
        argument = f"'{key}=CHOICE'" if key else "CHOICE"
        flag = "--" + {"columns": "column", "units": "unit"}.get(option, option).replace("_", "-")
        super().__init__(f"{question} Say with {flag} {argument}, one of {quoted(choices, 12)}.")

    def answer(self, options: ReadOptions, choice: str) -> ReadOptions:
        given = getattr(options, self.option)
        if self.option in ("columns", "units"):
            given = {**given, self.key: choice}
        else:
            given = (*given, choice) if self.option == "success" else choice
        return replace(options, **{self.option: given})
