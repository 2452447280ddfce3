"""A span, whichever container it came in, and what every dialect reads from one."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from taillens_collectors.core.options import ReadOptions
from taillens_collectors.core.records import LONGEST_NS, Request, Step
from taillens_collectors.core.values import MAX_TEXT, count, finish_reason, outcome_of, text
from taillens_data.tables import GATEWAY_MARK, HARDWARE_KEYS

Value = str | int | float | bool
Attributes = dict[str, Value]
INTERNAL, SERVER, CLIENT = 1, 2, 3
_HEX = re.compile(r"[0-9a-fA-F]{0,32}")
THRESHOLD = re.compile(r"\bot=(?:[^,]*;)?(th:[0-9a-f]{1,14})")  # a sampler's, in a trace state
PACKED_STEPS = "taillens.steps"  # the probe's step records, which are long by design
PLACEHOLDER = "taillens.placeholder"  # the name of a span that stands for a stored request


class Event(msgspec.Struct, array_like=True, gc=False):
    name: str
    time_ns: int
    attributes: Attributes


class Span(msgspec.Struct, array_like=True, gc=False):
    """Pending spans are stored as these fields in order, so add new ones last, with a default."""

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    kind: int
    start_ns: int
    end_ns: int
    attributes: Attributes
    resource: Attributes
    scope: str = ""
    error: bool = False
    trace_state: str = ""
    events: tuple[Event, ...] = ()
    linked_traces: tuple[str, ...] = ()

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


def clean(pairs: Iterable[tuple[str, object]]) -> Attributes:
    """Attributes without lists and maps, and with text cut to length. It is filtered once it is read."""
    kept: Attributes = {}
    for key, value in pairs:
        if key.endswith("finish_reasons"):
            value = finish_reason(value)
        if isinstance(value, str):
            kept[key] = value if key == PACKED_STEPS else value[:MAX_TEXT]
        elif isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**64):
            kept[key] = value
    return kept


class SpanTree:
    """The spans of one trace that have arrived, indexed by parent."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = {span.span_id: span for span in spans}
        self._children = defaultdict[str, list[Span]](list)
        for span in sorted(self.spans.values(), key=lambda span: (span.start_ns, span.span_id)):
            self._children[span.parent_id].append(span)

    def children(self, parent_id: str) -> list[Span]:
        return self._children.get(parent_id, []) if parent_id else []

    def descendants(self, root: Span) -> Iterator[Span]:
        seen, stack = {root.span_id}, [root]
        while stack:
            for child in self.children(stack.pop().span_id):
                if child.span_id not in seen:  # ids from the network can form a loop
                    seen.add(child.span_id)
                    stack.append(child)
                    yield child

    def ancestors(self, span: Span) -> list[Span]:
        """The nearest first, up to the first that has not arrived."""
        found: dict[str, Span] = {}
        while span.parent_id in self.spans and span.parent_id not in found:
            span = self.spans[span.parent_id]
            found[span.span_id] = span
        return list(found.values())


@dataclass(frozen=True)
class Found:
    """What was read from one root span and the part of its trace that has arrived."""

    request: Request | None = None
    steps: list[Step] = field(default_factory=list)
    used: list[Span] = field(default_factory=list)  # spans that can leave the pending table
    skipped: str | None = None  # why this root is not a request


def first(attributes: Mapping[str, Value], *keys: str) -> Value | None:
    for key in keys:
        if key in attributes:
            return attributes[key]
    return None


_RANK_KEYS = ("dp_rank", "data_parallel_rank", "taillens.data_parallel_rank")
_ENGINE_SERVICE = re.compile("vllm|sglang|trt|tgi|text-generation", re.IGNORECASE)
_CONDITION = "taillens.condition."
_MODEL_KEYS = ("gen_ai.response.model", "gen_ai.request.model")


def replica_of(resource: Attributes, options: ReadOptions) -> str:
    if options.replica_from and (chosen := text(resource.get(options.replica_from))):
        return chosen
    instance = first(resource, "k8s.pod.name", "service.instance.id")
    if instance is None:
        process = (resource.get("host.name"), first(resource, "process.pid", "vllm.process_id"))
        instance = ":".join(str(part) for part in process if part is not None)
    rank = first(resource, *_RANK_KEYS)
    parts = (
        text(resource.get("service.name")) or "unknown_service",
        instance,
        "" if rank is None else f"dp{rank}",
    )
    return "/".join(str(part) for part in parts if part != "")


class ResourceInfo:
    """The replica, model and conditions of an OTLP resource, parsed once for all its spans."""

    def __init__(self, resource: Attributes, options: ReadOptions) -> None:
        self.resource = resource
        self.replica_from = options.replica_from
        self.replica = replica_of(resource, options)
        self.model = text(first(resource, *_MODEL_KEYS))
        self.sampler = text(first(resource, "sampler.type", "otel.traces.sampler"))
        stated = {"hardware": text(first(resource, *HARDWARE_KEYS))}
        if _ENGINE_SERVICE.search(str(resource.get("service.name"))):
            stated["engine_version"] = text(resource.get("service.version"))
        for key, value in resource.items():
            if key.startswith(_CONDITION):
                stated[key.removeprefix(_CONDITION)] = text(value)
        self.conditions = {key: value for key, value in stated.items() if value}


_READ_INTO_COLUMNS = re.compile(
    r"gen_ai\.(latency|usage|response)\.|gen_ai\.request\.(id|model|top_p|top_k|temperature|n)$"
    r"|(otel|thread|code|internal|sampler|span|taillens)\.|(busy|idle)_ns$|vllm\.scheduler_id$"
)


@lru_cache(maxsize=256)  # a source's spans have few sets of keys
def _label_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if len(key) <= MAX_TEXT and not _READ_INTO_COLUMNS.match(key)]


def labels_of(span: Span) -> list[tuple[str, str]]:
    """The attributes that no column holds."""
    return [(key, str(span.attributes[key])) for key in _label_keys(tuple(span.attributes))]


def placeholder(request: Request, span: Span) -> Span:
    """Keeps a request's place in its trace, for the ancestors that come in another file or export."""
    start_ns = request.arrival_ns or span.start_ns
    end_ns = start_ns + (round(request.e2e_ns) if request.e2e_ns and 0 < request.e2e_ns < LONGEST_NS else 0)
    names: Attributes = {"request_id": request.request_id, "replica": request.replica}
    span_id = span.span_id + GATEWAY_MARK
    return Span(span.trace_id, span_id, span.parent_id, PLACEHOLDER, INTERNAL, start_ns, end_ns, names, {})


def _sampling(span: Span, origin: ResourceInfo) -> str | None:
    """Evidence that only some requests were traced."""
    if span.trace_state and (threshold := THRESHOLD.search(span.trace_state)):
        return threshold[1] if threshold[1].rstrip("0") != "th:" else None
    sampler = span.attributes.get("sampler.type", origin.sampler)
    if sampler is None or sampler in ("const", "always_on", "parentbased_always_on"):
        return None
    return f"{sampler}:{span.attributes.get('sampler.param', '')}".rstrip(":")


def request_of(span: Span, origin: ResourceInfo, engine: str | None) -> Request:
    """What the GenAI conventions and the span itself say. A dialect adds its timings."""
    values = span.attributes
    get = values.get
    labels = labels_of(span)
    if sampling := _sampling(span, origin):
        labels.append(("sampling", sampling))
    # A run has one set of conditions, but a fleet's replicas can differ in this one.
    if (hardware := origin.conditions.get("hardware")) and HARDWARE_KEYS[0] not in values:
        labels.append((HARDWARE_KEYS[0], hardware))
    request = Request(
        trace_id=span.trace_id,
        span_id=span.span_id,
        request_id=str(get("gen_ai.request.id", "")) or str(get("gen_ai.response.id", "")) or span.span_id,
        replica=(origin.replica_from and text(get(origin.replica_from))) or origin.replica,
        model=text(get("gen_ai.response.model") or get("gen_ai.request.model")) or origin.model,
        engine=engine,
        arrival_ns=span.start_ns,
        e2e_ns=float(span.end_ns - span.start_ns),
        prompt_tokens=count(get("gen_ai.usage.prompt_tokens", get("gen_ai.usage.input_tokens"))),
        output_tokens=count(get("gen_ai.usage.completion_tokens", get("gen_ai.usage.output_tokens"))),
        attributes=labels,
    )
    cached = get("gen_ai.usage.cache_read.input_tokens", get("gen_ai.usage.cached_tokens"))
    if cached is not None:
        request.cached_tokens = count(cached)
    if span.error or "gen_ai.response.finish_reasons" in values:
        request.finish_reason = text(get("gen_ai.response.finish_reasons"))
        request.outcome = outcome_of(request.finish_reason, span.error)
    return request


def hex_id(value: str, digits: int) -> str:
    """The protocol says hex; Tempo and stock protobuf printers write base64."""
    value = value.removeprefix("0x")
    if _HEX.fullmatch(value):
        return value.lower().zfill(digits) if value.strip("0") else ""
    try:
        raw = base64.b64decode(value, validate=True)
    except ValueError:
        return ""
    return raw.hex() if 2 * len(raw) == digits else ""


def kind_of(kind: float | str | None) -> int:
    """From the protocol's number, or a name such as SPAN_KIND_SERVER, SpanKind.SERVER or server."""
    name = str(kind).upper()
    return (
        SERVER if name.endswith(("SERVER", "2")) else CLIENT if name.endswith(("CLIENT", "3")) else INTERNAL
    )
