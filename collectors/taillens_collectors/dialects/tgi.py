"""Text Generation Inference: durations as text on the request, and each step in a trace of its own."""

import re

from taillens_collectors.core.options import NS_PER_UNIT
from taillens_collectors.core.records import Step
from taillens_collectors.core.spans import Found, ResourceInfo, Span, SpanTree, request_of
from taillens_collectors.core.values import count

_ROUTES = ("generate", "generate_stream", "chat_completions", "completions")
_TOKEN = "send_generation"
_INNER = ("schedule", _TOKEN)
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(s|ms|[uµμ]s|ns)")
_SLACK_NS = 10**7  # between the router's own clock readings and its spans


def _duration(span: Span, key: str) -> float | None:
    match = _DURATION.fullmatch(str(span.attributes.get(key)))
    return float(match[1]) * NS_PER_UNIT.get(match[2], NS_PER_UNIT["us"]) if match else None


def _is_batch(span: Span) -> bool:
    return span.name == "batch" and bool(span.linked_traces)


def keeps(span: Span) -> bool:
    in_tgi = str(span.resource.get("service.name")).startswith("text-generation-inference")
    return span.name == "infer" or _is_batch(span) or (in_tgi and span.name in (*_ROUTES, *_INNER))


def read(span: Span, trace: SpanTree, origin: ResourceInfo) -> Found | None:
    if _is_batch(span):
        return _step(span, trace, origin)
    total = _duration(span, "total_time")
    # The timings are set on success only. Inner spans reuse the route names, but have no total_time.
    failed = span.name in _ROUTES and span.error and keeps(span) and not span.parent_id
    if total is None and not failed:
        return None
    request = request_of(span, origin, "tgi")
    request.request_id = span.trace_id  # TGI has no ids, and batches link to their members' traces
    request.attributes = [pair for pair in request.attributes if "time" not in pair[0] and pair[0] != "seed"]
    request.failures_visible = False
    if total is None:
        return Found(request)
    request.e2e_ns = total
    request.queue_ns = _duration(span, "queue_time")
    inference, per_token = _duration(span, "inference_time"), _duration(span, "time_per_token")
    if inference and per_token:
        request.output_tokens = count(inference / per_token)
    below = list(trace.descendants(span))
    admitted = (_duration(span, "validation_time") or 0) + (request.queue_ns or 0)
    steps = sorted((step for step in below if step.name == "infer"), key=lambda step: step.start_ns)
    if inference is None or not steps or steps[0].start_ns - span.start_ns > admitted + _SLACK_NS:
        return Found(request)  # without its first step, nothing splits prefill from decode
    request.prefill_ns = min(
        _first_token_ns(steps, below, request.output_tokens) - steps[0].start_ns, inference
    )
    request.decode_ns = inference - request.prefill_ns
    request.ttft_ns = admitted + request.prefill_ns
    return Found(request, used=[span, *below])


def _first_token_ns(steps: list[Span], below: list[Span], output_tokens: int | None) -> int:
    """A chunked prefill takes several steps, and only its last gives a token."""
    # A step's span stays open through another request's prefill, so its end can be too late.
    sent = min((span.start_ns for span in below if span.name == _TOKEN), default=None)
    if sent is not None and sent > steps[0].start_ns:
        return sent
    return steps[max(len(steps) - (output_tokens or len(steps)), 0)].end_ns


def _step(batch: Span, trace: SpanTree, origin: ResourceInfo) -> Found:
    work = next(
        (child for child in trace.children(batch.span_id) if child.name in ("prefill", "decode")), None
    )
    if work is None or work.duration_ns < 0:
        return Found()
    # A prefill links the queue's own span, then its members, then the running requests that wait for it.
    size, links = count(batch.attributes.get("batch_size")), batch.linked_traces
    if work.name == "prefill" and len(links) != size:
        links = links[1:]
    members = list(links[:size])
    step = Step(
        replica=origin.replica,
        step_id=batch.span_id,
        start_ns=work.start_ns,
        end_ns=work.end_ns,
        request_ids=members,
        prefill_tokens=[None if work.name == "prefill" else 0] * len(members),
        output_tokens=[1] * len(members),
    )
    return Found(steps=[step], used=list(trace.spans.values()))
