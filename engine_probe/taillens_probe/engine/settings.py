"""The engine's settings, under the names that `taillens lab --set` and the run's conditions use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

POLICIES = ("static", "bucketed", "continuous", "chunked")
BLOCK_SIZE = 16


class SetupError(ValueError):
    """A setting, a model or a workload cannot be used. The message is for the user."""


@dataclass(frozen=True)
class Settings:
    policy: str = "chunked"
    max_num_seqs: int = 16
    max_num_batched_tokens: int = 256
    long_prefill_token_threshold: int = 0
    kv_cache_tokens: int = 32_768
    max_wait_ms: int = 20
    bucket_edges: tuple[int, ...] = (256,)
    separate_queues: bool = False
    prefix_caching: bool = True
    max_output_tokens: int = 0
    max_queued: int = 0

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise SetupError(f"There is no policy {self.policy!r}: use one of {', '.join(POLICIES)}.")
        least = {"max_num_seqs": 1, "max_num_batched_tokens": 1, "kv_cache_tokens": BLOCK_SIZE}
        for name, value in vars(self).items():
            if isinstance(value, int) and value < least.get(name, 0):
                raise SetupError(f"{name} is {value}, but must be at least {least.get(name, 0)}.")
        edges = list(self.bucket_edges)
        if not edges or edges != sorted(set(edges)) or edges[0] < 1:
            raise SetupError("bucket_edges must be rising prompt lengths, such as 128,512.")

    @property
    def static(self) -> bool:
        return self.policy in ("static", "bucketed")

    def changed(self, assignments: Iterable[str]) -> Self:
        """With each KEY=VALUE applied."""
        defaults = {field.name: field.default for field in fields(self)}
        changes = {}
        for assignment in assignments:
            key, _, text = (part.strip() for part in assignment.partition("="))
            if key not in defaults:
                raise SetupError(f"There is no setting {key!r}: use KEY=VALUE with {', '.join(defaults)}.")
            parse, wanted = _PARSERS[type(defaults[key])]
            try:
                changes[key] = parse(text)
            except (ValueError, KeyError):
                raise SetupError(f"{key} cannot be {text!r}: give {wanted}.") from None
        return replace(self, **changes)

    def conditions(self) -> dict[str, str]:
        """The settings that have an effect under this policy."""
        only_under = {
            "max_num_batched_tokens": self.policy == "chunked",
            "long_prefill_token_threshold": self.policy == "chunked",
            "max_wait_ms": self.static,
            "bucket_edges": self.policy == "bucketed",
        }
        values = vars(self) | {
            "bucket_edges": ",".join(map(str, self.bucket_edges)),
            "kv_cache_tokens": self.kv_cache_tokens // BLOCK_SIZE * BLOCK_SIZE,
        }
        return {name: str(value).lower() for name, value in values.items() if only_under.get(name, True)}


_TRUTH = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
_PARSERS: dict[type, tuple[Callable[[str], Any], str]] = {
    str: (str, "a name"),
    int: (int, "a whole number"),
    bool: (lambda text: _TRUTH[text.lower()], "true or false"),
    tuple: (lambda text: tuple(map(int, text.split(","))), "whole numbers with commas between them"),
}
