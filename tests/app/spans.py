"""Synthetic vLLM-shaped OTLP exports."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.data.rows import EPOCH, SECOND

SPACING_NS = SECOND // 100


def vllm_attributes(name, e2e=1.0):
    return {
        "gen_ai.latency.time_to_first_token": 0.1 * e2e,
        "gen_ai.latency.e2e": e2e,
        "gen_ai.latency.time_in_queue": 0.02 * e2e,
        "gen_ai.latency.time_in_model_prefill": 0.07 * e2e,
        "gen_ai.latency.time_in_model_decode": 0.9 * e2e,
        "gen_ai.latency.time_in_model_inference": 0.97 * e2e,
        "gen_ai.usage.prompt_tokens": 200,
        "gen_ai.usage.completion_tokens": 61,
        "gen_ai.request.id": name,
        "gen_ai.request.top_p": 1.0,
        "gen_ai.request.max_tokens": 61,
        "gen_ai.request.n": 1,
    }


def export(numbers, replica="engine", start_ns=EPOCH, more=None):
    """Request `n` is named `r{n}`, arrives `n` hundredths of a second after the start, and takes 1 to 2 s."""
    message, spans = empty_export(replica)
    for n in numbers:
        e2e = 1 + n * 37 % 101 / 100
        attributes = vllm_attributes(f"r{n}", e2e) | (more or {})
        add_span(spans, "llm_request", n, n, start_ns + n * SPACING_NS, e2e, attributes)
    return message.SerializeToString()


def empty_export(replica="engine"):
    message = ExportTraceServiceRequest()
    resource = message.resource_spans.add()
    set_attributes(resource.resource.attributes, {"service.name": replica})
    return message, resource.scope_spans.add().spans


def add_span(spans, name, trace, number, start_ns, seconds, attributes, parent=None):
    span = spans.add(name=name, kind=2, trace_id=_id(trace, 16), span_id=_id(number, 8))
    span.start_time_unix_nano, span.end_time_unix_nano = start_ns, start_ns + round(seconds * SECOND)
    if parent is not None:
        span.parent_span_id = _id(parent, 8)
    set_attributes(span.attributes, attributes)


def set_attributes(target, attributes):
    kinds = {str: "string_value", int: "int_value", float: "double_value"}
    for key, value in attributes.items():
        setattr(target.add(key=key).value, kinds[type(value)], value)


def _id(number, size):
    """Unique, never zero, and as hard to compress as a real one."""
    return ((number + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 256**size).to_bytes(size)
