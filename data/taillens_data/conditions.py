"""A run's conditions are one set, although its replicas may be set up differently, or be restarted."""

from collections.abc import Mapping

VARIES = "varies"
# A model of the engine takes these as given, so one replica's value must not stand for another's.
ENGINE_SETTINGS = (
    "policy",
    "max_num_batched_tokens",
    "long_prefill_token_threshold",
    "max_num_seqs",
    "kv_cache_tokens",
    "max_wait_ms",
    "bucket_edges",
    "separate_queues",
)


def merged_conditions(*each: Mapping[str, str]) -> dict[str, str]:
    """The last value of each, but `VARIES` for an engine's setting that has had several."""
    merged: dict[str, str] = {}
    for key, value in (pair for conditions in each for pair in conditions.items()):
        merged[key] = VARIES if key in ENGINE_SETTINGS and merged.get(key, value) != value else value
    return merged
