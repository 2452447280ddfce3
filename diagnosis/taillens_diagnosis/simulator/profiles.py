"""What is particular to each engine: its scheduler, its flags and their constraints."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from taillens_diagnosis.simulator.engine import Settings

_BUDGET, _SEQUENCES = "max_num_batched_tokens", "max_num_seqs"


@dataclass(frozen=True)
class Profile:
    flags: Mapping[str, str] = field(default_factory=dict)  # by setting; `{}` stands for the value
    other_flags: str | None = None  # for any setting that `flags` lacks; `{setting}` stands for its name
    flags_since: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the version, for recent ones
    # Its default settings. A fit starts from these, and takes others only if the timing is clearly for them.
    usual: Mapping[str, object] = field(default_factory=dict)
    fixed: Mapping[str, object] = field(default_factory=dict)  # fields of `Settings` that it always has
    smallest_budget: int = 1  # its chunks are whole pages of the KV cache
    # If set, it does not start with a budget under its cap on sequences, which is usually at most this.
    largest_usual_cap: int | None = None

    def allowed(self, changes: Mapping[str, Any], now: Settings) -> dict[str, Any]:
        """The changes, with what the engine needs beside them to start and to do what is predicted."""
        found = dict(changes)
        if _BUDGET in found:
            found[_BUDGET] = max(found[_BUDGET], self.smallest_budget)
            if "mixed_chunks" in self.flags and found[_BUDGET] < now.max_num_batched_tokens:
                found["mixed_chunks"] = True
        if self.largest_usual_cap and found.keys() & {_BUDGET, _SEQUENCES}:
            budget = found.get(_BUDGET, now.max_num_batched_tokens)
            if found.get(_SEQUENCES, min(now.max_num_seqs, self.largest_usual_cap)) > budget:
                found[_SEQUENCES] = int(budget)
        return found

    def flags_for(self, changes: Mapping[str, str], version: str | None, otherwise: str | None = None) -> str:
        """Ready to paste. If the changes have none, the flag of `otherwise`, unless that needs a value."""
        named = {"queue_prompts_over": "separate_queues"}
        flags = (self.flag(named.get(name, name), value, version) for name, value in changes.items())
        fallback = self.flags.get(otherwise or "", "")
        return " ".join(filter(None, flags)) or fallback * ("{}" not in fallback)

    def flag(self, setting: str, value: str = "N", version: str | None = None) -> str | None:
        """None if it has no such setting. Without a known version, only flags that it has long had."""
        numbers = tuple(int(part) for part in (version or "").lstrip("v").split(".")[:2] if part.isdecimal())
        flag = self.flags.get(setting, self.other_flags)
        if flag is None or numbers < self.flags_since.get(setting, ()):
            return None
        return flag.format(value, setting=setting)


# `kv_cache_tokens` has no flag: those take a share of the memory, which is usually at its most already.
# `max_in_flight` counts running requests too, so SGLang's limit on the queue alone is looser than asked.
PROFILES = {
    "vllm": Profile(
        flags={
            "max_num_batched_tokens": "--max-num-batched-tokens {}",
            "long_prefill_token_threshold": "--long-prefill-token-threshold {}",
            "max_num_seqs": "--max-num-seqs {}",
            "kv_cache_8_bits": "--kv-cache-dtype fp8",
            "separate_queues": "--scheduling-policy priority",
            "max_in_flight": "--max-num-queued-reqs {}",
        },
        flags_since={"max_in_flight": (0, 35)},
        largest_usual_cap=1024,
    ),
    "sglang": Profile(
        flags={
            "max_num_batched_tokens": "--chunked-prefill-size {}",
            "max_num_seqs": "--max-running-requests {}",
            "mixed_chunks": "--enable-mixed-chunk",
            "kv_cache_8_bits": "--kv-cache-dtype fp8_e5m2",
            "separate_queues": "--enable-priority-scheduling --disable-priority-preemption",
            "max_in_flight": "--max-queued-requests {}",
        },
        usual={"scheduler": "prefill_first"},
        smallest_budget=128,
    ),
    "trtllm": Profile(
        flags={
            "max_num_batched_tokens": "--max_num_tokens {} --enable_chunked_prefill",
            "max_num_seqs": "--max_batch_size {}",
        },
        usual={"scheduler": "reserve_max_tokens", "chunked_prefill": False},
        smallest_budget=128,
    ),
    "tgi": Profile(
        flags={
            "max_num_batched_tokens": "--max-batch-prefill-tokens {}",
            # No max_num_seqs: --max-batch-size holds only for a batch that starts from idle.
            "kv_cache_8_bits": "--kv-cache-dtype fp8_e5m2",
            "max_in_flight": "--max-concurrent-requests {}",
        },
    ),
    "llamacpp": Profile(
        flags={
            "max_num_batched_tokens": "--batch-size {}",
            # Without one shared KV cache, more slots would each get less of --ctx-size.
            "max_num_seqs": "--parallel {} --kv-unified",
            "kv_cache_8_bits": "--cache-type-k q8_0 --cache-type-v q8_0",
        },
        # With one slot, its timing alone would also fit static batches of one request.
        fixed={"static": False, "long_prefill_token_threshold": math.inf},
        smallest_budget=32,
        largest_usual_cap=4,
    ),
    "taillens": Profile(
        flags={
            "separate_queues": "--set separate_queues=true",
            "prefix_caching": "--set prefix_caching=true",
        },
        other_flags="--set {setting}={}",
        fixed={"scheduler": "realtime_first", "packed": True, "min_attention_context": 500.0},
    ),
}


def profile_of(engine: str | None) -> Profile:
    """An engine that is unknown has no flags."""
    return PROFILES.get(engine or "", Profile())
