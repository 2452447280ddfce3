"""The engines' and exporters' metric names, and the samples that they become."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from taillens_collectors.core.records import Sample
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import MAX_TEXT, number
from taillens_data.tables import Signal

MIB = 2**20

_NAMES = {
    Signal.KV_USAGE: "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc sglang:token_usage "
    "trtllm_kv_cache_utilization llamacpp:kv_cache_usage_ratio",
    Signal.KV_CAPACITY: "sglang:max_total_num_tokens vllm:cache_config_info",
    Signal.RUNNING: "vllm:num_requests_running sglang:num_running_reqs trtllm_num_requests_running "
    "tgi_batch_current_size llamacpp:requests_processing",
    Signal.WAITING: "vllm:num_requests_waiting sglang:num_queue_reqs trtllm_num_requests_waiting "
    "tgi_queue_size llamacpp:requests_deferred",
    Signal.DEFERRED: "vllm:num_requests_waiting_by_reason",
    Signal.TRANSFERRING: "vllm:num_requests_kv_fetch_by_stage",
    Signal.TRANSFER_SUM: "vllm:nixl_xfer_time_seconds_sum vllm:mooncake_xfer_time_seconds_sum",
    Signal.TRANSFER_COUNT: "vllm:nixl_xfer_time_seconds_count vllm:mooncake_xfer_time_seconds_count",
    Signal.PREFILL_SUM: "sglang:per_stage_req_latency_seconds_sum",
    Signal.LOADED_TOKENS: "vllm:external_prefix_cache_hits_total",
    Signal.PREFIX_HIT_RATE: "vllm:gpu_prefix_cache_hit_rate sglang:cache_hit_rate trtllm_kv_cache_hit_rate",
    Signal.PREFIX_QUERIES: "vllm:prefix_cache_queries_total vllm:gpu_prefix_cache_queries_total",
    Signal.PREFIX_HITS: "vllm:prefix_cache_hits_total vllm:gpu_prefix_cache_hits_total",
    Signal.SPEC_DRAFTS: "vllm:spec_decode_num_drafts_total sglang:spec_verify_calls_total",
    Signal.SPEC_DRAFT_TOKENS: "vllm:spec_decode_num_draft_tokens_total",
    Signal.SPEC_ACCEPTED_TOKENS: "vllm:spec_decode_num_accepted_tokens_total",
    Signal.STEPS: "vllm:iteration_tokens_total_count",
    Signal.PREEMPTIONS: "vllm:num_preemptions_total sglang:num_retracted_requests_total",
    Signal.PROMPT_TOKENS: "vllm:prompt_tokens_total sglang:prompt_tokens_total llamacpp:prompt_tokens_total "
    "trtllm_prompt_tokens_total tgi_request_input_length_sum",
    Signal.CACHED_TOKENS: "vllm:prompt_tokens_cached_total sglang:cached_tokens_total "
    "trtllm_prompt_cached_tokens_total",
    Signal.COMPUTED_TOKENS: "sglang:realtime_tokens_total",
    Signal.OUTPUT_TOKENS: "vllm:generation_tokens_total sglang:generation_tokens_total "
    "llamacpp:tokens_predicted_total trtllm_generation_tokens_total tgi_request_generated_tokens_sum",
    Signal.COMPLETED: "vllm:request_success_total sglang:num_requests_total trtllm_request_success_total "
    "tgi_request_success",
    Signal.FAILED: "vllm:admission_rejections_total sglang:http_responses_total trtllm_request_error_total "
    "tgi_request_failure",
    Signal.CANCELLED: "sglang:num_aborted_requests_total",
    # OpenTelemetry's names get their unit on the way to Prometheus.
    Signal.GPU_MEMORY_USED: "hw.gpu.memory.usage hw.gpu.memory.usage_bytes",
    Signal.GPU_MEMORY_CAPACITY: "hw.gpu.memory.limit hw.gpu.memory.limit_bytes",
    Signal.GPU_UTILIZATION: "hw.gpu.utilization hw.gpu.utilization_ratio",
    Signal.E2E_BUCKET: "vllm:e2e_request_latency_seconds sglang:e2e_request_latency_seconds "
    "trtllm_e2e_request_latency_seconds tgi_request_duration gen_ai.server.request.duration "
    "gen_ai.server.request.duration_seconds",
    Signal.TTFT_BUCKET: "vllm:time_to_first_token_seconds sglang:time_to_first_token_seconds "
    "trtllm_time_to_first_token_seconds gen_ai.server.time_to_first_token "
    "gen_ai.server.time_to_first_token_seconds",
    Signal.ITL_BUCKET: "vllm:inter_token_latency_seconds vllm:time_per_output_token_seconds "
    "sglang:inter_token_latency_seconds",
    Signal.QUEUE_BUCKET: "vllm:request_queue_time_seconds sglang:queue_time_seconds "
    "trtllm_request_queue_time_seconds tgi_request_queue_duration",
    Signal.PREFILL_BUCKET: "vllm:request_prefill_time_seconds trtllm_request_prefill_time_seconds",
    Signal.DECODE_BUCKET: "vllm:request_decode_time_seconds trtllm_request_decode_time_seconds",
    Signal.TPOT_BUCKET: "vllm:request_time_per_output_token_seconds "
    "sglang:request_time_per_output_token_seconds trtllm_time_per_output_token_seconds "
    "gen_ai.server.time_per_output_token gen_ai.server.time_per_output_token_seconds",
    Signal.PROMPT_BUCKET: "vllm:request_prompt_tokens sglang:prompt_tokens_histogram",
    Signal.COMPUTED_BUCKET: "vllm:request_prefill_kv_computed_tokens sglang:uncached_prompt_tokens_histogram",
    Signal.OUTPUT_BUCKET: "vllm:request_generation_tokens sglang:generation_tokens_histogram",
}
_LORA = "vllm_lora_requests_info"  # its labels hold the figures, and its value is when they were last true
ENGINES = ("vllm", "sglang", "trtllm", "tgi", "llamacpp")  # as their metrics' names begin


def _normalised(name: str) -> str:
    """Colons and dots turn into underscores on the way through some exporters."""
    return name.replace(":", "_").replace(".", "_")


def _parts(signal: Signal) -> dict[str, Signal]:
    """The signal for each suffix of the metric's name. A histogram has up to three."""
    kind, _, last = signal.rpartition("_")
    if last != "bucket":
        return {"": signal}
    return {
        part: Signal(kind + part) for part in ("_bucket", "_sum", "_count") if kind + part in list(Signal)
    }


# Each name's signals, with the factor to the signal's unit.
_SIGNALS: dict[str, tuple[tuple[Signal, float], ...]] = {
    **{
        _normalised(name) + suffix: ((part, 1),)
        for signal, names in _NAMES.items()
        for name in names.split()
        for suffix, part in _parts(signal).items()
    },
    **{f"taillens_{signal}": ((signal, 1),) for signal in Signal},
    "sglang_num_decode_prealloc_queue_reqs": ((Signal.PREALLOCATING, 1), (Signal.WAITING, 1)),
    "sglang_num_decode_transfer_queue_reqs": ((Signal.TRANSFERRING, 1), (Signal.WAITING, 1)),
    _LORA: ((Signal.ADAPTERS, 1), (Signal.ADAPTER_SLOTS, 1)),
    "DCGM_FI_DEV_FB_USED": ((Signal.GPU_MEMORY_USED, MIB), (Signal.GPU_MEMORY_CAPACITY, MIB)),
    "DCGM_FI_DEV_FB_FREE": ((Signal.GPU_MEMORY_CAPACITY, MIB),),
    "DCGM_FI_DEV_FB_RESERVED": ((Signal.GPU_MEMORY_CAPACITY, MIB),),
    "DCGM_FI_DEV_GPU_UTIL": ((Signal.GPU_UTILIZATION, 0.01),),
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": ((Signal.GPU_THROTTLE_REASONS, 1),),
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": ((Signal.GPU_THROTTLE_REASONS, 1),),
}
_SERIES_LABELS = (
    *("instance", "pod", "hostname", "Hostname", "model_name", "engine_type", "engine", "dp_rank"),
    *("gpu", "hw.id", "hw_id", "GPU_I_ID"),
)
_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank")
# Reported for each priority and also as a total, whose label is empty.
_BY_PRIORITY = re.compile(r"sglang_num_(running|\w*queue)_reqs")
# For each of these metrics, only the series with this label is read.
_ONLY = {
    "sglang_realtime_tokens_total": ("mode", "prefill_compute"),
    "sglang_per_stage_req_latency_seconds_sum": ("stage", "prefill_forward"),
    "vllm_num_requests_waiting_by_reason": ("reason", "deferred"),
    "vllm_num_requests_kv_fetch_by_stage": ("stage", "in_progress"),
}
_ROLE_LABELS = ("engine_type", "llm_d_ai_role", "dynamo_component")
# The signal for each value of `finished_reason` or `err`. vLLM's "abort" counts only the server's own aborts.
_ENDINGS = {
    **dict.fromkeys(("abort", "error", "timeout"), Signal.FAILED),
    **dict.fromkeys(("cancelled", "dropped"), Signal.CANCELLED),
}
_GENERATES = re.compile(r"/(generate|completions|responses|messages)$")
_SGLANG_HTTP = "sglang_http_responses_total"  # its only count of refusals and errors
# Their engines have no series of failures until the first. Without a 0 before it, a burst would be missed.
_START_FAILURES_AT_0 = (_SGLANG_HTTP, "trtllm_request_success_total", "tgi_request_success")
_SHARES = (Signal.KV_USAGE, Signal.PREFIX_HIT_RATE, Signal.GPU_UTILIZATION)


@lru_cache(maxsize=4096)  # it is asked for every line of a scrape
def _listed_name(name: str) -> str:
    """The name in `_SIGNALS`, or "". Ray adds a prefix, and a Collector adds or trims `_total`."""
    name = _normalised(name).removeprefix("ray_")
    spellings = (name, f"{name}_total", name.removesuffix("_total"))
    return next((each for each in spellings if each in _SIGNALS), "")


def is_known(name: str) -> bool:
    return bool(_listed_name(name))


def _is_wanted(metric: str, labels: Mapping[str, str]) -> bool:
    # Every rank reports the same scheduler. With data-parallel attention, only the first has a rank 0.
    if labels.get("dp_rank", "0") == "0" and any(labels.get(rank, "0") != "0" for rank in _RANKS):
        return False
    if metric in _ONLY:
        return _ONLY[metric] in labels.items()
    if metric == _SGLANG_HTTP:
        return bool(_GENERATES.search(labels.get("endpoint", "")))
    return not (labels.get("priority") and _BY_PRIORITY.fullmatch(metric))


def _adapters(signal: Signal, labels: Mapping[str, str]) -> float:
    if signal is Signal.ADAPTER_SLOTS:
        return number(labels.get("max_lora")) or 0
    lists = (labels.get(f"{state}_lora_adapters", "") for state in ("running", "waiting"))
    return len({name for each in lists for name in each.split(",") if name})


class Term(NamedTuple):
    """What one metric with one set of labels adds to a signal."""

    signal: Signal
    name: str
    bound: float | None
    factor: float
    key: str  # terms are summed, such as one per finish reason; a metric's old name gives the same key


class Readings:
    """Gathers values until a scrape is whole, then writes one sample per signal, series and time."""

    def __init__(self, sink: Sink, replica: str | None) -> None:
        self._sink = sink
        self._replica = replica
        self._terms = defaultdict[tuple[Signal, str, int | None, float | None], dict[str, float]](dict)
        self._newest = dict[tuple[Signal, str, int | None], float]()

    def series(self, metric: str, labels: Mapping[str, str]) -> list[Term]:
        metric = _listed_name(metric)
        if not _is_wanted(metric, labels):
            return []
        if (engine := metric.partition("_")[0]) in ENGINES:
            self._sink.conditions["engine"] = engine
        if (role := next(filter(None, map(labels.get, _ROLE_LABELS)), None)) in ("prefill", "decode"):
            labels = {**labels, "engine_type": role}
            self._sink.conditions["disaggregated"] = "true"
        if hardware := labels.get("modelName") or labels.get("hw.model") or labels.get("hw_model"):
            self._sink.conditions["hardware"] = hardware[:MAX_TEXT]
        name = ",".join(f"{key}={labels[key]}" for key in _SERIES_LABELS if key in labels)[:MAX_TEXT]
        rest = sorted(pair for pair in labels.items() if pair[0] not in (*_SERIES_LABELS, *_RANKS, "le"))
        found = [Term(Signal.FAILED, name, None, 0, "")] if metric in _START_FAILURES_AT_0 else []
        if metric == _SGLANG_HTTP and labels.get("status_code", "") < "400":
            return found
        for signal, factor in _SIGNALS[metric]:
            bound = number(labels.get("le"))
            if signal.endswith("_bucket") and (bound is None or not bound >= 0):
                continue
            if signal in (Signal.COMPLETED, Signal.FAILED):
                signal = _ENDINGS.get(labels.get("finished_reason") or labels.get("err", ""), signal)
            if metric == "vllm_cache_config_info":
                factor = self._cache_tokens(labels)
            adds_up = signal in (Signal.FAILED, Signal.WAITING, Signal.GPU_MEMORY_CAPACITY)
            if metric == _LORA:
                found.append(Term(signal, name, bound, _adapters(signal, labels), _LORA))
            elif factor:
                found.append(Term(signal, name, bound, factor, f"{metric if adds_up else ''}{rest}"))
        return found

    def _cache_tokens(self, labels: Mapping[str, str]) -> float:
        for setting in ("block_size", "gpu_memory_utilization", "enable_prefix_caching", "cache_dtype"):
            if setting in labels:
                self._sink.conditions[setting] = labels[setting][:MAX_TEXT]
        blocks = (number(labels.get("num_gpu_blocks")) or 0) * (number(labels.get("block_size")) or 0)
        return number(labels.get("kv_cache_size_tokens")) or blocks

    def add(self, series: list[Term], time_ns: int | None, value: float) -> None:
        for signal, name, bound, factor, term in series:
            if term == _LORA:
                if value >= self._newest.get((signal, name, time_ns), 0):
                    self._newest[signal, name, time_ns] = value
                    self._terms[signal, name, time_ns, bound][term] = factor
            # vLLM V0 writes -1 for "unknown", and DCGM a number near the largest that fits.
            elif 0 <= value * factor < 2**60:
                self._terms[signal, name, time_ns, bound][term] = value * factor

    def flush(self) -> None:
        for (signal, name, time_ns, bound), terms in self._terms.items():
            if signal is Signal.GPU_MEMORY_CAPACITY and not _is_whole_capacity(terms):
                continue
            value = max(terms.values()) if signal in _SHARES else math.fsum(terms.values())
            self._sink.add_sample(Sample(self._replica, signal, name, time_ns, bound, value))
        self._terms.clear()
        self._newest.clear()


def _is_whole_capacity(terms: Mapping[str, float]) -> bool:
    """DCGM gives no total, so capacity is used + free. With only one of them it would be wrong."""
    used, free = (
        any(term.startswith(f"DCGM_FI_DEV_FB_{part}") for term in terms) for part in ("USED", "FREE")
    )
    return used == free
