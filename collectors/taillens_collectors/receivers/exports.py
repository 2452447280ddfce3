"""What both transports share: an export, its receipt, the ways to refuse it, and the limits."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

from google.protobuf.message import Message
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from taillens_data.errors import InputError

MIB = 2**20
MAX_EXPORTS_IN_FLIGHT = 16  # per transport; more wait their turn
RETRY_AFTER_S = 1  # an SDK drops the batch if told to wait beyond its 10 s deadline

_log = logging.getLogger(__name__)


class Telemetry(StrEnum):
    TRACES = "traces"
    METRICS = "metrics"


# The response's type, and its field for the number of rejected records.
_RESPONSES: dict[Telemetry, tuple[Callable[..., Message], str]] = {
    Telemetry.TRACES: (ExportTraceServiceResponse, "rejected_spans"),
    Telemetry.METRICS: (ExportMetricsServiceResponse, "rejected_data_points"),
}


class Reason(StrEnum):
    """Why a whole export was refused. Senders retry only `busy`."""

    INVALID = "invalid"
    UNSUPPORTED = "unsupported"
    TOO_LARGE = "too_large"
    UNAUTHORIZED = "unauthorized"
    BUSY = "busy"


# HTTP's status, and the name of gRPC's.
_STATUSES = {
    Reason.INVALID: (400, "INVALID_ARGUMENT"),
    Reason.UNAUTHORIZED: (401, "UNAUTHENTICATED"),
    Reason.TOO_LARGE: (413, "RESOURCE_EXHAUSTED"),
    Reason.UNSUPPORTED: (415, "INVALID_ARGUMENT"),
    Reason.BUSY: (503, "UNAVAILABLE"),
}


class RefusedError(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.status, self.code = _STATUSES[reason]


@dataclass(frozen=True)
class Export:
    telemetry: Telemetry
    body: bytes  # unpacked
    is_json: bool = False


@dataclass(frozen=True)
class Receipt:
    """The export is committed, except for `rejected` records, which a retry would not help."""

    rejected: int = 0
    message: str = ""

    def response(self, telemetry: Telemetry) -> Message:
        response, count = _RESPONSES[telemetry]
        if self.rejected or self.message:
            return response(partial_success={count: self.rejected, "error_message": self.message})
        return response()


class Intake:
    """Hands exports to `handle`, which returns once they are committed, and bounds the bytes held."""

    def __init__(
        self,
        handle: Callable[[Export], Receipt],
        *,
        on_refused: Callable[[RefusedError], None],
        max_export_bytes: int,
        max_buffered_bytes: int,
    ) -> None:
        self.on_refused = on_refused
        self.max_export_bytes = max_export_bytes
        self._handle = handle
        self._free = max_buffered_bytes
        self._lock = threading.Lock()

    def deliver(self, export: Export) -> Receipt:
        try:
            return self._handle(export)
        except RefusedError:
            raise
        except InputError as error:
            raise RefusedError(Reason.INVALID, str(error)) from error
        except Exception as error:
            # Our own fault. A 500 would lose the batch for good; a retry might not.
            _log.exception("An export could not be handled.")
            raise RefusedError(Reason.BUSY, "The server failed on this export; see its log.") from error

    def check_size(self, size: int) -> None:
        if size > self.max_export_bytes:
            raise RefusedError(
                Reason.TOO_LARGE,
                f"The export is over {self.max_export_bytes / MIB:g} MiB, packed or unpacked; "
                "send smaller batches or raise limits.max_export_mib.",
            )

    @contextmanager
    def buffering(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that claims bytes from the shared budget until the block ends."""
        held = 0

        def claim(size: int) -> None:
            nonlocal held
            with self._lock:
                if size > self._free:
                    raise RefusedError(Reason.BUSY, "Too much is waiting to be stored; retry shortly.")
                self._free -= size
            held += size

        try:
            yield claim
        finally:
            with self._lock:
                self._free += held
