"""PromQL label selectors: the user's, and those that pick metrics by name."""

import json
import re
from collections.abc import Iterable

from taillens_data.errors import InputError

_QUOTES = "\"'`"
# The value may lack its quotes, which a shell takes away.
_MATCHER = re.compile(
    r"""\s*([A-Za-z_]\w*|"[^"\\]+")\s*(=~|!~|!=|=)\s*
        ("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`|[^\s,"'`{}=~][^\s,"'`{}]*)\s*(?:,|$)""",
    re.VERBOSE | re.ASCII,
)


def parse_selector(text: str | None) -> tuple[str, ...]:
    """The matchers of `{job="vllm", pod=~"a.*"}` or of `job=vllm`, each as PromQL."""
    rest = (text or "").strip()
    if rest.startswith("{") and rest.endswith("}"):
        rest = rest[1:-1].strip()
    matchers = []
    while rest:
        if not (match := _MATCHER.match(rest)):
            raise InputError(
                f"""{text!r} is not a label selector; write it like 'namespace="prod",pod=~"vllm-.*"'."""
            )
        label, operator, value = match.groups()
        matchers.append(f"{label}{operator}{value if value[0] in _QUOTES else _quoted(value)}")
        rest = rest[match.end() :]
    return tuple(matchers)


def equal_to(label: str, value: str) -> str:
    return f"{label}={_quoted(value)}"


def one_of(label: str, values: Iterable[str]) -> str:
    return f"{label}=~{_quoted('|'.join(map(re.escape, sorted(values))))}"


def selector_of(*matchers: str) -> str:
    return f"{{{','.join(matchers)}}}"


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
