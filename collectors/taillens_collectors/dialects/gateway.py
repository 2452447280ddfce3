"""The spans above a request in its trace, where a gateway puts the tenant, session and priority.

A request is stored at once, and leaves a placeholder among the pending spans. When the placeholder and its
ancestors meet, they give a row of `Part.GATEWAY`, which `taillens_data.joins` merges in when it is read.
"""

import re
from collections.abc import Iterator

from taillens_collectors.core.records import Request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.spans import PLACEHOLDER, SERVER, Span, SpanTree, first, labels_of
from taillens_collectors.core.values import count, text
from taillens_data.tables import GATEWAY_MARK, GATEWAY_SPAN_KEYS, Boundary, Outcome, Part

# These describe one hop's connection, not the request.
_TRANSPORT = re.compile(
    r"(?!http\.route$)(http|url|net|network|server|client|peer|user_agent|rpc|error|exception)\."
)
_INFERENCE_ROUTE = re.compile(r"/(completions|v1/responses|v1/messages|generate(_stream)?)/?$")
_OUTCOMES = {429: Outcome.REFUSED, 503: Outcome.REFUSED, 499: Outcome.CANCELLED}


def keeps(span: Span) -> bool:
    """Whether a span may matter to a request below it. SGLang's and TGI's many inner spans never do."""
    service = str(span.resource.get("service.name"))
    if span.kind == SERVER:
        return True
    if span.scope == "sglang server" or service.startswith("text-generation-inference"):
        return False
    return bool(span.parent_id or inheritable(span))


def above_requests(trace: SpanTree) -> set[str]:
    """The ids of the spans that have an engine's request below them."""
    return {above.span_id for span in _placeholders(trace) for above in trace.ancestors(span)}


def write_rows(trace: SpanTree, before: SpanTree, sink: Sink) -> None:
    """Writes what `trace` shows and `before`, the part of it that had come earlier, did not."""
    for span in _placeholders(trace):
        ancestors = trace.ancestors(span)
        known = before.ancestors(span) if span.span_id in before.spans else []
        if any(above.kind == SERVER or inheritable(above) for above in ancestors[len(known) :]):
            sink.add_request(_row_for(span, ancestors))
    for span in trace.spans.values():
        if (
            span.span_id not in before.spans
            and _is_failure(span)
            and span.span_id not in above_requests(trace)
        ):
            sink.add_request(_failure(span, trace, sink))


def _placeholders(trace: SpanTree) -> Iterator[Span]:
    return (span for span in trace.spans.values() if span.name == PLACEHOLDER)


def _row_for(placeholder: Span, ancestors: list[Span]) -> Request:
    """It has its request's replica and times, so that every read of the request finds it too."""
    row = _row(ancestors)
    row.span_id = f"{placeholder.span_id}{len(ancestors):06d}"  # the highest number is the fullest row
    row.request_id, row.replica = (str(placeholder.attributes.get(key)) for key in ("request_id", "replica"))
    row.arrival_ns, row.e2e_ns = placeholder.start_ns, placeholder.duration_ns or None
    return row


def _is_failure(span: Span) -> bool:
    """Whether it is a failed call to a model. The engine may never have seen it, or have left no span."""
    if span.kind != SERVER or _outcome(span) is Outcome.COMPLETED:
        return False
    names = (span.name, *(span.attributes.get(key) for key in ("http.route", "url.path")))
    return any(_INFERENCE_ROUTE.search(str(name)) for name in names)


def _failure(span: Span, trace: SpanTree, sink: Sink) -> Request:
    row = _row([span, *(above for above in trace.ancestors(span) if above.kind != SERVER)])
    row.span_id, row.request_id = span.span_id + GATEWAY_MARK, span.span_id
    row.replica = sink.origin(span.resource).replica
    row.arrival_ns, row.e2e_ns = span.start_ns, span.duration_ns or None
    return row


def _row(ancestors: list[Span]) -> Request:
    """The nearest ancestor's attributes win, and the outermost server span is the client's side."""
    labels: dict[str, str] = {}
    for span in ancestors:
        for key, value in inheritable(span):
            labels.setdefault(key, value)
    row = Request(
        trace_id=ancestors[0].trace_id,
        boundary=Boundary.CLIENT,
        part=Part.GATEWAY,
        attributes=list(labels.items()),
    )
    if outermost := next((span for span in reversed(ancestors) if span.kind == SERVER), None):
        row.outcome, row.finish_reason = _outcome(outermost), text(_status(outermost))
        values = (outermost.span_id, outermost.start_ns, outermost.end_ns)
        row.attributes += zip(GATEWAY_SPAN_KEYS, map(str, values), strict=True)
    return row


def inheritable(span: Span) -> list[tuple[str, str]]:
    return [pair for pair in labels_of(span) if not _TRANSPORT.match(pair[0])]


def _status(span: Span) -> int | None:
    return count(first(span.attributes, "http.response.status_code", "http.status_code"))


def _outcome(span: Span) -> Outcome:
    status = _status(span) or 0
    return _OUTCOMES.get(status, Outcome.FAILED if span.error or status >= 400 else Outcome.COMPLETED)
