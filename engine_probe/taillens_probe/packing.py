"""Packs steps into JSON, with membership as changes. docs/probe.md has the format."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count

from taillens_probe.records import Request, Step

# Numbers and ids in one record. This keeps it to a few hundred kB, far below gRPC's 4 MiB.
MAX_ENTRIES = 10_000


@dataclass(frozen=True)
class Packed:
    start_ns: int
    end_ns: int
    count: int
    text: str


def pack(steps: Iterable[Step]) -> Iterator[Packed]:
    rest = iter(steps)
    for first in rest:
        yield _record(first.start_ns, chain([first], rest))


def _record(start_ns: int, steps: Iterator[Step]) -> Packed:
    """Takes steps until the record is full."""
    positions = defaultdict[Request, int](count().__next__)
    before: dict[Request, tuple[int, int]] = {}
    packed, end_ns, entries = [], start_ns, 0
    for step in steps:
        now = dict(zip(step.members, zip(step.prefill_tokens, step.output_tokens, strict=True), strict=True))
        changed = [[positions[one], *map(int, pair)] for one, pair in now.items() if before.get(one) != pair]
        fields = {
            "start": step.start_ns - start_ns,
            "end": step.end_ns - start_ns,
            "gpu": step.gpu_ns,
            "set": changed or None,
            "left": sorted(positions[request] for request in before.keys() - now.keys()) or None,
            "preempted": [positions[request] for request in step.preempted] or None,
            "static": step.static or None,
            "waiting": step.waiting,
            "kv": round(step.kv_usage, 4) if step.kv_usage is not None and 0 <= step.kv_usage <= 1 else None,
        }
        packed.append({key: value for key, value in fields.items() if value is not None})
        before, end_ns, entries = now, max(end_ns, step.end_ns), entries + 4 + len(changed)
        if entries >= MAX_ENTRIES:
            break
    text = json.dumps({"ids": [request.id for request in positions], "steps": packed}, separators=(",", ":"))
    return Packed(start_ns, end_ns, len(packed), text)
