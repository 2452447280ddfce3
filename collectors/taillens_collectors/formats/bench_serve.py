"""`vllm bench serve`, its forerunner benchmark_serving.py, and SGLang's bench_serving: parallel arrays."""

import heapq
import math
from collections.abc import Iterable, Sequence

import msgspec

from taillens_collectors.core.records import client_request
from taillens_collectors.core.sink import NO_OUTPUT, Sink
from taillens_collectors.core.values import count, instant, number, text
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, converted
from taillens_collectors.formats.summaries import stated
from taillens_collectors.tabular.dates import parse_time
from taillens_data.errors import InputError
from taillens_data.summaries import Tool
from taillens_data.tables import STAGE_KEY, Outcome

_CONDITIONS = {
    "tokenizer_id": "tokenizer",
    "request_rate": "request_rate",
    "max_concurrency": "max_concurrency",
}
_DURATION_ERROR = 0.02  # inferred start times must give the stated duration to within this share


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
    runs = [
        (place, record, run) for place, record in records if (run := converted(record, _Run, place, sink))
    ]
    detailed, position = sum(run.ttfts is not None for *_, run in runs), 0
    for place, record, run in runs:
        sink.begin_level(stated(Tool.BENCH_SERVE, record))
        if run.ttfts is None:
            continue
        position += 1
        # The position goes into each row's key. The rows get their level's name later.
        _add_run(run, place, [(STAGE_KEY, str(position))] if detailed > 1 else [], sink)
        for field, condition in _CONDITIONS.items():
            if value := text(getattr(run, field)):
                sink.conditions[condition] = value


def _arrivals(start_times: Sequence[float | None], run: _Run, sink: Sink) -> list[int | None]:
    """Start times are on a steady clock; `date` is when the run ended, to the second."""
    starts = [instant(start) or None for start in start_times]
    first = min(filter(None, starts), default=None)
    if first is None:
        return starts
    sink.conditions["clock"] = "relative"
    ended = parse_time(run.date or "", sink.options.zone())
    began = ended[0] - (instant(run.duration) or 0) if ended else -1
    return [start - first + began if start and began > 0 else start for start in starts]


def _closed_loop(latencies: list[float], clients: int, lag: float) -> tuple[list[float], float]:
    """When each request starts and when the last ends, if each waits for a client to be free."""
    free, starts = [0.0] * clients, []
    for latency in latencies:
        starts.append(heapq.heapreplace(free, free[0] + latency + lag))
    return starts, max(free)


def _worked_out_starts(run: _Run, sink: Sink) -> list[float]:
    """Without a rate limit, start times follow from the latencies: the file is in the order of sending."""
    if not run.ttfts or number(run.request_rate) != math.inf or not 0 < (run.duration or 0) < math.inf:
        return []
    latencies = [(ttft or 0) + sum(gaps or ()) for ttft, gaps in zip(run.ttfts, run.itls, strict=True)]
    clients = min(count(run.max_concurrency) or len(latencies), len(latencies))
    spare = (run.duration or 0) - _closed_loop(latencies, clients, 0)[1]
    if not abs(spare) <= _DURATION_ERROR * (run.duration or 0):
        return []
    sink.note("it has no start times, so they were worked out from its order, latencies and concurrency.")
    starts, _ = _closed_loop(latencies, clients, max(spare, 0) * clients / len(latencies))
    return [1 + start for start in starts]  # 0 stands for a request that never started


def _add_run(run: _Run, place: str, labels: list[tuple[str, str]], sink: Sink) -> None:
    ttfts = run.ttfts or []
    arrays = (run.itls, run.input_lens, run.output_lens, run.errors, run.start_times, run.cached_tokens)
    if any(len(array) not in (0, len(ttfts)) for array in arrays) or (ttfts and not run.itls):
        raise InputError(
            f"{sink.name}: the arrays at {place} differ in length; use the file as the tool wrote it."
        )
    arrivals = _arrivals(run.start_times or _worked_out_starts(run, sink), run, sink)
    for index, ttft in enumerate(ttfts):
        request = client_request(f"request-{index}", text(run.model_id), labels)
        request.arrival_ns = arrivals[index] if run.start_times else None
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
        has_tokens = ttft != 0 or bool(gaps)
        sink.add_tested(request, has_tokens=has_tokens, arrival_ns=arrivals[index] if arrivals else None)


FORMAT = JsonFormat("vLLM or SGLang benchmark", _matches, _read)
