"""OTLP metrics: gauges, sums and histograms under the names in `signals`."""

import math
from collections.abc import Sequence
from itertools import accumulate

from google.protobuf.json_format import ParseDict, ParseError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA, Metric

from taillens_collectors.core.signals import Readings, is_known
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import instant
from taillens_collectors.formats.json_stream import Json
from taillens_collectors.formats.protobuf import attributes

_NO_RECORDED_VALUE = 1
_DELTA = "data point with delta temporality; export it as cumulative"


def read_json(export: Json, place: str, sink: Sink) -> int:
    try:
        message = ParseDict(export, ExportMetricsServiceRequest(), ignore_unknown_fields=True)
    except (ParseError, TypeError, ValueError, OverflowError):  # its message would quote the value
        sink.reject("malformed record", place)
        return 0
    return read(message, sink)


def read(export: ExportMetricsServiceRequest, sink: Sink) -> int:
    """Returns the number of data points."""
    total = 0
    for group in export.resource_metrics:
        readings = Readings(sink, sink.origin(attributes(group.resource.attributes)).replica)
        for scoped in group.scope_metrics:
            for metric in scoped.metrics:
                if kind := metric.WhichOneof("data"):
                    total += len(getattr(metric, kind).data_points)
                    _read_numbers(metric, readings, sink)
                    _read_histogram(metric, readings, sink)
        readings.flush()
    return total


def _labels(pairs: Sequence[KeyValue]) -> dict[str, str]:
    return {key: str(value) for key, value in attributes(pairs).items()}


def _read_numbers(metric: Metric, readings: Readings, sink: Sink) -> None:
    if not is_known(name := metric.name):
        return
    for point in (*metric.gauge.data_points, *metric.sum.data_points):
        time_ns = instant(point.time_unix_nano, 1)
        if metric.sum.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA:
            sink.reject(_DELTA, name)
        elif not time_ns:
            sink.reject("data point without a time", name)
        elif point.WhichOneof("value") and not point.flags & _NO_RECORDED_VALUE:
            series = readings.series(name, _labels(point.attributes))
            readings.add(series, time_ns, point.as_double or point.as_int)


def _read_histogram(metric: Metric, readings: Readings, sink: Sink) -> None:
    name = f"{metric.name}_bucket"
    if not is_known(name):
        return
    if points := len(metric.exponential_histogram.data_points):
        sink.reject("exponential histogram; export it with explicit buckets", name, points)
    for point in metric.histogram.data_points:
        time_ns = instant(point.time_unix_nano, 1)
        if metric.histogram.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA:
            sink.reject(_DELTA, name)
        elif point.flags & _NO_RECORDED_VALUE:
            continue  # a Collector's scrape failed, and its zeros would read as a restart
        elif not time_ns or len(point.bucket_counts) != len(point.explicit_bounds) + 1:
            sink.reject("histogram without a time or buckets", name)
        else:
            labels = _labels(point.attributes)
            bounds = (*point.explicit_bounds, math.inf)
            for bound, below in zip(bounds, accumulate(point.bucket_counts), strict=True):
                readings.add(readings.series(name, {**labels, "le": str(bound)}), time_ns, below)
            if is_known(f"{metric.name}_sum") and point.HasField("sum"):
                for part, value in (("sum", point.sum), ("count", point.count)):
                    readings.add(readings.series(f"{metric.name}_{part}", labels), time_ns, value)
