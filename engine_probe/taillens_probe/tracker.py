"""Turns the engine's calls into request and step records.

A loop over a step's members, run with cold caches between two steps, would take 2% of a 5 ms step.
So the engine's thread only queues each call, and the exporter's thread applies them in batches.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from taillens_probe.records import Outcome, Request, Step

logger = logging.getLogger("taillens_probe")

# With this many queued the exporter must be stuck, and the engine's thread applies them itself.
MAX_CALLS = 2048
CALLS_PER_LOCK = 16
# The buffer counts in step members; a request's record takes about as much memory as this many.
REQUEST_WEIGHT = 16


class RequestTracker:
    """Finished records wait in a bounded buffer. When it is full, new ones are dropped."""

    def __init__(self, buffer_size: int) -> None:
        self.dropped = 0
        self._room = buffer_size
        self._requests: list[Request] = []
        self._steps: deque[Step] = deque()
        self._calls: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._lock = threading.Lock()
        self._open: dict[str, Request] = {}
        self._max_open = buffer_size // REQUEST_WEIGHT
        self._preempted: list[Request] = []
        self._kv_usage: float | None = None
        self._logged_error = False
        self._totals = Counter(
            dict.fromkeys(["prompt_tokens", "output_tokens", "preemptions", "completed", "failed"], 0)
        )

    def defer(self, method: Callable[..., None], *args: Any) -> None:
        """Queues a call of one of this class's methods. It never blocks."""
        self._calls.append((method, args))
        if len(self._calls) > MAX_CALLS and self._lock.acquire(blocking=False):
            try:
                self._apply(2)
            finally:
                self._lock.release()

    def drain(self) -> None:
        for _ in range(0, len(self._calls) + 1, CALLS_PER_LOCK):
            with self._lock:
                self._apply(CALLS_PER_LOCK)
            time.sleep(0)  # lets the engine's thread have the GIL

    def take(self, *, final: bool) -> tuple[list[Request], list[Step]]:
        """Of the steps, those that the GPU has finished; with `final`, the others too, without GPU time."""
        steps = []
        while self._steps and (_read_gpu_time(self._steps[0]) or final):
            steps.append(self._steps.popleft())
        with self._lock:
            requests, self._requests = self._requests, []
            self._room += REQUEST_WEIGHT * (len(requests) + len(steps)) + sum(len(s.members) for s in steps)
        return requests, steps

    def metrics(self) -> dict[str, float | None]:
        with self._lock:
            running = sum(request.running for request in self._open.values())
            return {
                **{f"{name}_total": value for name, value in self._totals.items()},
                "running": running,
                "waiting": len(self._open) - running,
                "kv_usage": 0.0 if self._kv_usage is not None and not running else self._kv_usage,
                "probe_dropped_total": self.dropped,
            }

    def arrive(self, key: str, request: Request) -> None:
        if len(self._open) >= self._max_open:  # an engine that never finishes some must not leak them
            del self._open[next(iter(self._open))]
            self.dropped += 1
        if self._open.pop(key, None) is not None:
            self.dropped += 1
        self._open[key] = request

    def cache_hit(self, key: str, cached_tokens: int) -> None:
        request = self._open.get(key)
        if request is not None and request.cached_tokens is None:
            request.cached_tokens = cached_tokens
            self._totals["prefix_queries"] += request.prompt_tokens or 0
            self._totals["prefix_hits"] += cached_tokens

    def preempt(self, key: str) -> None:
        self._totals["preemptions"] += 1
        if request := self._open.get(key):
            request.preemptions += 1
            request.running = False
            self._preempted.append(request)

    def begin_step(self, step: Step) -> None:
        find = self._open.get
        step.members = [find(key) or Request(str(key), step.start_ns) for key in step.keys]
        for request in step.members:
            if not request.running:
                request.running = True
                request.admitted_ns = request.admitted_ns or step.start_ns
        step.preempted, self._preempted = self._preempted, []
        self._kv_usage = step.kv_usage

    def end_step(self, step: Step, output_tokens: dict[str, int]) -> None:
        count_of = output_tokens.get
        step.output_tokens = [count_of(key, 0) for key in step.keys]
        self._totals["prompt_tokens"] += int(sum(step.prefill_tokens))
        self._totals["output_tokens"] += int(sum(step.output_tokens))
        for request, count in zip(step.members, step.output_tokens, strict=True):
            if count and request.end_ns is None:
                if not request.output_tokens:
                    request.first_token_ns = step.end_ns
                request.output_tokens += count
        if self._reserve(REQUEST_WEIGHT + len(step.members)):
            self._steps.append(step)

    def finish(self, key: str, end_ns: int, outcome: Outcome, reason: str | None) -> None:
        if request := self._open.pop(key, None):
            request.end_ns, request.outcome, request.finish_reason = end_ns, outcome, reason
            self._totals["completed" if outcome == "completed" else "failed"] += 1
            if self._reserve(REQUEST_WEIGHT):
                self._requests.append(request)

    def cancel_open(self, end_ns: int) -> None:
        for key in list(self._open):
            self.finish(key, end_ns, "cancelled", "shutdown")

    def forget(self, key: str) -> None:
        self._open.pop(key, None)

    def count_drop(self) -> None:
        self.dropped += 1

    def log_error(self, call: str) -> None:
        """Logs the exception that is being handled, if it is the first."""
        if not self._logged_error:
            self._logged_error = True
            logger.exception("Probe.%s failed; further errors are only counted", call)

    def _reserve(self, weight: int) -> bool:
        if weight > self._room:
            self.dropped += 1
            return False
        self._room -= weight
        return True

    def _apply(self, limit: int) -> None:
        for _ in range(min(limit, len(self._calls))):
            method, args = self._calls.popleft()
            try:
                method(self, *args)
            except Exception:
                self.log_error(method.__name__)
                self.count_drop()


def _read_gpu_time(step: Step) -> bool:
    """False while the GPU is still at work on the step. `query` never waits, unlike `synchronize`."""
    if step.cuda_events is None:
        return True
    start, end = step.cuda_events
    try:
        if not end.query():
            return False
        step.gpu_ns = round(start.elapsed_time(end) * 1e6)
    except RuntimeError:  # a CUDA fault: the step is still worth having
        step.gpu_ns = None
    step.cuda_events = None
    return True
