"""The headers for Prometheus. Secret ones come from the environment or a file, since `ps` shows flags."""

import os
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from pathlib import Path

from taillens_collectors.core.encodings import detect_encoding
from taillens_data.errors import InputError

TOKEN, BASIC_AUTH = "TAILLENS_PROMETHEUS_TOKEN", "TAILLENS_PROMETHEUS_BASIC_AUTH"
HEADERS = "TAILLENS_PROMETHEUS_HEADERS"
_HEADER = re.compile(r"\s*([\w-]+)\s*[:=] *([!-~][ -~]*)", re.ASCII)


def headers(given: Iterable[str]) -> dict[str, str]:
    """`given` wins over the environment. Ask again for each request: Kubernetes rotates a token's file."""
    found = {"authorization": value} if (value := _authorization()) else {}
    for line in (*filter(str.strip, _secret(HEADERS).splitlines()), *given):
        if not (match := _HEADER.fullmatch(line)):
            raise InputError("A header for Prometheus must be one line of ASCII, like 'X-Scope-OrgID: team'.")
        found[match[1].lower()] = match[2].rstrip()
    return found


def redacted(text: str, sent: Mapping[str, str]) -> str:
    """A proxy may repeat the request's headers in its error."""
    for name, value in sent.items():
        secret = value.split()[-1] if name == "authorization" else value
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "…", text)
    return text


def _authorization() -> str | None:
    token, basic = _secret(TOKEN), _secret(BASIC_AUTH)
    if token and basic:
        raise InputError(f"Both {TOKEN} and {BASIC_AUTH} are set; unset one.")
    if basic:
        if ":" not in basic:
            raise InputError(f"{BASIC_AUTH} must be USER:PASSWORD.")
        return f"Basic {b64encode(basic.encode(errors='surrogateescape')).decode()}"
    if not token:
        return None
    token = token.removeprefix("Bearer ")
    if not all("!" <= character <= "~" for character in token):
        raise InputError(f"{TOKEN} must be one line of ASCII without spaces; check what it holds.")
    return f"Bearer {token}"


def _secret(variable: str) -> str:
    """The text of the file that VARIABLE_FILE names, else the variable's own."""
    if not (path := os.environ.get(f"{variable}_FILE")):
        return os.environ.get(variable, "").strip()
    try:
        raw = Path(path).expanduser().read_bytes()
    except OSError as error:  # the path is not shown, for it may be the secret itself, set by mistake
        raise InputError(f"The file that {variable}_FILE names cannot be read ({error.strerror}).") from None
    if not (text := raw.decode(detect_encoding(raw), "replace").strip()):
        raise InputError(f"The file that {variable}_FILE names is empty.")
    return text
