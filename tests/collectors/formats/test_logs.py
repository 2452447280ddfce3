"""Engines' logs, as they are written and as they are saved."""

import json
from datetime import UTC, datetime

import pytest

from taillens_collectors.files import read_uploads
from taillens_collectors.formats.logs import lines as log_lines
from taillens_data.errors import InputError
from tests.collectors.builders import read, values
from tests.diagnosis.scrapes.logs import decode, moment, prefill, sglang, statistics

SECRET = "Summarise my divorce papers"
PIP = "Requirement already satisfied: latency, 2 (from vllm) in /usr/lib/python3/dist-packages (1.0)\n"
WRAPPERS = {
    "file": lambda at, line: line,
    "colours": lambda at, line: f"\x1b[1;36m{line[:9]}\x1b[0;0m{line[9:]}",
    "docker -t": lambda at, line: f"{at:%Y-%m-%dT%H:%M:%S}.000000000Z {line}",
    "json-file": lambda at, line: json.dumps({"log": line, "time": f"{at:%Y-%m-%dT%H:%M:%S}Z"}) + "\n",
    "kubectl": lambda at, line: f"[pod/llm-0/server] {at:%Y-%m-%dT%H:%M:%S}Z {line}",
    "printed by CI at the job's end": lambda at, line: f"{moment(100):%Y-%m-%dT%H:%M:%S}.1234567Z {line}",
    "CRI": lambda at, line: f"{at:%Y-%m-%dT%H:%M:%S}Z stdout F {line}",
    "web page": lambda at, line: line if at == moment(0) else line.replace(" ", "\xa0"),
    "compose": lambda at, line: f"llm-0  | {line}",
    "journald": lambda at, line: f"{at:%b %d %H:%M:%S} dgx llm[88]: {line}",
    "journald ISO": lambda at, line: f"{at:%Y-%m-%dT%H:%M:%S}+0000 dgx llm[88]: {line}",
    "journald JSON": lambda at, line: json.dumps({"MESSAGE": line.rstrip(), "_PID": "88"}) + "\n",
}


def today_is(monkeypatch, *date):
    class Frozen(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(*date, tzinfo=UTC)

    monkeypatch.setattr(log_lines, "datetime", Frozen)


def readings(rows, signal="running"):
    own = [each for each in rows.samples.to_pylist() if each["name"] == signal]
    return sorted((datetime.fromtimestamp(each["time_ns"] / 1e9, UTC), each["value"]) for each in own)


@pytest.mark.parametrize("line_of", [statistics, decode])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_changes_nothing(wrapper, line_of, monkeypatch):
    today_is(monkeypatch, 2027, 2, 1)
    said = [(0, PIP), (0, line_of(0, 3)), (4, '{"level": "info"}\n'), (10, line_of(10, 5))]
    rows = read("".join(WRAPPERS[wrapper](moment(at), line) for at, line in said))
    assert readings(rows) == [(moment(0), 3), (moment(10), 5)]


@pytest.mark.parametrize("wrapper", ["file", "json-file"])
def test_the_first_engine_line_may_be_far_from_the_top(wrapper):
    top, line = (WRAPPERS[wrapper](moment(0), each) for each in (PIP, decode(0, 3)))
    reading = read_uploads([("server.log", (top * 13_000 + line).encode())])
    assert (reading.files[0].format, values(reading.rows, "running")) == ("SGLang log", [3])


@pytest.mark.parametrize(
    ("today", "year"), [((2027, 1, 1), 2026), ((2027, 11, 30), 2026), ((2028, 1, 5), 2027)]
)
def test_a_log_without_a_year_crosses_new_year_and_is_not_in_the_future(today, year, monkeypatch):
    today_is(monkeypatch, *today)
    stamps = ("12-31 23:59:55", "01-01 00:00:05")
    rows = read("".join(statistics(0, 1).replace("09-21 14:13:20", each) for each in stamps))
    assert [at.isoformat()[:19] for at, _ in readings(rows)] == [
        f"{year}-12-31T23:59:55",
        f"{year + 1}-01-01T00:00:05",
    ]
    assert f"begin in {year}" in rows.warnings[0]


def test_another_programs_line_of_that_day_gives_the_year():
    rows = read("2024-09-21 07:59:00.123: E cuda_fft.cc: not registered\n" + statistics(0, 1))
    assert (readings(rows)[0][0].year, rows.warnings) == (2024, ())


def test_a_log_that_grew_gives_its_first_rows_again():
    lines = [statistics(10 * each, each) for each in range(6)]
    before, after = (read("".join(each)).samples.to_pylist() for each in (lines[:4], lines))
    assert [each for each in before if each not in after] == []


def test_pods_ranks_and_files_are_kept_apart():
    pods = "".join(f"[pod/llm-{n}/server] {decode(0, n)}" for n in (1, 2))
    ranks = decode(0, 3, ranks="DP0 TP0") + decode(0, 4, ranks="DP1 TP1") + decode(0, 9, ranks="DP1 PP1 TP1")
    rows = read_uploads([("log", each.encode()) for each in (pods, ranks, decode(0, 5))]).rows
    assert sorted(values(rows, "running")) == [1, 2, 3, 4, 5]


def test_vllms_rates_become_counters_that_skip_idle_time():
    lines = (
        statistics(0, 1),
        statistics(10, 0, preemptions=3),
        statistics(20, 0, prompt=0, output=0),
        statistics(900, 2),
    )
    rows = read("".join(lines))
    assert [value for _, value in readings(rows, "output_tokens_total")] == [0, 10_000, 10_000, 20_000]
    assert [value for _, value in readings(rows, "preemptions_total")] == [0, 3, 3, 3]


def test_sglangs_decode_lines_time_its_steps_but_not_the_one_after_idle_time():
    retracted = [sglang(3, "Retract requests. #retracted_reqs: 2", f"TP{n}") for n in (0, 1)]
    rows = read(prefill(0, 700, 0) + decode(1, 4, rate=0.5) + decode(2, 4, rate=400) + "".join(retracted))
    totals = [
        max(values(rows, each))
        for each in ("itl_count", "itl_sum", "computed_tokens_total", "preemptions_total")
    ]
    assert totals == [160, 1.6, 700, 2]


def test_start_up_lines_give_the_settings_and_nothing_else():
    said = (
        "vLLM API server version 0.11.2",
        "non-default args: {'api_key': ['sk-abc'], 'max_num_seqs': 64, 'gpu_memory_utilization': 0.85}",
        "Chunked prefill is enabled with max_num_batched_tokens=2048.",
        "GPU KV cache size: 402,816 tokens, Maximum concurrency for 24,576 tokens per request: 16.39x",
    )
    assert read(
        "".join(f"INFO 09-21 07:00:00 [a.py:1] {each}\n" for each in said) + statistics(0, 1)
    ).conditions == {
        "engine": "vllm",
        "engine_version": "0.11.2",
        "max_num_seqs": "64",
        "gpu_memory_utilization": "0.85",
        "max_num_batched_tokens": "2048",
        "kv_cache_tokens": "402816",
    }
    said = (
        "server_args=ServerArgs(api_key='sk-abc', max_running_requests=96, tp_size=2)",
        "max_total_num_tokens=665690, chunked_prefill_size=8192, max_running_requests=48",
    )
    assert read("".join(sglang(0, each) for each in said) + decode(9, 1)).conditions == {
        "engine": "sglang",
        "tensor_parallel_size": "2",
        "kv_cache_tokens": "665690",
        "max_num_batched_tokens": "8192",
        "max_num_seqs": "48",
    }


def test_a_prompt_is_neither_stored_nor_read_as_the_log():
    prompt = f"{SECRET}. {statistics(5, 77)} {'CUDA out of memory'}"
    rows = read(
        statistics(0, 1) + f"INFO 09-21 08:00:05 [logger.py:43] Received request 1: prompt: {prompt!r}\n"
    )
    assert (values(rows, "running"), values(rows, "out_of_memory")) == ([1], [])
    assert "divorce" not in f"{rows.samples.to_pylist()}{rows.conditions}{rows.warnings}"


def test_a_table_whose_prompts_quote_a_log_is_a_table():
    rows = read(f'ttft_ms,latency_ms,prompt\n50,500,"Why?\n{statistics(0, 1)}"\n')
    assert (rows.requests.num_rows, rows.samples.num_rows) == (1, 0)


def test_lines_that_cannot_be_used_are_counted():
    rows = read(
        statistics(0, 1) + decode(0, 1).partition("] ")[2] + statistics(10, 123).partition("3 reqs")[0]
    )
    assert (values(rows, "running"), rows.skipped) == ([1], 2)


def test_a_log_with_its_newest_line_first_gets_a_warning():
    assert "go backwards" in read(decode(10, 1) + decode(0, 1)).warnings[0]


def test_an_engine_that_never_started_says_why():
    with pytest.raises(InputError, match="ran out of GPU memory before"):
        read("vLLM API server version 0.11.2\ntorch.OutOfMemoryError: CUDA out of memory.\n")


def test_colours_do_not_make_a_log_look_like_another_encoding():
    rows = read("".join(f"\x1b[32m{statistics(at, 3).rstrip()}\x1b[0m\n" for at in range(0, 100, 10)))
    assert (len(values(rows, "running")), "Unicode" in str(rows.warnings)) == (10, False)
