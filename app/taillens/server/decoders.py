"""Decodes large exports in child processes.

Decoding is most of ingest's work and holds the GIL. In the server's own process it would cap ingest at one
core and stall the pages. A child reads requests from its standard input, so it ends when the server does,
however that ends. Pickle crosses only these pipes, never the network.
"""

import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
from contextlib import suppress
from typing import IO, Any, cast

from taillens_collectors import live
from taillens_collectors.core.options import ReadOptions
from taillens_collectors.receivers.exports import Export, Reason, RefusedError, Telemetry
from taillens_data.errors import InputError
from taillens_data.wire import decode_rows, encode_rows

_SMALL_BYTES = 64 * 1024  # about 100 spans: a quiet server starts no child at all
_MAX_CHILDREN = 4
_WAIT_S = 4.0
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # an export's own objects are freed without one


class Decoders:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._children = [_Child() for _ in range(min(_MAX_CHILDREN, os.cpu_count() or 1))]
        self._idle: queue.LifoQueue[_Child] = queue.LifoQueue()  # the next starts only when one is not enough
        for child in self._children:
            self._idle.put(child)

    def decode(self, export: Export) -> live.Decoded:
        if len(export.body) <= _SMALL_BYTES:
            return _decode(export, self._options)
        try:
            child = self._idle.get(timeout=_WAIT_S)
        except queue.Empty:
            raise RefusedError(
                Reason.BUSY, "Exports come faster than they can be read; retry shortly."
            ) from None
        try:
            return child.decode(export, self._options)
        finally:
            self._idle.put(child)

    def close(self) -> None:
        for child in self._children:
            child.stop()


class _Child:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def decode(self, export: Export, options: ReadOptions) -> live.Decoded:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            _send((export, options), cast(IO[bytes], self._process.stdin))
            answer: dict[str, Any] | InputError = pickle.load(cast(IO[bytes], self._process.stdout))
        except BaseException:
            self.stop()
            raise
        if isinstance(answer, InputError):
            raise answer
        return live.Decoded(rows=decode_rows(answer.pop("rows"), validate=False), **answer)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()


def _decode(export: Export, options: ReadOptions) -> live.Decoded:
    decode = live.decode_traces if export.telemetry is Telemetry.TRACES else live.decode_metrics
    return decode(export.body, json=export.is_json, options=options)


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _answer_requests() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group; the server drains first
        signal.signal(stop, signal.SIG_IGN)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):
        while True:
            export, options = pickle.load(sys.stdin.buffer)
            try:
                batch = _decode(export, options)
                # Arrow's own encoding is several times as fast as pickling each column.
                _send({**vars(batch), "rows": encode_rows(batch.rows)}, sys.stdout.buffer)
            except InputError as error:
                _send(InputError(str(error)), sys.stdout.buffer)


if __name__ == "__main__":
    _answer_requests()
