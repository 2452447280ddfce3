"""The rows that collectors make, the store keeps and diagnosis reads.

Times are integer nanoseconds, UTC. Unknown is null, never 0.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.conditions import merged_conditions

ROW_GROUP_ROWS = 122_880  # DuckDB compresses and writes so many together

REVISION_MARK = "+"  # in a span id: a later, fuller row for the same request
FRAGMENT_MARK = "/"  # in a step id: one member's part of a step
GATEWAY_MARK = "^"  # in a span id: what the spans above that request say of it

# Names in a request's `attributes`, its own or inherited, in order of preference.
TENANT_KEYS = ("tenant.id", "tenant", "tenant_id", "tenant.name", "team.id", "team_id", "customer.id")
SESSION_KEYS = ("session.id", "gen_ai.conversation.id", "session_id", "conversation.id", "conversation_id")
HARDWARE_KEYS = ("hw.model", "gpu.name")
PRIORITY_KEYS = ("gen_ai.request.priority", "request.priority", "priority")
MAX_TOKENS_KEYS = ("gen_ai.request.max_tokens", "max_tokens", "max_completion_tokens", "max_new_tokens")
PREFILL_REPLICA_KEY = "prefill_replica"  # of a disaggregated request, whose `replica` decoded it
# In the attributes of a load tester's row.
STAGE_KEY = "stage"  # names its level, in a test of several
CONCURRENCY_KEY = "concurrency"  # the most requests that the tester kept in flight at that level
REQUEST_RATE_KEY = "request_rate"  # the requests per second that it was told to send, if it had a limit
DURATION_KEY = "duration_s"  # of its level, in a test of several whose rows have no start times
# In the attributes of a gateway's row: the id, start and end of the outermost server span.
GATEWAY_SPAN_KEYS = ("taillens.gateway.span_id", "taillens.gateway.start_ns", "taillens.gateway.end_ns")


class Boundary(StrEnum):
    SERVER = "server"
    CLIENT = "client"


class Outcome(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REFUSED = "refused"


class Part(StrEnum):
    """How much of a request a row describes. Parts are stored as they come and joined when read."""

    WHOLE = "whole"
    PREFILL = "prefill"
    DECODE = "decode"
    SCHEDULER = "scheduler"  # what a plug-in adds to the engine's own span
    GATEWAY = "gateway"  # what the spans above it add, or a failure that only a gateway saw


class Signal(StrEnum):
    """The names in `samples`. Shares run from 0 to 1; a `_total` is cumulative and may reset."""

    GPU_MEMORY_USED = "gpu_memory_used_bytes"
    GPU_MEMORY_CAPACITY = "gpu_memory_capacity_bytes"
    GPU_MEMORY_OTHERS = "gpu_memory_others_bytes"
    GPU_ALLOCATOR_PEAK = "gpu_allocator_peak_bytes"
    GPU_UTILIZATION = "gpu_utilization"
    GPU_THROTTLE_REASONS = "gpu_throttle_reasons"  # NVML's bit mask
    PROCESS_MEMORY = "process_memory_bytes"  # resident, of an engine without a GPU
    KV_USAGE = "kv_usage"
    KV_CAPACITY = "kv_capacity_tokens"
    RUNNING = "running"
    WAITING = "waiting"
    DEFERRED = "deferred"  # of the waiting: those held back by a KV transfer, an adapter's slot or a grammar
    TRANSFERRING = "transferring"  # of the waiting: those whose KV is on its way
    PREALLOCATING = "preallocating"  # of the waiting: those for which a decode replica has no memory yet
    ADAPTERS = "adapters"  # the LoRA adapters that have a running or waiting request
    ADAPTER_SLOTS = "adapter_slots"
    PREFIX_HIT_RATE = "prefix_hit_rate"
    PREFIX_QUERIES = "prefix_queries_total"
    PREFIX_HITS = "prefix_hits_total"
    SPEC_DRAFTS = "spec_drafts_total"  # speculative decoding: one for each request in each step
    SPEC_DRAFT_TOKENS = "spec_draft_tokens_total"
    SPEC_ACCEPTED_TOKENS = "spec_accepted_tokens_total"  # without the token that every step gives anyway
    STEPS = "steps_total"
    PREEMPTIONS = "preemptions_total"
    PROMPT_TOKENS = "prompt_tokens_total"
    CACHED_TOKENS = "cached_tokens_total"  # of the prompt tokens, and counted when they are
    COMPUTED_TOKENS = "computed_tokens_total"  # prompt tokens, counted as they are computed
    LOADED_TOKENS = "loaded_tokens_total"  # prompt tokens whose KV came from another replica or host memory
    OUTPUT_TOKENS = "output_tokens_total"
    COMPLETED = "completed_total"
    FAILED = "failed_total"  # errors and refusals; the probe's count has aborts too
    CANCELLED = "cancelled_total"  # the client hung up; SGLang may count the request as completed too
    PROBE_DROPPED = "probe_dropped_total"
    # Events that a log reports: each is a sample of 1, at its time.
    COMPILATION = "compilation"
    OUT_OF_MEMORY = "out_of_memory"
    # Cumulative histogram buckets: `bound` is the upper edge in seconds, infinite for the last.
    E2E_BUCKET = "e2e_bucket"
    TTFT_BUCKET = "ttft_bucket"
    ITL_BUCKET = "itl_bucket"
    QUEUE_BUCKET = "queue_bucket"
    PREFILL_BUCKET = "prefill_bucket"
    DECODE_BUCKET = "decode_bucket"
    TPOT_BUCKET = "tpot_bucket"
    PROMPT_BUCKET = "prompt_bucket"  # this and the next two have their edges in tokens
    COMPUTED_BUCKET = "computed_bucket"
    OUTPUT_BUCKET = "output_bucket"
    # Each latency histogram's cumulative seconds and observations, which give an exact mean.
    E2E_SUM = "e2e_sum"
    E2E_COUNT = "e2e_count"
    TTFT_SUM = "ttft_sum"
    TTFT_COUNT = "ttft_count"
    ITL_SUM = "itl_sum"
    ITL_COUNT = "itl_count"
    QUEUE_SUM = "queue_sum"
    QUEUE_COUNT = "queue_count"
    PREFILL_SUM = "prefill_sum"
    PREFILL_COUNT = "prefill_count"
    DECODE_SUM = "decode_sum"
    DECODE_COUNT = "decode_count"
    TPOT_SUM = "tpot_sum"
    TPOT_COUNT = "tpot_count"
    TRANSFER_SUM = "transfer_sum"  # of KV; each tensor-parallel rank counts its own
    TRANSFER_COUNT = "transfer_count"


REQUESTS = pa.schema(
    [
        # The key. A source without ids derives them from its content, so a second import adds nothing.
        ("trace_id", pa.string()),
        ("span_id", pa.string()),
        ("request_id", pa.string()),  # never null, but may repeat
        ("replica", pa.string()),  # never null
        ("model", pa.string()),
        ("engine", pa.string()),  # vllm, sglang, trtllm, tgi, taillens (our own), or null
        ("boundary", pa.string()),
        ("part", pa.string()),
        ("outcome", pa.string()),
        ("failures_visible", pa.bool_()),  # whether this source leaves a row for a failed request
        ("finish_reason", pa.string()),
        ("arrival_ns", pa.int64()),
        ("e2e_ns", pa.int64()),
        ("ttft_ns", pa.int64()),
        ("queue_ns", pa.int64()),
        ("prefill_ns", pa.int64()),  # admission to first token, without queueing
        ("decode_ns", pa.int64()),
        ("transfer_ns", pa.int64()),  # of a disaggregated request: its decoder's wait for the KV
        ("prompt_tokens", pa.int32()),  # cached ones included
        ("cached_tokens", pa.int32()),
        ("output_tokens", pa.int32()),
        ("preemptions", pa.int32()),
        ("chunk_gaps_ns", pa.list_(pa.int64())),  # between streamed chunks; TTFT is not one of them
        ("discarded", pa.list_(pa.string())),  # columns made null because the value was impossible
        ("attributes", pa.map_(pa.string(), pa.string())),
    ]
)

STEPS = pa.schema(
    [
        ("replica", pa.string()),
        ("step_id", pa.string()),  # with the replica, the key
        ("start_ns", pa.int64()),  # scheduled; with two steps in flight, before the previous one ends
        ("end_ns", pa.int64()),  # its result was seen
        ("gpu_ns", pa.int64()),
        ("static", pa.bool_()),  # part of a static batch, which nobody joins until all of it is done
        ("request_ids", pa.list_(pa.string())),
        ("prefill_tokens", pa.list_(pa.int32())),  # per member: prompt tokens computed or recomputed
        ("output_tokens", pa.list_(pa.int32())),  # per member: tokens produced
        ("preempted", pa.list_(pa.string())),
        ("waiting", pa.int32()),
        ("kv_usage", pa.float64()),
    ]
)

SAMPLES = pa.schema(
    [
        ("replica", pa.string()),  # null when the source does not say whose it is
        ("name", pa.string()),
        ("series", pa.string()),  # never null: tells apart devices, engines or targets under one name
        ("time_ns", pa.int64()),  # null for a saved scrape that carries no time
        ("bound", pa.float64()),
        ("value", pa.float64()),
    ]
)

# The outermost server span of a request, which is its client's side. Made when rows are read.
GATEWAY_CALLS = pa.schema(
    [
        ("trace_id", pa.string()),
        ("span_id", pa.string()),  # the request's, as is the next; null for a failure with no engine span
        ("request_id", pa.string()),
        ("start_ns", pa.int64()),  # on the gateway's clock
        ("end_ns", pa.int64()),
        ("outcome", pa.string()),
        ("status", pa.string()),  # HTTP's
        ("attributes", pa.map_(pa.string(), pa.string())),
    ]
)

PENDING_SPANS = pa.schema(
    [
        ("trace_id", pa.string()),
        ("span_id", pa.string()),
        ("end_ns", pa.int64()),  # null if it waits only so that a request can inherit from its gateway
        ("span", pa.binary()),  # in the collectors' own encoding, free of prompt and answer text
    ]
)


def first_rows(keys: pa.Table) -> NDArray[np.int64]:
    """The position of each distinct row's first, in order."""
    numbered = keys.append_column("place", pa.array(np.arange(len(keys))))
    firsts = numbered.group_by(keys.column_names, use_threads=False).aggregate([("place", "min")])
    return np.sort(firsts["place_min"].to_numpy())


def is_gateway(requests: pa.Table) -> pa.ChunkedArray:
    """A gateway's rows are stored with the requests, but are not counted as requests."""
    return pc.equal(requests["part"], Part.GATEWAY).fill_null(False)


def count_requests(requests: pa.Table) -> int:
    return int(requests.num_rows - pc.sum(is_gateway(requests), min_count=0).as_py())


@dataclass(frozen=True)
class Rows:
    """Everything read from one source: files, one export, or a window of the store."""

    requests: pa.Table = field(default_factory=cache(REQUESTS.empty_table))
    steps: pa.Table = field(default_factory=cache(STEPS.empty_table))
    samples: pa.Table = field(default_factory=cache(SAMPLES.empty_table))
    skipped: int = 0  # records that should have been requests but could not be used
    warnings: tuple[str, ...] = ()
    # What the source says of the run: hardware, engine_version, max_num_seqs, duration_s and the like.
    conditions: Mapping[str, str] = field(default_factory=dict)
    gateway_calls: pa.Table = field(default_factory=cache(GATEWAY_CALLS.empty_table))  # filled by the joins
    prefill_halves: pa.Table = field(default_factory=cache(REQUESTS.empty_table))  # likewise

    @classmethod
    def concat(cls, parts: Iterable["Rows"]) -> "Rows":
        every = [cls(), *parts]
        return cls(
            requests=pa.concat_tables(part.requests for part in every),
            steps=pa.concat_tables(part.steps for part in every),
            samples=pa.concat_tables(part.samples for part in every),
            skipped=sum(part.skipped for part in every),
            warnings=tuple(dict.fromkeys(text for part in every for text in part.warnings)),
            conditions=merged_conditions(*(part.conditions for part in every)),
            gateway_calls=pa.concat_tables(part.gateway_calls for part in every),
            prefill_halves=pa.concat_tables(part.prefill_halves for part in every),
        )
