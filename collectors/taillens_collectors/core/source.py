"""A file or an upload as a stream of bytes: unpacked, and decoded if it is text."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import BinaryIO

from taillens_collectors.core.compression import DAMAGE_ERRORS, DECOMPRESSORS, GZIP_MAGIC, ZSTD_MAGIC
from taillens_collectors.core.encodings import detect_encoding, is_guess
from taillens_collectors.core.limits import Budget
from taillens_collectors.core.sink import Sink
from taillens_data.errors import InputError

CUT_OFF = "it is cut off or damaged at {place}; the whole records before that were read."
_STATE_ENCODING = "if names look wrong, give --encoding."
_FIRST_CHUNK = 2**12
_CHUNK = 2**18
_HEAD = 2**16
_ENCODING_SAMPLE = 2**20
_REPLACEMENT = "\ufffd"


class UnusableError(InputError):
    """A file that holds nothing to read. Among a folder's files this is only a warning."""


class SideFileError(UnusableError):
    """A file that a load tester writes beside its results. Given with those, it needs no warning."""


class Source:
    """Can be read once, as `chunks`, `lines` or `content`; `head` and `text_head` may be looked at first."""

    def __init__(
        self,
        stream: BinaryIO,
        sink: Sink,
        advance: Callable[[int], None] | None = None,
        archive_budget: Budget | None = None,
    ) -> None:
        self.name, self.options = sink.name, sink.options
        self.budget = sink.budget = archive_budget or Budget(sink.name, 0)
        self._sink, self._advance, self._in_archive = sink, advance, archive_budget is not None
        self.head, self._rest = _peek(self._read(stream), len(ZSTD_MAGIC))
        for _ in range(2):  # a browser or a transfer tool may have packed it once more
            if self.head.startswith((GZIP_MAGIC, ZSTD_MAGIC)):
                decompress = DECOMPRESSORS["gzip" if self.head.startswith(GZIP_MAGIC) else "zstd"]
                self.head, self._rest = _peek(self._unpacked(decompress(self.chunks())), len(ZSTD_MAGIC))
        self.head, self._rest = _peek(self.chunks(), _HEAD)

    def chunks(self) -> Iterator[bytes]:
        return chain([self.head], self._rest)

    def whole(self, chunks: Iterable[bytes] | None = None) -> bytes:
        """The file, or these chunks of it, as one record of limited size."""
        data = io.BytesIO()
        for chunk in self.chunks() if chunks is None else chunks:
            self.budget.check_whole(data.tell() + len(chunk))
            data.write(chunk)
        return data.getvalue()

    @cached_property
    def content(self) -> bytes:
        return self.whole()

    @cached_property
    def encoding(self) -> str:
        if stated := self.options.encoding:
            return stated
        more, rest = _peek(self._rest, _ENCODING_SAMPLE)
        sample, self._rest = self.head + more, chain([more], rest)
        return detect_encoding(sample)

    @cached_property
    def text_head(self) -> str:
        decoded = self.head.decode(self.encoding, "replace").removeprefix("\ufeff")
        return decoded.replace("\r\n", "\n").replace("\r", "\n")

    def text_ahead(self, most: int) -> Iterator[str]:
        """Ever longer beginnings of the text, up to `most` bytes past the head. The file is not used up."""
        yield self.text_head
        for size in (_ENCODING_SAMPLE, most):
            more, rest = _peek(self._rest, size)
            self._rest = chain([more], rest)
            yield (self.head + more).decode(self.encoding, "replace").replace("\r", "\n")

    def lines(self) -> Iterator[str]:
        """Each ends in a newline, but for a last line that has none."""
        for block in self.blocks():
            *ended, last = block.split("\n")
            yield from (line + "\n" for line in ended)
            if last:
                yield last

    def blocks(self) -> Iterator[str]:
        """The same text as `lines` gives, many whole lines at a time."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        pieces: list[str] = []
        size = 0
        for text in chain(filter(None, self._decoded()), [""]):
            ended, newline, rest = newlines.decode(text, final=not text).rpartition("\n")
            if newline:
                block = "".join([*pieces, ended, newline])
                pieces, size = [], 0
                # Files joined with `cat` keep each one's byte order mark.
                yield block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
            pieces.append(rest)
            size += len(rest)
            self.budget.check_whole(size)
        if last := "".join(pieces).removeprefix("\ufeff").rstrip("\x00\x1a"):
            yield last

    def _decoded(self) -> Iterator[str]:
        encoding, stated = self.encoding, self.options.encoding
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        for chunk in self.chunks():
            try:
                text = decoder.decode(chunk)
            except UnicodeError:  # UTF-16 and UTF-32 need a byte order mark
                raise InputError(f"{self.name} is not in {encoding}; give another --encoding.") from None
            if not stated and is_guess(encoding) and not text.isascii():
                self._sink.note(f"it is not Unicode, and was read as {encoding}; {_STATE_ENCODING}")
            elif _REPLACEMENT in text and not _holds_replacement(chunk, encoding):
                self._sink.note(f"bytes that are not {encoding} were replaced; {_STATE_ENCODING}")
            yield text

    def _read(self, stream: BinaryIO) -> Iterator[bytes]:
        """The first chunks are small, since each adds to the budget."""
        size = _FIRST_CHUNK
        while chunk := stream.read(min(size, _CHUNK)):
            size += len(chunk)
            if not self._in_archive:
                self.budget.file_bytes += len(chunk)
            if self._advance:
                self._advance(len(chunk))
            yield chunk

    def _unpacked(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        size = 0
        try:
            for chunk in chunks:
                size += len(chunk)
                yield self.budget.spend_on(chunk)
        except DAMAGE_ERRORS:
            if not size:
                raise InputError(
                    f"{self.name}: the compressed data is damaged from its start; copy the file again."
                ) from None
            self._sink.note(CUT_OFF.format(place=f"unpacked byte {size:,}"))


def _holds_replacement(chunk: bytes, encoding: str) -> bool:
    """A model's answer may itself hold the replacement character."""
    spelled = _REPLACEMENT.encode(encoding, "ignore")[-2:]
    return bool(spelled) and spelled in chunk


def _peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    head = bytearray()
    for chunk in chunks:
        head += chunk
        if len(head) >= size:
            break
    return bytes(head[:size]), chain([bytes(head[size:])], chunks)
