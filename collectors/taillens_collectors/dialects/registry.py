"""Hands each span to its dialect, and assembles the requests that take several spans."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec

from taillens_collectors.core.sink import Sink
from taillens_collectors.core.spans import PLACEHOLDER, Found, Span, SpanTree, placeholder
from taillens_collectors.core.values import LAST_NS
from taillens_collectors.dialects import gateway, genai, phases, probe, sglang, tgi, trtllm, vllm
from taillens_data.privacy.text import quotable
from taillens_data.tables import REVISION_MARK, Boundary, Part

# In both lists the first dialect to recognise a span reads it.
SINGLE_SPAN = (probe.take, trtllm.take, vllm.take)
# Where a request is a tree of spans: whether a span is worth storing until the rest arrives, and the
# function that reads a root, and gives None for any other span.
TREES = (
    (sglang.keeps, sglang.read),
    (tgi.keeps, tgi.read),
    (phases.phase_of, phases.read),
    (genai.is_call, genai.read),
)
_MAX_NAMES = 1000


class Pending(NamedTuple):
    """The changes to the spans that wait for the rest of their trace."""

    keep: list[Span]
    ancestry: list[Span]  # to keep only so that a request can inherit
    used: list[Span]


def add_span(span: Span, sink: Sink) -> None:
    if not (span.trace_id and span.span_id):
        sink.reject("span without a trace id or a span id")
        return
    if not (0 < span.start_ns < LAST_NS and 0 <= span.end_ns < LAST_NS):
        sink.reject("span without a usable start or end time", f"span {span.span_id}")
        return
    if (key := sink.options.replica_from) and (key in span.resource or key in span.attributes):
        sink.has_replica_key = True
    for take in SINGLE_SPAN:
        if take(span, sink):
            return
    if (name := quotable(span.name)) in sink.span_names or len(sink.span_names) < _MAX_NAMES:
        sink.span_names[name] += 1
    sink.unassembled.append(span)


def is_kept(span: Span) -> bool:
    return any(keeps(span) for keeps, _ in TREES)


def read_trees(new: Iterable[Span], earlier: Iterable[Span], sink: Sink) -> Pending:
    """Reads every trace that has a new span.

    A root's row is written at once. Spans that arrive later make a revision: a scheduler row with the
    root's id and `REVISION_MARK`, which `taillens_data.joins` merges into the first row when it is read.
    """
    fresh, known = _by_trace(new), _by_trace(earlier)
    pending = Pending([], [], [])
    for trace_id, spans in fresh.items():
        before, trace = SpanTree(known[trace_id]), SpanTree([*spans, *known[trace_id]])
        roots = {span.span_id: found for span in trace.spans.values() if (found := _read(span, trace, sink))}
        trace = _with_placeholders(trace, roots)
        above, above_before = gateway.above_requests(trace), gateway.above_requests(before)
        for span_id, found in roots.items():
            previous = _read(trace.spans[span_id], before, sink) if span_id in before.spans else None
            previous = previous and _placed(previous, above_before)
            _write(_placed(found, above), previous, len(trace.spans), sink)
        gateway.write_rows(trace, before, sink)
        spent = {
            part.span_id: part for found in roots.values() for part in found.used if part.name != PLACEHOLDER
        }
        pending.used.extend(span for span_id, span in spent.items() if span_id in before.spans)
        for span_id, span in trace.spans.items():
            if span_id in before.spans or span_id in spent:
                continue
            if span_id in roots or is_kept(span):
                pending.keep.append(span)
            elif gateway.keeps(span):
                pending.ancestry.append(span)
    return pending


def _with_placeholders(trace: SpanTree, roots: Mapping[str, Found]) -> SpanTree:
    served = [
        placeholder(found.request, trace.spans[span_id])
        for span_id, found in roots.items()
        if found.request and found.request.boundary == Boundary.SERVER and trace.spans[span_id].parent_id
    ]
    return SpanTree([*served, *trace.spans.values()]) if served else trace


def _placed(found: Found, above_requests: set[str]) -> Found:
    """A gateway's span can look like an engine's. With a request below it, it is that request's client."""
    if found.request is None or found.request.engine or found.request.span_id not in above_requests:
        return found
    return replace(found, request=msgspec.structs.replace(found.request, boundary=Boundary.CLIENT))


def _by_trace(spans: Iterable[Span]) -> defaultdict[str, list[Span]]:
    traces = defaultdict[str, list[Span]](list)
    for span in spans:
        traces[span.trace_id].append(span)
    return traces


def _read(span: Span, trace: SpanTree, sink: Sink) -> Found | None:
    if span.name == PLACEHOLDER:
        return None
    origin = sink.origin(span.resource)
    return next((found for _, read in TREES if (found := read(span, trace, origin))), None)


def _write(found: Found, previous: Found | None, revision: int, sink: Sink) -> None:
    if found.skipped and previous is None:
        sink.skip(found.skipped)
    if previous is None or found.steps != previous.steps:
        for step in found.steps:
            sink.add_step(step)
    if found.request is None:
        return
    if previous is None or previous.request is None:
        sink.add_request(found.request)
    elif found.request != previous.request:
        span_id = f"{found.request.span_id}{REVISION_MARK}{revision:06d}"
        sink.add_request(msgspec.structs.replace(found.request, span_id=span_id, part=Part.SCHEDULER))
