"""The thread that empties the buffer, takes samples and hands both to the outputs."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from opentelemetry.sdk.metrics.export import MetricsData

from taillens_probe.file import FileOutput
from taillens_probe.pull import PullServer
from taillens_probe.push import PushOutput
from taillens_probe.records import Reading, Sample
from taillens_probe.spans import Batch, Encoder
from taillens_probe.tracker import RequestTracker

logger = logging.getLogger("taillens_probe")

SAMPLE_INTERVAL_S = 0.25


class Output(Protocol):
    @property
    def dropped(self) -> int:
        """Records that it accepted and lost later."""

    def send_spans(self, batch: Batch) -> None: ...

    def send_metrics(self, metrics: MetricsData) -> None: ...

    def close(self, deadline: float) -> None: ...


def open_outputs(
    endpoint: str | None, file: str | os.PathLike[str] | None, host: str, port: int | None
) -> list[Output]:
    outputs: list[Output] = []
    try:
        if file is not None:
            outputs.append(FileOutput(file))
        if port is not None:
            outputs.append(PullServer(host, port))
        if endpoint is not None:
            outputs.append(PushOutput(endpoint))
    except Exception:
        for output in outputs:
            output.close(time.monotonic())
        raise
    return outputs


class Exporter:
    def __init__(
        self,
        tracker: RequestTracker,
        encoder: Encoder,
        outputs: Sequence[Output],
        read: Callable[[], list[Reading]],
        interval_s: float,
    ) -> None:
        self._tracker = tracker
        self._encoder = encoder
        self._outputs = outputs
        self._read = read
        self._interval_s = interval_s
        self._samples: list[Sample] = []
        self._lost = 0
        self._logged_failures: set[str] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="taillens-probe", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._lost + sum(output.dropped for output in self._outputs)

    def close(self, timeout_s: float) -> None:
        if self._closing.is_set():
            return
        deadline = time.monotonic() + timeout_s
        self._closing.set()
        self._thread.join(timeout_s)
        for output in self._outputs:
            self._attempt("close an output", output.close, deadline)

    def _run(self) -> None:
        due = 0.0
        while True:
            final = self._closing.is_set()
            self._tracker.drain()
            flush = final or time.monotonic() >= due
            if flush:
                due = time.monotonic() + self._interval_s
                self._attempt("encode spans", self._send_spans, final)
            self._attempt("take a sample", self._sample, flush)
            if final:
                return
            self._closing.wait(min(SAMPLE_INTERVAL_S, self._interval_s))

    def _send_spans(self, final: bool) -> None:
        requests, steps = self._tracker.take(final=final)
        unsent = len(requests) + len(steps)
        try:
            for batch in self._encoder.batches(requests, steps):
                unsent -= batch.records
                for output in self._outputs:
                    if not self._attempt("write spans", output.send_spans, batch):
                        self._lost += batch.records
        finally:
            self._lost += unsent

    def _sample(self, flush: bool) -> None:
        readings = [
            replace(r, value=r.value + self.dropped) if r.name == "probe_dropped_total" else r
            for r in self._read()
        ]
        self._samples.append(Sample(time.time_ns(), readings))
        if flush:
            samples, self._samples = self._samples, []
            metrics = self._encoder.metrics(samples)
            for output in self._outputs:
                self._attempt("write metrics", output.send_metrics, metrics)

    def _attempt(self, what: str, action: Callable[..., None], *args: object) -> bool:
        """One failure, such as a full disk, must neither end this thread nor flood the engine's log."""
        try:
            action(*args)
        except Exception as error:
            if what not in self._logged_failures:
                self._logged_failures.add(what)
                logger.warning(
                    "The probe could not %s (%r). It carries on, and counts its losses.", what, error
                )
            return False
        return True
