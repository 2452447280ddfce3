"""SGLang: a root per request, a span per process under it, and the stages under those."""

import re
from bisect import bisect_right

from taillens_collectors.core.records import Request, Step
from taillens_collectors.core.spans import Found, ResourceInfo, Span, SpanTree, request_of
from taillens_collectors.core.values import between, nanoseconds, outcome_of, text
from taillens_data.tables import FRAGMENT_MARK, Outcome, Part

ROOT = re.compile(r"(prefill|decode)? ?Req ")
_STAGES = (
    *("prefill_bootstrap", "prefill_waiting", "prefill_forward", "chunked_prefill"),
    *("decode_waiting", "decode_forward", "decode_loop"),
)
# The `reason` on a scheduler's span. The first are answered with 503.
_REFUSAL = re.compile(r"queue is full|higher priority request|priority is disabled")
_HANG_UP = re.compile(r"Abort|have unclosed span|$")
_FLUSH_TOKENS = 50  # a request that does not stream reaches the front end in pieces this long


def _is_scheduler(span: Span) -> bool:
    return "scheduler" in str(span.attributes.get("thread_label", "")).lower()


def keeps(span: Span) -> bool:
    return span.name in _STAGES or _is_scheduler(span) or any("bid" in e.attributes for e in span.events)


def why_not_a_request(request_id: str, request: Request) -> str | None:
    if request_id.startswith("HEALTH_CHECK"):
        return "health check"
    if (
        request.outcome == Outcome.COMPLETED
        and request.prompt_tokens is not None
        and not request.output_tokens
    ):
        return "request that generated nothing, such as an embedding or a warm-up"
    return None


def read(root: Span, trace: SpanTree, origin: ResourceInfo) -> Found | None:
    values = root.attributes
    name = ROOT.match(root.name)
    if name is None or "rid" not in values:
        return None
    if values.get("module", "sglang::request") != "sglang::request":
        return Found()
    request = _from_root(root, origin, Part(name[1] or Part.WHOLE))
    if reason := why_not_a_request(request.request_id, request):
        return Found(skipped=reason, used=list(trace.descendants(root)))
    # Every tensor-parallel rank repeats the same stages.
    ranks = sorted(filter(_is_scheduler, trace.children(root.span_id)), key=_rank)
    scheduler = ranks[0] if ranks else None
    if scheduler and scheduler.error:
        _add_abort(request, scheduler)
    stages: dict[str, list[Span]] = {name: [] for name in _STAGES}
    below = sorted(trace.descendants(scheduler), key=lambda span: span.start_ns) if scheduler else []
    for span in below:
        stages.get(span.name, []).append(span)
    work = stages["decode_forward" if request.part == Part.DECODE else "prefill_forward"]
    # A process ends its own span last, so once that and the forward pass are here, all stages are.
    if scheduler is None or not (work or request.outcome != Outcome.COMPLETED):
        return Found(request)
    if "dp_rank" in scheduler.attributes and not origin.replica_from:
        request.replica += f"/dp{scheduler.attributes['dp_rank']}"
    request.preemptions = sum(
        event.name == "retract" for span in (scheduler, *below) for event in span.events
    )
    _add_phases(request, root, stages)
    if _rank(scheduler) != (0, 0):
        return Found(request)  # each rank draws its own batch ids, so only one can give steps
    steps = _steps(request, [scheduler, *below], stages)
    return Found(request, steps, used=[root, *trace.descendants(root)])


def outcome_of_abort(status: object, message: str = "") -> Outcome:
    """SGLang calls every early end an abort. Only a client's hang-up has neither a status nor a reason."""
    if status:
        return outcome_of(str(status), error=True)
    if _REFUSAL.search(message):
        return Outcome.REFUSED
    return Outcome.CANCELLED if _HANG_UP.match(message) else Outcome.FAILED


def _add_abort(request: Request, scheduler: Span) -> None:
    values = scheduler.attributes
    outcome = outcome_of_abort(values.get("status_code"), str(values.get("reason", "")))
    if outcome is not Outcome.CANCELLED:  # a span that was left open does not undo a finished request
        request.outcome = outcome


def _rank(scheduler: Span) -> tuple[int, int]:
    tensor, pipeline = (str(scheduler.attributes.get(key, 0)) != "0" for key in ("tp_rank", "pp_rank"))
    return int(tensor), int(pipeline)


def _from_root(root: Span, origin: ResourceInfo, part: Part) -> Request:
    """The root's own prefill attribute includes queueing, so it is not read."""
    values = root.attributes
    request = request_of(root, origin, "sglang")
    request.part = part
    request.request_id = text(values.get("gen_ai.request.id")) or str(values["rid"])
    request.attributes = [pair for pair in request.attributes if pair[0] not in ("rid", "module")]
    request.ttft_ns = nanoseconds(values.get("gen_ai.latency.time_to_first_token"))
    if (request.ttft_ns or 0) > 0:
        request.decode_ns = nanoseconds(values.get("gen_ai.latency.time_in_model_decode"))
    # Versions before the GenAI attributes cannot tell an abort from a success.
    request.failures_visible = any(key.startswith("gen_ai.") for key in values)
    if request.failures_visible and request.prompt_tokens is None and request.outcome == Outcome.COMPLETED:
        request.outcome = Outcome.CANCELLED
    return request


def _add_phases(request: Request, root: Span, stages: dict[str, list[Span]]) -> None:
    if waiting := stages["decode_waiting" if request.part == Part.DECODE else "prefill_waiting"]:
        request.queue_ns = float(waiting[0].duration_ns)
    if request.part == Part.DECODE or not stages["prefill_forward"]:
        return
    prefill = stages["prefill_forward"][0]  # a later one recomputes after a retraction, within decode
    request.prefill_ns = float(prefill.duration_ns)
    first_token = float(prefill.end_ns - root.start_ns)
    decoding = stages["decode_forward"] or stages["decode_loop"]
    if decoding:
        request.decode_ns = between(prefill.end_ns, max(span.end_ns for span in decoding))
    later_tokens = (request.output_tokens or 1) - 1
    flush = (request.decode_ns or 0) * min(1, (_FLUSH_TOKENS - 1) / max(later_tokens, 1))
    if request.part == Part.PREFILL:  # whose root's first token can include the transfer
        request.ttft_ns = first_token
        request.transfer_ns = float(sum(span.duration_ns for span in stages["prefill_bootstrap"])) or None
    elif request.ttft_ns is None or (later_tokens and 0 < 0.8 * flush <= request.ttft_ns - first_token):
        request.ttft_ns = first_token


def _steps(request: Request, spans: list[Span], stages: dict[str, list[Span]]) -> list[Step]:
    """A step fragment for each batch that the request was in. Overlap scheduling has two in flight."""
    events = sorted((event for span in spans for event in span.events), key=lambda event: event.time_ns)
    results = sorted(
        {
            span.end_ns
            for name in ("chunked_prefill", "prefill_forward", "decode_loop")
            for span in stages[name]
        }
    )
    first_token_ns = min((span.end_ns for span in stages["prefill_forward"]), default=0)
    decode_ends = {span.end_ns for span in stages["decode_loop"]}
    steps: list[Step] = []
    position = 0
    for event in events:
        mode = event.attributes.get("forward_mode")
        if event.name == "retract" and steps:
            steps[-1].preempted = [request.request_id]
        if event.name != "schedule" or "bid" not in event.attributes or mode == "prebuilt":
            continue
        position = max(position, bisect_right(results, event.time_ns))
        if position == len(results):
            break  # overlap scheduling ran one more step before it saw that the request had ended
        end_ns = results[position]
        position += 1
        # A mixed batch says "prefill" for its decoding members too.
        decoded = mode == "decode" or end_ns in decode_ends
        steps.append(
            Step(
                replica=request.replica,
                step_id=f"{event.attributes['bid']}{FRAGMENT_MARK}{request.span_id}",
                start_ns=event.time_ns,
                end_ns=end_ns,
                request_ids=[request.request_id],
                prefill_tokens=[0 if decoded else None],
                output_tokens=[int(end_ns >= first_token_ns)],
            )
        )
    prefills = [step for step in steps if step.prefill_tokens == [None]]
    if len(prefills) == 1 and request.prompt_tokens is not None:
        prefills[0].prefill_tokens = [max(request.prompt_tokens - (request.cached_tokens or 0), 1)]
    return steps
