"""One request, step or sample as a reader sees it, and the tables that they become."""

from collections.abc import Iterable, Mapping

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from taillens_data.tables import REQUESTS, Boundary, Outcome, Part, Signal

DURATIONS = ("e2e_ns", "ttft_ns", "queue_ns", "prefill_ns", "decode_ns", "transfer_ns")
LONGEST_NS = 7 * 86_400 * 1e9
CLIENT_REPLICA = "client"


class Request(msgspec.Struct, kw_only=True, gc=False):
    """The columns of `REQUESTS`, in order. Durations are still as the source gave them."""

    trace_id: str = ""
    span_id: str = ""
    request_id: str = ""
    replica: str = CLIENT_REPLICA
    model: str | None = None
    engine: str | None = None
    boundary: str = Boundary.SERVER.value
    part: str = Part.WHOLE.value
    outcome: str = Outcome.COMPLETED.value
    failures_visible: bool = True
    finish_reason: str | None = None
    arrival_ns: int | None = None
    e2e_ns: float | None = None
    ttft_ns: float | None = None
    queue_ns: float | None = None
    prefill_ns: float | None = None
    decode_ns: float | None = None
    transfer_ns: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    preemptions: int | None = None
    chunk_gaps_ns: list[int] | None = None
    discarded: tuple[str, ...] = ()
    attributes: list[tuple[str, str]] = []

    def set_gaps(self, gaps: list[float], unit_ns: float) -> None:
        if all(0 <= gap * unit_ns <= LONGEST_NS for gap in gaps):
            self.chunk_gaps_ns = [round(gap * unit_ns) for gap in gaps]
        else:
            self.discarded += ("chunk_gaps_ns",)


def client_request(
    request_id: str | None, model: str | None, labels: Iterable[tuple[str, str]] = ()
) -> Request:
    return Request(
        request_id=request_id or "", model=model, boundary=Boundary.CLIENT, attributes=list(labels)
    )


class Step(msgspec.Struct, kw_only=True, gc=False):
    replica: str
    step_id: str
    start_ns: int
    end_ns: int
    gpu_ns: int | None = None
    static: bool = False
    request_ids: list[str]
    prefill_tokens: list[int | None]
    output_tokens: list[int | None]
    preempted: list[str] = []
    waiting: int | None = None
    kv_usage: float | None = None


class Sample(msgspec.Struct, gc=False):
    replica: str | None
    name: Signal
    series: str
    time_ns: int | None
    bound: float | None
    value: float


def _columns(records: list[Request] | list[Step] | list[Sample]) -> dict[str, tuple[object, ...]]:
    values = zip(*map(msgspec.structs.astuple, records), strict=True)
    return dict(zip(records[0].__struct_fields__, values, strict=True))


def plain_table(records: list[Step] | list[Sample], schema: pa.Schema) -> pa.Table:
    return pa.table(_columns(records), schema=schema) if records else pa.Table.from_batches([], schema)


def requests_table(requests: list[Request]) -> pa.Table:
    if not requests:
        return REQUESTS.empty_table()
    kinds = {each.name: pa.float64() if each.name in DURATIONS else each.type for each in REQUESTS}
    columns = _columns(requests)
    return table_from_columns({name: pa.array(columns[name], kinds[name]) for name in columns})


def table_from_columns(given: Mapping[str, pa.Array]) -> pa.Table:
    """Durations come as floats. Impossible ones become null, and are named in `discarded`."""
    rows = len(given["span_id"])
    columns = {each.name: given.get(each.name) or pa.nulls(rows, each.type) for each in REQUESTS}
    ceiling, impossible = np.full(rows, LONGEST_NS), {}
    for name in DURATIONS:
        if columns[name].null_count == rows:
            columns[name] = pa.nulls(rows, pa.int64())
            continue
        values = columns[name].to_numpy(zero_copy_only=False)
        possible = (values >= 0) & (values <= ceiling)
        if name in ("e2e_ns", "ttft_ns"):
            possible &= values > 0  # tools write 0 for "never measured"
        if possible.sum() + columns[name].null_count < rows:
            impossible[name] = ~possible & columns[name].is_valid().to_numpy(zero_copy_only=False)
        values = np.where(possible, values, 0)
        columns[name] = pa.array(np.rint(values).astype(np.int64), mask=~possible)
        if name == "e2e_ns":
            # No phase is longer than E2E, allowing 0.1% for clock drift and 0.1 ms for rounding.
            ceiling = np.where(possible, values * 1.001 + 1e5, ceiling)
    none = pa.ListArray.from_arrays(np.zeros(rows + 1, np.int32), pa.array([], pa.string()))
    columns["discarded"] = _with_names(given.get("discarded", none), impossible)
    return pa.table(columns, schema=REQUESTS)


def _with_names(lists: pa.Array, flags: Mapping[str, NDArray[np.bool_]]) -> pa.Array:
    """Each row's list, and after it the names whose flag is set in that row."""
    if not flags:
        return lists
    row, which = np.nonzero(np.array(list(flags.values())).T)
    owners = np.concatenate([lists.value_parent_indices().to_numpy(), row])
    names = pa.concat_arrays([lists.flatten(), pa.array(list(flags)).take(which)])
    offsets = np.concatenate([[0], np.bincount(owners, minlength=len(lists)).cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, names.take(np.argsort(owners, kind="stable")))
