"""Values as senders write them: numbers may be text, and text may be anything."""

import json
import math

from taillens_data.privacy.text import MAX_TEXT as MAX_TEXT
from taillens_data.tables import Outcome

MAX_COUNT = 10**9
LAST_NS = 2**62  # the year 2116, which leaves room to add a duration


def number(value: object) -> float | None:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, int | str):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except ValueError:
        return None


def nanoseconds(value: object, unit_ns: float = 1e9) -> float | None:
    """A duration, by default from seconds. Impossible ones become null when the table is built."""
    if type(value) is float:
        return value * unit_ns
    amount = number(value)
    return None if amount is None else amount * unit_ns


def instant(value: object, unit_ns: int = 10**9) -> int | None:
    """A point in time, by default from seconds. Whole numbers keep every digit."""
    if type(value) is str and len(value) < 32 and value.isascii() and value.isdigit():
        value = int(value)
    if type(value) is int:
        return value * unit_ns if 0 <= value * unit_ns < LAST_NS else None
    amount = number(value)
    if amount is None or not 0 <= amount * unit_ns < LAST_NS:
        return None
    whole, fraction = divmod(amount, 1)
    return int(whole) * unit_ns + round(fraction * unit_ns)


def between(start: float | None, end: float | None, unit_ns: float = 1) -> float | None:
    return None if start is None or end is None else (end - start) * unit_ns


def count(value: object) -> int | None:
    """A huge one is cut to fit its column. It is still impossible, and is reported when it is read."""
    if type(value) is int:
        return min(value, MAX_COUNT) if value >= 0 else None
    amount = number(value)
    return round(min(amount, MAX_COUNT)) if amount is not None and 0 <= amount < math.inf else None


def text(value: object) -> str | None:
    """A name or an id, cut to length."""
    if value is None or value == "" or not isinstance(value, str | int | float):
        return None
    name = str(value)[:MAX_TEXT]
    return name if name.isascii() else name.encode(errors="replace").decode()


def finish_reason(value: object) -> str | None:
    """The first reason from a string, a list, JSON in a string, or SGLang's {"type": ...}."""
    if isinstance(value, str) and value[:1] in ("[", "{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    if isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, dict):
        value = value.get("type")
    return text(value)


def outcome_of(reason: str | None, error: bool = False) -> Outcome:
    word = (reason or "").lower()
    if word in ("abort", "aborted", "cancelled", "canceled"):
        return Outcome.CANCELLED
    if word in ("refused", "rejected", "429", "503"):
        return Outcome.REFUSED
    if error or word in ("error", "failed", "timeout", "timed_out"):
        return Outcome.FAILED
    return Outcome.COMPLETED
