"""Packs steps into JSON, with membership as changes. docs/probe.md has the format."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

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
    packer = None
    for step in steps:
        packer = packer or _Packer(step.start_ns)
        packer.add(step)
        if packer.entries >= MAX_ENTRIES:
            yield packer.finish()
            packer = None
    if packer is not None:
        yield packer.finish()


class _Packer:
    def __init__(self, start_ns: int) -> None:
        self.entries = 0
        self._start_ns = self._end_ns = start_ns
        self._positions: dict[Request, int] = {}
        self._counts: dict[Request, tuple[int, int]] = {}
        self._steps: list[dict[str, Any]] = []

    def add(self, step: Step) -> None:
        before = self._counts
        counts = zip(step.prefill_tokens, step.output_tokens, strict=True)
        self._counts = now = dict(zip(step.members, counts, strict=True))
        changed = [
            [self._position(request), int(pair[0]), int(pair[1])]
            for request, pair in now.items()
            if before.get(request) != pair
        ]
        fields = {
            "start": step.start_ns - self._start_ns,
            "end": step.end_ns - self._start_ns,
            "gpu": step.gpu_ns,
            "set": changed or None,
            "left": sorted(self._positions[request] for request in before.keys() - now.keys()) or None,
            "preempted": [self._position(request) for request in step.preempted] or None,
            "static": step.static or None,
            "waiting": step.waiting,
            "kv": round(step.kv_usage, 4) if step.kv_usage is not None and 0 <= step.kv_usage <= 1 else None,
        }
        self._steps.append({key: value for key, value in fields.items() if value is not None})
        self._end_ns = max(self._end_ns, step.end_ns)
        self.entries += 4 + len(changed)

    def finish(self) -> Packed:
        record = {"ids": [request.id for request in self._positions], "steps": self._steps}
        text = json.dumps(record, separators=(",", ":"))
        return Packed(self._start_ns, self._end_ns, len(self._steps), text)

    def _position(self, request: Request) -> int:
        return self._positions.setdefault(request, len(self._positions))
