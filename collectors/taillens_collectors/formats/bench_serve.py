"""`vllm bench serve`, its forerunner benchmark_serving.py, and SGLang's bench_serving: parallel arrays."""

import math
from collections.abc import Iterable

import msgspec

from taillens_collectors.core.records import client_request
from taillens_collectors.core.sink import NO_OUTPUT, Sink
from taillens_collectors.core.source import UnusableError
from taillens_collectors.core.values import count, instant, text
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, each
from taillens_collectors.tabular.dates import parse_time
from taillens_data.errors import InputError
from taillens_data.tables import Outcome

_CONDITIONS = {
    "tokenizer_id": "tokenizer",
    "request_rate": "request_rate",
    "max_concurrency": "max_concurrency",
}
_HOW = (
    "holds only summary figures, which cannot be taken apart; run the benchmark again with "
    "`--save-result --save-detailed` (vLLM) or `--output-details` (SGLang)"
)


class _Run(msgspec.Struct):
    ttfts: list[float | None] | None = None
    itls: list[list[float] | None] = []
    input_lens: list[float | None] = []
    output_lens: list[float | None] = []
    errors: list[str | None] = []
    start_times: list[float | None] = []
    cached_tokens: list[float | None] = []
    duration: float | None = None
    date: str | None = None
    model_id: str | None = None
    tokenizer_id: str | None = None
    request_rate: float | str | None = None
    max_concurrency: int | None = None


def _matches(record: Json) -> bool:
    return isinstance(record.get("ttfts"), list) or ("completed" in record and "total_input_tokens" in record)


def _read(records: Iterable[Record], sink: Sink) -> None:
    every = list(each(records, _Run, sink))
    runs = [(place, run) for place, run in every if run.ttfts is not None]
    if every and not runs:
        raise UnusableError(f"{sink.name} {_HOW}.")
    if len(runs) < len(every):
        sink.note(f"{len(every) - len(runs)} of its runs were left out: each {_HOW}.")
    for number, (place, run) in enumerate(runs, 1):
        _add_run(run, place, [("stage", str(number))] if len(runs) > 1 else [], sink)
    if runs and all(0 < (run.duration or 0) < math.inf for _, run in runs):
        sink.conditions["duration_s"] = str(sum(run.duration or 0 for _, run in runs))
    for field, condition in _CONDITIONS.items():
        if len(runs) == 1 and (value := text(getattr(runs[0][1], field))):
            sink.conditions[condition] = value


def _arrivals(run: _Run, sink: Sink) -> list[int | None]:
    """Start times are on a steady clock; `date` is when the run ended, to the second."""
    starts = [instant(start) or None for start in run.start_times]
    first = min(filter(None, starts), default=None)
    if first is None:
        return starts
    sink.conditions["clock"] = "relative"
    ended = parse_time(run.date or "", sink.options.zone())
    began = ended[0] - (instant(run.duration) or 0) if ended else -1
    return [start - first + began if start and began > 0 else start for start in starts]


def _add_run(run: _Run, place: str, labels: list[tuple[str, str]], sink: Sink) -> None:
    ttfts = run.ttfts or []
    arrays = (run.itls, run.input_lens, run.output_lens, run.errors, run.start_times, run.cached_tokens)
    if any(len(array) not in (0, len(ttfts)) for array in arrays) or (ttfts and not run.itls):
        raise InputError(
            f"{sink.name}: the arrays at {place} differ in length; use the file as the tool wrote it."
        )
    arrivals = _arrivals(run, sink)
    for index, ttft in enumerate(ttfts):
        request = client_request(f"request-{index}", text(run.model_id), labels)
        request.arrival_ns = arrivals[index] if arrivals else None
        request.prompt_tokens = count(run.input_lens[index]) if run.input_lens else None
        request.output_tokens = count(run.output_lens[index]) if run.output_lens else None
        request.cached_tokens = count(run.cached_tokens[index]) if run.cached_tokens else None
        gaps = run.itls[index] or []
        if run.errors and run.errors[index]:
            request.outcome = Outcome.FAILED
        elif request.output_tokens == 0 and not gaps:
            request.outcome, request.finish_reason = Outcome.FAILED, NO_OUTPUT
        else:
            if (
                gaps
                and ttft
                and math.isclose(gaps[0], ttft, rel_tol=1e-6)
                and len(gaps) == request.output_tokens
            ):
                sink.note("the first inter-token gap repeats the TTFT, so it was left out of ITL.")
                gaps = gaps[1:]
            request.set_gaps(gaps, 1e9)
            request.ttft_ns = None if ttft is None else ttft * 1e9
            if ttft and ttft > 0 and request.chunk_gaps_ns is not None:
                request.e2e_ns = (ttft + math.fsum(gaps)) * 1e9
        # SGLang gives the length that was asked for, where none came back.
        sink.add_tested(request, has_tokens=ttft != 0 or bool(gaps))


FORMAT = JsonFormat("vLLM or SGLang benchmark", _matches, _read)
