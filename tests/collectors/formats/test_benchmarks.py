import pytest

from taillens_data.errors import InputError
from tests.collectors.builders import MS, T0, export, lines, only, read, requests, timings, vllm_span
from tests.collectors.examples import (
    AIPERF,
    BENCH,
    BENCHMARKS,
    DYNAMO,
    GUIDELLM_REQUEST,
    LLMPERF,
    OTHERS,
    SGLANG_LOG,
    guidellm,
)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_format_gives_the_same_figures(name):
    request = only(read(BENCHMARKS[name]))
    assert (timings(request)[:2], request["prompt_tokens"], request["output_tokens"]) == ((500, 50), 100, 4)
    replies = ("llama.cpp reply", "llama.cpp stream")
    assert request["boundary"] == ("server" if name in ("dynamo", "sglang log", *replies) else "client")
    assert request["arrival_ns"] == (None if name in ("llmperf", "json table", "parquet", *replies) else T0)


@pytest.mark.parametrize("content", [BENCH, AIPERF])
def test_gaps_between_chunks_are_kept(content):
    assert only(read(content))["chunk_gaps_ns"] == [100 * MS, 150 * MS, 200 * MS]


def test_an_old_benchmark_has_a_duration_but_no_arrivals():
    rows = read({key: value for key, value in BENCH.items() if key != "start_times"})
    assert (only(rows)["arrival_ns"], rows.conditions["duration_s"]) == (None, "2.0")


def test_sglang_appends_a_line_per_run():
    summary = '{"completed": 3, "total_input_tokens": 9, "request_rate": Infinity}\n'
    rows = read(lines(BENCH, {**BENCH, "ttfts": [0.06]}) + summary.encode())
    assert [row["attributes"] for row in requests(rows)] == [{"stage": "level #1"}, {"stage": "level #2"}]
    assert "--output-details" in rows.warnings[0]


def test_arrays_of_unequal_length_are_refused():
    with pytest.raises(InputError, match="differ in length"):
        read({**BENCH, "ttfts": [0.1, 0.2]})


@pytest.mark.parametrize(
    ("content", "outcome"),
    [
        ({**BENCH, "errors": ["Traceback"]}, "failed"),
        ({**AIPERF, "error": {"code": 499}}, "cancelled"),
        ({**AIPERF, "error": {"code": 503}}, "refused"),
        (guidellm({"errored": [{"request_id": "x"}]}), "failed"),
        ({**LLMPERF, "error_code": -100}, "failed"),
        ({**SGLANG_LOG, "finish_reason": {"type": "abort"}}, "cancelled"),
    ],
)
def test_a_benchmarks_errors_become_outcomes(content, outcome):
    assert only(read(content))["outcome"] == outcome


@pytest.mark.parametrize(
    "content",
    [
        {**BENCH, "ttfts": [0.0], "itls": [[]]},
        {**BENCH, "output_lens": [0], "itls": [[]]},
        {**AIPERF, "metrics": {"output_sequence_length": {"value": 0, "unit": "tokens"}}},
        guidellm({"successful": [{"request_id": "x", "request_latency": 0.1, "output": ""}]}),
        {**LLMPERF, "ttft_s": 0, "number_output_tokens": 1},
    ],
)
def test_a_success_without_a_token_has_failed(content):
    rows = read(content)
    assert (only(rows)["outcome"], "returned no token" in rows.warnings[0]) == ("failed", True)


def test_guidellms_unmeasured_requests_are_left_out_and_counted():
    def sent(start):
        times = {"request_start_time": start, "request_end_time": start + 2}
        return GUIDELLM_REQUEST | times | {"response_id": str(start)}

    stage = {"successful": [sent(start) for start in (5, 9, 15, 19, 21)], "incomplete": [sent(18)]}
    measured = {"measure_start_time": 10, "measure_end_time": 20}
    rows = read(guidellm(stage, scheduler_metrics=measured, metrics={"request_totals": {"total": 4}}))
    assert [row["request_id"] for row in requests(rows)] == ["9", "15", "19"]
    kinds = ("1 × warm-up", "1 × cool-down", "1 × request that GuideLLM cut off")
    assert all(kind in warning for kind, warning in zip(kinds, rows.warnings, strict=True))


def test_aiperfs_warm_up_is_left_out():
    warm_up = {**AIPERF, "metadata": {"x_request_id": "w", "credit_phase": "warmup"}}
    assert only(read(lines(warm_up, AIPERF)))["request_id"] == "r"


def test_a_sweep_has_stages_and_a_sample_is_named():
    stage = {"successful": [GUIDELLM_REQUEST]}
    rows = read(guidellm(stage, stage, metrics={"request_totals": {"total": 40}}))
    assert [row["attributes"]["stage"] for row in requests(rows)] == ["2/s #1", "2/s #2"]
    assert "only 2 of its 80" in rows.warnings[0]


def test_dynamos_prefill_time_is_not_prefill():
    request = only(read(DYNAMO))
    assert (timings(request), request["replica"]) == ((500, 50, None, None, 450), f"dynamo/{2**64 - 1}")


def test_sglangs_waits_after_a_retraction_are_not_queue():
    assert timings(only(read(SGLANG_LOG))) == (500, 50, 8, 40, 450)
    request = only(read({**SGLANG_LOG, "queue_time": 0.3, "num_retractions": 1}))
    assert (timings(request)[2], request["preemptions"]) == (10, 1)


def test_trtllm_perf_metrics_are_on_a_steady_clock():
    rows = read(OTHERS["trtllm requests"])
    assert (timings(only(rows)), rows.conditions["clock"]) == ((500, 50, 10, 40, 450), "relative")


@pytest.mark.parametrize(
    ("client", "server_id"),
    [
        (BENCHMARKS["guidellm"], "cmpl-r-0"),
        (AIPERF, "chatcmpl-r"),
        (AIPERF, "cmpl-r-0"),
        (BENCH, "cmpl-bench-6d46dfe4-0-0"),
    ],
    ids=["guidellm", "aiperf chat", "aiperf completion", "vllm bench"],
)
def test_a_client_row_takes_the_servers_id(client, server_id):
    rows = read(client, export(vllm_span(server_id, output=4), vllm_span("other", 5)))
    assert [row["request_id"] for row in requests(rows)] == [server_id, server_id, "other"]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ([{"id": 1, "timestamps": []}], "Triton"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2027-01-15 08:00:00,3,4\n", "workload"),
    ],
)
def test_a_file_without_latencies_says_what_to_give(content, advice):
    with pytest.raises(InputError, match=advice):
        read(content)
