"""Metrics whose names or labels were changed on the way, by Ray or by a Collector."""

import json

import pytest

from taillens_diagnosis.scrapes.history import histories
from tests.collectors.builders import export, read, vllm_span


def values(*files):
    return sorted((each["name"], each["value"]) for each in read(*files).samples.to_pylist())


@pytest.mark.parametrize(
    ("given", "signal"),
    [
        ("ray_vllm_num_requests_running", "running"),
        ("ray_vllm:prompt_tokens_total", "prompt_tokens_total"),
        ("ray_vllm_e2e_request_latency_seconds_bucket", "e2e_bucket"),
        ("vllm:generation_tokens", "output_tokens_total"),
        ("tgi_request_failure_total", "failed_total"),
        ("gen_ai_server_request_duration_seconds_bucket", "e2e_bucket"),
        ("gen_ai_server_time_to_first_token_seconds_sum", "ttft_sum"),
        ("gen_ai_server_time_per_output_token_seconds_count", "tpot_count"),
        ("hw_gpu_memory_usage_bytes", "gpu_memory_used_bytes"),
        ("hw_gpu_memory_limit_bytes", "gpu_memory_capacity_bytes"),
        ("hw_gpu_utilization_ratio", "gpu_utilization"),
    ],
)
def test_a_changed_name_is_read(given, signal):
    assert values(f'{given}{{le="+Inf"}} 1\n') == [(signal, 1)]


def test_a_unit_that_makes_another_metric_is_not_dropped():
    text = "llamacpp:tokens_predicted_total 7\nllamacpp:tokens_predicted_seconds_total 2\n"
    assert values(text) == [("output_tokens_total", 7)]


def test_a_counter_under_both_of_its_names_counts_once():
    name = "ray_vllm_admission_rejections"
    assert values(f'{name}{{a="b"}} 7\n{name}_total{{a="b"}} 7\n') == [("failed_total", 7)]


@pytest.mark.parametrize("label", ["ReplicaId", "WorkerId"])
def test_rays_engines_on_one_node_are_not_summed(label):
    text = "".join(
        f'ray_vllm_num_requests_running{{pod="node",engine="0",{label}="{actor}"}} {running} {time_ms}\n'
        for actor, running in (("a1", 3), ("b2", 4))
        for time_ms in (1_790_000_000_000, 1_790_000_015_000)
    )
    assert [list(each.gauges["running"]) for each in histories(read(text).samples)] == [[3, 3], [4, 4]]


def collected(job, pod, running):
    resource = [
        {"key": key, "value": {"stringValue": value}}
        for key, value in (("service.name", job), ("k8s.pod.name", pod))
    ]
    point = {"timeUnixNano": "1790000000000000000", "asDouble": running}
    scoped = {"metrics": [{"name": "vllm:num_requests_running", "gauge": {"dataPoints": [point]}}]}
    return json.dumps({"resourceMetrics": [{"resource": {"attributes": resource}, "scopeMetrics": [scoped]}]})


def test_a_job_that_is_named_unlike_its_service_is_matched_by_pod():
    spans = [export(vllm_span(pod), resource={"service.name": "vllm", "k8s.pod.name": pod}) for pod in "ab"]
    scraped = [("engines", "a"), ("vllm", "b"), ("staging", "b"), ("engines", "c")]
    samples = read(*spans, *(collected(*each, n) for n, each in enumerate(scraped))).samples
    assert samples.sort_by("value")["replica"].to_pylist() == ["vllm/a", "vllm/b", "staging/b", "engines/c"]
