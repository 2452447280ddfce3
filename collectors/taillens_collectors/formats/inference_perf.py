"""inference-perf's per_request_lifecycle_metrics.json. Its times are on a steady clock."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Any

import msgspec

from taillens_collectors.core.records import client_request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import LAST_NS, count, instant, nanoseconds
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, each
from taillens_data.summaries import LoadSummary, Tool
from taillens_data.tables import Outcome


class _Response(msgspec.Struct):
    output_tokens: float | None = None  # as the tester's own tokenizer counts the answer
    server_usage: dict[str, Any] | None = None
    chunk_times: list[float] = []
    output_token_times: list[float] = []


class _Info(_Response):
    """Early releases have the response's fields at this level."""

    input_tokens: float | None = None
    response_metrics: _Response | None = None


class _Request(msgspec.Struct):
    start_time: Annotated[float, msgspec.Meta(ge=0, lt=LAST_NS / 1e9)]  # the rows are sorted by it
    end_time: float
    info: _Info | None = None
    error: dict[str, Any] | None = None


def _read(records: Iterable[Record], sink: Sink) -> None:
    sink.begin_level(LoadSummary(tool=Tool.INFERENCE_PERF))
    sink.conditions["clock"] = "relative"
    # In this order they can be cut into the stages that the summaries count.
    for _, given in sorted(each(records, _Request, sink), key=lambda record: record[1].start_time):
        info = given.info or _Info()
        response = info.response_metrics or info
        usage, times = response.server_usage or {}, response.chunk_times or response.output_token_times
        request = client_request(None, None)
        request.arrival_ns = instant(given.start_time)
        request.prompt_tokens = count(usage.get("prompt_tokens", info.input_tokens))
        request.output_tokens = count(usage.get("completion_tokens", response.output_tokens))
        if isinstance(details := usage.get("prompt_tokens_details"), dict):
            request.cached_tokens = count(details.get("cached_tokens"))
        request.e2e_ns = nanoseconds((times or [given.end_time])[-1] - given.start_time)
        if given.error is not None:
            request.outcome = Outcome.FAILED
        elif times:
            request.ttft_ns = nanoseconds(times[0] - given.start_time)
            request.set_gaps([later - earlier for earlier, later in pairwise(times)], 1e9)
        sink.add_tested(request, has_tokens=request.output_tokens != 0)


def _matches(record: Json) -> bool:
    info = record.get("info")
    return (
        {"start_time", "end_time", "error"} <= set(record)
        and isinstance(info, dict)
        and "input_tokens" in info
    )


FORMAT = JsonFormat("inference-perf", _matches, _read)
