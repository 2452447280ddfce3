"""llama.cpp's slots: each task's launch, timings and release are a request."""

import re

from taillens_collectors.core.records import Request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import between, count
from taillens_collectors.formats.logs.lines import Line
from taillens_data.tables import Outcome

_TIMING = re.compile(
    r"(prompt eval|eval|total) time *= *(\d{1,12}(?:[.,]\d+)?) ms(?: */ *(\d{1,9}) (?:tokens|runs))?"
)
_TASK = re.compile(r"(?:\| task +|id_task = |task id = )(\d{1,12})\b")
_WHOLE_PROMPT = re.compile(r"new prompt.*(?:n_prompt_tokens|task\.n_tokens) = (\d{1,9})")
_ENDINGS = {"cancel task": Outcome.CANCELLED, "task id = ": Outcome.FAILED}


class Slots:
    """The tasks that one server has open."""

    def __init__(self, origin: str, sink: Sink) -> None:
        self._replica, self._sink = origin or "llamacpp", sink
        self._open: dict[str, Request] = {}
        self._task = ""  # older versions name it only on the line above the timings

    def read(self, line: Line) -> None:
        message = line.message
        if named := _TASK.search(message):
            self._task = named[1]
        request = self._open.get(self._task)
        if "| processing task" in message:
            self._begin().arrival_ns = line.time_ns
        elif prompt := _WHOLE_PROMPT.search(message):
            (request or self._begin()).prompt_tokens = int(prompt[1])
        elif (timing := _TIMING.search(message)) and (request or timing[1] == "prompt eval"):
            self._timing(request or self._begin(), timing, line)
        elif request and named and request.outcome == Outcome.COMPLETED:
            endings = (outcome for opening, outcome in _ENDINGS.items() if message.startswith(opening))
            request.outcome = next(endings, request.outcome)
        elif request and "| stop processing" in message:
            self._add(between(request.arrival_ns, line.time_ns))

    def close(self) -> None:
        if cut := sum(request.prefill_ns is not None for request in self._open.values()):
            self._sink.skip("timings without their total", count=cut)

    def _begin(self) -> Request:
        request = self._open[self._task] = Request(engine="llamacpp", replica=self._replica)
        return request

    def _timing(self, request: Request, timing: re.Match[str], line: Line) -> None:
        duration_ns, tokens = float(timing[2].replace(",", ".")) * 1e6, count(timing[3])
        if timing[1] == "eval":
            request.decode_ns, request.output_tokens = duration_ns, tokens
        elif timing[1] == "total":
            if request.arrival_ns is None and line.time_ns is not None and line.time_ns > duration_ns:
                request.arrival_ns = line.time_ns - round(duration_ns)
            request.outcome = Outcome.COMPLETED  # a client may hang up on the last token
            self._add(duration_ns)
        else:
            if request.prefill_ns is not None:
                self._sink.reject("timings without their total", f"line {line.number}")
                request = self._begin()
            request.ttft_ns = request.prefill_ns = duration_ns
            if request.prompt_tokens is None or tokens is None:
                request.prompt_tokens = tokens
                self._sink.note("its prompt lengths leave out the tokens that were cached.")
            else:
                request.cached_tokens = count(request.prompt_tokens - tokens)

    def _add(self, e2e_ns: float | None) -> None:
        self._sink.note("llama.cpp does not log the wait for a slot, so TTFT and E2E leave out any queueing.")
        request = self._open.pop(self._task)
        request.request_id = f"task-{self._task}" if self._task else ""
        request.e2e_ns, request.failures_visible = e2e_ns, request.outcome != Outcome.COMPLETED
        self._sink.add_request(request)
