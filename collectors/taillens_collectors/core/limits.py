"""Limits on what a file may unpack into. Real requests all differ, so they compress only so far."""

import math
from collections import Counter

from taillens_data.errors import InputError

# The most that one byte of a file may give. Packed traces, logs and tables give a tenth of these, or less.
PER_BYTE = {
    "bytes": 5000,  # every row may repeat one long prompt
    "values": 100,
    "cells": 100,
    "XML tags": 10,  # each takes much longer to read than a value
    "rows": 10,
}
MAX_WHOLE = 2**30  # of what is held in memory at once: a line, a message, a document or an archive
_WHOLE_PER_BYTE = 500
_ALWAYS_WHOLE = 2**26
_GRACE_BYTES = 10_000  # added to a file's size, so that a small one may be as repetitive as it likes
# One of these comes with each value: in protobuf, a small tag or length, and in text, a separator.
_VALUE_MARKS = bytes(range(32)) + b",;|[{"
_OTHER_BYTES = bytes(sorted(set(range(256)) - set(_VALUE_MARKS)))


class Budget:
    """The limit for one file and all that is packed in it. It grows with the bytes read so far."""

    def __init__(self, name: str, file_bytes: float = math.inf) -> None:
        self._name, self.file_bytes = name, file_bytes
        self._spent = Counter[str]()

    def check(self, kind: str, amount: int) -> None:
        if amount > PER_BYTE[kind] * (self.file_bytes + _GRACE_BYTES):
            raise self._absurd(kind, PER_BYTE[kind])

    def spend(self, kind: str, amount: int) -> None:
        self._spent[kind] += amount
        self.check(kind, self._spent[kind])

    def spend_on(self, unpacked: bytes) -> bytes:
        self.spend("bytes", len(unpacked))
        self.spend("values", len(unpacked.translate(None, _OTHER_BYTES)))
        return unpacked

    def check_whole(self, size: int) -> None:
        if size > MAX_WHOLE:
            raise InputError(
                f"{self._name} needs over {MAX_WHOLE >> 20:,} MiB read at once; "
                "unpack it if it is an archive, or else split it, or write a line for each record."
            )
        if size > max(_ALWAYS_WHOLE, _WHOLE_PER_BYTE * self.file_bytes):
            raise self._absurd("bytes in one piece", _WHOLE_PER_BYTE)

    def _absurd(self, kind: str, per_byte: int) -> InputError:
        return InputError(
            f"{self._name} unpacks into over {per_byte:,} {kind} for each of its own bytes, far more than "
            "real requests do; if it is right, give it as plain CSV or JSON lines."
        )
