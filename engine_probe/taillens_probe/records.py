"""The probe's records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Outcome: TypeAlias = Literal["completed", "failed", "cancelled", "refused"]
Scalar: TypeAlias = str | int | float | bool


@dataclass(slots=True, eq=False)
class Request:
    id: str
    arrival_ns: int
    prompt_tokens: int | None = None
    traceparent: str | None = None
    attributes: Mapping[str, Scalar] = field(default_factory=dict)
    running: bool = False
    admitted_ns: int | None = None
    first_token_ns: int | None = None
    end_ns: int | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    preemptions: int = 0
    outcome: Outcome = "completed"
    finish_reason: str | None = None


@dataclass(slots=True, eq=False)
class Step:
    start_ns: int
    keys: list[str]  # the engine's ids for the members
    prefill_tokens: list[int]
    static: bool = False
    waiting: int | None = None
    kv_usage: float | None = None
    end_ns: int = 0
    members: Sequence[Request] = ()
    preempted: Sequence[Request] = ()
    output_tokens: Sequence[int] = ()
    cuda_events: tuple[Any, Any] | None = None
    gpu_ended: bool = False  # its second event has been recorded
    gpu_ns: int | None = None


@dataclass(frozen=True, slots=True)
class Reading:
    name: str
    series: str  # a GPU's NVML index; empty for the engine's own figures
    value: float


@dataclass(frozen=True, slots=True)
class Sample:
    time_ns: int
    readings: list[Reading]
