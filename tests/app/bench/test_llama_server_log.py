"""A real llama-server's log, against its own replies and the client's clock."""

import time

import httpx
import pytest

from tests.app.bench.llama_server import serving
from tests.app.bench.test_llama_server import model, program  # noqa: F401 (fixtures)
from tests.app.servers import wait_for
from tests.collectors.builders import read, requests


@pytest.mark.slow
def test_its_log_has_each_requests_tokens_and_start(program, model, tmp_path):  # noqa: F811
    log, replies, sent, answered = tmp_path / "server.log", [], [], []
    with serving(program, model, log, "--parallel", "2", "--log-colors", "on") as url:
        for tokens in (4, 9, 6):
            body = {"prompt": f"{tokens} private words", "n_predict": tokens, "ignore_eos": True}
            sent.append(time.time_ns())
            replies.append(
                httpx.post(f"{url}/completion", json=body, trust_env=False, timeout=60).json()["timings"]
            )
            answered.append(time.time_ns())
        wait_for(lambda: log.read_text().count("total time") == 3)
    rows = read(log.read_bytes())
    found = requests(rows)
    assert [(e["prompt_tokens"], e["output_tokens"]) for e in found] == [
        (e["prompt_n"], e["predicted_n"]) for e in replies
    ]
    assert sent[2] - answered[0] < found[2]["arrival_ns"] - found[0]["arrival_ns"] < answered[2] - sent[0]
    assert rows.conditions["max_num_seqs"] == "2"
