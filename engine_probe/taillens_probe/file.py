"""Appends OTLP JSON lines to a file.

The JSON is built here because protobuf's own encoder writes ids in base64, which OTLP forbids, and
would alone use up the probe's share of a core.
"""

import gzip
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opentelemetry.sdk.metrics.export import Metric, MetricsData, NumberDataPoint, Sum
from opentelemetry.sdk.trace import ReadableSpan

from taillens_probe.spans import SCOPE, Batch

Json = dict[str, Any]


class FileOutput:
    dropped = 0

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._compress = Path(path).suffix == ".gz"
        self._file = Path(path).open("ab", buffering=0)  # noqa: SIM115

    def send_spans(self, batch: Batch) -> None:
        spans = ",".join(_dumps(_span(span)) for span in batch.spans)
        self._write("Spans", batch.spans[0].resource.attributes, spans)

    def send_metrics(self, metrics: MetricsData) -> None:
        (owner,) = metrics.resource_metrics
        items = ",".join(_dumps(_metric(metric)) for metric in owner.scope_metrics[0].metrics)
        self._write("Metrics", owner.resource.attributes, items)

    def close(self, deadline: float) -> None:
        self._file.close()

    def _write(self, signal: str, resource: Mapping[str, Any], items: str) -> None:
        # Joined as text, since one json.dumps of a whole line would hold the GIL for milliseconds.
        name = _dumps({"name": SCOPE.name, "version": SCOPE.version})
        scope = f'{{"scope":{name},"{signal.lower()}":[{items}]}}'
        owner = f'{{"resource":{{"attributes":{_dumps(_attributes(resource))}}},"scope{signal}":[{scope}]}}'
        line = f'{{"resource{signal}":[{owner}]}}\n'.encode()
        data = gzip.compress(line, compresslevel=6, mtime=0) if self._compress else line
        written = self._file.write(data)
        if written < len(data):  # half a line would also spoil the next one
            self._file.truncate(self._file.tell() - written)
            raise OSError(f"no room left for {self._file.name}")


_dumps = json.JSONEncoder(separators=(",", ":")).encode


def _span(span: ReadableSpan) -> Json:
    assert span.context is not None
    fields: Json = {
        "traceId": f"{span.context.trace_id:032x}",
        "spanId": f"{span.context.span_id:016x}",
        "name": span.name,
        "kind": span.kind.value + 1,  # OTLP keeps 0 for "unspecified"
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
    }
    if span.parent is not None:
        fields["parentSpanId"] = f"{span.parent.span_id:016x}"
    if attributes := span.attributes:
        fields["attributes"] = _attributes(attributes)
    if not span.status.is_unset:
        fields["status"] = {"code": span.status.status_code.value}
    return fields


def _metric(metric: Metric) -> Json:
    points = [
        {
            "attributes": _attributes(point.attributes or {}),
            "startTimeUnixNano": str(point.start_time_unix_nano),
            "timeUnixNano": str(point.time_unix_nano),
            "asDouble": point.value,
        }
        for point in metric.data.data_points
        if isinstance(point, NumberDataPoint)
    ]
    if isinstance(metric.data, Sum):
        return {
            "name": metric.name,
            "sum": {"dataPoints": points, "aggregationTemporality": 2, "isMonotonic": True},
        }
    return {"name": metric.name, "gauge": {"dataPoints": points}}


def _attributes(attributes: Mapping[str, Any]) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: Any) -> Json:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value if math.isfinite(value) else _dumps(value)}
        case _:
            return {"arrayValue": {"values": [_value(item) for item in value]}}
