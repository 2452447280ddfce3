"""Turns records into the SDK's spans and metrics."""

import os
import random
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from opentelemetry.sdk.metrics import export as metrics
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from taillens_probe.packing import pack
from taillens_probe.records import Request, Sample, Step
from taillens_probe.version import __version__

SCOPE = InstrumentationScope("taillens_probe", __version__)
REQUEST_SPAN = "taillens.request"
SCHEDULER_SPAN = "taillens.scheduler"
STEPS_SPAN = "taillens.steps"
METRIC_PREFIX = "taillens_"

# Small enough for one export to stay under gRPC's 4 MiB and to encode in a few milliseconds.
REQUESTS_PER_BATCH = 256

T = TypeVar("T")


class GilYieldingList(list[T]):
    """A list that releases the GIL while it is iterated.

    Otherwise the engine's thread would wait up to 5 ms for an export, and the probe would add a tail.
    """

    def __iter__(self) -> Iterator[T]:
        for position, item in enumerate(super().__iter__()):
            if position % 8 == 7:
                time.sleep(0)
            yield item


@dataclass(frozen=True)
class Batch:
    spans: Sequence[ReadableSpan]
    records: int  # requests and steps, for the count of drops


def make_resource(engine: str | None, rank: int | None, conditions: Mapping[str, object]) -> Resource:
    attributes = {
        "service.name": engine or "engine",
        "service.instance.id": str(uuid.uuid4()),
        "host.name": socket.gethostname(),
        "process.pid": os.getpid(),
        "taillens.engine": engine,
        "taillens.data_parallel_rank": rank,
        **{f"taillens.condition.{key}": str(value) for key, value in conditions.items() if value is not None},
    }
    return Resource(_known(attributes)).merge(OTELResourceDetector().detect())


class Encoder:
    """Builds finished spans directly: a tracer would cost several times as much, and might sample."""

    def __init__(self, resource: Resource, model: str | None, request_span: str) -> None:
        self._resource = resource
        self._model = model
        self._request_span = request_span
        self._started_ns = time.time_ns()
        # Not the shared generator: engines seed it, and two replicas would then draw the same ids.
        self._random = random.Random()

    def batches(self, requests: list[Request], steps: list[Step]) -> Iterator[Batch]:
        for packed in pack(GilYieldingList(steps)):
            attributes = {STEPS_SPAN: packed.text}
            span = self._span(STEPS_SPAN, None, packed.start_ns, packed.end_ns, attributes=attributes)
            yield Batch([span], packed.count)
        for first in range(0, len(requests), REQUESTS_PER_BATCH):
            some = GilYieldingList(requests[first : first + REQUESTS_PER_BATCH])
            yield Batch(
                GilYieldingList(span for request in some for span in self._request_spans(request)), len(some)
            )

    def metrics(self, samples: Sequence[Sample]) -> metrics.MetricsData:
        points = defaultdict(list)
        for sample in samples:
            for reading in sample.readings:
                labels = {"gpu": reading.series} if reading.series else {}
                point = metrics.NumberDataPoint(labels, self._started_ns, sample.time_ns, reading.value)
                points[reading.name].append(point)
        scope = metrics.ScopeMetrics(SCOPE, GilYieldingList(_metric(*item) for item in points.items()), "")
        return metrics.MetricsData([metrics.ResourceMetrics(self._resource, [scope], "")])

    def _request_spans(self, request: Request) -> Iterator[ReadableSpan]:
        assert request.end_ns is not None
        root = self._span(
            self._request_span,
            _remote_parent(request.traceparent),
            request.arrival_ns,
            request.end_ns,
            attributes=_request_attributes(request, self._model),
            kind=SpanKind.SERVER,
            status=Status(StatusCode.ERROR if request.outcome in ("failed", "refused") else StatusCode.UNSET),
        )
        yield root
        if self._request_span == REQUEST_SPAN and request.outcome != "refused":
            for name, (start_ns, end_ns) in _phases(request).items():
                if start_ns is not None:
                    yield self._span(name, root.context, start_ns, end_ns or request.end_ns)

    def _span(
        self, name: str, parent: SpanContext | None, start_ns: int, end_ns: int, **fields: Any
    ) -> ReadableSpan:
        trace_id = parent.trace_id if parent else self._random.getrandbits(128) or 1
        context = SpanContext(trace_id, self._random.getrandbits(64) or 1, False, _SAMPLED)
        return ReadableSpan(
            name,
            context,
            parent,
            self._resource,
            start_time=start_ns,
            end_time=end_ns,
            instrumentation_scope=SCOPE,
            **fields,
        )


_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


def _remote_parent(traceparent: str | None) -> SpanContext | None:
    if not isinstance(traceparent, str):
        return None
    context = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
    parent = get_current_span(context).get_span_context()
    return parent if parent.is_valid else None


def _phases(request: Request) -> dict[str, tuple[int | None, int | None]]:
    return {
        "queue": (request.arrival_ns, request.admitted_ns),
        "prefill": (request.admitted_ns, request.first_token_ns),
        "decode": (request.first_token_ns, request.end_ns),
    }


def _request_attributes(request: Request, model: str | None) -> dict[str, Any]:
    intervals = {**_phases(request), "ttft": (request.arrival_ns, request.first_token_ns)}
    return _known(
        {
            **{str(k): v for k, v in request.attributes.items() if isinstance(v, str | int | float)},
            "gen_ai.request.id": request.id,
            "gen_ai.request.model": model,
            "gen_ai.usage.input_tokens": request.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": request.cached_tokens,
            "gen_ai.usage.output_tokens": int(request.output_tokens),
            "gen_ai.response.finish_reasons": (request.finish_reason,) if request.finish_reason else None,
            "taillens.outcome": request.outcome,
            "taillens.preemptions": request.preemptions,
            **{
                f"taillens.{name}_ns": end_ns - start_ns
                for name, (start_ns, end_ns) in intervals.items()
                if start_ns is not None and end_ns is not None
            },
        }
    )


def _metric(name: str, points: list[metrics.NumberDataPoint]) -> metrics.Metric:
    total = metrics.Sum(points, metrics.AggregationTemporality.CUMULATIVE, is_monotonic=True)
    return metrics.Metric(
        METRIC_PREFIX + name, "", "", total if name.endswith("_total") else metrics.Gauge(points)
    )


def _known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}
