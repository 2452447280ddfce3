"""Pushes OTLP with the SDK's exporters, which bring their retries, headers and TLS settings."""

import logging
import queue
import threading
import time
from contextlib import suppress
from typing import Any

from opentelemetry.sdk.metrics.export import MetricsData

from taillens_probe.spans import Batch

logger = logging.getLogger("taillens_probe")

MAX_WAITING_EXPORTS = 128
TRACES_PATH = "/v1/traces"
HTTP_PORT = 4318


class PushOutput:
    """Over HTTP when the endpoint ends in /v1/traces or in OTLP's HTTP port, and over gRPC otherwise."""

    def __init__(self, endpoint: str) -> None:
        spans, metrics = _exporters(endpoint.rstrip("/"))
        # A thread each, so that a backend without metrics does not hold up the spans.
        self._spans, self._metrics = _Sender(spans), _Sender(metrics)

    @property
    def dropped(self) -> int:
        return self._spans.dropped

    def send_spans(self, batch: Batch) -> None:
        self._spans.send(batch.spans, batch.records)

    def send_metrics(self, metrics: MetricsData) -> None:
        self._metrics.send(metrics, 0)

    def close(self, deadline: float) -> None:
        self._spans.close(deadline)
        self._metrics.close(deadline)


class _Sender:
    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self._queue: queue.Queue[tuple[Any, int] | None] = queue.Queue(MAX_WAITING_EXPORTS)
        self._offered = self._refused = self._failed = self._delivered = 0
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="taillens-probe-push", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._offered - self._delivered if self._closed else self._refused + self._failed

    def send(self, payload: Any, records: int) -> None:
        self._offered += records
        try:
            self._queue.put_nowait((payload, records))
        except queue.Full:
            self._refused += records

    def close(self, deadline: float) -> None:
        with suppress(queue.Full):
            self._queue.put(None, timeout=max(0.0, deadline - time.monotonic()))
        self._thread.join(max(0.0, deadline - time.monotonic()))
        self._closed = True
        self._exporter.shutdown()

    def _run(self) -> None:
        while (item := self._queue.get()) is not None and not self._closed:
            payload, records = item
            try:
                delivered = self._exporter.export(payload).name == "SUCCESS"
            except Exception as error:  # older exporters raise when the connection is refused
                logger.debug("An export failed: %r", error)
                delivered = False
            if delivered:
                self._delivered += records
            else:
                self._failed += records


def _exporters(endpoint: str) -> tuple[Any, Any]:
    if endpoint.endswith(f":{HTTP_PORT}"):
        endpoint += TRACES_PATH
    if endpoint.endswith(TRACES_PATH):
        endpoint = endpoint if "://" in endpoint else f"http://{endpoint}"
        from opentelemetry.exporter.otlp.proto.http import metric_exporter as http_metrics
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_traces

        metrics_url = endpoint.removesuffix(TRACES_PATH) + "/v1/metrics"
        return http_traces.OTLPSpanExporter(endpoint), http_metrics.OTLPMetricExporter(metrics_url)

    from opentelemetry.exporter.otlp.proto.grpc import metric_exporter, trace_exporter

    insecure = not endpoint.startswith("https://")
    return (
        trace_exporter.OTLPSpanExporter(endpoint, insecure=insecure),
        metric_exporter.OTLPMetricExporter(endpoint, insecure=insecure),
    )
