"""Recorded steps, joined to the requests that they ran."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_diagnosis.core.arrays import Floats, Ints, floats
from taillens_diagnosis.core.traffic import Traffic


@dataclass(frozen=True)
class Members:
    """One entry for each request in each step, ordered by request and then by time."""

    step: Ints
    request: Ints
    prefill_tokens: Floats
    output_tokens: Floats


def members(steps: pa.Table, traffic: Traffic) -> Members:
    """Members without a request in `traffic` are left out."""
    step, request = listed(steps, "request_ids", traffic)
    end = traffic.moments(steps["end_ns"])[step]
    found = np.flatnonzero(request >= 0)
    found = found[np.lexsort((end[found], request[found]))]
    tokens = (_per_member(steps, name, step)[found] for name in ("prefill_tokens", "output_tokens"))
    return Members(step[found], request[found], *tokens)


def listed(steps: pa.Table, column: str, traffic: Traffic) -> tuple[Ints, Ints]:
    """The step and the request (or -1) of every id in a list column.

    An id can repeat, so it means the latest request of that name on the step's replica.
    """
    import pandas as pd  # slow to import, and few runs have steps

    ids = steps[column].combine_chunks()
    step = pc.list_parent_indices(ids).to_numpy()
    names = pc.unique(traffic.table["request_id"])
    replicas = pc.unique(traffic.table["replica"])

    def keys(request_ids: pa.Array, replica: Floats) -> Floats:
        return floats(pc.index_in(request_ids, names)) * len(replicas) + replica

    wanted = keys(ids.flatten(), floats(pc.index_in(steps["replica"], replicas))[step])
    offered = keys(traffic.table["request_id"], floats(pc.index_in(traffic.table["replica"], replicas)))
    left = pd.DataFrame(
        {"key": np.nan_to_num(wanted, nan=-1), "time": traffic.moments(steps["end_ns"])[step]}
    )
    right = pd.DataFrame({"key": offered, "time": traffic.arrival, "row": np.arange(len(traffic))})
    left, right = (side.dropna().astype({"key": "int64"}).sort_values("time") for side in (left, right))
    request = np.full(len(step), -1)
    request[left.index] = pd.merge_asof(left, right, on="time", by="key")["row"].fillna(-1).to_numpy()
    return step, request


def _per_member(steps: pa.Table, column: str, step: Ints) -> Floats:
    values = np.full(len(step), np.nan)
    present = pc.is_valid(steps[column]).to_numpy(zero_copy_only=False)
    values[present[step]] = floats(pc.list_flatten(steps[column]))
    return values
