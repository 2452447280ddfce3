"""The whole loop on a real llama-server: diagnose, take the remedy's flags, replay, compare."""

import gzip
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest

import taillens as api
from taillens_diagnosis.simulator.engine import Settings
from taillens_diagnosis.simulator.profiles import PROFILES
from taillens_diagnosis.simulator.workload import Workload
from tests.app.bench.fake_server import write_workload
from tests.app.bench.llama_server import serving, write_model

KEY = "a-test-key"
# In decode steps. Each long answer holds the only slot while short requests arrive, and then all is idle.
ROUNDS, PERIOD, LONG, SHORT_EVERY = 5, 300, 100, 12
# On a busy machine the steps really are slow at times, and the finding may rightly say that instead.
ATTEMPTS, STEADY = 3, 1.5  # the ratio of the slower steps to the quicker, in a run that counts
RECORDED = Path(__file__).with_name("one-slot.jsonl.gz")  # such a run, from build 9222


@pytest.fixture(scope="module")
def program():
    found = shutil.which("llama-server")
    if found is None:
        missing = "llama-server is not installed; conda-forge has it, as llama.cpp"
        (pytest.fail if os.environ.get("TAILLENS_REQUIRE_LLAMA_SERVER") else pytest.skip)(missing)
    return found


@pytest.fixture(scope="module")
def model(program, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama") / "random.gguf")


def test_the_cap_shows_in_the_timing_alone(tmp_path):
    stated = gzip.decompress(RECORDED.read_bytes()).decode()
    assert '"max_num_seqs":"1"' in stated
    (tmp_path / "requests.jsonl").write_text(stated.replace("max_num_seqs", "note"))
    found = api.diagnose(tmp_path)
    assert (found.finding.cause, found.replicas[0].settings["max_num_seqs"]) == ("slot_limit", "1")


def test_requests_that_seem_to_overlap_in_one_slot_are_no_sign_of_a_small_kv_cache():
    found = api.diagnose(RECORDED.with_name("one-slot-busy.jsonl.gz"))  # on a machine with other work
    assert "kv_cache_tokens" not in found.replicas[0].settings
    assert found.remedies[0].flag.startswith("--parallel 4 --kv-unified --ctx-size ")


@pytest.mark.slow
def test_the_profile_names_only_flags_that_it_has(program):
    listed = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    flags = {word for text in PROFILES["llamacpp"].flags.values() for word in text.split() if word[0] == "-"}
    assert flags
    assert flags <= set(listed.replace(",", " ").split())


@pytest.mark.slow
def test_more_slots_come_with_a_context_that_holds_them(program, model, taillens, tmp_path):
    """Each request fits the server's context by itself, and four together do not."""
    load = "--workload", write_workload(tmp_path / "load.jsonl", [(0, 100, 100)] * 4), "--duration", 600
    one = np.ones(4)
    profile = PROFILES["llamacpp"].serving(Workload.of(one, 100 * one, one, 100 * one), Settings(), None, [])
    outcomes = []
    for place, flags in enumerate(["--parallel 4 --kv-unified", profile.flag("max_num_seqs", "4")]):
        with serving(program, model, tmp_path / "log", "--ctx-size", "256", *flags.split()) as url:
            taillens("bench", url, *load, "--out", tmp_path / str(place))
        outcomes.append(list(api.load(tmp_path / str(place)).requests.outcome))
    assert outcomes == [["failed"] * 4, ["completed"] * 4]


def load_that_suits(url, folder):
    """Sized by one reply's timings, as taillens reads them."""
    body = {"prompt": "that", "max_tokens": LONG, "ignore_eos": True}
    headers = {"authorization": f"Bearer {KEY}"}
    reply = httpx.post(f"{url}/v1/completions", json=body, headers=headers, trust_env=False, timeout=60)
    (folder / "reply.json").write_text(reply.text)
    (step_ms,) = steps_ms(folder / "reply.json")
    rows = [
        ((turn * PERIOD + k * SHORT_EVERY) * step_ms, 6 + k, 6 if k else LONG)
        for turn in range(ROUNDS)
        for k in range(8)
    ]
    return "--workload", write_workload(folder / "workload.jsonl", rows), "--duration", 600


def steps_ms(path):
    requests = api.load(path).requests
    return (requests.decode_ns / (requests.output_tokens - 1)).to_numpy(float) / 1e6


def overtaking(path):
    """Whether a request ran whole during a long answer. Scrapes are a second apart, and may miss that."""
    requests = api.load(path).requests
    first, end = requests.arrival_ns + requests.ttft_ns, requests.arrival_ns + requests.e2e_ns
    long = requests.output_tokens == LONG
    return any(((first > a) & (end < b)).any() for a, b in zip(first[long], end[long], strict=True))


@pytest.mark.slow
def test_its_cap_of_slots_is_found_and_the_remedy_works(program, model, taillens, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    after, log = tmp_path / "after", tmp_path / "server.log"
    with serving(program, model, log, "--parallel", "1", "--api-key", KEY) as url:
        for attempt in range(ATTEMPTS):
            before = tmp_path / f"before-{attempt}"
            done = taillens("bench", url, *load_that_suits(url, tmp_path), "--out", before)
            assert (done.status, "not as long as planned" in done.err) == (0, False)
            found = api.diagnose(before)
            quick, slow = np.quantile(steps_ms(before), [0.1, 0.9])
            flags = [each.flag for each in found.remedies if each.cause == "slot_limit"]
            if (found.finding.cause == "slot_limit" and flags) or slow < STEADY * quick:
                break
    assert (found.requests.completed, found.finding.cause) == (8 * ROUNDS, "slot_limit")
    assert found.watermarks["running"].peak == 1
    assert flags[0].startswith("--parallel 4 --kv-unified --ctx-size ")

    with serving(program, model, log, *flags[0].split()) as url:
        assert taillens("bench", url, "--replay", before, "--out", after).status == 0
    rerun = api.diagnose(after)
    assert (rerun.requests.completed, overtaking(before), overtaking(after)) == (8 * ROUNDS, False, True)
    assert rerun.metrics.ttft_ms.p50 < found.metrics.ttft_ms.p50 / 2
