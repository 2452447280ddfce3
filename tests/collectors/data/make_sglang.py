"""Writes sglang.jsonl.gz: SGLang's own tracing code, driven through three requests at fixed times.

    pip install --no-deps --target /tmp/sglang sglang==1.0.1
    python make_sglang.py /tmp/sglang > sglang.jsonl && gzip -n sglang.jsonl

No engine runs. The calls follow the order of its tokenizer manager and its overlapped scheduler.
"""

import base64
import json
import pickle
import sys
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

# The packages' own __init__ files, and these neighbours, import the GPU stack.
for package in ("", ".srt", ".srt.observability", ".srt.disaggregation"):
    module = sys.modules[f"sglang{package}"] = ModuleType(f"sglang{package}")
    module.__path__ = [str(Path(sys.argv[1], *module.__name__.split(".")))]
for name in ("environ", "runtime_context", "utils", "utils.poll_timer", "model_executor.forward_mode"):
    sys.modules[f"sglang.srt.{name}"] = MagicMock()
sys.modules["sglang.srt.observability.metrics_collector"] = MagicMock()
sys.modules["sglang.srt.observability.trace_async"] = MagicMock(is_async_tracing_available=lambda: False)

from sglang.srt.observability import req_time_stats as stats  # noqa: E402
from sglang.srt.observability import trace  # noqa: E402

EPOCH_NS = 1_800_000_000 * 10**9
exporter = InMemorySpanExporter()
provider = TracerProvider(
    resource=Resource({"service.name": "sglang"}), id_generator=trace.TraceCustomIdGenerator()
)
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.tracer, trace.opentelemetry_initialized = provider.get_tracer("sglang server"), True
trace.get_global_trace_level = lambda: 3
trace._get_host_id = lambda: "0" * 32
stats.convert_time_to_realtime_ns = lambda seconds: EPOCH_NS + round(seconds * 1e6) * 1000
now = SimpleNamespace(s=0.0)
trace.get_cur_time_ns = lambda: stats.convert_time_to_realtime_ns(now.s)
patch("time.perf_counter", lambda: now.s).start()


def become(label, tp_rank=None):
    trace.threads_info.pop(threading.get_native_id(), None)
    trace.trace_set_thread_info(label, tp_rank)


def at(ms, call, *arguments):
    now.s = ms / 1000
    call(*arguments)


def schedule(ms, mode, *members):
    kind = SimpleNamespace(is_decode=lambda: mode == "decode", is_prefill=lambda: mode == "prefill")
    batch = SimpleNamespace(forward_mode=kind, reqs=[SimpleNamespace(time_stats=one) for one in members])
    at(ms, stats.set_schedule_time_batch, batch)


def receive(rid, ms):
    front = stats.APIServerReqTimeStats()
    front.init_trace_ctx(rid, None)
    at(ms, front.set_created_time)
    at(ms + 2, front.set_tokenize_finish_time)
    at(ms + 2, front.set_api_server_dispatch_time)
    message = pickle.dumps(front)
    at(ms + 3, front.set_api_server_dispatch_finish_time)
    return front, message


def enqueue(message, ms):
    now.s = ms / 1000
    request = stats.SchedulerReqTimeStats.new_from_obj(pickle.loads(message))
    at(ms, request.set_scheduler_recv_time)
    at(ms + 1, request.set_wait_queue_entry_time)
    return request


def run_scheduler(messages):
    chat, document, aborted = (
        enqueue(message, ms) for message, ms in zip(messages, (1004, 1014, 1024), strict=True)
    )
    at(1010, chat.set_forward_entry_time)
    schedule(1010, "prefill", chat)
    at(1025, document.set_forward_entry_time)
    schedule(1025, "prefill", document)
    at(1030, chat.set_prefill_finished_time)
    schedule(1031, "prefill", document)
    at(1130, document.set_last_chunked_prefill_finish_time)
    schedule(1131, "decode", chat, document)
    at(1150, aborted.trace_ctx.abort)
    at(1230, document.set_prefill_finished_time)
    for request in (chat, document):
        at(1240, request.set_last_decode_finish_time)
    at(1241, document.set_wait_queue_entry_time)  # a retraction
    schedule(1242, "decode", chat)
    at(1250, chat.set_last_decode_finish_time)
    at(1250, chat.set_completion_time)
    at(1251, document.set_forward_entry_time)
    schedule(1251, "prefill", document)
    at(1450, document.set_prefill_finished_time)
    at(1450, document.set_completion_time)


def finish(front, rid, first_ms, last_ms, prompt, output):
    at(first_ms, front.set_first_token_time)
    attributes = {
        "gen_ai.request.id": rid,
        "gen_ai.response.model": "tiny",
        "gen_ai.usage.prompt_tokens": prompt,
        "gen_ai.usage.cached_tokens": 16,
        "gen_ai.usage.completion_tokens": output,
        "gen_ai.response.finish_reasons": '["length"]',
    }
    at(last_ms, front.set_finished_time, None, attributes)


def hex_ids(value):
    return {key: base64.b64decode(item).hex() if key.endswith("Id") else item for key, item in value.items()}


become("Tokenizer")
fronts, messages = zip(
    receive("chat", 1000), receive("document", 1010), receive("aborted", 1020), strict=True
)
for rank in (1, 0):
    become("Scheduler", rank)
    run_scheduler(messages)
finish(fronts[0], "chat", 1031, 1252, 100, 3)
finish(fronts[1], "document", 1231, 1452, 9000, 3)
at(1151, fronts[2].set_finished_time)

spans = exporter.get_finished_spans()
for start in range(0, len(spans), 8):
    export = MessageToDict(encode_spans(spans[start : start + 8]), use_integers_for_enums=True)
    print(json.dumps(json.loads(json.dumps(export), object_hook=hex_ids)))
