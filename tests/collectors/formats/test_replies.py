"""Saved replies of llama.cpp, and the file of `taillens bench`."""

import json

from taillens_data.joins import assemble
from tests.collectors.builders import export, lines, only, read, requests, timings, vllm_span
from tests.collectors.examples import LLAMACPP_REPLY, TAILLENS_BENCH

HEADER, LINE, FOOTER = TAILLENS_BENCH


def stream(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def test_a_reply_gives_phases_and_counts_cached_tokens_in_the_prompt():
    rows = read(json.dumps(LLAMACPP_REPLY, indent=2))
    request = only(rows)
    assert timings(request) == (500, 50, None, 50, 450)
    assert (request["engine"], request["prompt_tokens"], request["cached_tokens"]) == ("llamacpp", 100, 60)
    assert "leave out any queueing" in rows.warnings[0]


def test_an_older_native_reply_and_an_error():
    old = {key: value for key, value in LLAMACPP_REPLY["timings"].items() if key != "cache_n"}
    native = {"content": "text", "stop": True, "tokens_evaluated": 100, "timings": old}
    rows = read(lines(native, native, {"error": {"code": 503, "message": "Loading model"}}, {"other": 1}))
    found = [(each["outcome"], each["cached_tokens"]) for each in requests(rows)]
    assert (found, rows.skipped) == ([("completed", 60), ("completed", 60), ("refused", None)], 1)


def test_each_saved_stream_is_one_request():
    partial = {"choices": [{"delta": {"content": "a"}}], "timings": {"prompt_n": 1, "prompt_ms": 1}}
    finish = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    chat = stream(partial, finish, LLAMACPP_REPLY | {"choices": []})
    rows = read(chat + stream(partial, LLAMACPP_REPLY) + stream(partial))
    assert [(each["finish_reason"], each["e2e_ns"]) for each in requests(rows)] == [
        ("stop", 5e8),
        ("length", 5e8),
    ]
    assert rows.skipped == 1


def test_a_bench_of_llamacpp_takes_the_queue_from_the_time_before_prefill():
    def line(ttft_ms):
        return LINE | {"ttft_ms": ttft_ms, "reported": {"engine": "llamacpp", "prefill_ms": 48}}

    failed = {key: value for key, value in LINE.items() if key != "ttft_ms"} | {"outcome": "failed"}
    found = requests(read(lines(HEADER, line(50), line(150), failed, FOOTER)))
    assert [each["queue_ns"] for each in found] == [0, 100e6, None]
    assert {(each["boundary"], each["replica"]) for each in found} == {("server", "bench/host:8000")}


def test_a_killed_bench_is_read_with_a_warning():
    assert read(lines(HEADER, LINE, FOOTER)).warnings == ()
    rows = read(lines(HEADER, LINE))
    assert (only(rows)["boundary"], rows.conditions) == ("client", {"scenario": "mixed"})
    assert "slowest requests may be missing" in rows.warnings[0]


def test_beside_the_servers_spans_a_bench_is_the_clients_side():
    line = LINE | {"reported": {"engine": "vllm", "queue_ms": 8, "prefill_ms": 40}}
    found = requests(assemble(read(lines(HEADER, line, FOOTER), lines(export(vllm_span("cmpl-r-0"))))))
    assert sorted((each["boundary"], each["request_id"]) for each in found) == [
        ("client", "cmpl-r-0"),
        ("server", "cmpl-r-0"),
    ]
