"""Problems that users of inference engines have reported in public, each from file to diagnosis."""

import json

import numpy as np
import pytest

from taillens_data.errors import NoDataError
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.partial_results import Bounds
from taillens_diagnosis.core.slo import Metric
from tests.collectors.builders import T0, export, lines, ns, only, read, span, timings, vllm_span
from tests.collectors.examples import AIPERF, BENCH, GUIDELLM_REQUEST, LLMPERF, SGLANG_LOG, guidellm
from tests.diagnosis.pipeline import diagnose


def diagnosed(*contents, **options):
    return diagnose(read(*contents), AnalysisOptions(**options))


def warnings_of(result):
    return " ".join(result.warnings)


def steady(count, **figures):
    return [vllm_span(f"cmpl-{number}-0", 1000 * number, **figures) for number in range(count)]


def client_file(count, ttft_ms=55.0, e2e_s=0.505):
    sent = [
        GUIDELLM_REQUEST
        | {"response_id": f"cmpl-{number}", "request_start_time": T0 / 1e9 + number}
        | {"time_to_first_token_ms": ttft_ms, "request_latency": e2e_s}
        for number in range(count)
    ]
    return guidellm({"successful": sent})


def histogram(name, counts):
    return "".join(f'{name}_bucket{{le="{bound}"}} {count}\n' for bound, count in counts.items())


def test_a_negative_queue_time_is_unknown_and_the_total_stays():
    """https://github.com/vllm-project/vllm/pull/56238"""
    result = diagnosed(
        export(*steady(3), vllm_span("x", 5000, decode=900, extra={"gen_ai.latency.time_in_queue": -48.0}))
    )
    assert (result.requests.completed, result.requests.with_phase["queue"]) == (4, 3)
    assert result.metrics.e2e_ms.max == pytest.approx(950)
    assert "impossible queue value was treated as unknown in 1 request" in warnings_of(result)


def test_a_retracted_requests_negative_queue_is_explained_not_clamped():
    """https://github.com/sgl-project/sglang/pull/39312"""
    line = SGLANG_LOG | {"queue_time": -2.99, "num_retractions": 1}
    assert (only(read(line))["queue_ns"], only(read(line))["preemptions"]) == (None, 1)
    assert "queued again" in warnings_of(diagnosed(line))


def test_waiting_behind_a_running_step_is_its_own_part():
    """https://github.com/torch-spyre/sendnn-inference/pull/1009"""
    result = diagnosed(export(*steady(9), vllm_span("x", 9000, outside=418)), metric=Metric.TTFT)
    assert result.tail.phases_ms == pytest.approx({"queue": 8, "prefill": 40, "outside": 418})


def test_disaggregated_halves_count_once_with_the_time_between():
    """https://github.com/vllm-project/vllm/issues/22454"""
    first = vllm_span("a", 0, trace="t", prefill=90, decode=0, output=1)
    second = vllm_span("b", 2100, trace="t", decode=50)
    result = diagnosed(export(first, resource={"service.name": "prefill"}), export(second))
    assert (result.requests.completed, result.metrics.ttft_ms.max) == (1, pytest.approx(2150))
    # vLLM's decoder pulls the KV while the request is in its queue. The time before that is the proxy's.
    assert result.tail.phases_ms["transfer"] == pytest.approx(8)
    assert result.tail.phases_ms["outside"] == pytest.approx(2000, abs=10)


def test_preemption_is_blamed_only_where_it_was_counted():
    """https://github.com/vllm-project/vllm/pull/49984"""

    def kv_share(**slow):
        log = [
            SGLANG_LOG
            | {
                key: SGLANG_LOG[key] + number
                for key in ("request_received_ts", "forward_entry_time", "prefill_finished_time")
            }
            | {"id": str(number), "completion_tokens": 46}
            for number in range(0, 500, 5)
        ]
        log[50] |= {"e2e_latency": 4.55, **slow}
        tail = diagnosed(lines(*log)).tail
        return tail.causes_ms.get("kv_pressure", 0) / tail.mean_ms

    assert kv_share(num_retractions=3) > 0.5
    assert kv_share(num_retractions=None) == 0


def test_requests_that_the_server_never_reported_are_listed():
    """https://github.com/vllm-project/vllm/issues/55634"""
    assert "Failures are not visible" in warnings_of(diagnosed(export(*steady(98))))
    result = diagnosed(export(*steady(98)), client_file(100))
    assert (result.client.joined, result.client.unreported) == (98, ("cmpl-98", "cmpl-99"))
    assert "omit abandoned requests" in warnings_of(result)


def test_the_first_bucket_is_an_upper_bound():
    """https://github.com/vllm-project/vllm/pull/48175"""
    result = diagnosed(histogram("vllm:request_queue_time_seconds", {0.3: 140, 0.5: 140, "+Inf": 140}))
    assert result.scraped.histograms["queue_ms"].p99 == Bounds(0, 300)


def test_the_last_bucket_is_a_lower_bound():
    """https://github.com/vllm-project/vllm/issues/15167"""
    result = diagnosed(histogram("sglang:time_to_first_token_seconds", {10: 5, 30: 20, "+Inf": 100}))
    assert result.scraped.histograms["ttft_ms"].p99 == Bounds(30_000, None)


def test_a_chunk_is_not_a_token():
    """https://github.com/sgl-project/sglang/pull/12064"""
    result = diagnosed(BENCH | {"output_lens": [100], "itls": [[0.033] * 24]})
    assert (result.metrics.itl_ms.p50, result.metrics.tpot_ms.p50) == pytest.approx((33, 8))
    assert "ITL is per chunk" in warnings_of(result)


def test_a_first_gap_that_is_the_ttft_is_not_counted_twice():
    """https://github.com/vllm-project/vllm/issues/7242"""
    result = diagnosed(BENCH | {"ttfts": [0.8], "itls": [[0.8, 0.02, 0.02, 0.02]]})
    assert (result.metrics.itl_ms.max, result.metrics.e2e_ms.max) == pytest.approx((20, 860))
    assert "repeats the TTFT" in warnings_of(result)


def test_a_zero_ttft_is_missing():
    """https://github.com/sgl-project/sglang/issues/12389"""
    run = {
        "ttfts": [0.05, 0.0, 0.0],
        "itls": [[0.1], [], [0.1]],
        "output_lens": [2, 0, 2],
        "errors": [""] * 3,
    }
    result = diagnosed(run)
    assert (result.metrics.ttft_ms.count, result.metrics.ttft_ms.p50, result.requests.failed) == (1, 50, 1)
    with pytest.raises(NoDataError):
        diagnosed(run | {"ttfts": [0.0] * 3, "itls": [[]] * 3, "output_lens": [0] * 3})


def test_failures_stay_out_of_the_percentiles_and_beside_them():
    """https://github.com/vllm-project/guidellm/issues/444"""
    failure = LLMPERF | {"error_code": -100, "ttft_s": 0.001, "end_to_end_latency_s": 0.002}
    result = diagnosed([LLMPERF] * 5 + [failure] * 10)
    assert (result.requests.completed, result.requests.failed, result.metrics.e2e_ms.p50) == (5, 10, 500)
    assert "10 of 15 requests failed" in warnings_of(result)


def test_a_clients_ttft_is_not_called_prefill():
    """https://github.com/ai-dynamo/aiperf/issues/1424"""
    assert diagnosed(AIPERF).tail.phases_ms == pytest.approx({"before_first_token": 50, "decode": 450})


def test_time_that_only_the_client_saw_is_reported():
    """https://github.com/llm-d/llm-d-benchmark/issues/261"""
    result = diagnosed(export(*steady(20)), client_file(20, ttft_ms=2050.0, e2e_s=2.5))
    assert (result.metrics.ttft_ms.p99, result.client.unseen_ttft_ms.p50) == pytest.approx((50, 2000))
    assert "spent 2.0 s of that outside the model server" in result.finding.text


@pytest.mark.parametrize("count", [50, 1000])
def test_warm_up_is_noticed_and_can_be_left_out(count):
    """https://github.com/ai-dynamo/dynamo/issues/5287"""
    table = "start_s,ttft_ms,latency_ms\n" + "".join(
        f"{n},{900 if n < 10 else 50},1000\n" for n in range(count)
    )
    assert "--warmup" in warnings_of(diagnosed(table, metric=Metric.TTFT))
    assert diagnosed(table, warmup_s=10).metrics.ttft_ms.max == 50


def test_a_p99_from_few_requests_comes_with_a_warning():
    """https://github.com/vllm-project/vllm/pull/7062"""
    draws = np.random.default_rng(16).lognormal(5, 0.6, (2, 150))
    results = [diagnosed("latency_ms\n" + "".join(f"{value:.4f}\n" for value in draw)) for draw in draws]
    for result, draw in zip(results, draws, strict=True):
        assert result.metrics.e2e_ms.p99 == pytest.approx(np.percentile(draw, 99))
        assert "The P99 rests on 2 requests of 150" in warnings_of(result)


@pytest.fixture(scope="module")
def blocked():
    """Light traffic; then a 128k prompt prefills for 6.4 s, and 20 short requests queue behind it."""
    light = [
        vllm_span(
            f"calm-{n}", 500 * n, queue=0.1, prompt=100 + 10 * n, prefill=10 + n / 2, output=21, decode=100
        )
        for n in range(60)
    ]
    long = vllm_span("long", 31_000, queue=0.1, prompt=128_000, prefill=6400, output=21, decode=210)
    short = [
        vllm_span(f"short-{n}", 31_100 + 100 * n, queue=6300 - 100 * n, prefill=105, output=21, decode=110)
        for n in range(20)
    ]
    return diagnosed(export(*light, long, *short), metric=Metric.TTFT, percentile=90)


def test_the_blocking_prompt_and_those_it_delayed_are_named(blocked):
    """https://github.com/vllm-project/vllm/issues/21495"""
    worst = blocked.mixed_batches[0]
    assert (worst.long, set(worst.short)) == (("long",), {f"short-{n}" for n in range(20)})
    assert blocked.finding.cause == "mixed_batch"


def test_missing_scheduler_spans_are_not_zero_phases():
    """https://github.com/sgl-project/sglang/issues/38210"""
    attributes = {
        "rid": "r",
        "gen_ai.usage.prompt_tokens": 9,
        "gen_ai.usage.completion_tokens": 4,
        "gen_ai.latency.time_to_first_token": 0.2,
        "gen_ai.latency.time_in_model_prefill": 0.19,
        "gen_ai.latency.time_in_model_decode": 0.3,
    }
    thread = span("Tokenizer", 0, 3, {"thread_label": "Tokenizer"}, parent=" Req r")
    result = diagnosed(
        export(span(" Req r", 0, 500, attributes), thread, span("tokenize", 0, 2, parent="Tokenizer"))
    )
    assert result.requests.with_phase == {"queue": 0, "prefill": 0, "decode": 1}
    assert (result.tail.phases_ms["queue"], result.tail.phases_ms["prefill"]) == (None, None)
    assert "Not every phase is reported" in warnings_of(result)


def test_batches_are_labelled_inferred_unless_steps_were_recorded(blocked):
    """https://github.com/triton-inference-server/tensorrtllm_backend/issues/217"""
    assert {batch.evidence for batch in blocked.mixed_batches} == {"inferred"}
    steps = [
        {"start": 10**7, "end": 5 * 10**7, "set": [[0, 100, 1]]},
        {"start": 5 * 10**7, "end": 5 * 10**8, "set": [[0, 0, 1]]},
    ]
    logs = [
        span(
            "taillens.steps",
            1000 * n,
            1000 * n + 500,
            {"taillens.steps": json.dumps({"ids": [f"cmpl-{n}-0"], "steps": steps})},
            id=str(n),
        )
        for n in range(40)
    ]
    assert diagnosed(export(*steady(40, output=2), *logs)).finding.evidence == "recorded"


def test_times_are_subtracted_only_within_one_clock():
    """https://github.com/jaegertracing/jaeger/issues/961"""
    stamps = {"queued_ts": 100.0, "scheduled_ts": 100.01, "first_token_ts": 100.05, "last_token_ts": 100.5}
    rows = read({"arrival_time": T0 / 1e9, **stamps})
    assert (timings(only(rows)), only(rows)["arrival_ns"]) == ((500, 50, 10, 40, 450), T0)
    assert "different clocks" in rows.warnings[0]

    early = [("queue", -62, -52), ("prefill", -52, 20), ("decode", 20, 400)]
    rows = read(export(span("request", 0, 500), *(span(*phase, parent="request") for phase in early)))
    assert (timings(only(rows)), only(rows)["arrival_ns"]) == ((500, None, 10, 72, 380), ns(0))
    assert "impossible ttft" in warnings_of(diagnose(rows, AnalysisOptions()))
