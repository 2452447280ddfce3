"""Finds a file's format from its content, and reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice

from taillens_collectors.core import archives
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source, UnusableError
from taillens_collectors.formats import (
    aiperf,
    bench,
    bench_serve,
    delimited,
    dynamo,
    guidellm,
    inference_perf,
    jaeger,
    json_stream,
    llmperf,
    nvidia_smi,
    otlp_json,
    otlp_proto,
    prometheus,
    replies,
    sdk_console,
    sglang_export,
    summaries,
    tables,
    trtllm_stats,
    workbook,
    zipkin,
)
from taillens_collectors.formats.logs import engines
from taillens_data.errors import InputError


@dataclass(frozen=True)
class Format:
    name: str
    matches: Callable[[Source], bool]
    read: Callable[[Source, Sink], None]


# In each list the first format that matches reads the file.
BINARY = (
    Format("Parquet table", tables.is_parquet, tables.read_parquet),
    Format("Excel workbook", archives.is_workbook, workbook.read),
    Format("OTLP, length-prefixed", otlp_proto.is_framed, otlp_proto.read_framed),
    Format("OTLP protobuf", otlp_proto.is_bare, otlp_proto.read_bare),
)
# What a load tester writes.
TESTERS = (
    bench.FORMAT,
    bench_serve.FORMAT,
    aiperf.REQUESTS,
    aiperf.TELEMETRY,
    aiperf.SCRAPES,
    aiperf.TOTALS,
    guidellm.FORMAT,
    inference_perf.FORMAT,
    llmperf.FORMAT,
    summaries.FORMAT,
)
JSON = (
    otlp_json.FORMAT,
    jaeger.FORMAT,
    zipkin.FORMAT,
    sdk_console.FORMAT,
    *TESTERS,
    dynamo.FORMAT,
    sglang_export.FORMAT,
    replies.FORMAT,
    trtllm_stats.ITERATIONS,
    trtllm_stats.REQUESTS,
)
# Streams are tried before JSON, since one that failed at once is a line of plain JSON among the others.
STREAMED_REPLIES = Format("llama.cpp replies", replies.is_stream, replies.read_stream)
# Summaries are tried before JSON too, since a tester may log its settings as JSON.
SUMMARY = Format("Load test summary", summaries.is_text, summaries.read_text)
TEXT = (
    Format("Prometheus text", prometheus.matches, prometheus.read),
    Format("nvidia-smi log", nvidia_smi.matches, nvidia_smi.read),
    Format("CSV table", delimited.matches, delimited.read),
)
_KNOWN = "give traces, a benchmark's results, a table of requests, a saved scrape or a log"
_NO_TESTERS = "is not a load tester's own file; to read it, give its folder by itself."
_TRITON = "a Triton trace, which has no tokens, prefill or decode; export the LLM backend's own spans"
_WITHOUT_TOKENS = {
    ("experiments", "version"): "a Perf Analyzer export, which has no token counts; benchmark with AIPerf",
    ("id", "timestamps"): _TRITON,
    ("id", "model_version"): _TRITON,
}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook; save it as xlsx or CSV",
    b"BZh": "packed with bzip2; unpack it, or use gzip or zstd",
    b"\xfd7zXZ": "packed with xz; unpack it, or use gzip or zstd",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
}


def read(source: Source, sink: Sink, only_testers: bool = False) -> str:
    """Returns the name of the format."""
    if only_testers and not json_stream.looks_like_json(source.text_head) and not SUMMARY.matches(source):
        raise UnusableError(f"{source.name} {_NO_TESTERS}")
    for magic, what in _UNREADABLE.items():
        if source.head.startswith(magic):
            raise UnusableError(f"{source.name} is {what}.")
    if archives.is_archive(source):
        raise UnusableError(f"{source.name} is an archive; to read it, give it by itself.")
    if source.head[8:12] == b"DUCK":
        raise UnusableError(
            f"{source.name} is a DuckDB file; to read a store, give its folder as --data-dir."
        )
    found = _first_match(BINARY, source)
    if found is None and not source.text_head.strip():
        raise UnusableError(f"{source.name} is empty; check that whatever wrote it had finished.")
    if (
        found is None
        and not only_testers
        and not STREAMED_REPLIES.matches(source)
        and engines.matches(source)
    ):
        return engines.read(source, sink)
    found = found or _first_match((SUMMARY, STREAMED_REPLIES), source)
    if found is None and json_stream.looks_like_json(source.text_head):
        return _read_json(source, sink, only_testers)
    if (found := found or _first_match(TEXT, source)) is None:
        raise UnusableError(f"{source.name} is in no known format; {_KNOWN}.")
    found.read(source, sink)
    return found.name


def _first_match(formats: tuple[Format, ...], source: Source) -> Format | None:
    return next((each for each in formats if each.matches(source)), None)


def _read_json(source: Source, sink: Sink, only_testers: bool) -> str:
    records = json_stream.records(source, sink, otlp_json.well_formed)
    opening: list[json_stream.Record] = []
    for place, record in islice(records, 100):
        opening.append((place, record))
        for format_ in TESTERS if only_testers else JSON:
            if format_.matches(record):
                format_.read(chain(opening, records), sink)
                return format_.name
    if only_testers:
        raise UnusableError(f"{source.name} {_NO_TESTERS}")
    if opening:
        for keys, what in _WITHOUT_TOKENS.items():
            if set(keys) <= opening[0][1].keys():
                raise UnusableError(f"{source.name} is {what}.")
        tables.read_records(chain(opening, records), sink)
        return "JSON table"
    if notes := sink.notes():
        reason = notes[-1].partition(";")[0].rstrip(".")
        raise InputError(f"{source.name}: {reason}, and no whole record is left; export or copy it again.")
    raise UnusableError(f"{source.name} holds no records; check that whatever wrote it had finished.")
