"""Load testers' summaries, as JSON, as CSV or as printed. Each is a level whose requests were not saved."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import CUT_OFF, SideFileError, Source
from taillens_collectors.core.values import count, number, text
from taillens_collectors.formats.delimited import opens_as_table
from taillens_collectors.formats.json_stream import Json, JsonFormat, Record, looks_like_json
from taillens_collectors.formats.logs.lines import unwrapped
from taillens_data.summaries import LoadSummary, Tool

# The tools' names for each figure, as `_figures` spells them. AIPerf's and GuideLLM's inter-token latency
# is a mean for each request, which is our TPOT. GuideLLM's time per output token and LLMPerf's
# inter-token latency include the TTFT, so they are not read.
_LATENCIES = {
    "ttft": "ttft_ms time_to_first_token_ms time_to_first_token latency_time_to_first_token ttft_s",
    "tpot": "tpot_ms inter_token_latency_ms latency_time_per_output_token",
    "itl": "itl_ms inter_chunk_latency_ms latency_inter_token_latency",
    "e2e": "e2el_ms e2e_latency_ms request_latency_ms request_latency request_latency_sec "
    "latency_request_latency end_to_end_latency_s",
}
_NAMES = {
    "concurrency": "max_concurrency max_request_concurrency maximum_request_concurrency "
    "loadgen_concurrency load_summary_concurrency num_concurrent_requests",
    "rate": "request_rate traffic_request_rate request_rate_configured_rps loadgen_request_rate "
    "load_summary_requested_rate",
    "completed": "completed requests request_count request_count_requests request_totals request_counts "
    "count num_completed_requests",
    "failed": "failed failed_requests error_request_count error_request_count_requests failures_count "
    "request_totals_errored request_counts_errored number_errors",
    "sent": "num_prompts",
    "duration": "duration benchmark_duration_s benchmark_duration_sec benchmark_time_seconds "
    "timings_duration_sec",
    "requests_per_s": "request_throughput request_throughput_requests_sec request_throughput_per_sec "
    "throughput_requests_per_sec",
    "requests_per_min": "num_completed_requests_per_min",
    "output_tokens_per_s": "output_token_throughput_tokens_sec output_token_throughput_per_sec "
    "output_throughput_token_per_s",
    "prompt_total": "total_input_tokens",
    "output_total": "total_output_tokens total_generated_tokens",
    "prompt_mean": "input_sequence_length_tokens prompt_token_count token_input_tokens prompt_tokens "
    "prompt_len number_input_tokens",
    "output_mean": "output_sequence_length_tokens output_token_count token_output_tokens "
    "number_output_tokens output_tokens output_len",
}
_IGNORED_WORDS = ("records", "metrics", "results", "successes", "successful", "percentiles", "quantiles")
_STATISTIC = re.compile(r"mean|avg|median|p\d+(?:\.\d+)?")
_SPELLINGS = {"avg": "mean", "median": "p50", "p999": "p99.9", "p001": "p0.1", "p01": "p1", "p05": "p5"}
_DEEPEST = 5  # GuideLLM's metrics.request_latency.successful.percentiles.p99
_GUIDELLM_PERCENTILES = ("min", "p0.1", "p1", "p5", "p10", "p25", "p75", "p90", "p95", "p99")
_PRINTED_TITLE = "Serving Benchmark Result"
_PRINTED_TOTAL = "Total generated tokens: "  # this shows a table that was copied without its title
_PRINTED_LINE = re.compile(r"(?<!\S)([A-Z][\w ()/]{0,60}):\s+(\S+)\s*$")
_FIRST_LINES = 64  # characters that show a file to be JSON, whose answers may quote a summary
_BOX_RULE = "[│┃|]"


def _figures(record: Json, path: str = "", depth: int = 1) -> Iterator[tuple[str, str, float]]:
    """Each number's name and statistic: "P99 TTFT (ms)" and "p99_ttft_ms" both give ttft_ms and p99."""
    for key, value in record.items():
        if isinstance(value, dict) and depth < _DEEPEST:
            yield from _figures(value, f"{path} {key} {text(value.get('unit')) or ''}", depth + 1)
        elif (amount := number(value)) is not None and 0 <= amount < math.inf:
            words = re.findall(r"[a-z0-9]+(?:\.\d+)?", f"{path} {key}".lower().replace("input_config", ""))
            statistic = next(filter(_STATISTIC.fullmatch, words), "mean")
            name = "_".join(word for word in words if word != statistic and word not in _IGNORED_WORDS)
            yield name, _SPELLINGS.get(statistic, statistic), amount


def stated(tool: Tool, record: Json) -> LoadSummary:
    figures = defaultdict[str, dict[str, float]](dict)
    for name, statistic, amount in _figures(record):
        figures[name].setdefault(statistic, amount)

    def first(names: str) -> tuple[str, Mapping[str, float]]:
        return next(((name, figures[name]) for name in names.split() if name in figures), ("", {}))

    def in_ms(name: str, amounts: Mapping[str, float]) -> dict[str, float]:
        """The tools write 0 for what they never measured."""
        factor = 1 if name.endswith("_ms") else 1000
        return {statistic: amount * factor for statistic, amount in amounts.items() if amount}

    one = {field: first(names)[1].get("mean") for field, names in _NAMES.items()}
    completed, sent, duration = one["completed"], one["sent"], one["duration"] or None
    unfinished = sent - completed if sent and completed is not None else None
    prompt_mean = _ratio(one["prompt_total"], completed) or one["prompt_mean"]
    output_mean = one["output_mean"] or _ratio(one["output_total"], completed)
    per_s = one["requests_per_s"] or _ratio(one["requests_per_min"], 60) or _ratio(completed, duration)
    return LoadSummary(
        tool=tool,
        model=text(record.get("model_id") or record.get("model")),
        concurrency=count(one["concurrency"]) or None,
        request_rate=one["rate"] or None,
        completed=count(completed),
        failed=count(unfinished if one["failed"] is None else one["failed"]),
        duration_s=duration,
        requests_per_s=per_s,
        output_tokens_per_s=one["output_tokens_per_s"] or (per_s and output_mean and per_s * output_mean),
        mean_prompt_tokens=prompt_mean,
        mean_output_tokens=output_mean,
        latencies_ms={metric: ms for metric, names in _LATENCIES.items() if (ms := in_ms(*first(names)))},
    )


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount is not None and per else None


def load_named(name: str) -> dict[str, float]:
    """The load in a name such as "concurrency_16" or "constant@2.50", under keys that `stated` reads."""
    words = {"max_concurrency": "concurren(?:cy|t)", "request_rate": "(?:(?<![a-z])rate|constant|poisson)"}
    found = {key: re.findall(rf"{word}[@_=-]?(\d{{1,9}}(?:\.\d+)?)", name) for key, word in words.items()}
    return {key: float(amounts[-1]) for key, amounts in found.items() if amounts}


def aiperf_stated(record: Json, sink: Sink) -> LoadSummary:
    """Only AIPerf's JSON summary has the settings. For its other files, the folder's name gives the load."""
    match record.get("input_config"):
        case {"phases": [*warm_up, dict(phase)]} if all(_is_warm_up(each) for each in warm_up):
            load = {"max_concurrency": phase.get("concurrency"), "request_rate": phase.get("rate")}
        case _:
            load = {} if "input_config" in record else {**load_named(sink.name)}
    match record.get("input_config"):
        case {"models": {"items": [{"name": model}]}} | {"endpoint": {"model_names": [model]}}:
            load["model"] = model
    found = stated(Tool.AIPERF, record | load)
    return replace(found, failed=found.failed or 0) if record else found  # AIPerf omits a count of 0


def _is_warm_up(phase: object) -> bool:
    return isinstance(phase, dict) and phase.get("kind") == "warmup"


def _tool(record: Json) -> Tool | None:
    match record:
        case {"request_latency": {"avg": _}} | {"records": {"request_latency": {"avg": _}}}:
            return Tool.AIPERF
        case {"error_request_count": {"avg": _}}:
            return Tool.AIPERF
        case {"load_summary": dict(), "successes": dict()}:
            return Tool.INFERENCE_PERF
    return Tool.LLMPERF if "results_end_to_end_latency_s_mean" in record else None


def _read_json(records: Iterable[Record], sink: Sink) -> None:
    for _, record in records:
        if tool := _tool(record):
            found = aiperf_stated(record, sink) if tool is Tool.AIPERF else stated(tool, record)
            if tool is Tool.INFERENCE_PERF and found.concurrency:
                found = replace(
                    found, request_rate=None
                )  # in a closed loop, its "rate" is the count of requests
            sink.begin_level(found)


def _printed(lines: Sequence[str], sink: Sink) -> Iterator[LoadSummary]:
    """vLLM's and SGLang's tables, in a log of one run or of several. The load may come before the title."""
    figures: Json = {}
    for line in (*lines, _PRINTED_TITLE):
        if _PRINTED_TITLE in figures and (_PRINTED_TITLE in line or "=" * 40 in line):
            yield stated(Tool.BENCH_SERVE, figures)
            figures = {}
        if _PRINTED_TITLE in line or _PRINTED_TOTAL in line:
            figures[_PRINTED_TITLE] = None
        if pair := _PRINTED_LINE.search(line[-200:]):
            if line[-1].isspace() or re.search(r"\.\d\d$", line):
                figures[pair[1]] = pair[2]
            else:
                sink.note(CUT_OFF.format(place=repr(pair[1])))


def _rows(lines: Sequence[str], sink: Sink) -> list[list[str]]:
    """The cells of a table printed in a box, or of a CSV file, which a spreadsheet may have saved again."""
    if re.search(f"{_BOX_RULE} +Metric", lines[0]):
        rows = [re.split(_BOX_RULE, line)[1:-1] for line in lines]
    else:
        rows = list(csv.reader(lines, delimiter=max(",;\t", key=lines[0].count), skipinitialspace=True))
        if not lines[-1].endswith("\n") and len(rows) > 1 and len(rows[-1]) < len(rows[-2]):
            sink.note(CUT_OFF.format(place="its last line"))
            rows.pop()
    return [[_plain(cell.strip()) for cell in row] for row in rows if re.search(r"\w", "".join(row))]


def _plain(cell: str) -> str:
    """Every grouped number of these tools has decimals, so the last point or comma is the decimal mark."""
    parts = re.fullmatch(r"(\d[\d.,\s]*)[.,](\d+)", cell)
    return re.sub(r"\D", "", parts[1]) + f".{parts[2]}" if parts else cell


def _vllm_csv(lines: Sequence[str], sink: Sink) -> Iterator[LoadSummary]:
    header, *rows = _rows(lines, sink)
    names = [name.lower().replace(" ", "_") for name in header]
    return (stated(Tool.BENCH_SERVE, dict(zip(names, row, strict=False))) for row in rows)


def _guidellm_csv(lines: Sequence[str], sink: Sink) -> Iterator[LoadSummary]:
    rows = _rows(lines, sink)
    names = [" ".join(column).strip().lower() for column in zip(*rows[:3], strict=False)]
    for row in rows[3:]:
        record: Json = dict(zip(names, row, strict=False))
        for name in filter(lambda name: name.endswith("percentiles"), list(record)):
            record[name] = dict(zip(_GUIDELLM_PERCENTILES, record[name].strip("[]").split(","), strict=False))
        strategy = record.get("benchmark strategy", "").replace("synchronous", "concurrent@1")
        yield replace(stated(Tool.GUIDELLM, record | load_named(strategy)), stage=text(strategy))


def _aiperf_table(lines: Sequence[str], sink: Sink) -> Iterator[LoadSummary]:
    rows: list[tuple[str, Json]] = []
    header: list[str] = []
    every = _rows(lines, sink)
    first = next((column for column, cell in enumerate(every[0]) if cell.lower() == "metric"), 0)
    for name, *cells in (row[first:] for row in every if row[first:]):
        if name.lower() == "metric":
            header = [cell.lower().replace("value", "avg") for cell in cells]
        elif any(cells):
            rows.append((name, dict(zip(header, cells, strict=False))))
        elif rows:  # in a box, a long name goes on in the next line
            rows[-1] = f"{rows[-1][0]} {name}", rows[-1][1]
    record: Json = {}
    for name, figures in rows:
        if name in record:  # a sweep's log goes on with its next level
            yield aiperf_stated(record, sink)
            record = {}
        record[name] = figures
    yield aiperf_stated(record, sink)


# A pattern for the first line of each table. Titles, or other programs' output, may come above it.
_TABLES = {
    r"(?im)^(?=[^{:\n]*\brequest.throughput\b)[^{:\n]*\btotal.input.tokens\b": _vllm_csv,
    r"(?im)^[^\w\n]*Run Info\W+Run Info": _guidellm_csv,
    rf"(?ims)(?:^[^\w\n]*|{_BOX_RULE} +)Metric\W+avg\b.*Request": _aiperf_table,
}
# Console output is known by any of these lines. A progress bar may fill the rest of its beginning.
_PRINTED = rf"{_PRINTED_TITLE}|{_PRINTED_TOTAL}|Starting main benchmark run"
_ROUNDED = re.compile(r"Request Latency Statistics \(|Request & Token Latency \(ms\)| - inference_perf\.")


def is_text(source: Source) -> bool:
    head = source.text_head
    if looks_like_json(head[:_FIRST_LINES]) and not head.startswith('{"log"'):  # which is Docker's
        return False
    is_printed = re.search(_PRINTED, head) or _ROUNDED.search(head)
    return any(re.search(mark, head) for mark in _TABLES) or bool(is_printed and not opens_as_table(source))


def read_text(source: Source, sink: Sink) -> None:
    if not add_levels(source.text_head, source.lines(), sink):
        raise SideFileError(
            f"{sink.name} is console output, with rounded figures; give the tool's JSON report."
        )


def keeping_printed(lines: Iterable[str], kept: list[str]) -> Iterator[str]:
    """Passes on the lines of a job's log, and keeps those from where a load tester begins to print."""
    for line in lines:
        if kept or re.search(_PRINTED, line) or "┃" in line:
            kept.append(line)
        yield line


def add_levels(head: str, lines: Iterable[str], sink: Sink) -> bool:
    """Returns whether `head`, the beginning of the lines, shows a summary."""
    for mark, read in {_PRINTED: _printed, **_TABLES}.items():
        if found := re.search(mark, head):
            above = 0 if mark == _PRINTED else head.count("\n", 0, found.start())
            table = map(unwrapped, islice(lines, above, None))
            for level in read([line for line in table if line.strip(" \t\n`")], sink):
                sink.begin_level(level)
            return True
    return False


FORMAT = JsonFormat("Load test summary", lambda record: _tool(record) is not None, _read_json)
