"""One small file in each format. `SPANS` and `BENCHMARKS` hold a request with TTFT 50 ms, E2E 500 ms."""

import base64
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from tests.collectors.builders import (
    DATA,
    SECRET,
    T0,
    export,
    framed,
    hex_id,
    lines,
    pairs,
    protobuf,
    vllm_attributes,
    vllm_span,
)

CONTENT = {"gen_ai.prompt.0.content": SECRET, "llm.inputMessages": SECRET, "note": SECRET * 30}
ATTRIBUTES = vllm_attributes("r") | CONTENT
OTLP = export(vllm_span(extra=CONTENT))
TRACE_ID, SPAN_ID = hex_id("r", 32), hex_id("r")


def _tempo():
    text = (
        json.dumps(OTLP)
        .replace("resourceSpans", "batches")
        .replace("scopeSpans", "instrumentationLibrarySpans")
    )
    for value in (TRACE_ID, SPAN_ID):
        text = text.replace(f'"{value}"', f'"{base64.b64encode(bytes.fromhex(value)).decode()}"')
    return text.replace('"kind": 2', '"kind": "SPAN_KIND_SERVER"').replace(f'"{T0}"', str(T0)).encode()


def _parquet(columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


JAEGER = {
    "traceID": TRACE_ID,
    "spans": [
        {
            "traceID": TRACE_ID,
            "spanID": SPAN_ID,
            "operationName": "llm_request",
            "startTime": T0 // 1000,
            "duration": 501_000,
            "tags": [{"key": key, "value": value} for key, value in ATTRIBUTES.items()],
            "logs": [{"timestamp": T0 // 1000, "fields": [{"key": "event", "value": "sent"}]}],
            "processID": "p1",
        }
    ],
    "processes": {"p1": {"serviceName": "vllm", "tags": []}},
}
ZIPKIN = {
    "traceId": TRACE_ID,
    "id": SPAN_ID,
    "name": "llm_request",
    "kind": "SERVER",
    "timestamp": T0 // 1000,
    "duration": 501_000,
    "localEndpoint": {"serviceName": "vllm"},
    "tags": {key: str(value) for key, value in ATTRIBUTES.items()},
    "annotations": [{"timestamp": T0 // 1000, "value": '{"sent": {"bytes": 3}}'}],
}
CONSOLE = {
    "name": "llm_request",
    "context": {"trace_id": f"0x{TRACE_ID}", "span_id": f"0x{SPAN_ID}", "trace_state": "[]"},
    "kind": "SpanKind.SERVER",
    "parent_id": None,
    "start_time": "2027-01-15T08:00:00.000000Z",
    "end_time": "2027-01-15T08:00:00.501000Z",
    "attributes": ATTRIBUTES,
    "resource": {"attributes": {"service.name": "vllm"}},
}
SPANS = {
    "otlp lines": lines(OTLP, OTLP),
    "otlp indented": json.dumps(OTLP, indent=2).encode(),
    "otlp gzip": gzip.compress(lines(OTLP), mtime=0),
    "otlp zstd stream": zstandard.compress(lines(OTLP)) * 2,
    "otlp json, zstd per message": framed(zstandard.compress(lines(OTLP))),
    "protobuf": protobuf(OTLP),
    "protobuf framed": framed(protobuf(OTLP), protobuf(OTLP)),
    "protobuf, zstd per message": framed(zstandard.compress(protobuf(OTLP))),
    "protobuf, zstd stream": zstandard.compress(framed(protobuf(OTLP))),
    "tempo": _tempo(),
    "tempo v2": lines({"trace": OTLP}),
    "jaeger": lines({"data": [JAEGER]}),
    "jaeger object": lines({"data": JAEGER}),
    "jaeger bare": lines(JAEGER),
    "zipkin": lines([ZIPKIN]),
    "zipkin traces": lines([[ZIPKIN]]),
    "console": ("INFO server started\n" + (json.dumps(CONSOLE, indent=4) + "\nINFO 200 OK\n") * 2).encode(),
    "console array": json.dumps([CONSOLE], indent=2).encode(),
}

BENCH = {
    "date": "20270115-080002",
    "duration": 2.0,
    "model_id": "m",
    "input_lens": [100],
    "output_lens": [4],
    "ttfts": [0.05],
    "itls": [[0.1, 0.15, 0.2]],
    "start_times": [1297.5],
    "generated_texts": [SECRET],
    "errors": [""],
}
AIPERF = {
    "metadata": {"x_request_id": "r", "request_start_ns": T0, "benchmark_phase": "profiling"},
    "metrics": {
        "time_to_first_token": {"value": 50.0, "unit": "ms"},
        "request_latency": {"value": 500.0, "unit": "ms"},
        "inter_chunk_latency": {"value": [100.0, 150.0, 200.0], "unit": "ms"},
        "input_sequence_length": {"value": 100, "unit": "tokens"},
        "output_sequence_length": {"value": 4, "unit": "tokens"},
        "output_token_count": {"value": 1, "unit": "tokens"},
    },
    "error": None,
}
GUIDELLM_REQUEST = {
    "request_id": "uuid",
    "response_id": "cmpl-r",
    "request_start_time": T0 / 1e9,
    "request_latency": 0.5,
    "time_to_first_token_ms": 50.0,
    "prompt_tokens": 100,
    "output_tokens": 4,
    "output": SECRET,
}
LLMPERF = {
    "error_code": None,
    "ttft_s": 0.05,
    "end_to_end_latency_s": 0.5,
    "number_input_tokens": 100,
    "number_output_tokens": 4,
    "GEN_TEXT": SECRET,
}
DYNAMO = {
    "schema": "dynamo.request.trace.v1",
    "event_type": "request_end",
    "request": {
        "request_id": "r",
        "input_tokens": 100,
        "output_tokens": 4,
        "request_received_ms": T0 // 10**6,
        "prefill_time_ms": 45.0,
        "ttft_ms": 50.0,
        "total_time_ms": 500.0,
        "worker": {"prefill_worker_id": 1, "decode_worker_id": 2**64 - 1},
    },
}
SGLANG_LOG = {
    "request_parameters": json.dumps({"text": SECRET}),
    "id": "r",
    "finish_reason": {"type": "length", "length": 4},
    "prompt_tokens": 100,
    "completion_tokens": 4,
    "num_retractions": 0,
    "e2e_latency": 0.5,
    "first_token_latency": 0.05,
    "queue_time": 0.008,
    "request_received_ts": T0 / 1e9,
    "forward_entry_time": T0 / 1e9 + 0.01,
    "prefill_finished_time": T0 / 1e9 + 0.05,
}
ROW = {"ttft_ms": 50, "latency_s": 0.5, "input_tokens": 100, "output_tokens": 4, "prompt": SECRET}


def guidellm(*stages, **benchmark):
    strategy = {"strategy": {"type_": "constant", "rate": 2.0}}
    return {"benchmarks": [{"config": strategy, "requests": stage, **benchmark} for stage in stages]}


TAILLENS_BENCH = (
    {"taillens_bench": 1, "server": "host:8000", "conditions": {"scenario": "mixed"}},
    {
        "id": "cmpl-r",
        "outcome": "completed",
        "sent_ns": T0,
        "late_ms": 0.5,
        "e2e_ms": 500,
        "ttft_ms": 50,
        "gaps_ms": [100, 150, 200],
        "planned_prompt_tokens": 100,
        "planned_output_tokens": 4,
    },
    {"doubts": []},
)
LLAMACPP_REPLY = {
    "id": "chatcmpl-r",
    "choices": [{"text": "an answer", "finish_reason": "length"}],
    "timings": {"cache_n": 60, "prompt_n": 40, "prompt_ms": 50.0, "predicted_n": 4, "predicted_ms": 450.0},
}
BENCHMARKS = {
    "taillens bench": lines(*TAILLENS_BENCH),
    "llama.cpp reply": lines(LLAMACPP_REPLY),
    "llama.cpp stream": b"data: " + lines(LLAMACPP_REPLY),
    "vllm bench": lines(BENCH),
    "aiperf": lines(AIPERF),
    "guidellm": json.dumps(guidellm({"successful": [GUIDELLM_REQUEST]}), indent=1).encode(),
    "llmperf": lines([LLMPERF]),
    "dynamo": lines({"timestamp": 1, "event": DYNAMO}, {**DYNAMO, "event_type": "tool_start"}),
    "sglang log": lines(SGLANG_LOG),
    "csv": f"{','.join(ROW)},start\n{','.join(map(str, ROW.values()))},2027-01-15 08:00:00\n".encode(),
    "json table": lines(ROW),
    "parquet": _parquet({key: [value] for key, value in ROW.items()}),
}

SCRAPE = """\
# HELP vllm:kv_cache_usage_perc KV usage.
# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.25 1800000000000
vllm:cache_config_info{block_size="16",num_gpu_blocks="100",kv_cache_size_tokens="None"} 1.0 1800000000000
vllm:time_to_first_token_seconds_bucket{le="0.1"} 3.0 1800000000000
vllm:time_to_first_token_seconds_bucket{le="+Inf"} 4.0 1800000000000
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.75 1800000001000
"""
NVIDIA_SMI = """\
timestamp, index, name, memory.used [MiB], memory.total [MiB], utilization.gpu [%]
2027/01/15 08:00:00.250, 0, NVIDIA H200, 1024 MiB, 4096 MiB, 50 %
2027/01/15 08:00:00.250, 1, NVIDIA H200, 2048 MiB, 4096 MiB, [N/A]
"""
VLLM_LOG = (
    "2027-01-15 08:00:00,500 INFO Engine 000: Avg prompt throughput: 3.0 tokens/s, Running: 2 reqs, "
    "Waiting: 5 reqs, GPU KV cache usage: 12.5%, Prefix cache hit rate: 0.0%\n"
)
ITERATION = {
    "timestamp": "01-02-2027 08:00:00.000001",
    "numActiveRequests": 3,
    "numQueuedRequests": 1,
    "kvCacheStats": {"usedNumBlocks": 25, "maxNumBlocks": 100, "tokensPerBlock": 32},
}
TIMING = {
    "arrival_time": 100.0,
    "first_scheduled_time": 100.01,
    "first_token_time": 100.05,
    "last_token_time": 100.5,
}


def metrics_export(*metrics):
    resource = {"attributes": pairs({"service.name": "node"})}
    return {"resourceMetrics": [{"resource": resource, "scopeMetrics": [{"metrics": list(metrics)}]}]}


def points(**fields):
    return {"aggregationTemporality": 2, "dataPoints": [{"timeUnixNano": str(T0), **fields}]}


METRICS = metrics_export(
    {"name": "hw.gpu.memory.usage", "sum": points(asInt="1024", attributes=pairs({"hw.id": "0"}))},
    {"name": "vllm:num_preemptions", "sum": points(asDouble=0.0)},
    {
        "name": "gen_ai.server.request.duration",
        "histogram": points(explicitBounds=[1.0], bucketCounts=[2, 3]),
    },
    {"name": "http.server.active_requests", "sum": points(asInt="9")},
)
OTHERS = {
    "scrape": SCRAPE.encode(),
    "nvidia-smi": NVIDIA_SMI.encode(),
    "vllm log": VLLM_LOG.encode(),
    "trtllm iterations": lines([ITERATION]),
    "trtllm requests": lines([{"request_id": 1, "perf_metrics": {"timing_metrics": TIMING}}]),
    "otlp metrics": lines(METRICS),
    "aiperf telemetry": lines({"timestamp_ns": T0, "telemetry_data": {"gpu_memory_used": 2.5}}),
    "sglang spans": gzip.decompress((DATA / "sglang.jsonl.gz").read_bytes()),
}
EVERY = SPANS | BENCHMARKS | OTHERS
