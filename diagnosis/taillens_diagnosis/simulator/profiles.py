"""What is particular to each engine: its scheduler, its flags and their constraints."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from taillens_diagnosis.simulator.engine import Settings
from taillens_diagnosis.simulator.workload import Workload

_BUDGET, _SEQUENCES = "max_num_batched_tokens", "max_num_seqs"
_RANK = re.compile(r"/dp\d+$")
_LEAST_CONTEXT = 4096  # tokens: llama.cpp's default for years, so a run of short requests does not shrink it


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
    caveats: Mapping[str, str] = field(default_factory=dict)  # by setting: what no trace can rule out
    whole_inputs: str | None = None  # matches the models that it does not start with a small budget
    chunks_some_models: bool = False  # and does not start the others with a budget under their longest prompt
    divided_by_ranks: Collection[str] = ()  # the settings that its data-parallel ranks share
    not_when_disaggregated: Collection[str] = ()  # the settings that it then ignores
    # The rest are of one deployment, and `serving` sets them.
    keeps_budget: bool = False  # a smaller one might not start
    ranks: int = 1
    longest_request: float | None = None  # in tokens, with its answer

    def serving(
        self, requests: Workload, now: Settings, model: str | None, replicas: Sequence[str]
    ) -> "Profile":
        """With what a run shows of its deployment."""
        chunked = requests.computed.max() > now.max_num_batched_tokens
        whole = self.whole_inputs is not None and re.search(self.whole_inputs, model or "", re.IGNORECASE)
        ranks = max(Counter(_RANK.sub("", name) for name in set(replicas)).values(), default=1)
        shared = f"The value is for {ranks} ranks of data-parallel attention; without it, divide by {ranks}."
        caveats = {} if self.chunks_some_models else dict(self.caveats)
        return replace(
            self,
            caveats=caveats | dict.fromkeys(self.divided_by_ranks if ranks > 1 else (), shared),
            keeps_budget=bool(whole) or (self.chunks_some_models and not chunked),
            ranks=ranks,
            longest_request=float((requests.prompt + requests.output).max()),
        )

    def disaggregated(self) -> "Profile":
        flags = {name: flag for name, flag in self.flags.items() if name not in self.not_when_disaggregated}
        return replace(self, flags=flags)

    def caveats_for(self, settings: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.caveats[each] for each in settings if each in self.caveats))

    def allowed(self, changes: Mapping[str, Any], now: Settings) -> dict[str, Any]:
        """The changes, with what the engine needs beside them to start and to do what is predicted."""
        found = dict(changes)
        if self.keeps_budget and found.get(_BUDGET, math.inf) < now.max_num_batched_tokens:
            del found[_BUDGET]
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
        return " ".join(filter(None, flags)) or ("" if "{}" in fallback else fallback)

    def flag(self, setting: str, value: str = "N", version: str | None = None) -> str | None:
        """None if it has no such setting. Without a known version, only flags that it has long had."""
        numbers = tuple(int(part) for part in (version or "").lstrip("v").split(".")[:2] if part.isdecimal())
        flag = self.flags.get(setting, self.other_flags)
        if flag is None or numbers < self.flags_since.get(setting, ()):
            return None
        if not value.isdecimal():
            return flag.format(value, setting=setting, context=f"{value}_TIMES_THE_LONGEST_REQUEST")
        # A power of two leaves room for requests somewhat longer than those that were seen.
        each = 2 ** math.ceil(math.log2(self.longest_request or _LEAST_CONTEXT))
        total = int(value) * (self.ranks if setting in self.divided_by_ranks else 1)
        return flag.format(total, setting=setting, context=max(total * each, _LEAST_CONTEXT))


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
            "max_loras": "--max-loras N",
        },
        flags_since={"max_in_flight": (0, 35)},
        usual={"max_cudagraph_capture_size": 512},
        largest_usual_cap=1024,
        caveats={
            _BUDGET: "On a multimodal model that cannot split an image or a video, such as Gemma, vLLM does "
            "not start with a budget smaller than one of them."
        },
        whole_inputs=r"gemma-?[3-9]|paligemma",
    ),
    "sglang": Profile(
        flags={
            "max_num_batched_tokens": "--chunked-prefill-size {}",
            "max_num_seqs": "--max-running-requests {}",
            "mixed_chunks": "--enable-mixed-chunk",
            # With e5m2 it drops FlashAttention 3 on Hopper, and some MLA back ends do not start.
            "kv_cache_8_bits": "--kv-cache-dtype fp8_e4m3",
            "separate_queues": "--enable-priority-scheduling --disable-priority-preemption",
            "max_in_flight": "--max-queued-requests {}",
        },
        usual={"scheduler": "prefill_first"},
        divided_by_ranks=(_BUDGET, _SEQUENCES),
        not_when_disaggregated=("max_in_flight",),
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
            "kv_cache_8_bits": "--kv-cache-dtype fp8_e4m3fn",  # ROCm refuses e5m2
            "max_in_flight": "--max-concurrent-requests {}",
        },
        caveats={_BUDGET: "On a model that it cannot chunk, TGI needs at least --max-input-tokens."},
        chunks_some_models=True,
    ),
    "llamacpp": Profile(
        flags={
            "max_num_batched_tokens": "--batch-size {}",
            # The slots share --ctx-size, and every running request fails when it is full.
            "max_num_seqs": "--parallel {} --kv-unified --ctx-size {context}",
            # No kv_cache_8_bits: the cache holds --ctx-size tokens, whatever their type.
        },
        caveats={_SEQUENCES: "If your --ctx-size is larger already, keep it."},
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
