import math

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from taillens_data.errors import InputError
from taillens_data.tables import Signal
from tests.collectors.builders import export, framed, ns, protobuf, read, values, vllm_span
from tests.collectors.examples import METRICS, NVIDIA_SMI, OTHERS, SCRAPE, VLLM_LOG

MIB = 2**20


def test_a_saved_scrape_gives_its_samples():
    rows = read(SCRAPE)
    assert [(s["name"], s["time_ns"], s["bound"], s["value"]) for s in rows.samples.to_pylist()] == [
        ("kv_usage", ns(0), None, 0.25),
        ("kv_capacity_tokens", ns(0), None, 1600),
        ("ttft_bucket", ns(0), 0.1, 3),
        ("ttft_bucket", ns(0), math.inf, 4),
        ("kv_usage", ns(1000), None, 0.75),
    ]


def test_finish_reasons_add_up_but_old_names_and_ranks_do_not():
    rows = read(
        'vllm:request_success_total{finished_reason="stop"} 5\n'
        'vllm:request_success_total{finished_reason="length"} 1e1\n'
        'vllm:request_success_total{finished_reason="abort"} 2\n'
        "vllm:admission_rejections_total 1\n"
        "vllm:prefix_cache_hits_total 7\nvllm:gpu_prefix_cache_hits_total 7\n"
        'sglang:num_running_reqs{tp_rank="0"} 4\nsglang:num_running_reqs{tp_rank="1"} 4\n'
        "vllm:gpu_prefix_cache_hit_rate -1\ntrtllm_kv_cache_utilization NaN\n"
    )
    found = {sample["name"]: sample["value"] for sample in rows.samples.to_pylist()}
    assert found == {"completed_total": 15, "failed_total": 3, "prefix_hits_total": 7, "running": 4}
    assert rows.samples["time_ns"].null_count == 4


def test_sglangs_gauges_count_each_scheduler_once():
    rows = read(
        'sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority=""} 5\n'
        'sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority="1"} 2\n'
        'sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority="2"} 3\n'
        'sglang:num_queue_reqs{dp_rank="1",tp_rank="2",priority=""} 7\n'
        'sglang:num_queue_reqs{dp_rank="1",tp_rank="3",priority=""} 7\n'
    )
    assert values(rows, "waiting") == [5, 7]


def test_dcgm_capacity_is_the_sum_of_three():
    labels = '{gpu="0",modelName="NVIDIA H100"}'
    figures = {"FB_USED": 10, "FB_FREE": 25, "FB_RESERVED": 5, "GPU_UTIL": 80}
    rows = read("".join(f"DCGM_FI_DEV_{name}{labels} {value}\n" for name, value in figures.items()))
    assert rows.samples["value"].to_pylist() == [10 * MIB, 40 * MIB, 0.8]
    assert rows.conditions["hardware"] == "NVIDIA H100"
    assert not values(read(f"DCGM_FI_DEV_FB_USED{labels} 10\n"), "gpu_memory_capacity_bytes")


@pytest.mark.parametrize("lost", [4, 11, 15, 17, 30])
def test_a_scrape_cut_in_its_last_line_gives_no_wrong_value(lost):
    rows = read(SCRAPE[:-lost])
    assert values(rows, "kv_usage") == [0.25]
    assert "cut off" in rows.warnings[0]


def test_a_scrape_with_no_known_metric_is_refused():
    with pytest.raises(InputError, match="engine's own /metrics"):
        read("# TYPE go_threads gauge\ngo_threads 9\n")


@pytest.mark.parametrize(
    "log",
    [
        NVIDIA_SMI,
        NVIDIA_SMI.replace(" MiB,", ",").replace(" %\n", "\n"),
        NVIDIA_SMI * 2,
        NVIDIA_SMI.replace(", ", ";").replace("2027/01/15", "15.01.2027").replace("1024", "1.024"),
    ],
    ids=["plain", "nounits", "header again", "spreadsheet"],
)
def test_an_nvidia_smi_log_gives_samples_for_each_gpu(log):
    rows = read(log)
    assert values(rows, "gpu_memory_used_bytes") == [1024 * MIB, 2048 * MIB]
    assert values(rows, "gpu_utilization") == [0.5]
    assert set(rows.samples["series"].to_pylist()) == {"gpu=0", "gpu=1"}
    assert set(rows.samples["time_ns"].to_pylist()) == {ns(250)}


def test_nvidia_smi_in_another_zone_is_noticed_and_can_be_told():
    log = NVIDIA_SMI.replace(" 08:", " 09:")
    assert "--time-zone=+01:00" in read(export(vllm_span()), log).warnings[0]
    rows = read(export(vllm_span()), log, time_zone="Europe/Paris")
    assert (rows.samples["time_ns"][0].as_py(), rows.warnings) == (ns(250), ())


def test_an_nvidia_smi_log_without_its_header_is_refused():
    with pytest.raises(InputError, match="--query-gpu=timestamp"):
        read(NVIDIA_SMI.split("\n", 1)[1])


def test_otlp_metrics_in_json_and_among_framed_traces():
    message = ParseDict(METRICS, ExportMetricsServiceRequest()).SerializeToString()
    for content in (METRICS, framed(protobuf(export(vllm_span())), message)):
        found = [(s["name"], s["bound"], s["value"]) for s in read(content).samples.to_pylist()]
        assert found == [
            ("gpu_memory_used_bytes", None, 1024),
            ("preemptions_total", None, 0),
            ("e2e_bucket", 1, 2),
            ("e2e_bucket", math.inf, 5),
        ]


def test_vllms_log_lines_become_samples():
    rows = read(VLLM_LOG)
    assert (rows.samples["value"].to_pylist(), rows.samples["time_ns"][0].as_py()) == (
        [2, 5, 0.125, 0, 0, 0],
        ns(500),
    )


def test_trtllm_iterations_become_samples():
    rows = read(OTHERS["trtllm iterations"])
    assert rows.samples["value"].to_pylist() == [3, 1, 0.25, 3200]
    assert rows.samples["time_ns"][0].as_py() == ns(-13 * 86_400_000 + 0.001)


def test_aiperfs_gigabytes_become_bytes():
    assert values(read(OTHERS["aiperf telemetry"]), "gpu_memory_used_bytes") == [2.5e9]


def test_speculation_and_steps_are_counted():
    rows = read(
        "vllm:spec_decode_num_drafts_total 10\n"
        "vllm:spec_decode_num_draft_tokens_total 30\n"
        "vllm:spec_decode_num_accepted_tokens_total 21\n"
        'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 9\n'
        "vllm:iteration_tokens_total_count 4\n"
        "vllm:iteration_tokens_total_sum 400\n"
    )
    signals = (Signal.SPEC_DRAFTS, Signal.SPEC_DRAFT_TOKENS, Signal.SPEC_ACCEPTED_TOKENS, Signal.STEPS)
    assert [values(rows, signal) for signal in signals] == [[10], [30], [21], [4]]
