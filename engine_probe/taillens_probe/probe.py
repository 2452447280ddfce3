"""The calls that an engine makes. They only take notes: encoding and sending are another thread's work."""

import atexit
import functools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar, get_args

from taillens_probe import spans
from taillens_probe.exporter import Exporter, open_outputs
from taillens_probe.gpu import GpuSampler
from taillens_probe.pull import PullServer
from taillens_probe.records import REQUEST_WEIGHT, Buffer, Outcome, Reading, Request, Scalar, Step

logger = logging.getLogger("taillens_probe")

P = ParamSpec("P")
R = TypeVar("R")


def _guarded(method: Callable[Concatenate["Probe", P], R]) -> Callable[Concatenate["Probe", P], R | None]:
    """A call that goes wrong costs a record, never the engine."""

    @functools.wraps(method)
    def call(probe: "Probe", /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        with probe._lock:
            try:
                return method(probe, *args, **kwargs)
            except Exception:
                if not probe._errors:
                    logger.exception("Probe.%s failed; further errors are only counted", method.__name__)
                probe._errors += 1
                return None

    return call


class Probe:
    """Records an engine's requests and steps, and pushes them, writes them or serves them.

    Give at least one of `endpoint`, `file` and `port`. Only this constructor raises.
    """

    _request_span: ClassVar[str] = spans.REQUEST_SPAN

    def __init__(
        self,
        *,
        model: str | None = None,
        engine: str | None = None,
        endpoint: str | None = None,
        file: str | os.PathLike[str] | None = None,
        port: int | None = None,
        host: str = "127.0.0.1",
        conditions: Mapping[str, object] | None = None,
        data_parallel_rank: int | None = None,
        cuda_events: bool = False,
        buffer_size: int = 1_000_000,
        interval_s: float = 1.0,
    ) -> None:
        if endpoint is None and file is None and port is None:
            raise ValueError("The probe has nowhere to send its records: give endpoint, file or port.")
        self._lock = threading.Lock()  # among the engine's threads; the exporter never takes it
        self._open: dict[str, Request] = {}
        self._max_open = buffer_size // REQUEST_WEIGHT
        self._preempted: list[Request] = []
        self._buffer = Buffer(buffer_size)
        self._errors = 0
        self._kv_usage: float | None = None
        self._totals = Counter(
            dict.fromkeys(["prompt_tokens", "output_tokens", "preemptions", "completed", "failed"], 0)
        )
        self._new_event = _cuda_event_factory() if cuda_events else None

        self._gpu = GpuSampler(owner=os.getpid())
        if self._gpu.unavailable:
            logger.warning("%s No GPU figures will be recorded.", self._gpu.unavailable)
        known: dict[str, Any] = {"hardware": self._gpu.hardware, **(conditions or {})}
        capacity = str(known.get("kv_cache_tokens"))
        self._kv_capacity = int(capacity) if capacity.isdecimal() else None
        resource = spans.make_resource(engine, data_parallel_rank, known)
        outputs = open_outputs(endpoint, file, host, port)
        self.port = next((output.port for output in outputs if isinstance(output, PullServer)), None)
        encoder = spans.Encoder(resource, model, self._request_span)
        self._exporter = Exporter(self._buffer, encoder, outputs, self._read, interval_s)
        atexit.register(self.close)

    @property
    def dropped(self) -> int:
        """Requests and steps lost so far."""
        return self._errors + self._buffer.dropped + self._exporter.dropped

    @_guarded
    def arrive(
        self,
        request_id: str,
        prompt_tokens: int,
        *,
        arrival_ns: int | None = None,
        queue_class: str | None = None,
        traceparent: str | None = None,
        attributes: Mapping[str, Scalar] | None = None,
        public_id: str | None = None,
    ) -> None:
        """`request_id` is unique among open requests. `public_id`, which may repeat, is shown instead."""
        if len(self._open) >= self._max_open:  # an engine that never finishes some must not leak them
            del self._open[next(iter(self._open))]
            self._errors += 1
        if self._open.pop(request_id, None) is not None:
            self._errors += 1
        self._open[request_id] = Request(
            id=str(public_id or request_id).encode(errors="replace").decode(),  # OTLP needs valid UTF-8
            arrival_ns=time.time_ns() if arrival_ns is None else int(arrival_ns),
            prompt_tokens=int(prompt_tokens),
            traceparent=traceparent,
            attributes={**(attributes or {}), **({"class": queue_class} if queue_class else {})},
        )

    @_guarded
    def cache_hit(self, request_id: str, cached_tokens: int) -> None:
        """How much of the prompt the prefix cache held, 0 included. Only the first admission counts."""
        request = self._open.get(request_id)
        if request is not None and request.cached_tokens is None:
            request.cached_tokens = int(cached_tokens)
            self._totals["prefix_queries"] += request.prompt_tokens or 0
            self._totals["prefix_hits"] += request.cached_tokens

    @_guarded
    def preempt(self, request_id: str) -> None:
        """Call it before `begin_step` of the step for which the room was made."""
        self._totals["preemptions"] += 1
        if request := self._open.get(request_id):
            request.preemptions += 1
            request.running = False
            self._preempted.append(request)

    @_guarded
    def begin_step(
        self,
        prefill_tokens: Mapping[str, int],
        *,
        waiting: int | None = None,
        kv_usage: float | None = None,
        static: bool = False,
    ) -> Step:
        """`prefill_tokens` has every member, with the prompt tokens that it computes: 0 when it decodes."""
        now = time.time_ns()
        keys = list(prefill_tokens)
        find = self._open.get
        members = [find(key) or Request(str(key), now) for key in keys]
        for request in members:
            if not request.running:
                request.running = True
                request.admitted_ns = request.admitted_ns or now
        step = Step(now, keys, members, list(prefill_tokens.values()), self._preempted, static=bool(static))
        step.waiting = None if waiting is None else int(waiting)
        step.kv_usage = self._kv_usage = None if kv_usage is None else float(kv_usage)
        self._preempted = []
        if self._new_event is not None:
            step.cuda_events = self._new_event(), self._new_event()
            step.cuda_events[0].record()
        return step

    @_guarded
    def end_step(self, step: Step | None, output_tokens: Mapping[str, int]) -> None:
        """`output_tokens` has the tokens that each member produced; one left out produced none."""
        if step is None:  # begin_step failed, and was counted
            return
        if step.cuda_events is not None:
            step.cuda_events[1].record()
        step.end_ns = now = time.time_ns()
        count_of = output_tokens.get
        step.output_tokens = [count_of(key, 0) for key in step.keys]
        self._totals["prompt_tokens"] += int(sum(step.prefill_tokens))
        self._totals["output_tokens"] += int(sum(step.output_tokens))
        for request, count in zip(step.members, step.output_tokens, strict=True):
            if count and request.end_ns is None:
                if not request.output_tokens:
                    request.first_token_ns = now
                request.output_tokens += count
        self._buffer.put_step(step)

    @_guarded
    def finish(self, request_id: str, outcome: Outcome = "completed", reason: str | None = None) -> None:
        """Call it after `end_step` of the request's last step, or when the request is given up."""
        request = self._open.pop(request_id, None)
        if request is None:
            return
        if outcome not in _OUTCOMES:
            raise ValueError(f"The outcome {outcome!r} is not one of {', '.join(_OUTCOMES)}.")
        request.end_ns, request.outcome = time.time_ns(), outcome
        request.finish_reason = None if reason is None else str(reason)
        self._totals["completed" if outcome == "completed" else "failed"] += 1
        self._buffer.put_request(request)

    def close(self, timeout_s: float = 15.0) -> None:
        """Sends what is buffered, waiting at most `timeout_s`. Also runs when the interpreter exits."""
        atexit.unregister(self.close)
        self._exporter.close(timeout_s)
        self._gpu.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self) -> list[Reading]:
        """Runs on the exporter's thread, so it copies what the engine's thread may change."""
        requests = list(self._open.copy().values())
        running = sum(request.running for request in requests)
        values = {f"{name}_total": value for name, value in dict.copy(self._totals).items()} | {
            "running": running,
            "waiting": len(requests) - running,
            "kv_usage": 0.0 if self._kv_usage is not None and not running else self._kv_usage,
            "kv_capacity_tokens": self._kv_capacity,
            "probe_dropped_total": self._errors + self._buffer.dropped,
        }
        own = [Reading(name, "", float(value)) for name, value in values.items() if value is not None]
        return own + self._gpu.read()


_OUTCOMES = get_args(Outcome)


def _cuda_event_factory() -> Callable[[], Any]:
    import torch

    if not torch.cuda.is_available():
        raise ValueError("cuda_events needs a CUDA device, and torch finds none: leave it off on a CPU.")
    return functools.partial(torch.cuda.Event, enable_timing=True)
