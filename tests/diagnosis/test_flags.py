"""A remedy's flags must start the engine, and do what was predicted."""

import pytest

from taillens_diagnosis.simulator.engine import Settings
from taillens_diagnosis.simulator.profiles import PROFILES
from taillens_diagnosis.whatif.changes import texts

BUDGET, CAP = "max_num_batched_tokens", "max_num_seqs"


@pytest.mark.parametrize(
    ("engine", "now", "changes", "flags"),
    [
        ("vllm", {}, {BUDGET: 2048}, "--max-num-batched-tokens 2048"),
        ("vllm", {}, {BUDGET: 128}, "--max-num-batched-tokens 128 --max-num-seqs 128"),
        ("vllm", {CAP: 64}, {BUDGET: 128}, "--max-num-batched-tokens 128"),
        ("vllm", {BUDGET: 256}, {CAP: 512}, "--max-num-seqs 256"),
        ("vllm", {}, {"kv_cache_tokens": 9000}, ""),
        ("sglang", {}, {BUDGET: 512}, "--chunked-prefill-size 512 --enable-mixed-chunk"),
        ("trtllm", {}, {BUDGET: 16}, "--max_num_tokens 128 --enable_chunked_prefill"),
        ("llamacpp", {CAP: 1}, {CAP: 4}, "--parallel 4 --kv-unified"),
        ("llamacpp", {}, {BUDGET: 16}, "--batch-size 32"),
        ("tgi", {}, {CAP: 8}, ""),
    ],
)
def test_flags_bring_what_they_need(engine, now, changes, flags):
    profile = PROFILES[engine]
    assert profile.flags_for(texts(profile.allowed(changes, Settings(**now))), None) == flags


def test_a_flag_is_never_shown_without_its_value():
    vllm = PROFILES["vllm"]
    assert vllm.flags_for({}, "0.35.0", CAP) == ""
    assert vllm.flags_for({"max_in_flight": "40"}, "0.35.0") == "--max-num-queued-reqs 40"
    assert vllm.flags_for({"max_in_flight": "40"}, None) == ""
