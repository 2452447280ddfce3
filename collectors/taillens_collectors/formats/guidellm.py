"""GuideLLM's benchmarks.json. Each benchmark of a sweep is a level."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec

from taillens_collectors.core.records import client_request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import between, count, instant, nanoseconds, number, text
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, converted, each
from taillens_collectors.formats.summaries import stated
from taillens_data.summaries import LoadSummary, Tool
from taillens_data.tables import STAGE_KEY, Outcome

_OUTCOMES = {"successful": Outcome.COMPLETED, "errored": Outcome.FAILED, "incomplete": Outcome.CANCELLED}
_WITHOUT_TOKENS = ("embeddings", "pooling")  # routes that end so generate no tokens
_HOW = "run GuideLLM again without sampling its requests"


class _Request(msgspec.Struct):
    request_id: str | None = None
    response_id: str | None = None
    start_time: float | None = None
    request_start_time: float | None = None
    request_end_time: float | None = None
    request_latency: float | None = None
    time_to_first_token_ms: float | None = None
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    cached_tokens: float | None = None
    output: Any = None
    info: Any = None


class _Benchmark(msgspec.Struct):
    requests: dict[str, Any] = {}
    config: dict[str, Any] = {}
    args: dict[str, Any] = {}
    worker: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    request_totals: dict[str, Any] | None = None
    scheduler_metrics: dict[str, Any] = {}
    duration: float | None = None


class _Report(msgspec.Struct):
    benchmarks: list[_Benchmark]


def _field(parent: object, key: str) -> object:
    return parent.get(key) if isinstance(parent, dict) else None


def _stated(benchmark: _Benchmark) -> LoadSummary:
    """Every strategy has a limit on concurrency, which most runs at a rate come nowhere near."""
    strategy = (benchmark.config or benchmark.args).get("strategy")
    limit = number(_field(strategy, "max_concurrency") or _field(strategy, "streams"))
    peak = number(_field(_field(benchmark.metrics.get("request_concurrency"), "total"), "max"))
    if _field(strategy, "type_") == "synchronous":
        limit = 1
    elif _field(strategy, "type_") != "concurrent" and (peak or 0) < (limit or 0):
        limit = None
    backend = benchmark.config.get("backend")
    record = {
        "model": _field(backend, "model") or benchmark.worker.get("backend_model"),
        "max_concurrency": limit,
        "request_rate": _field(strategy, "rate"),
        "duration": benchmark.duration,
        "request_totals": benchmark.request_totals,
    }
    return replace(stated(Tool.GUIDELLM, record | benchmark.metrics), stage=text(_field(strategy, "type_")))


def _keyed_stage(position: int, benchmark: _Benchmark) -> str:
    """This label is hashed into each row's key, so it must not change. The level is named later."""
    strategy = (benchmark.config or benchmark.args).get("strategy")
    rate = _field(strategy, "rate")
    parts = (
        str(position),
        text(_field(strategy, "type_")),
        f"{rate:.3g}/s" if isinstance(rate, float) else None,
    )
    return " ".join(filter(None, parts))


def _unmeasured(request: _Request, benchmark: _Benchmark) -> str | None:
    """GuideLLM's figures take the requests that overlap its measured time."""
    start, end = (
        number(benchmark.scheduler_metrics.get(f"measure_{side}_time")) for side in ("start", "end")
    )
    if start and request.request_end_time and request.request_end_time < start:
        return "warm-up request"
    began = request.request_start_time or request.request_end_time
    return "cool-down request" if end and began and began > end > 0 else None


def _add_stage(benchmark: _Benchmark, stage: str, place: str, sink: Sink) -> int:
    """Returns how many of the listed requests are in the benchmark's totals."""
    sink.begin_level(level := _stated(benchmark))
    backend = benchmark.config.get("backend")
    generates = not str(_field(backend, "request_format")).endswith(_WITHOUT_TOKENS)
    listed = 0
    for group, outcome in _OUTCOMES.items():
        for raw in converted(benchmark.requests.get(group) or [], list, place, sink) or ():
            given = converted(raw, _Request, place, sink)
            unmeasured = given and _unmeasured(given, benchmark)
            listed += not unmeasured
            if given is None:
                continue
            if (
                why := "request that GuideLLM cut off when its stage ended"
                if group == "incomplete"
                else unmeasured
            ):
                sink.skip(why, level.load)
                continue
            request = client_request(
                text(given.response_id or given.request_id), level.model, [(STAGE_KEY, stage)]
            )
            request.outcome = outcome
            request.arrival_ns = instant(given.request_start_time or given.start_time)
            request.e2e_ns = nanoseconds(given.request_latency)
            request.ttft_ns = nanoseconds(given.time_to_first_token_ms, 1e6)
            request.prompt_tokens = count(given.prompt_tokens)
            request.output_tokens = count(given.output_tokens)
            has_tokens = any((given.output_tokens, given.time_to_first_token_ms, given.output))
            last_token_ns = instant(_field(_field(given.info, "timings"), "last_token_iteration"))
            sink.add_tested(
                request,
                has_tokens=has_tokens or not generates,
                cached_tokens=count(given.cached_tokens),
                e2e_ns=request.e2e_ns and (between(request.arrival_ns, last_token_ns) or request.e2e_ns),
            )
    return listed


def _read(records: Iterable[Record], sink: Sink) -> None:
    listed = sent = 0
    for place, report in each(records, _Report, sink):
        for position, benchmark in enumerate(report.benchmarks, 1):
            listed += _add_stage(benchmark, _keyed_stage(position, benchmark), place, sink)
            totals = benchmark.request_totals or benchmark.metrics.get("request_totals")
            sent += count(_field(totals, "total")) or 0
    if 0 < listed < sent:
        sink.note(f"it lists only {listed:,} of its {sent:,} requests, so figures rest on a sample; {_HOW}.")
        sink.conditions["sampled"] = f"{listed} of {sent}"


def _matches(record: Json) -> bool:
    return isinstance(record.get("benchmarks"), list)


FORMAT = JsonFormat("GuideLLM", _matches, _read)
