"""The causes among which the ledger divides a request's time."""

from enum import StrEnum


class Cause(StrEnum):
    LONG_INPUT = "long_input"
    LONG_OUTPUT = "long_output"
    BATCHING = "batching"
    MIXED_BATCH = "mixed_batch"
    BATCH_WINDOW = "batch_window"
    SLOT_LIMIT = "slot_limit"
    OVERLOAD = "overload"
    KV_PRESSURE = "kv_pressure"
    PREFIX_CACHE_MISS = "prefix_cache_miss"
    SLOW_STEPS = "slow_steps"
    STALL = "stall"
    FRONTEND = "frontend"
    UNEXPLAINED = "unexplained"


OWN_WORK = (Cause.LONG_INPUT, Cause.LONG_OUTPUT)
FAULTS = tuple(cause for cause in Cause if cause not in (*OWN_WORK, Cause.BATCHING, Cause.UNEXPLAINED))

# The one plain name that each cause has wherever people read it.
NAMES = {
    Cause.LONG_INPUT: "own prompt",
    Cause.LONG_OUTPUT: "own output",
    Cause.BATCHING: "sharing steps",
    Cause.MIXED_BATCH: "others' long requests",
    Cause.BATCH_WINDOW: "waiting for a batch to fill",
    Cause.SLOT_LIMIT: "concurrency cap",
    Cause.OVERLOAD: "overload",
    Cause.KV_PRESSURE: "KV cache full",
    Cause.PREFIX_CACHE_MISS: "prefix cache misses",
    Cause.SLOW_STEPS: "slow steps",
    Cause.STALL: "engine stall",
    Cause.FRONTEND: "front end",
    Cause.UNEXPLAINED: "unexplained",
}
