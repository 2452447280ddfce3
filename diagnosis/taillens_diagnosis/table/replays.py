"""The requests as the simulator takes them, kept beside the ledger so that a prediction needs no new fit."""

from dataclasses import replace
from typing import get_type_hints

import numpy as np
import pyarrow as pa

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.fit.timeline import RequestTimeline
from taillens_diagnosis.ledger.attribution import Attribution
from taillens_diagnosis.whatif.replay_case import ReplayCase

_TYPES: dict[object, pa.DataType] = {Floats: pa.float64(), Ints: pa.int64(), Mask: pa.bool_()}
_TIMELINE = {name: _TYPES[kind] for name, kind in get_type_hints(RequestTimeline).items() if kind in _TYPES}
_OTHERS = {
    "fit": pa.int64(),
    "pinned": pa.bool_(),
    "session_key": pa.int64(),
    "prefill_work_ms": pa.float64(),
}

SCHEMA = pa.schema(pa.field(name, kind, nullable=False) for name, kind in (_OTHERS | _TIMELINE).items())


def table_of(case: ReplayCase | None, attribution: Attribution | None) -> pa.Table:
    if case is None or attribution is None:
        return SCHEMA.empty_table()
    requests = case.requests
    work_ms = attribution.replays.prefill_work * attribution.model.fitted.timeline.clock.unit_ms
    columns = [np.zeros_like(requests.row), case.pinned, case.session_keys[requests.session], work_ms]
    return pa.table([*columns, *(getattr(requests, name) for name in _TIMELINE)], schema=SCHEMA)


def without_requests(case: ReplayCase) -> ReplayCase:
    none = np.empty(0, dtype=np.int64)
    return replace(case, requests=case.requests.take(none), pinned=case.pinned[none], session_keys=none)


def with_requests(case: ReplayCase, table: pa.Table) -> ReplayCase:
    """`table` has one fit's rows, in their order."""
    columns = {name: table[name].to_numpy().copy() for name in ("pinned", "session_key", *_TIMELINE)}
    pinned, key = columns.pop("pinned"), columns.pop("session_key")
    keys = np.zeros(columns["session"].max() + 1, dtype=np.int64)
    keys[columns["session"]] = key
    requests = case.requests.with_columns(**columns, slo_class=np.full(len(table), None))
    return replace(case, requests=requests, pinned=pinned, session_keys=keys)
