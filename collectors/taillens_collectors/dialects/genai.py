"""Spans in the GenAI conventions, with no phases: as a rule, a client's view of its call."""

from taillens_collectors.core.spans import SERVER, Found, ResourceInfo, Span, SpanTree, first, request_of
from taillens_collectors.core.values import between, count, nanoseconds
from taillens_data.tables import Boundary

_GENERATING = ("chat", "text_completion", "generate_content", "completion")
_OUTPUT_KEYS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")


def is_call(span: Span) -> bool:
    values = span.attributes
    operation = first(values, "gen_ai.operation.name", "llm.request.type")
    if operation is not None:
        return operation in _GENERATING
    return first(values, *_OUTPUT_KEYS) is not None or (span.error and "gen_ai.request.model" in values)


def _wraps(outer: Span, inner: Span) -> bool:
    """Frameworks and SDKs each trace the same call, one inside the other."""
    if inner is outer or not is_call(inner):
        return False
    if inner.parent_id == outer.span_id:
        return (inner.kind == SERVER) == (outer.kind == SERVER)
    tokens = first(outer.attributes, *_OUTPUT_KEYS)
    return (
        inner.parent_id != outer.parent_id
        and inner.name != outer.name
        and inner.kind != SERVER
        and outer.start_ns <= inner.start_ns
        and inner.end_ns <= outer.end_ns
        and inner.duration_ns < outer.duration_ns
        and tokens == first(inner.attributes, *_OUTPUT_KEYS)
    )


def read(span: Span, trace: SpanTree, origin: ResourceInfo) -> Found | None:
    if not is_call(span):
        return None
    if any(_wraps(span, inner) for inner in trace.descendants(span)):
        return Found()
    request = request_of(span, origin, None)
    values = span.attributes
    if span.kind != SERVER:
        request.boundary = Boundary.CLIENT
    request.ttft_ns = nanoseconds(
        first(values, "gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token")
    )
    if span.kind == SERVER and (request.ttft_ns or 0) > 0:
        request.decode_ns = between(request.ttft_ns, request.e2e_ns)
    if request.cached_tokens is None:
        request.cached_tokens = count(values.get("gen_ai.usage.cache_read_input_tokens"))
    return Found(request)
