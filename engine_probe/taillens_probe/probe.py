"""The calls that an engine makes. They are only queued: encoding and sending are another thread's work."""

import atexit
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar, get_args

from taillens_probe import spans
from taillens_probe.exporter import Exporter, open_outputs
from taillens_probe.gpu import GpuSampler
from taillens_probe.pull import PullServer
from taillens_probe.records import Outcome, Reading, Request, Scalar, Step
from taillens_probe.tracker import RequestTracker

logger = logging.getLogger("taillens_probe")

P = ParamSpec("P")
R = TypeVar("R")
_OUTCOMES = get_args(Outcome)


def _guarded(method: Callable[Concatenate["Probe", P], R]) -> Callable[Concatenate["Probe", P], R | None]:
    """An exception in the call drops its record, and never reaches the engine."""

    @functools.wraps(method)
    def call(probe: "Probe", /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return method(probe, *args, **kwargs)
        except Exception:
            probe._tracker.log_error(method.__name__)
            probe._defer(RequestTracker.count_drop)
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
        reset_peak: bool = False,
        buffer_size: int = 1_000_000,
        interval_s: float = 1.0,
    ) -> None:
        if endpoint is None and file is None and port is None:
            raise ValueError("The probe has nowhere to send its records: give endpoint, file or port.")
        self._tracker = RequestTracker(buffer_size)
        self._defer = self._tracker.defer
        self._new_event = _cuda_event_factory() if cuda_events else None

        self._gpu = GpuSampler(owner=os.getpid(), reset_peak=reset_peak)
        if self._gpu.unavailable:
            logger.warning("%s The memory of this process is recorded instead.", self._gpu.unavailable)
        known: dict[str, Any] = {"hardware": self._gpu.hardware, **(conditions or {})}
        capacity = str(known.get("kv_cache_tokens"))
        self._kv_capacity = int(capacity) if capacity.isdecimal() else None
        resource = spans.make_resource(engine, data_parallel_rank, known)
        outputs = open_outputs(endpoint, file, host, port)
        self.port = next((output.port for output in outputs if isinstance(output, PullServer)), None)
        encoder = spans.Encoder(resource, model, self._request_span)
        self._exporter = Exporter(self._tracker, encoder, outputs, self._read, interval_s)
        atexit.register(self.close)

    @property
    def dropped(self) -> int:
        """Requests and steps lost so far."""
        self._tracker.drain()
        return self._tracker.dropped + self._exporter.dropped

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
        request = Request(
            id=str(public_id or request_id).encode(errors="replace").decode(),  # OTLP needs valid UTF-8
            arrival_ns=time.time_ns() if arrival_ns is None else int(arrival_ns),
            prompt_tokens=int(prompt_tokens),
            traceparent=traceparent,
            attributes=dict(attributes or ()) | ({"class": queue_class} if queue_class else {}),
        )
        self._defer(RequestTracker.arrive, request_id, request)

    @_guarded
    def cache_hit(self, request_id: str, cached_tokens: int) -> None:
        """How much of the prompt the prefix cache held, 0 included. Only the first admission counts."""
        self._defer(RequestTracker.cache_hit, request_id, int(cached_tokens))

    @_guarded
    def preempt(self, request_id: str) -> None:
        """Call it before `begin_step` of the step for which the room was made."""
        self._defer(RequestTracker.preempt, request_id)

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
        step = Step(time.time_ns(), list(prefill_tokens), list(prefill_tokens.values()), bool(static))
        step.waiting = None if waiting is None else int(waiting)
        step.kv_usage = None if kv_usage is None else float(kv_usage)
        self._defer(RequestTracker.begin_step, step)
        if self._new_event is not None:
            step.cuda_events = self._new_event(), self._new_event()
            step.cuda_events[0].record()
        return step

    @contextmanager
    def on_gpu(self, step: Step | None) -> Iterator[None]:
        """Optional, around the model's launch: the step's CUDA events then leave out the host's work."""
        self._record_event(step, is_end=False)
        yield
        self._record_event(step, is_end=True)

    @_guarded
    def _record_event(self, step: Step | None, *, is_end: bool) -> None:
        if step is not None and step.cuda_events is not None:
            step.cuda_events[is_end].record()
            step.gpu_ended = is_end

    @_guarded
    def end_step(self, step: Step | None, output_tokens: Mapping[str, int]) -> None:
        """`output_tokens` has the tokens that each member produced; one left out produced none."""
        if step is None:  # begin_step failed, and was counted
            return
        if step.cuda_events is not None and not step.gpu_ended:
            step.cuda_events[1].record()
        step.end_ns = time.time_ns()
        self._defer(RequestTracker.end_step, step, dict(output_tokens))

    @_guarded
    def finish(self, request_id: str, outcome: Outcome = "completed", reason: str | None = None) -> None:
        """Call it after `end_step` of the request's last step, or when the request is given up."""
        if outcome not in _OUTCOMES:
            self._defer(RequestTracker.forget, request_id)
            raise ValueError(f"The outcome {outcome!r} is not one of {', '.join(_OUTCOMES)}.")
        reason = None if reason is None else str(reason)
        self._defer(RequestTracker.finish, request_id, time.time_ns(), outcome, reason)

    def close(self, timeout_s: float = 15.0) -> None:
        """Sends what is buffered, waiting at most `timeout_s`. Also runs when the interpreter exits."""
        atexit.unregister(self.close)
        self._defer(RequestTracker.cancel_open, time.time_ns())  # they may be the slowest
        self._exporter.close(timeout_s)
        self._gpu.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self) -> list[Reading]:
        values = self._tracker.metrics() | {"kv_capacity_tokens": self._kv_capacity}
        values["process_memory_bytes"] = _resident_bytes() if self._gpu.unavailable else None
        own = [Reading(name, "", float(value)) for name, value in values.items() if value is not None]
        return own + self._gpu.read()


def _resident_bytes() -> int | None:
    """On Linux."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None


def _cuda_event_factory() -> Callable[[], Any]:
    import torch

    if not torch.cuda.is_available():
        raise ValueError("cuda_events needs a CUDA device, and torch finds none: leave it off on a CPU.")
    return functools.partial(torch.cuda.Event, enable_timing=True)
