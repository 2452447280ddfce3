"""A run of the plain simulator as /metrics would show it, under vLLM's or SGLang's names and rules.

vLLM counts a prompt at its first token, and a request's phases at its end. SGLang has no count of steps, and
counts all tokens at a request's end.
"""

import math
from bisect import bisect_right
from collections import Counter

import numpy as np

from taillens_collectors.core.options import DEFAULTS
from taillens_collectors.core.sink import Sink
from taillens_collectors.formats.prometheus import read_lines
from taillens_data.tables import Rows
from tests.diagnosis.plain.spans import START_NS
from tests.diagnosis.plain.workloads import Workload

_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240)
_GAP_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20)
_TTFT_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TOKENS = (10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000)
_SGLANG_S = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200)
_SGLANG_GAP_S = (0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08, *_SGLANG_S[:10])


def to_text(
    workload: Workload,
    *,
    engine: str = "vllm",
    every_s: float = 5,
    pod: str = "pod-0",
    rank: int = 0,
    histograms: bool = True,
    offset_s: float = 0,
) -> str:
    run, kv_tokens = workload.run(logged=True), workload.engine.settings.kv_tokens
    end = max(each.finish for each in run.results)
    times = np.arange(offset_s * 1000, end + every_s * 1000, every_s * 1000)
    series = {}

    def counter(name, events, label=""):
        at, amounts = np.array(sorted(events) or [(0, 0)], dtype=float).T
        series[name, label] = np.r_[0, np.cumsum(amounts)][np.searchsorted(at, times, "right")]

    def histogram(name, edges, events):
        """Each event is a time, a value, and how many times it was seen."""
        if not histograms:
            return
        at, values, counts = np.array(sorted(events) or [(0, 0, 0)], dtype=float).T
        last = np.searchsorted(at, times, "right")
        for part, amounts in (("_sum", values * counts), ("_count", counts)):
            series[name + part, ""] = np.r_[0, np.cumsum(amounts)][last]
        for edge in (*edges, math.inf):
            label = f',le="{"+Inf" if edge == math.inf else edge}"'
            series[f"{name}_bucket", label] = np.r_[0, np.cumsum(counts * (values <= edge))][last]

    (_sglang if engine == "sglang" else _vllm)(run, counter, histogram)
    step_times = [step.time for step in run.log]
    states = [run.log[max(bisect_right(step_times, time) - 1, 0)] for time in times]
    names = ("num_running_reqs", "num_queue_reqs", "token_usage")
    if engine != "sglang":
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    series[names[0], ""] = [each.running for each in states]
    series[names[1], ""] = [each.waiting for each in states]
    series[names[2], ""] = [min(each.kv_tokens / kv_tokens, 1) for each in states]
    if engine == "vllm":  # only the front end's count of refusals has no `engine`
        series = {(name, f',engine="{rank}"{label}'): values for (name, label), values in series.items()}
        counter("admission_rejections_total", [], ',reason="max_num_queued_reqs"')
    return "".join(
        f'{engine}:{name}{{pod="{pod}",model_name="model"{label}}} {values[place]} '
        f"{START_NS // 10**6 + round(time)}\n"
        for place, time in enumerate(times)
        for (name, label), values in series.items()
    )


def to_rows(text: str) -> Rows:
    """Through the product's reader, so that its names are tested too."""
    sink = Sink("metrics", DEFAULTS)
    read_lines(text.splitlines(True), sink, None)
    return sink.rows()


def _ended(run, value):
    return [(each.finish, value(each), 1) for each in run.results]


def _gaps(run):
    return [(step.time, ms / 1000, count) for step in run.log for ms, count in Counter(step.gaps).items()]


def _first_tokens(run):
    return [(each.first, (each.first - each.request.arrival) / 1000, 1) for each in run.results]


def _vllm(run, counter, histogram):
    results = run.results
    counter("request_success_total", [(each.finish, 1) for each in results], ',finished_reason="stop"')
    counter("prompt_tokens_total", [(each.first, each.request.prompt) for each in results])
    counter("prefix_cache_queries_total", [(each.admitted, each.request.prompt) for each in results])
    counter("prefix_cache_hits_total", [(each.admitted, each.cached) for each in results])
    counter("prompt_tokens_cached_total", [(each.first, each.cached) for each in results])
    counter("generation_tokens_total", [(step.time, step.tokens) for step in run.log])
    counter("iteration_tokens_total_count", [(step.time, 1) for step in run.log])
    counter("num_preemptions_total", [(step.time, step.preemptions) for step in run.log])
    histogram("time_to_first_token_seconds", _TTFT_S, _first_tokens(run))
    histogram("inter_token_latency_seconds", _GAP_S, _gaps(run))
    for name, ms in {
        "e2e_request_latency": lambda each: each.finish - each.request.arrival,
        "request_queue_time": lambda each: each.admitted - each.queued,
        "request_prefill_time": lambda each: each.first - each.admitted,
        "request_decode_time": lambda each: each.finish - each.first,
    }.items():
        histogram(f"{name}_seconds", _REQUEST_S, _ended(run, lambda each, ms=ms: ms(each) / 1000))
    per_token = _ended(run, lambda each: (each.finish - each.first) / 1000 / max(each.request.output - 1, 1))
    histogram("request_time_per_output_token_seconds", _GAP_S, per_token)
    histogram("request_prompt_tokens", _TOKENS, _ended(run, lambda each: each.request.prompt))
    histogram("request_generation_tokens", _TOKENS, _ended(run, lambda each: each.request.output))
    computed = _ended(run, lambda each: each.request.prompt - each.cached)
    histogram("request_prefill_kv_computed_tokens", _TOKENS, computed)


def _sglang(run, counter, histogram):
    results = run.results
    counter("num_requests_total", [(each.finish, 1) for each in results])
    counter("prompt_tokens_total", [(each.finish, each.request.prompt) for each in results])
    counter("cached_tokens_total", [(each.finish, each.cached) for each in results])
    counter("generation_tokens_total", [(each.finish, each.request.output) for each in results])
    counter("num_retracted_requests_total", [(step.time, step.preemptions) for step in run.log])
    histogram("time_to_first_token_seconds", _SGLANG_S, _first_tokens(run))
    histogram("inter_token_latency_seconds", _SGLANG_GAP_S, _gaps(run))
    e2e = _ended(run, lambda each: (each.finish - each.request.arrival) / 1000)
    histogram("e2e_request_latency_seconds", _SGLANG_S, e2e)
    queued = [(each.admitted, (each.admitted - each.queued) / 1000, 1) for each in results]
    histogram("queue_time_seconds", _SGLANG_S, queued)
