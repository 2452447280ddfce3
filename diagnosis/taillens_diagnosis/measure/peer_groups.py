"""Sorts replicas into peers: those that serve the same model in the same role, on the same hardware."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taillens_data.tables import HARDWARE_KEYS, SESSION_KEYS
from taillens_diagnosis.core.arrays import Ints
from taillens_diagnosis.core.traffic import Traffic

_EXAMPLES = 3  # of each replica's requests, whose attributes stand for all


@dataclass(frozen=True)
class PeerGroup:
    name: str
    knows_hardware: bool
    has_sessions: bool
    rows: Mapping[str, Ints]  # each replica's, in the run's traffic


def peer_groups(traffic: Traffic, examples: Traffic | None = None) -> list[PeerGroup]:
    """`examples` have all their attributes, which slim traffic lacks."""
    rows = traffic.rows_by_replica
    if len(rows) < 2:
        return [PeerGroup("", False, False, rows)]
    places = np.arange(1, _EXAMPLES + 1) / (_EXAMPLES + 1)
    by_time = (own[np.argsort(traffic.arrival[own], kind="stable")] for own in rows.values())
    examples = examples or traffic.take(
        np.concatenate([own[(places * len(own)).astype(int)] for own in by_time])
    )
    hardware, sessions = (_by_replica(examples, keys) for keys in (HARDWARE_KEYS, SESSION_KEYS))
    models = _commonest(traffic, "model", rows)
    # A service is a role, such as a canary or a pool for long prompts, unless each replica has its own.
    services = {name: name.partition("/")[0] for name in rows}
    sizes = Counter(services.values())
    members: dict[tuple[str | None, ...], list[str]] = {}
    for name, service in services.items():
        key = (models[name], service if sizes[service] > 1 else None, hardware.get(name))
        members.setdefault(key, []).append(name)
    return [
        PeerGroup(
            ", ".join(filter(None, key)),
            key[-1] is not None,
            any(name in sessions for name in names),
            {name: rows[name] for name in names},
        )
        for key, names in members.items()
    ]


def _by_replica(examples: Traffic, keys: tuple[str, ...]) -> dict[str, str]:
    pairs = zip(
        examples.table["replica"].to_pylist(), examples.first_attribute(keys).to_pylist(), strict=True
    )
    return dict(sorted((name, value) for name, value in pairs if value))


def _commonest(traffic: Traffic, column: str, rows: Mapping[str, Ints]) -> dict[str, str | None]:
    codes, values = traffic.codes(column)
    names: list[str | None] = [None, *values]
    return {
        name: names[int(np.bincount(codes[own].astype(np.int64) + 1).argmax())] for name, own in rows.items()
    }
