"""Values as senders write them: numbers may be text, and text may be anything."""

import json
import math
import re
from functools import lru_cache

from taillens_data.tables import Outcome

MAX_TEXT = 256
MAX_COUNT = 10**9
LAST_NS = 2**62  # the year 2116, which leaves room to add a duration

_CONTENT_WORDS = frozenset(
    """answer answers args arguments auth authorization bearer body chat choice choices cmd command completion
    completions content contents conversation cookie cookies credential credentials description dialog
    dialogue document documents error errors exception generation history input inputs instruction
    instructions jwt key keys message messages msg msgs output outputs parameters params passphrase passwd
    password payload prompt prompts pwd queries query question questions reasoning reply response responses
    result results secret secrets stacktrace statement stop suffix system target text texts thinking token
    traceback transcript url utterance""".split()  # noqa: SIM905
)
# Words may be run together, as in "systemprompt" and "promptraw". A "subsystem" is no content.
_CONTENT_ENDINGS = tuple(_CONTENT_WORDS - {"stop", "system"})
_CONTENT_BEGINNINGS = ("apikey", "completion", "message", "password", "prompt", "secret")
_HARMLESS_ENDINGS = frozenset(
    ["class", "code", "count", "id", "len", "length", "model", "reason", "reasons", "type"]
)
_TIMED = ("time", "token", "chunk")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@lru_cache(maxsize=4096)
def names_content(key: str) -> bool:
    """Whether text under this key may be a prompt, an answer or a secret."""
    parts = words(key)
    if not parts or key.startswith("taillens.condition.") or ("time" in parts and parts[-1] in _TIMED):
        return False
    if parts[-1] in ("request", "tokens"):
        return True
    return parts[-1] not in _HARMLESS_ENDINGS and any(map(_is_content_word, parts))


def _is_content_word(word: str) -> bool:
    begins = word.startswith(_CONTENT_BEGINNINGS) and not word.endswith(tuple(_HARMLESS_ENDINGS))
    return word in _CONTENT_WORDS or word.endswith(_CONTENT_ENDINGS) or begins


def storable(key: str, value: str) -> bool:
    if len(value) > MAX_TEXT or len(key) > MAX_TEXT:
        return False
    return not names_content(key) or (key.endswith("tokens") and value.isdigit())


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
