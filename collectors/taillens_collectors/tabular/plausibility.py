"""A table's latency columns, checked against their names, their units and the times in the same rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from taillens_collectors.core.options import DURATION_FIELDS, NS_PER_UNIT, AmbiguityError, ReadOptions
from taillens_collectors.core.records import LONGEST_NS
from taillens_collectors.core.sink import Sink
from taillens_collectors.tabular.columns import Column, ask_unit, stated_unit
from taillens_collectors.tabular.latencies import IMPOSSIBLE, elapsed
from taillens_collectors.tabular.table import TextTable
from taillens_data.joins.arrays import Floats, Mask, floats

_ENDS = {"e2e": "finish", "ttft": "first_token", "queue": "admitted"}  # the time at which each duration ends
_LONGEST_USUAL_NS = 3600e9  # no median latency is longer, and few clocks are younger
_MIN_ROWS = 10  # to judge a column by how its values go with another's
_MAX_SPREAD = 0.25  # of a time's distance from the arrival, against the spread of the time itself
_MIN_TOKENS = 10  # in an answer whose latency is mostly that of its tokens
_TOKEN_NS = (1e5, 5e9)  # one user gets between 10,000 tokens a second and one in five seconds
_ROUNDING_NS = 1e9  # times may be in whole seconds
_MAX_EXCESS = 2  # a part that is this many times its whole is no rounding error
_TOLERANCE = 0.1  # a program may take its times a little before and after what it measures
_SLACK_NS = 20e6
_ZONE_STEP_NS = 900e9  # times that are off by this much may be in different zones
_MAX_BAD_ROWS_SHARE = 0.05  # if more rows are wrong, the whole column was misread


class FieldError(AmbiguityError):
    """Which of two fields a column holds."""

    def __init__(self, question: str, column: str, fields: tuple[str, str]) -> None:
        super().__init__(question, "columns", fields, column)
        self.args = (
            f"{question} Say with --column '{fields[0]}={column}' or --column '{fields[1]}={column}'.",
        )

    def answer(self, options: ReadOptions, choice: str) -> ReadOptions:
        return replace(options, columns={**options.columns, choice: self.key})


@np.errstate(invalid="ignore", over="ignore")
def require_plausible(
    table: TextTable, columns: Mapping[str, Column], values: Mapping[str, pa.Array], sink: Sink
) -> None:
    """What the user has said of a column is not asked again."""
    numeric = (*DURATION_FIELDS, *_ENDS.values(), "arrival", "queued", "output_tokens")
    unknown = np.full(len(table), np.nan)
    ns = {field: floats(values[field]) if field in values else unknown for field in numeric}
    start = ns["queued" if "queued" in values else "arrival"]

    def example(field: str) -> str:
        return str(table.columns[columns[field].name][int(np.argmax(ns[field] > 0))].as_py())[:30]

    for duration, end in _ENDS.items():
        for field, other, is_wrong in ((duration, end, _are_times), (end, duration, _are_durations)):
            is_open = field in columns and other not in columns and field not in sink.options.columns
            if is_open and is_wrong(ns[field], start):
                name = columns[field].name
                question = (
                    f"{sink.name}: does column {name!r}, with values such as {example(field)}, "
                    f"hold a time on a clock ({end}) or a duration ({duration})?"
                )
                raise FieldError(question, name, (other, field))
    for field, doubt in _unit_doubts(ns, start):
        if stated_unit(columns[field].name, field, sink.options) is None:
            raise ask_unit(columns[field], example(field), sink.name, f" As it was read, {doubt}.")


def _mostly(holds: Mask, *columns: Floats, rows: int = _MIN_ROWS) -> bool:
    """Whether `holds` is true of most rows that have a value in each of the columns."""
    given = np.logical_and.reduce([column > 0 for column in columns])
    return bool(given.sum() >= rows and holds[given].mean() > 0.5)


def _are_times(durations: Floats, start: Floats) -> bool:
    """Whether durations are really times: they are far too long, or follow the arrivals closely."""
    if _mostly(durations > _LONGEST_USUAL_NS, durations, rows=1):
        return True
    given = (durations > 0) & (start >= 0)
    lead = (durations - start)[given]
    if len(lead) < _MIN_ROWS or lead.min() < 0:
        return False
    return _spread(lead) < _MAX_SPREAD * _spread(durations[given])


def _are_durations(times: Floats, start: Floats) -> bool:
    """Whether times are really durations: they are small, and earlier than the arrivals."""
    return _mostly((times < _LONGEST_USUAL_NS) & (times < start), times, start)


def _spread(values: Floats) -> float:
    return float(np.ptp(np.percentile(values, [25, 75])))


def _unit_doubts(ns: Mapping[str, Floats], start: Floats) -> list[tuple[str, str]]:
    """Each duration that is impossible in its unit, and why."""
    e2e, tokens, doubts = ns["e2e"], ns["output_tokens"], []
    long = np.where(tokens >= _MIN_TOKENS, tokens, np.nan)
    if _mostly((e2e < _TOKEN_NS[0] * long) | (e2e > _TOKEN_NS[1] * long), e2e, long):
        doubts.append(("e2e", "it gives an impossible time per token"))
    longest = ns["finish"] - start + _ROUNDING_NS
    if _mostly(e2e > _MAX_EXCESS * longest, e2e, longest):
        doubts.append(("e2e", "it is longer than the time from start to end"))
    for part in ("ttft", "queue", "prefill", "decode"):
        if _mostly(ns[part] > _MAX_EXCESS * e2e, ns[part], e2e):
            doubts += [(part, "it is longer than the whole request"), ("e2e", f"it is shorter than {part}")]
    return doubts


def _stamped(field: str, values: Mapping[str, pa.Array]) -> tuple[Floats, int] | None:
    """The time from each row's arrival to the end of a latency, and the resolution of those times."""
    if field not in ("e2e", "ttft") or not values.keys() >= {"arrival", _ENDS[field]}:
        return None
    ends = values["arrival"], values[_ENDS[field]]
    between = elapsed(*ends)
    usable = (between >= 0) & (between < LONGEST_NS)
    times = np.concatenate([[60 * 10**9], *(end.filter(usable).to_numpy() for end in ends)])
    return np.where(usable, between, np.nan), int(np.gcd.reduce(times))


def evident_unit(field: str, amounts: Floats, values: Mapping[str, pa.Array]) -> str | None:
    """The largest unit in which the amounts fit between the times, if those are exact enough to tell."""
    if (stamped := _stamped(field, values)) is None:
        return None
    between, resolution = stamped
    given = (np.abs(amounts) > 0) & (between >= 0)
    if not given.any() or not max(10 * resolution, 1e6) < np.nanmedian(between) < _ZONE_STEP_NS:
        return None
    largest = np.median(between[given] / amounts[given]) * (1 + _TOLERANCE)
    return next((unit for unit, size in NS_PER_UNIT.items() if size <= largest), None)


def checked_latencies(
    field: str, table: TextTable, columns: Mapping[str, Column], values: Mapping[str, pa.Array], sink: Sink
) -> Floats:
    """The stated latencies, without those that their own row contradicts."""
    stated = floats(values[field])
    if (stamped := _stamped(field, values)) is None:
        return stated
    between, resolution = stamped
    wrong = np.abs(between - stated) > _TOLERANCE * np.maximum(between, stated) + resolution + _SLACK_NS
    if not wrong.any():
        return stated
    name, start, end = (columns[each].name for each in (field, "arrival", _ENDS[field]))
    problem = (
        f"in {wrong.sum():,} of {len(wrong):,} rows (first at {table.place(wrong.argmax())}), "
        f"column {name!r} is not the time from {start!r} to {end!r}"
    )
    is_free, insist = field not in sink.options.columns, f"to keep the column, give --column '{field}={name}'"
    if is_free and wrong.sum() <= _MAX_BAD_ROWS_SHARE * len(wrong):
        sink.note(f"{problem}, so it counts as unknown there; {insist}.")
        return np.where(wrong, IMPOSSIBLE, stated)
    if is_free and 0 < np.median((between - stated)[wrong]) < _ZONE_STEP_NS:  # it measures only a part
        sink.note(f"{problem}, so that time was used; {insist}.")
        return np.where(wrong, between, stated)
    sink.note(f"{problem}; the column was used, so check its meaning and its unit.")
    return stated
