"""Tells identifiers and names from sentences, addresses and credentials, in any script."""

import re
from functools import lru_cache
from hashlib import blake2b
from urllib.parse import unquote_plus

MAX_TEXT = 256  # readers cut text to this length, so none this long is whole
MAX_IDENTIFIER = 64
_MAX_PHRASE_WORDS = 3  # "Data Science", but not "Summarise my divorce papers"
_MAX_NAME_WORDS = 8  # "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"

_AT = re.compile(r"(?:@|%40|\uff20)")
_EMAIL = re.compile(r"[^\s@/\\:=,;<>()\[\]\"'?&|]{1,64}" + _AT.pattern + r"(?:[\w-]{1,63}\.)+[^\W\d_]{2,}")
_OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"
_IPV4 = rf"(?<!\d)(?!0\.)(?:{_OCTET}\.){{3}}{_OCTET}(?!\d)"
_IPV6 = r"(?<![0-9a-z])(?:(?:H:){7}H|(?:H:){1,7}(?::H){1,6})(?![0-9a-z])".replace("H", "[0-9a-f]{1,4}")
_IP = re.compile(f"{_IPV4}|{_IPV6}", re.IGNORECASE)
_CREDENTIAL_FORMS = (
    r"\b(?:[spr]k[-_]|gh[pousr]_|github_pat_|glpat-|hf_|gsk_|nvapi-|xai-|xox[a-z]-|AIza|ya29\.)"
    r"[\w.-]*[A-Za-z0-9]{16}[\w.-]*",
    r"\bsk-[\w-]*[A-Z0-9][\w-]{7,}",  # gateways issue short ones
    r"(?:AKIA|ASIA)[A-Z0-9]{12,}|akia[a-z0-9]{16}",
    r"eyJ[\w-]{8,}[\w.-]*",  # a JSON Web Token
    r"\b[Bb]earer [\w.+/=~-]+|\bBasic [A-Za-z0-9+/]{16,}=*",
    r"(?i:api.?key|access.?token|secret|passw\w*)=[^\s&,]+",
)
_LOGIN = re.compile(r"[^\s/:@]+:[^\s/@]+@")  # a URL's user and password
# Arrow runs this pattern and the next too, so they have no look-around.
CREDENTIAL = re.compile("|".join(_CREDENTIAL_FORMS))
RANDOM = re.compile(r"[A-Za-z0-9]{20}|(?:[a-z][A-Z].*){4}")  # with a digit, it may be a credential too

_NOT_IN_IDENTIFIER = re.compile(r"[\s\u200b\"'<>{}\[\](),;=&@?!\\|、「」\uff0c\uff1a\uff1b]")
_SENTENCE_END = re.compile(r"[\n。؟।\uff01\uff1f]| .*[?!](?: |$)")
# Pronouns, particles and question words, which tell a short sentence without spaces from a name.
_SENTENCE_WORD = re.compile("[我你您吗嗎呢怎を]|什[么麼]|私[はのが]|です|ます|して|ください|ฉัน|ครับ|ค่ะ|อะไร")
# Scripts that are written without spaces, and about how many characters make a word.
_UNSPACED = (
    (re.compile(r"[\u3040-\u309f\u3400-\u9fff\U00020000-\U0003ffff]"), 2),  # hiragana and Han
    (re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u30a0-\u30ff\uff66-\uff9f]"), 5.5),  # Thai to Khmer; katakana
)
_QUOTED = re.compile(r"""(?<!\w)(['"])(.*?)(?:\1(?!\w)|\Z)""", re.DOTALL)
_HEX_ID = re.compile(r"[0-9a-f-]{1,64}")
_URL_QUERY = re.compile(r"^(\S*?/\S*?)\?.*", re.DOTALL)


def pseudonym(text: str, prefix: str = "text", size: int = 6) -> str:
    """The same text gives the same one everywhere, so requests can still be grouped by it."""
    return f"{prefix}-{blake2b(text[:MAX_TEXT].encode(errors='replace'), digest_size=size).hexdigest()}"


def without_addresses(text: str, *, keep_ip: bool = False) -> str:
    """With a pseudonym in place of each credential, e-mail address and IP address."""
    text = CREDENTIAL.sub(lambda found: pseudonym(found[0], "credential"), text)
    if "." not in text and ":" not in text:  # as in most ids, on which the other patterns would be slow
        return text
    if _AT.search(text):
        text = _LOGIN.sub(lambda found: pseudonym(found[0], "credential"), text)
        text = _EMAIL.sub(lambda found: pseudonym(found[0], "email"), text)
    # Anyone can hash all IPv4 addresses, so this pseudonym is short enough for 256 of them to share it.
    return text if keep_ip else _IP.sub(lambda found: pseudonym(found[0], "ip", size=3), text)


def _has_at_most(words: int, text: str) -> bool:
    if len(text) >= MAX_TEXT or _SENTENCE_END.search(text := unquote_plus(text)):
        return False
    unspaced = 0 if text.isascii() else sum(len(script.findall(text)) / size for script, size in _UNSPACED)
    return max(len(text.split()), unspaced) <= words


def _is_few_words(text: str) -> bool:
    return _has_at_most(_MAX_PHRASE_WORDS, text) and not _SENTENCE_WORD.search(text)


@lru_cache(maxsize=4096)
def is_phrase(text: str) -> bool:
    """A few words that are no sentence, no address and no credential."""
    if len(text) > MAX_IDENTIFIER or (RANDOM.search(text) and re.search(r"\d", text)):
        return False
    return _is_few_words(text) and without_addresses(text) == text


@lru_cache(maxsize=4096)
def is_identifier(text: str) -> bool:
    return is_phrase(text) and not _NOT_IN_IDENTIFIER.search(unquote_plus(text))


@lru_cache(maxsize=4096)
def as_id(text: str) -> str:
    """What is stored of the id of a request, a session or a user."""
    if _HEX_ID.fullmatch(text):  # the commonest by far, and each is new to the cache
        return text
    return without_addresses(text) if _is_few_words(text) else pseudonym(text)


@lru_cache(maxsize=4096)
def as_name(text: str, *, keep_ip: bool = False) -> str:
    """What is stored of the name of a tenant, a route or a model."""
    text = _URL_QUERY.sub(r"\1", text)
    return (
        without_addresses(text, keep_ip=keep_ip) if _has_at_most(_MAX_NAME_WORDS, text) else pseudonym(text)
    )


def as_machine(text: str) -> str:
    """What is stored of a replica's name. An IP address in it is the machine's, not a user's."""
    return as_name(text, keep_ip=True)


def quotable(name: str) -> str:
    """A key or a span's name, for a message. Of one that is itself private, enough to find it by."""
    return name if is_phrase(name) else f"{without_addresses(name[:MAX_TEXT])[:4]}…"


def without_quotes(message: str) -> str:
    """A message without the sentences that it quotes."""
    return _QUOTED.sub(lambda quote: quote[0] if is_phrase(quote[2]) else "'…'", message)
