"""A result as JSON, the same from a command and from the server."""

import json
import math

import msgspec


def json_text(result: object, **more: object) -> str:
    """In ASCII, so that no name can control the terminal and no locale can garble it."""
    value = msgspec.to_builtins(result)
    return json.dumps(_finite(value | msgspec.to_builtins(more) if more else value), indent=2)


def json_line(row: object) -> str:
    try:
        return json.dumps(row, default=str, allow_nan=False) + "\n"
    except ValueError:  # rare, and searching every row would take longer than writing it
        return json.dumps(_finite(row), default=str) + "\n"


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
