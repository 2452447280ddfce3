"""Any engine that puts spans named queue, prefill and decode under a span for the request."""

import re

from taillens_collectors.core.spans import Found, ResourceInfo, Span, SpanTree, first, request_of
from taillens_collectors.core.values import count, text

_NAME = re.compile(
    r"(?:\w+[.:/]|(?:llm|engine|model|request)[_ -])?(queu|prefill|decod)(?:e|ed|e?ing)?", re.IGNORECASE
)
_SKEW_NS = 10**6
_PHASES = {"queu": "queue", "prefill": "prefill", "decod": "decode"}


def phase_of(span: Span) -> str | None:
    match = _NAME.fullmatch(span.name)
    return _PHASES[match[1].lower()] if match else None


def _phases_under(parent_id: str, trace: SpanTree) -> dict[str, list[Span]]:
    phases: dict[str, list[Span]] = {}
    for child in trace.children(parent_id):
        if phase := phase_of(child):
            phases.setdefault(phase, []).append(child)
    return phases


def read(root: Span, trace: SpanTree, origin: ResourceInfo) -> Found | None:
    phases = _phases_under(root.span_id, trace)
    # Prefill and decode may be grouped under a span such as "inference", beside the queue.
    if phases.keys() == {"queue"}:
        groups = [_phases_under(child.span_id, trace) for child in trace.children(root.span_id)]
        phases = {**next((group for group in groups if group and "queue" not in group), {}), **phases}
    elif phases and "queue" not in phases and _phases_under(root.parent_id, trace).keys() == {"queue"}:
        return Found()
    # Any service may have a span named "queue" or "decode"; only an LLM has a prefill.
    about_llm = "prefill" in phases or any(key.startswith("gen_ai.") for key in root.attributes)
    if not phases or not about_llm or phase_of(root) or root.name == "batch":
        return None
    request = request_of(root, origin, None)
    values = root.attributes
    request.request_id = text(first(values, "request_id", "request.id")) or request.request_id
    if request.prompt_tokens is None:
        request.prompt_tokens = count(first(values, "prompt_tokens", "input_tokens"))
    if request.output_tokens is None:
        request.output_tokens = count(first(values, "output_tokens", "completion_tokens"))
    queue, prefill, decode = (phases.get(name, []) for name in ("queue", "prefill", "decode"))
    # A preempted request repeats its phases. As in the engines' own figures, that counts as decode.
    decode_start = decode[0].start_ns if decode else root.end_ns
    prefill = [span for span in prefill if span.start_ns <= decode_start]
    queue = [span for span in queue if span.start_ns <= (prefill[0].start_ns if prefill else decode_start)]
    if queue:
        request.queue_ns = float(sum(span.duration_ns for span in queue))
    if prefill:
        request.prefill_ns = float(prefill[-1].end_ns - prefill[0].start_ns)
        request.ttft_ns = float(prefill[-1].end_ns - root.start_ns)
    if prefill and (queue or prefill)[0].start_ns < root.start_ns - _SKEW_NS:
        # Clock skew between root and children: durations are valid, but a time across the two is not.
        request.ttft_ns, request.discarded = None, ("ttft_ns",)
    if decode:
        request.decode_ns = float(decode[-1].end_ns - decode_start)
    # More spans of a phase may still come, so none is marked as used. They stay pending until they expire.
    return Found(request)
