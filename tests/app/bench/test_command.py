"""`taillens bench` against servers that answer well, badly, or in one engine's own way."""

import gzip
import json
import os
import signal
import socket
import subprocess
import threading
import time

import pytest

import taillens as api
from taillens.bench.discovery import Filler
from tests.app.bench.fake_server import Handler, serving, write_workload
from tests.app.servers import TAILLENS, wait_for

pytestmark = pytest.mark.slow

KEY = "sk-kept-secret"
TRIALS = 2
THREE = [(0, 30, 5), (10, 200, 6), (20, 50, 7)]
METRICS = '# TYPE vllm:num_requests_waiting gauge\nvllm:num_requests_waiting{engine="0"} 3.0\nother 1\n'


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def bench(taillens, tmp_path, out):
    def run(url, *flags, rows=THREE):
        workload = write_workload(tmp_path / "workload.jsonl", rows)
        return taillens("bench", url, "--workload", workload, "--out", out, *flags)

    return run


def saved(out):
    return api.load(out).rows.requests.sort_by("arrival_ns").to_pylist()


def after_trials(answer):
    return lambda call: call.complete() if len(call.server.posts) <= TRIALS else answer(call)


def test_any_server_gives_lengths_chunk_times_and_scrapes(bench, out):
    with serving(lambda call: call.complete(gap_s=0.02), pages={"/metrics": METRICS}) as server:
        done = bench(f"{server.url}/v1/")
    assert done.status == 0
    assert "not as long as planned" not in done.err
    rows = saved(out)
    assert [(row["prompt_tokens"], row["output_tokens"]) for row in rows] == [(30, 5), (200, 6), (50, 7)]
    assert [len(row["chunk_gaps_ns"]) for row in rows] == [4, 5, 6]
    assert all(row["e2e_ns"] >= row["output_tokens"] * 20e6 and row["boundary"] == "client" for row in rows)
    assert api.load(out).rows.samples["value"].to_pylist()[:2] == [3, 3]
    assert {headers["authorization"] for headers in server.headers} == {f"Bearer {KEY}"}


def test_requests_leave_while_none_is_answered(bench):
    everyone = threading.Barrier(120, timeout=30)  # more than a usual pool of connections

    def answer(call):
        everyone.wait()
        call.complete()

    with serving(after_trials(answer)) as server:
        done = bench(server.url, rows=[(4 * k, 10, 1) for k in range(120)])
    assert (done.status, "Not completed" in done.out) == (0, False)


def test_a_closed_loop_keeps_its_clients_in_flight_and_a_sweep_labels_each_level(bench, out):
    two, five = threading.Barrier(2, timeout=30), threading.Barrier(5, timeout=30)

    def answer(call):
        sent = [each for _, each in call.server.posts].index(call) - TRIALS
        (two if sent < 10 else five).wait()
        call.complete()

    # The planned times are ten minutes apart in all, and a closed loop does not wait for them.
    with serving(after_trials(answer)) as server:
        done = bench(server.url, "--concurrency", "2,5", rows=[(60_000 * k, 40, 2) for k in range(10)])
    assert (done.status, "Not completed" in done.out) == (0, False)
    assert "5 users" in done.out
    assert "Next: taillens capacity" in done.out
    rows = saved(out)
    labels = [(each["stage"], each["concurrency"]) for each in (dict(row["attributes"]) for row in rows)]
    assert labels == [("2 users", "2")] * 10 + [("5 users", "5")] * 10
    spans = [(row["arrival_ns"], row["arrival_ns"] + row["e2e_ns"]) for row in rows]
    in_flight = [sum(start <= moment < end for start, end in spans) for moment, _ in spans]
    assert (max(in_flight[:10]), max(in_flight[10:])) == (2, 5)
    assert len({call.prompt for _, call in server.posts[TRIALS:]}) == 20  # none can be in a cache


def test_a_rate_repeats_the_load_for_the_duration(bench, out):
    with serving() as server:
        assert bench(server.url, "--rate", "200", "--duration", "0.5").status == 0
    rows = saved(out)
    assert 70 < len(rows) < 130  # the seed fixes the arrivals
    assert {dict(row["attributes"])["request_rate"] for row in rows} == {"200"}
    assert {row["prompt_tokens"] for row in rows} == {30, 200, 50}
    assert len({call.prompt for _, call in server.posts[TRIALS:]}) == len(rows)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--concurrency 4 --rate 2", "only one of"),
        ("--rate 2 --speed 2", "only one of"),
        ("--concurrency 1.5", "whole numbers"),
        ("--concurrency 0", "above 0"),
        ("--concurrency 4,4", "twice"),
        ("--rate 1,,2", "not a number"),
        ("--rate nan", "above 0"),
        ("--rate 0.0001", "over an hour"),
        ("--rate 1e9 --duration 1", "over 1,000,000 requests"),
    ],
)
def test_bad_levels_are_refused_before_anything_is_sent(bench, flags, said):
    with serving() as server:
        done = bench(server.url, *flags.split())
    assert (done.status, said in done.err, server.headers) == (2, True, [])


def test_a_client_that_falls_behind_says_so_and_so_does_the_diagnosis(bench, out, monkeypatch):
    text = Filler.text
    monkeypatch.setattr(Filler, "text", lambda *arguments: time.sleep(0.2) or text(*arguments))
    with serving() as server:
        assert "The client fell behind: 3 of 3 requests" in bench(server.url).err
    assert "the client fell behind" in " ".join(api.load(out).rows.warnings)


def test_each_kind_of_failure_is_kept_and_the_key_is_not(bench, out):
    def cut(call, then=None):
        call.start()
        call.tokens(2)
        if then:
            call.event(then)
            call.event("[DONE]")

    def trickle(call):
        call.start()
        call.tokens(10_000, 0.05)

    answers = [
        Handler.complete,
        lambda call: call.reply(500, {"error": {"message": f"broke \x1b[2J on {KEY}"}}),
        lambda call: call.reply(429, "<html>", "text/html"),
        cut,
        lambda call: cut(call, {"error": {"message": "out of memory"}}),
        lambda call: cut(call, {"choices": [{"text": "", "finish_reason": "abort"}]}),
        lambda call: cut(call, '{"choices": ['),
        lambda call: (call.start(), call.event("[DONE]")),
        trickle,
    ]
    with serving(after_trials(lambda call: answers[call.output_tokens - 1](call))) as server:
        done = bench(server.url, "--timeout", 2, rows=[(10 * k, 10, k + 1) for k in range(len(answers))])
    rows = saved(out)
    assert [(row["outcome"], row["finish_reason"]) for row in rows] == [
        ("completed", "length"),
        ("failed", "500"),
        ("refused", "429"),
        ("failed", "cut off"),
        ("failed", "error in stream"),
        ("failed", "error in stream"),
        ("failed", "bad reply"),
        ("failed", "no tokens"),
        ("failed", "timeout"),
    ]
    assert (rows[3]["output_tokens"], len(rows[3]["chunk_gaps_ns"])) == (2, 1)
    assert "on [API key]" in done.out
    assert "\x1b" not in done.out
    assert KEY not in done.out + done.err + (out / "requests.jsonl").read_text()
    assert api.diagnose(out).requests.failed == 8


def test_no_completed_request_is_status_3(bench):
    with serving(after_trials(lambda call: call.reply(503, {}))) as server:
        done = bench(server.url)
    assert (done.status, "3 × 503" in done.out) == (3, True)


def test_vllm_gives_its_phases(bench, out):
    metrics = {"queue_time_ms": 3.0, "time_to_first_token_ms": 5.0, "generation_time_ms": 20.0}
    pages = {"/version": {"version": "0.35.0"}, "/metrics/": METRICS}
    with serving(lambda call: call.complete(gap_s=0.01, metrics=metrics), "vllm", pages) as server:
        bench(server.url)
    row = saved(out)[0]
    assert (row["engine"], row["queue_ns"], row["prefill_ns"], row["decode_ns"]) == ("vllm", 3e6, 5e6, 20e6)
    assert api.load(out).rows.conditions["engine_version"] == "0.35.0"
    assert b"other" not in gzip.decompress((out / "metrics.prom.gz").read_bytes())


def test_vllm_without_phases_is_told_its_flag(bench):
    with serving(owned_by="vllm") as server:
        assert "--enable-per-request-metrics" in bench(server.url).err


def test_sglang_is_asked_on_its_own_route(bench, out):
    def generate(call):
        call.start()
        info = {"id": str(id(call)), "prompt_tokens": call.prompt_tokens, "cached_tokens": 4}
        stamps = {
            "forward_entry_time": 100.0,
            "prefill_finished_time": 100.005,
            "request_finished_ts": 100.025,
        }
        for count in range(1, call.output_tokens + 1):
            time.sleep(0.01)
            if count == call.output_tokens:
                info |= {"finish_reason": {"type": "length"}, "queue_time": 0.003, **stamps}
            call.event({"text": "a" * count, "meta_info": info | {"completion_tokens": count}})
        call.event("[DONE]")

    with serving(generate, "sglang") as server:
        bench(server.url)
    row = saved(out)[0]
    assert {call.path for _, call in server.posts} == {"/generate"}
    assert (row["queue_ns"], row["prefill_ns"], row["decode_ns"]) == (3e6, 5e6, 20e6)
    assert (row["engine"], row["cached_tokens"], len(row["chunk_gaps_ns"])) == ("sglang", 4, 4)


@pytest.mark.parametrize(
    ("model", "adapter"), [("m", None), ("sql", "sql"), ("m:sql", "sql"), ("new", "new")]
)
def test_sglang_is_told_the_adapter_on_every_route(bench, model, adapter):
    cards = [{"id": "m", "owned_by": "sglang"}, {"id": "sql", "owned_by": "sglang", "parent": "m"}]

    def answer(call):
        return call.reply(404, {}) if call.path == "/generate" else call.complete()

    with serving(answer, pages={"/v1/models": {"data": cards}}) as server:
        assert bench(server.url, "--model", model).status == 0
    asked = {(call.path, call.body.get("lora_path")) for _, call in server.posts}
    assert asked == {("/generate", adapter), ("/v1/completions", adapter)}


def test_a_workload_is_sent_whole_or_refused(bench, monkeypatch):
    monkeypatch.setattr("taillens.cli.loads.DURATION_S", 0.015)
    with serving() as server:
        done = bench(server.url, rows=[*THREE, (3_600_000, 30, 5)])
        assert (done.status, "over an hour" in done.err, server.posts) == (2, True, [])
        bench(server.url)
    assert len(server.posts) == TRIALS + 3


def test_a_strict_chat_server_is_used_and_its_short_answers_are_reported(bench, out):
    def answer(call):
        if call.path != "/v1/chat/completions":
            return call.reply(404, {})
        return call.reply(400, {}) if "ignore_eos" in call.body else call.complete(2)

    with serving(answer) as server:
        done = bench(server.url, rows=[(0, 30, 20), (10, 30, 2)])
    assert "1 of 2 answers were not as long as planned: a median of 2 tokens instead of 20" in done.err
    assert [row["output_tokens"] for row in saved(out)] == [2, 2]


def test_prompts_that_the_server_cuts_are_reported(bench):
    def answer(call):
        call.prompt_tokens = min(call.prompt_tokens, 100)
        call.complete()

    with serving(answer) as server:
        assert "1 of 3 prompts were not as long as planned: a median of 100" in bench(server.url).err


def test_a_server_that_does_not_stream_gives_only_e2e(bench, out):
    with serving(
        lambda call: call.reply(200, {"choices": [{"text": "a", "finish_reason": "length"}]})
    ) as server:
        done = bench(server.url)
    assert ("only E2E" in done.err, "counted no tokens" in done.err) == (True, True)
    assert [(row["outcome"], row["ttft_ns"]) for row in saved(out)] == [("completed", None)] * 3


def test_neither_a_redirect_nor_a_proxy_leads_to_another_server(bench, out, monkeypatch):
    with (
        serving() as other,
        serving(lambda call: call.reply(307, "", location=other.url + call.path)) as server,
    ):
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        done = bench(server.url)
    assert (done.status, "redirect" in done.err, other.headers, out.exists()) == (2, True, [], False)


def test_a_server_that_cannot_be_used_stops_the_run_before_it_starts(bench, out):
    with serving(lambda call: call.reply(401, {"error": f"{KEY[:7]}… is wrong"})) as server:
        done = bench(server.url)
    assert ("Check the API key in OPENAI_API_KEY" in done.err, KEY[:7] in done.err) == (True, False)
    with serving(pages={"/v1/models": {"data": [{"id": "a"}, {"id": "b"}]}}) as server:
        assert "(a, b): choose one with --model" in bench(server.url).err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot be reached" in bench(f"127.0.0.1:{closed.getsockname()[1]}").err
    assert not out.exists()


def test_a_stored_window_is_replayed_at_its_own_pace(taillens, tmp_path, out):
    table = tmp_path / "requests.csv"
    rows = [
        f"2027-01-15 08:00:{second},500,{tokens},3" for second, tokens in [("00", 9), ("10", 40), ("12", 60)]
    ]
    table.write_text("\n".join(["start,e2e_ms,prompt_tokens,output_tokens", *rows]))
    api.import_files(table, run="prod", data_dir=tmp_path / "store")
    window = "--replay", "run:prod", "--data-dir", tmp_path / "store", "--since", "2027-01-15T08:00:05"
    with serving() as server:
        assert taillens("bench", server.url, *window, "--speed", 2, "--out", out).status == 0
    lines = [json.loads(line) for line in (out / "requests.jsonl").read_text().splitlines()[1:-1]]
    first, second = (line["sent_ns"] / 1e6 - line["late_ms"] for line in lines)
    assert second - first == pytest.approx(1000, abs=1)
    assert [call.prompt_tokens for _, call in server.posts[TRIALS:]] == [40, 60]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_keeps_what_it_has(tmp_path, out, stop):
    workload = write_workload(tmp_path / "w.jsonl", [(0, 10, 2), (10, 10, 10_000), (30_000, 10, 2)])
    with serving(lambda call: call.complete(gap_s=0.01), pages={"/metrics": METRICS}) as server:
        command = [*TAILLENS, "bench", server.url, "--workload", workload, "--out", out]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, preexec_fn=_as_on_a_terminal
        ) as process:
            wait_for(
                lambda: (
                    len(server.posts) == TRIALS + 2 and "completed" in (out / "requests.jsonl").read_text()
                )
            )
            os.kill(process.pid, stop)
            _, errors = process.communicate(timeout=20)
    assert (process.returncode, "stopped after 2 requests" in errors, "Traceback" in errors) == (
        130,
        True,
        False,
    )
    assert [row["outcome"] for row in saved(out)] == ["completed", "cancelled"]


def _as_on_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits "ignore"
