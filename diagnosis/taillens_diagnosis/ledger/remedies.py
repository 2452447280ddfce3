"""What to change for each cause, cheapest first, and what it costs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from taillens_diagnosis.causes import Cause
from taillens_diagnosis.results import Remedy

_QUALITY = "It can change the answers, and taillens does not measure their quality."

# Each engine's name for a setting. Without a known version, only flags that it has long had.
FLAGS: Mapping[str, Mapping[str, str]] = {
    "max_num_batched_tokens": {
        "vllm": "--max-num-batched-tokens",
        "sglang": "--chunked-prefill-size",
        "trtllm": "--max_num_tokens",
        "tgi": "--max-batch-prefill-tokens",
    },
    "long_prefill_token_threshold": {"vllm": "--long-prefill-token-threshold"},
    "max_num_seqs": {
        "vllm": "--max-num-seqs",
        "sglang": "--max-running-requests",
        "trtllm": "--max_batch_size",
        "tgi": "--max-batch-size",
    },
    "kv_cache_tokens": {
        "vllm": "--gpu-memory-utilization",
        "sglang": "--mem-fraction-static",
        "trtllm": "--kv_cache_free_gpu_memory_fraction",
        "tgi": "--cuda-memory-fraction",
    },
    "separate_queues": {"vllm": "--scheduling-policy priority", "sglang": "--enable-priority-scheduling"},
    "prefix_caching": {"vllm": "--enable-prefix-caching"},
    "max_queued": {"sglang": "--max-queued-requests", "tgi": "--max-concurrent-requests"},
}
_RECENT_FLAGS = {("max_queued", "vllm"): ((0, 35), "--max-num-queued-reqs")}


@dataclass(frozen=True)
class _Advice:
    action: str
    cost: str
    setting: str | None = None
    static: frozenset[bool] = field(default=frozenset({False, True}))  # under which batching it applies


_STATIC, _CONTINUOUS = frozenset({True}), frozenset({False})
_ADVICE: Mapping[Cause, tuple[_Advice, ...]] = {
    Cause.LONG_INPUT: (
        _Advice("Drop context that the answer does not need, or retrieve it on demand.", _QUALITY),
        _Advice("Split documents at sentence boundaries, with overlap.", f"More requests. {_QUALITY}"),
        _Advice("Cache a stable prefix.", "KV cache holds the prefix.", "prefix_caching"),
    ),
    Cause.LONG_OUTPUT: (
        _Advice("Cap the output (max_tokens).", f"Long answers are cut off. {_QUALITY}", "max_output_tokens"),
        _Advice("Only then quantise, or decode speculatively.", f"A restart and new load tests. {_QUALITY}"),
    ),
    Cause.BATCHING: (
        _Advice(
            "Run smaller batches, if the SLO needs it.",
            "Less throughput, and a queue sooner.",
            "max_num_seqs",
        ),
    ),
    Cause.MIXED_BATCH: (
        _Advice(
            "Bucket by length: send long prompts to a replica of their own.",
            "A routing rule, and capacity for the long ones.",
            static=_CONTINUOUS,
        ),
        _Advice("Bucket by length.", "Batches fill more slowly.", "bucket_edges", _STATIC),
        _Advice(
            "Separate offline from real-time queues.",
            "Offline requests wait longer, and one that is running still slows the rest.",
            "separate_queues",
        ),
        _Advice(
            "Prefill in smaller chunks.",
            "Smoother decode, but a later first token for long prompts and for those queued behind them.",
            "max_num_batched_tokens",
            _CONTINUOUS,
        ),
        _Advice("Switch to continuous batching.", "An engine that supports it.", "policy", _STATIC),
    ),
    Cause.BATCH_WINDOW: (
        _Advice("Set or shorten the maximum wait.", "Smaller batches, so less throughput.", "max_wait_ms"),
    ),
    Cause.SLOT_LIMIT: (
        _Advice(
            "Raise the cap on running requests.", "Slower steps, and more KV cache in use.", "max_num_seqs"
        ),
    ),
    Cause.OVERLOAD: (
        _Advice(
            "Refuse what exceeds capacity (admission control).", "Some clients must retry.", "max_queued"
        ),
        _Advice("Add replicas.", "More GPUs."),
    ),
    Cause.KV_PRESSURE: (
        _Advice("Give the KV cache more memory.", "Less headroom on the GPU.", "kv_cache_tokens"),
        _Advice("Run fewer sequences at once.", "Fewer preemptions, but no shorter a queue.", "max_num_seqs"),
        _Advice("Shorten contexts.", _QUALITY),
    ),
    Cause.PREFIX_CACHE_MISS: (
        _Advice(
            "Put fixed text first in the prompt, and timestamps and ids last.", f"A new template. {_QUALITY}"
        ),
    ),
    Cause.SLOW_STEPS: (
        _Advice(
            "Look for a second process on the GPU, for throttling, or for a deploy.", "Only the looking."
        ),
    ),
    Cause.STALL: (
        _Advice("Look in the engine's log for pauses, compilation or a hang.", "Only the looking."),
    ),
    Cause.FRONTEND: (
        _Advice("Check tokenising, the API server's CPU and the network.", "Only the looking."),
    ),
}


def remedies(
    causes: Iterable[Cause], engine: str | None, version: str | None, static: bool
) -> tuple[Remedy, ...]:
    return tuple(
        Remedy(cause, advice.action, flag_for(advice.setting, engine, version), advice.cost)
        for cause in causes
        for advice in _ADVICE.get(cause, ())
        if static in advice.static
    )


def flag_for(setting: str | None, engine: str | None, version: str | None = None) -> str | None:
    if setting is None or engine is None:
        return None
    if engine == "taillens":
        return f"--set {setting}"
    since, flag = _RECENT_FLAGS.get((setting, engine), ((), None))
    numbers = tuple(int(part) for part in (version or "").lstrip("v").split(".")[:2] if part.isdecimal())
    return flag if flag and numbers >= since else FLAGS.get(setting, {}).get(engine)
