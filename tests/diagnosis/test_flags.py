"""A remedy's flags must start the engine, and do what was predicted."""

import numpy as np
import pytest

from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.findings.remedies import unpredicted
from taillens_diagnosis.simulator.engine import Settings
from taillens_diagnosis.simulator.profiles import PROFILES
from taillens_diagnosis.simulator.workload import Workload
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


def flags_after(engine, changes, now, prompts=(50, 6000), model=None, replicas=("a",)):
    """For a run that had prompts of these lengths, and answers of 100 tokens."""
    prompt, settings = np.array(prompts, dtype=float), Settings(**now)
    requests = Workload.of(0 * prompt, prompt, 0 * prompt, 0 * prompt + 100)
    profile = PROFILES[engine].serving(requests, settings, model, replicas)
    return profile.flags_for(texts(profile.allowed(changes, settings)), None)


@pytest.mark.parametrize(("prompts", "context"), [((50, 4000), 32_768), ((50, 60), 4096)])
def test_llamacpps_slots_get_a_context_that_holds_the_longest_request_in_each(prompts, context):
    flags = flags_after("llamacpp", {CAP: 4}, {CAP: 1}, prompts)
    assert flags == f"--parallel 4 --kv-unified --ctx-size {context}"


def test_tgi_gets_a_smaller_budget_only_if_it_was_seen_to_chunk():
    assert flags_after("tgi", {BUDGET: 512}, {BUDGET: 4096}) == "--max-batch-prefill-tokens 512"
    assert flags_after("tgi", {BUDGET: 512}, {BUDGET: 8192}) == flags_after("tgi", {BUDGET: 512}, {}) == ""
    assert flags_after("tgi", {BUDGET: 2048}, {BUDGET: 128}, (50, 60)) == "--max-batch-prefill-tokens 2048"


def test_vllm_gets_no_smaller_budget_on_a_model_that_cannot_split_an_image():
    assert flags_after("vllm", {BUDGET: 2048}, {}, model="google/gemma-4-31B-it") == ""
    assert flags_after("vllm", {BUDGET: 2048}, {}, model="Qwen3-8B") == "--max-num-batched-tokens 2048"


def test_sglangs_ranks_each_get_the_value_that_was_replayed():
    ranks, pods = [f"sglang/a/dp{rank}" for rank in range(4)], [f"sglang/{pod}" for pod in "abcd"]
    assert flags_after("sglang", {BUDGET: 512, CAP: 8}, {}, replicas=ranks) == (
        "--chunked-prefill-size 2048 --max-running-requests 32 --enable-mixed-chunk"
    )
    assert flags_after("sglang", {CAP: 8}, {}, replicas=pods) == "--max-running-requests 8"
    assert flags_after("vllm", {CAP: 8}, {}, replicas=ranks) == "--max-num-seqs 8"


@pytest.mark.parametrize(
    ("conditions", "cause", "flag"),
    [
        ({"engine": "sglang"}, Cause.KV_PRESSURE, "--kv-cache-dtype fp8_e4m3"),
        ({"engine": "tgi"}, Cause.KV_PRESSURE, "--kv-cache-dtype fp8_e4m3fn"),
        ({"engine": "llamacpp"}, Cause.KV_PRESSURE, None),
        ({"engine": "sglang"}, Cause.OVERLOAD, "--max-queued-requests N"),
        ({"engine": "sglang", "disaggregated": "true"}, Cause.OVERLOAD, None),
        (
            {"engine": "llamacpp"},
            Cause.SLOT_LIMIT,
            "--parallel N --kv-unified --ctx-size N_TIMES_THE_LONGEST_REQUEST",
        ),
    ],
)
def test_the_first_remedy_from_metrics_has_a_flag_that_works_there(conditions, cause, flag):
    assert unpredicted(cause, conditions, fleet=False)[0].flag == flag
