"""The whole loop on a real llama-server: diagnose, take the remedy's flags, replay, compare."""

import json
import os
import shutil
import subprocess

import httpx
import pytest

import taillens as api
from taillens_diagnosis.simulator.profiles import PROFILES
from tests.app.bench.fake_server import write_workload
from tests.app.bench.llama_server import serving, write_model

pytestmark = pytest.mark.slow

KEY = "a-test-key"
# In decode steps. Each long answer holds the only slot while short requests arrive, and then all is idle.
ROUNDS, PERIOD, LONG, SHORT_EVERY = 5, 300, 100, 12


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


def test_the_profile_names_only_flags_that_it_has(program):
    listed = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    flags = {word for text in PROFILES["llamacpp"].flags.values() for word in text.split() if word[0] == "-"}
    assert flags
    assert flags <= set(listed.replace(",", " ").split())


def test_its_cap_of_slots_is_found_and_the_remedy_works(program, model, taillens, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    before, after, log = tmp_path / "before", tmp_path / "after", tmp_path / "server.log"
    with serving(program, model, log, "--parallel", "1", "--api-key", KEY) as url:
        body, headers = (
            {"prompt": "that", "max_tokens": LONG, "ignore_eos": True},
            {"authorization": f"Bearer {KEY}"},
        )
        reply = httpx.post(f"{url}/v1/completions", json=body, headers=headers, trust_env=False, timeout=60)
        step_ms = reply.json()["timings"]["predicted_per_token_ms"]  # so that the load suits the machine
        rows = [
            ((turn * PERIOD + k * SHORT_EVERY) * step_ms, 6 + k, 6 if k else LONG)
            for turn in range(ROUNDS)
            for k in range(8)
        ]
        workload = write_workload(tmp_path / "workload.jsonl", rows)
        done = taillens("bench", url, "--workload", workload, "--duration", 600, "--out", before)
    assert (done.status, "not as long as planned" in done.err) == (0, False)
    (tmp_path / "reply.json").write_text(reply.text)
    assert api.load(tmp_path / "reply.json").rows.requests["output_tokens"].to_pylist() == [LONG]

    found = api.diagnose(before)
    assert (found.requests.completed, found.finding.cause) == (len(rows), "slot_limit")
    assert found.remedies[0].flag == "--parallel 4 --kv-unified"

    # From the timing alone, without the count of slots that the server states.
    header, *others = (before / "requests.jsonl").read_text().splitlines()
    assert json.loads(header)["conditions"]["max_num_seqs"] == "1"
    (tmp_path / "unstated.jsonl").write_text("\n".join([header.replace("max_num_seqs", "note"), *others, ""]))
    assert api.diagnose(tmp_path / "unstated.jsonl").replicas[0].settings["max_num_seqs"] == "1"

    with serving(program, model, log, *found.remedies[0].flag.split()) as url:
        assert taillens("bench", url, "--replay", before, "--out", after).status == 0
    assert api.diagnose(after).metrics.ttft_ms.p50 < found.metrics.ttft_ms.p50 / 3
