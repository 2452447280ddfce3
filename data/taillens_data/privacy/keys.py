"""What a key says of its value. The value alone may not tell: "yes" can be an answer or a label."""

import re
from enum import Enum, auto
from functools import lru_cache

from taillens_data.privacy.text import is_phrase
from taillens_data.tables import GATEWAY_SPAN_KEYS, HARDWARE_KEYS, MAX_TOKENS_KEYS, PRIORITY_KEYS, TENANT_KEYS


class Kind(Enum):
    LISTED = auto()  # by the user
    MACHINE = auto()
    NAME = auto()
    ID = auto()
    UNKNOWN = auto()
    ABOUT_CONTENT = auto()  # only a number is kept, as under "prompt_tokens"
    CONTENT = auto()  # a prompt, an answer or an error, however short
    SECRET = auto()  # also a key that is itself a sentence or an address


LABELS = (Kind.LISTED, Kind.MACHINE, Kind.NAME, Kind.ID)

_BY_KEY = {
    **dict.fromkeys(("service.name", "service.instance.id", "host.name", "instance"), Kind.MACHINE),
    **dict.fromkeys((*TENANT_KEYS, *HARDWARE_KEYS, "hardware", "thread_label"), Kind.NAME),
    # Diagnosis reads these, so other attributes must not displace them.
    **dict.fromkeys((*GATEWAY_SPAN_KEYS, *PRIORITY_KEYS, *MAX_TOKENS_KEYS, "sampling"), Kind.ID),
}
_BY_LAST_WORD = {
    **dict.fromkeys(("replica", "pod", "version"), Kind.MACHINE),  # 1.2.0.1 is no address
    **dict.fromkeys(("tenant", "team", "org", "organization", "route", "model", "class", "stage"), Kind.NAME),
}
_ID_WORDS = ("id", "rid", "bid", "uuid", "sha", "commit")
_SECRET = re.compile(r"secret|passw|access.?key|credential", re.IGNORECASE)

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


def _names_content(key: str) -> bool:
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


@lru_cache(maxsize=4096)
def kind_of_key(key: str) -> Kind:
    if not is_phrase(key) or _SECRET.search(key):
        return Kind.SECRET
    if key in _BY_KEY:
        return _BY_KEY[key]
    *_, before, last = "", "", *words(key)
    if _names_content(key):
        return Kind.CONTENT if last != "tokens" and _names_content(last) else Kind.ABOUT_CONTENT
    subject = before if last in ("id", "name") else last
    return _BY_LAST_WORD.get(subject, Kind.ID if last in _ID_WORDS else Kind.UNKNOWN)
