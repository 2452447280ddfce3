"""JSON as it is really saved: lines, one document, documents end to end, or any of them cut short."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec

from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import CUT_OFF, Source
from taillens_data.errors import InputError
from taillens_data.privacy.text import without_quotes

Json = dict[str, Any]
Record = tuple[str, Json]  # with its place in the file
T = TypeVar("T")

_START = re.compile(r'^(?:\{\s*["}]|\[\s*[\[{\]])', re.MULTILINE)
_VALUE = re.compile(r'\{\s*(?:["}]|\Z)|\[\s*(?:[\[{\]]|\Z)')
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]')
_SEPARATORS = re.compile(r"[\s,\x1e]*")
_SURROGATE = re.compile(r"\\\\|(\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
_MANY_CONTAINERS = 10**6
_MIN_CONTAINER_TEXT = 8  # an object or a list takes about 100 bytes of memory, however short its text
_RECORD_LISTS = ('"spans"', '"successful"', '"errored"', '"requests"', '"records"', '"rows"')


@dataclass(frozen=True)
class JsonFormat:
    name: str
    matches: Callable[[Json], bool]
    read: Callable[[Iterable[Record], Sink], None]


def looks_like_json(head: str) -> bool:
    """Log lines may come first, as in a program's console output."""
    return bool(_START.search(head.lstrip(" \t\n\x1e")))


def converted(value: object, shape: type[T], place: str, sink: Sink) -> T | None:
    """The value in the given shape, or None after counting it as malformed."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except (msgspec.ValidationError, OverflowError, RecursionError) as error:
        sink.reject("malformed record", f"{place}: {without_quotes(str(error)[:200])}")
        return None


def each(records: Iterable[Record], shape: type[T], sink: Sink) -> Iterator[tuple[str, T]]:
    for place, record in records:
        if (value := converted(record, shape, place, sink)) is not None:
            yield place, value


def records(source: Source, sink: Sink, fast_path: Callable[[str], Json | None]) -> Iterator[Record]:
    """The objects in a file, with top-level arrays opened. `fast_path` may parse a text first."""
    numbered = enumerate(source.lines(), 1)
    lines = ((number, _checked(line, source)) for number, line in numbered if not line.isspace())
    opening = list(islice(lines, 20))
    starts = [line.strip(" \t\n\x1e") for _, line in opening if line.lstrip(" \t\x1e")[:1] in ("{", "[")]
    multiline = not starts or _is_opening(starts[0], starts[1:])
    blocks = _blocks(chain(opening, lines), source) if multiline else chain(opening, lines)
    for number, block in blocks:
        for value in [known] if (known := fast_path(block)) else _values(block, number, sink):
            if isinstance(value, dict):
                yield f"line {number}", value
            elif isinstance(value, list):
                items = chain.from_iterable(item if isinstance(item, list) else [item] for item in value)
                for index, item in enumerate(items, 1):
                    if isinstance(item, dict):
                        yield f"record {index}", item
                    elif item is not None:
                        sink.reject("malformed record", f"record {index}")


def _checked(text: str, source: Source) -> str:
    most = max(_MANY_CONTAINERS, len(text) // _MIN_CONTAINER_TEXT)
    if len(text) > most and text.count("{") + text.count("[") > most:
        raise InputError(f"{source.name} holds millions of nearly empty objects or lists; check the export.")
    return text


def _is_opening(line: str, later: list[str]) -> bool:
    """Whether a document goes on past this line, as opposed to one damaged line among whole ones."""
    if line.endswith(("{", "[")) or (line.startswith("[") and line.endswith(",")):
        return True
    return _parse(line) is None and not (later and _parse(later[0]) is not None)


def _parse(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


def json_object(data: bytes) -> Json:
    """One whole object. A NaN or a broken character in it spoils only that value. Raises `ValueError`."""
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError):
        value = json.loads(_without_lone_surrogates(data.decode("utf-8-sig", "replace")), strict=False)
    if not isinstance(value, dict):
        raise ValueError(f"it is of type {type(value).__name__}")
    return value


def _without_lone_surrogates(text: str) -> str:
    return _SURROGATE.sub(lambda match: match[0] if match[1] or len(match[0]) == 2 else "?", text)


def _blocks(lines: Iterable[tuple[int, str]], source: Source) -> Iterator[tuple[int, str]]:
    """Indented documents, each ending at a bracket in the first column."""
    block: list[str] = []
    first = size = 0
    for number, line in lines:
        first = first or number
        block.append(line)
        size += len(line)
        source.budget.check_whole(size)
        if line.rstrip() in ("}", "]") and len(block) > 2 and block[-2][0] in " \t" and block[0][0] != "[":
            yield first, _checked("".join(block), source)
            block, first, size = [], 0, 0
    if block:
        yield first, _checked("".join(block), source)


def _values(text: str, line: int, sink: Sink) -> Iterator[object]:
    if (value := _parse(text)) is not None:
        yield value
        return
    # The standard parser also takes NaN and Infinity, and says where it stopped.
    text = _without_lone_surrogates(text)
    decoder = json.JSONDecoder(strict=False)
    position = counted = 0
    while (position := _skip_separators(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if not _VALUE.match(text, position):
            following = _START.search(text, position + 1)
            end = following.start() if following else len(text)
            if text.find('":', position, end) >= 0:
                sink.reject("piece of a record", f"line {line}")
            elif not text.startswith(("#", "//"), position):
                sink.note("text that is not JSON was left out.")
            position = end
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            stop = error.pos if isinstance(error, json.JSONDecodeError) else position
            line += text.count("\n", position, min(stop, len(text.rstrip())))
            if text.endswith("\n") and text.count("\n") == 1:
                sink.reject("line of damaged JSON", f"line {line}")
            else:
                sink.note(CUT_OFF.format(place=f"line {line}"))
            yield _salvaged(text[position:stop], decoder)
            return
        yield value


def _skip_separators(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position


def _salvaged(text: str, decoder: json.JSONDecoder) -> object:
    """Repairs a truncated document: cuts it after its last whole record, and closes the open brackets."""
    closers: list[str] = []
    holds_records: list[bool] = []
    previous, end, closing = "", 0, ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("{", "["):
            if len(closers) > 100:
                break
            holds_records.append(token == "[" and (previous in _RECORD_LISTS or "}" not in closers))
            closers.append("}" if token == "{" else "]")
        elif token in ("}", "]") and closers:
            closers.pop()
            holds_records.pop()
            if holds_records and holds_records[-1]:
                end, closing = match.end(), "".join(reversed(closers))
        previous = token
    try:
        return decoder.decode(text[:end] + closing)
    except ValueError:
        return None
