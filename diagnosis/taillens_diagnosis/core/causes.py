"""The causes among which the ledger divides a request's time."""

from enum import StrEnum


class Cause(StrEnum):
    LONG_INPUT = "long_input"
    LONG_OUTPUT = "long_output"
    BATCHING = "batching"
    MIXED_BATCH = "mixed_batch"
    BATCH_WINDOW = "batch_window"
    SLOT_LIMIT = "slot_limit"
    PASSED_OVER = "passed_over"
    IMBALANCE = "imbalance"
    OVERLOAD = "overload"
    KV_TRANSFER = "kv_transfer"
    KV_PRESSURE = "kv_pressure"
    PREFIX_CACHE_MISS = "prefix_cache_miss"
    SLOW_STEPS = "slow_steps"
    STALL = "stall"
    FRONTEND = "frontend"
    UNEXPLAINED = "unexplained"
