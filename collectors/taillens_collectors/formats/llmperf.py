"""LLMPerf's individual responses. They have no start times."""

from collections.abc import Iterable

import msgspec

from taillens_collectors.core.records import client_request
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import count, nanoseconds, outcome_of, text
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, each
from taillens_data.summaries import LoadSummary, Tool


class _Response(msgspec.Struct):
    """Its inter_token_latency_s includes the TTFT, so it is not read."""

    error_code: int | str | None = None
    ttft_s: float | None = None
    end_to_end_latency_s: float | None = None
    number_input_tokens: float | None = None
    number_output_tokens: float | None = None


def _read(records: Iterable[Record], sink: Sink) -> None:
    sink.begin_level(LoadSummary(tool=Tool.LLMPERF))
    for _, response in each(records, _Response, sink):
        request = client_request(None, None)
        request.prompt_tokens = count(response.number_input_tokens)
        request.output_tokens = count(response.number_output_tokens)
        if code := text(response.error_code):
            request.outcome, request.finish_reason = outcome_of(code, error=True), code
        else:
            request.ttft_ns = nanoseconds(response.ttft_s)
            request.e2e_ns = nanoseconds(response.end_to_end_latency_s)
        # It counts an empty answer as its tokenizer's start token.
        is_empty = request.output_tokens == 0 or (request.output_tokens == 1 and not request.ttft_ns)
        sink.add_tested(request, has_tokens=not is_empty)


def _matches(record: Json) -> bool:
    return "end_to_end_latency_s" in record and "error_code" in record


FORMAT = JsonFormat("LLMPerf", _matches, _read)
