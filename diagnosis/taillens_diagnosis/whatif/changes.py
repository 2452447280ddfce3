"""What can be changed, and how users write it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from taillens_data.errors import InputError
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.simulator.router import ROUTINGS

POLICIES = ("static", "bucketed", "continuous", "chunked")
STATIC_POLICIES = POLICIES[:2]

_SWITCH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


@dataclass(frozen=True)
class Key:
    about: str
    wanted: str
    parse: Callable[[str], Any]
    engine_setting: bool = False  # so it can also be stated of the run as it was
    keeps_case: bool = False


def _number(low: float, high: float, *, whole: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = float(text[:-1]) / 100 if text.endswith("%") and not whole else float(text)
        if not (math.isfinite(value) and low <= value <= high) or (whole and not value.is_integer()):
            raise ValueError(text)
        return int(value) if whole else value

    return parse


def _limit(text: str) -> float:
    return 0 if text in ("none", "off") else _number(0, 2**40, whole=True)(text)


def _policy(text: str) -> str:
    return POLICIES[POLICIES.index(text)]


def _routing(text: str) -> str:
    return ROUTINGS[ROUTINGS.index(text.replace("-", "_"))]


def _names(text: str) -> tuple[str, ...]:
    if not all(names := tuple(name.strip() for name in text.split(","))):
        raise ValueError(text)
    return names


def _edges(text: str) -> tuple[int, ...]:
    return tuple(sorted({int(_tokens(edge)) for edge in text.split(",")}))


_tokens = _number(1, 2**40, whole=True)
_LIMIT, _TOKENS, _EITHER = "a whole number, or 0 for no limit", "a whole number of tokens", "true or false"

KEYS: Mapping[str, Key] = {
    "max_num_batched_tokens": Key("token budget of a step", _LIMIT, _limit, True),
    "long_prefill_token_threshold": Key("one request's tokens in a step", _LIMIT, _limit, True),
    "max_num_seqs": Key("requests running at once", _LIMIT, _limit, True),
    "kv_cache_tokens": Key("KV cache capacity", _LIMIT, _limit, True),
    "policy": Key("batching policy", f"one of {', '.join(POLICIES)}", _policy, True),
    "max_wait_ms": Key("longest wait for a static batch to fill", "0 or more ms", _number(0, 3.6e6), True),
    "bucket_edges": Key("longest prompt of each bucket", "token counts such as 512,4096", _edges, True),
    "separate_queues": Key("class offline waits for the rest", _EITHER, _SWITCH.__getitem__, True),
    "mixed_chunks": Key("decodes run beside prefills", _EITHER, _SWITCH.__getitem__),
    "queue_prompts_over": Key("longer prompts wait for the rest", _TOKENS, _tokens),
    "isolate_prompts_over": Key("longer prompts go to one more replica", _TOKENS, _tokens),
    "max_output_tokens": Key("answers are cut to this", _TOKENS, _tokens),
    "max_prompt_tokens": Key("prompts are cut to this", _TOKENS, _tokens),
    "prompt_scale": Key("every prompt's length times this", "a number from 0.01 to 10", _number(0.01, 10)),
    "prefix_hit_rate": Key("cached share of every prompt", "a share from 0 to 1", _number(0, 1)),
    "concurrency": Key(
        "clients of a closed loop", "a whole number to 10,000", _number(1, 10_000, whole=True)
    ),
    "rate_scale": Key(
        "arrival rate, or clients, times this", "a number from 0.01 to 100", _number(0.01, 100)
    ),
    "replicas": Key(
        "number of replicas that decode", "a whole number to 1,000", _number(1, 1000, whole=True)
    ),
    "prefill_replicas": Key("replicas that only prefill", "0 to 1,000", _number(0, 1000, whole=True)),
    "kv_transfer_us_per_token": Key("time to move a token's KV", "0 or more µs", _number(0, 1e6)),
    "routing": Key("which replica gets a request", f"one of {', '.join(ROUTINGS)}", _routing),
    "drain": Key("replicas that get no requests", "their names, with commas", _names, keeps_case=True),
    "stalls": Key("the run's stalls happen again", _EITHER, _SWITCH.__getitem__),
    "slow_steps": Key("the run's slow steps happen again", _EITHER, _SWITCH.__getitem__),
}


def parse_changes(given: Mapping[str, object], *, current: bool = False) -> dict[str, Any]:
    """From text or from Python values. With `current`, only settings of the engine are allowed."""
    valid = [name for name, key in KEYS.items() if key.engine_setting or not current]
    changes = {}
    for written, value in given.items():
        name = written.strip().lstrip("-").replace("-", "_").lower()
        if name not in valid:
            what = "an engine setting" if current else "a setting"
            raise InputError(f"{written!r} is not {what}; choose from {', '.join(valid)}.")
        text = as_text(value).strip()
        try:
            changes[name] = KEYS[name].parse(text if KEYS[name].keeps_case else text.lower())
        except (ValueError, KeyError):
            raise InputError(f"{name} cannot be {as_text(value)!r}; give {KEYS[name].wanted}.") from None
    return changes


def as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def texts(changes: Changes) -> dict[str, str]:
    return {name: as_text(value) for name, value in changes.items()}
