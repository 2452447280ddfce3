"""Small hand-made rows."""

import pyarrow as pa

from taillens_data.tables import REQUESTS, SAMPLES, STEPS, Rows

SECOND = 10**9
EPOCH = 1_800_000_000 * SECOND


def request(name, at=0.0, e2e=1.0, **columns):
    return {
        "trace_id": f"trace-{name}",
        "span_id": f"span-{name}",
        "request_id": str(name),
        "replica": "a",
        "boundary": "server",
        "part": "whole",
        "outcome": "completed",
        "arrival_ns": None if at is None else EPOCH + int(at * SECOND),
        "e2e_ns": int(e2e * SECOND),
    } | columns


def step(name, at=0.0, **columns):
    start = EPOCH + int(at * SECOND)
    return {"replica": "a", "step_id": str(name), "start_ns": start, "end_ns": start + 1000} | columns


def sample(value, at=0.0, **columns):
    time_ns = None if at is None else EPOCH + int(at * SECOND)
    return {"name": "kv_usage", "series": "", "time_ns": time_ns, "value": value} | columns


def rows(requests=(), steps=(), samples=(), **rest):
    return Rows(
        pa.Table.from_pylist(list(requests), REQUESTS),
        pa.Table.from_pylist(list(steps), STEPS),
        pa.Table.from_pylist(list(samples), SAMPLES),
        **rest,
    )


def ids(found):
    return sorted(found.requests["request_id"].to_pylist())


FULL = rows(
    [
        request(
            "'); DROP TABLE runs; --",
            model="modèle",
            engine="vllm",
            failures_visible=False,
            finish_reason="stop",
            ttft_ns=5,
            queue_ns=1,
            prefill_ns=3,
            decode_ns=7,
            transfer_ns=2,
            prompt_tokens=11,
            cached_tokens=0,
            output_tokens=3,
            preemptions=1,
            chunk_gaps_ns=[4, 3],
            discarded=["queue_ns"],
            attributes={"tenant": "a'b"},
        )
    ],
    [
        step(
            1,
            gpu_ns=9,
            static=True,
            request_ids=["x", "y"],
            prefill_tokens=[5, 0],
            output_tokens=[0, 1],
            preempted=[],
            waiting=2,
            kv_usage=0.5,
        )
    ],
    [sample(3.0, name="e2e_bucket", bound=float("inf"), replica="a")],
    skipped=2,
    warnings=("first", "second"),
    conditions={"hardware": "H200"},
)
