"""What each engine writes in its log, and the reader of them all."""

import re
from enum import Enum, auto
from pathlib import PurePath

from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source
from taillens_collectors.core.values import count
from taillens_collectors.formats.delimited import opens_as_table
from taillens_collectors.formats.logs.batches import DECODE_LOG_INTERVAL, Scheduler
from taillens_collectors.formats.logs.lines import Clock, lines, split
from taillens_collectors.formats.logs.slots import Slots
from taillens_collectors.formats.summaries import add_levels, keeping_printed
from taillens_data.conditions import merged_conditions
from taillens_data.tables import Signal


class _Kind(Enum):
    START = auto()  # the engine's first line, which also has settings
    SETTINGS = auto()
    STATISTICS = auto()
    BATCH = auto()
    PREEMPTION = auto()
    RETRACTION = auto()
    SLOT = auto()


# By engine, the words with which each kind of message opens.
_MESSAGES: dict[str, dict[str, _Kind | Signal]] = {
    "vllm": {
        "Avg prompt throughput: ": _Kind.STATISTICS,
        "vLLM API server version ": _Kind.START,
        "LLM engine (v": _Kind.START,
        "non-default args: ": _Kind.SETTINGS,
        "Chunked prefill is enabled with ": _Kind.SETTINGS,
        "GPU KV cache size: ": _Kind.SETTINGS,
        "is preempted by ": _Kind.PREEMPTION,
        "JIT compilation during inference: ": Signal.COMPILATION,
    },
    "sglang": {
        "Prefill batch": _Kind.BATCH,
        "Decode batch": _Kind.BATCH,
        "server_args=": _Kind.START,
        "max_total_num_tokens=": _Kind.SETTINGS,
        "#retracted_reqs: ": _Kind.RETRACTION,
        "Entering DeepGEMM JIT Pre-Compile": Signal.COMPILATION,
    },
    "llamacpp": {
        "initializing slots, n_slots": _Kind.SETTINGS,
        **dict.fromkeys(("| task ", "cancel task", "task id = "), _Kind.SLOT),
        **dict.fromkeys(("prompt eval time", "eval time", "total time"), _Kind.SLOT),
    },
    "": dict.fromkeys(("CUDA out of memory", "HIP out of memory"), Signal.OUT_OF_MEMORY),  # torch's
}
_KINDS = {opening: (engine, kind) for engine, own in _MESSAGES.items() for opening, kind in own.items()}
_OPENINGS = re.compile("|".join(map(re.escape, _KINDS)))
# Only an engine writes these, so a file with any of them is a log.
_MARKS = (
    "Avg prompt throughput: ",
    "vLLM API server version ",
    "#running-req: ",
    "server_args=ServerArgs(",
    "prompt eval time",
    "llama_model_loader: ",
)
_ANY_MARK = re.compile("|".join(map(re.escape, _MARKS)))
_LOOK_AHEAD = 2**26  # bytes of other output that may come before the engine's first line

# The engines' names for each setting that is kept. Other settings can hold API keys and paths.
_SETTINGS = {
    "max_num_seqs": "max_num_seqs max_running_requests n_slots",
    "max_num_batched_tokens": "max_num_batched_tokens chunked_prefill_size",
    "long_prefill_token_threshold": "long_prefill_token_threshold",
    "kv_cache_tokens": "max_total_num_tokens",
    "max_model_len": "max_model_len max_seq_len context_len",
    "gpu_memory_utilization": "gpu_memory_utilization mem_fraction_static",
    "tensor_parallel_size": "tensor_parallel_size tp_size",
    "enable_prefix_caching": "enable_prefix_caching",
    "decode_log_interval": "decode_log_interval",
}
_SETTING_OF = {name: setting for setting, names in _SETTINGS.items() for name in names.split()}
_VALUE = re.compile(rf"\b({'|'.join(_SETTING_OF)})'? ?[=:] ?(\d{{1,12}}(?:\.\d+)?|True|False)")
_STATED = {
    "engine_version": re.compile(r"(?:vLLM API server version |LLM engine \(v)(\d[\w.+]{0,40})"),
    "kv_cache_tokens": re.compile(r"GPU KV cache size: ([\d,]{1,16}) tokens"),
}


def matches(source: Source) -> bool:
    first = source.text_head.lstrip().partition("\n")[0]
    is_json = first.startswith(("{", "[{")) or first == "["
    if not is_json and opens_as_table(source):
        return False
    is_data = first.startswith("# ") or (is_json and not first.startswith('{"log"'))
    for text in [source.text_head] if is_data else source.text_ahead(_LOOK_AHEAD):
        if any(mark in text for mark in _MARKS) and any(split(each, _ANY_MARK) for each in text.split("\n")):
            return True
    return False


def read(source: Source, sink: Sink) -> str:
    """Returns the name of the engine's format."""
    schedulers, servers = dict[tuple[str, int], Scheduler](), dict[str, Slots]()
    printed: list[str] = []
    for line in lines(keeping_printed(source.lines(), printed), _OPENINGS, Clock(source.text_head, sink)):
        engine, kind = next(found for opening, found in _KINDS.items() if line.message.startswith(opening))
        if kind is _Kind.SLOT:
            servers.setdefault(line.origin, Slots(line.origin, sink)).read(line)
            continue
        if not (scheduler := schedulers.get((line.origin, line.rank))):
            pod = f"pod={line.origin}," if line.origin else ""
            name = re.sub("[,=]", "_", PurePath(source.name).name)
            scheduler = schedulers[line.origin, line.rank] = Scheduler(
                f"{pod}log={name},engine={line.rank}", sink
            )
        if engine:
            sink.conditions["engine"] = engine
        if kind is _Kind.START:
            scheduler.restart()
        if isinstance(kind, Signal):
            scheduler.event(kind, line)
        elif kind is _Kind.STATISTICS:
            scheduler.statistics(line)
        elif kind is _Kind.BATCH:
            scheduler.batch(line, count(sink.conditions.get("decode_log_interval")) or DECODE_LOG_INTERVAL)
        elif kind is _Kind.PREEMPTION:
            scheduler.preemption(line)
        elif kind is _Kind.RETRACTION:
            scheduler.retraction(line)
        else:
            sink.conditions = merged_conditions(sink.conditions, _settings(line.message))
    for scheduler in schedulers.values():
        scheduler.write()
    for slots in servers.values():
        slots.close()
    add_levels("".join(printed), printed, sink)
    return {"vllm": "vLLM log", "sglang": "SGLang log"}.get(
        sink.conditions.get("engine", ""), "llama.cpp log"
    )


def _settings(message: str) -> dict[str, str]:
    found = {_SETTING_OF[name]: value for name, value in _VALUE.findall(message)}
    if message.startswith("server_args="):  # a later line has these for each rank, as they took effect
        found = {key: found[key] for key in found.keys() - {"max_num_seqs", "max_num_batched_tokens"}}
    stated = {key: each[1] for key, pattern in _STATED.items() if (each := pattern.match(message))}
    return dict(sorted(found.items())) | {key: value.replace(",", "") for key, value in stated.items()}
