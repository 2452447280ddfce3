"""A request that was prefilled on one server and decoded on another, as one row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import (
    Positions,
    arriving,
    codes,
    distinct_pairs,
    holds,
    joined,
    positions,
    unique_keys,
    with_column,
    with_entry,
    without,
)
from taillens_data.joins.stats import JoinStats
from taillens_data.tables import Outcome, Part
from taillens_data.window import Window

_LONGEST_HANDOVER_NS = 600 * 10**9
_UNLABELLED_ENGINES = pa.array(["vllm", "trtllm"])
_SKEWED = (
    "In {} decode seems to start before prefill ends, so the prefill and decode servers' clocks disagree. "
    "The time between the halves is left out of their latency."
)
_LONE = (
    "Left out {} with a prefill half but no decode half. "
    "They may still be running; if not, collect the decode servers' spans too."
)


def with_halves_joined(requests: pa.Table, counted: Window) -> tuple[pa.Table, JoinStats]:
    found = JoinStats()
    for key in ("room", "request_id", "trace_id"):
        prefill, decode = _by_room(requests) if key == "room" else _by_first_token(requests, key)
        if len(prefill):
            merged, skewed = _merged(requests.take(prefill), requests.take(decode), key == "room")
            pairs = distinct_pairs(requests["replica"].take(prefill), merged["replica"])
            found += JoinStats(prefilling=frozenset(one for one, other in pairs if one != other))
            found += JoinStats.about(arriving(merged.filter(skewed), counted), _SKEWED)
            requests = pa.concat_tables([without(requests, np.concatenate([prefill, decode])), merged])
    if pc.all(holds(requests["part"], Part.WHOLE), min_count=0).as_py():
        return requests, found
    lone = positions(
        pc.and_(holds(requests["part"], Part.PREFILL), holds(requests["outcome"], Outcome.COMPLETED))
    )
    own = arriving(requests.take(lone), counted)
    found += JoinStats.about(own, _LONE) + JoinStats(set_aside=own.num_rows)
    requests = without(requests, lone)
    return with_column(requests, "part", pa.repeat(Part.WHOLE.value, requests.num_rows)), found


def _by_room(requests: pa.Table) -> tuple[Positions, Positions]:
    """SGLang names each half's role, and pairs them by a room number."""
    prefill, decode = (positions(holds(requests["part"], part)) for part in (Part.PREFILL, Part.DECODE))
    if not len(prefill) or not len(decode):
        return prefill[:0], decode[:0]
    rooms = [
        unique_keys(pc.map_lookup(requests["attributes"].take(side), pa.scalar("bootstrap_room"), "first"))
        for side in (prefill, decode)
    ]
    mates = pc.index_in(rooms[0], value_set=rooms[1], skip_nulls=True)
    return prefill[positions(mates.is_valid())], decode[mates.drop_null().to_numpy()]


def _by_first_token(requests: pa.Table, key: str) -> tuple[Positions, Positions]:
    """vLLM names no role: a proxy asks one server for a single token, then sends the same prompt on."""
    single = requests[key].filter(pc.less_equal(requests["output_tokens"], 1))
    none = np.empty(0, np.int64)
    if not len(single):
        return none, none
    unlabelled = pc.is_in(requests["engine"], _UNLABELLED_ENGINES)
    timed = pc.and_(requests["arrival_ns"].is_valid(), requests["e2e_ns"].is_valid())
    rows = positions(pc.and_(pc.is_in(requests[key], single.combine_chunks()), pc.and_(unlabelled, timed)))
    columns = [key, "prompt_tokens", "output_tokens", "arrival_ns", "e2e_ns", "replica"]
    table = requests.select(columns).take(rows)
    group = codes(joined(table[key], " ", table["prompt_tokens"].fill_null(-1)))
    arrival, e2e = table["arrival_ns"].to_numpy(), table["e2e_ns"].to_numpy()
    longer = pc.greater(table["output_tokens"], 1).fill_null(True).to_numpy()
    order = np.lexsort((arrival, longer, group))
    order = order[np.bincount(group)[group[order]] == 2]
    one, two = order[0::2], order[1::2]
    replica = codes(table["replica"])
    gap = arrival[two] - arrival[one] - e2e[one]
    # On one replica, spans that overlap are samples of n > 1, and two single tokens are a retry.
    apart = (replica[one] != replica[two]) | ((gap >= 0) & longer[two])
    paired = ~longer[one] & apart & (np.abs(gap) < _LONGEST_HANDOVER_NS)
    return rows[one[paired]], rows[two[paired]]


def _merged(prefill: pa.Table, decode: pa.Table, side_by_side: bool) -> tuple[pa.Table, pa.ChunkedArray]:
    """The decode half's row, extended back to the prefill half's start; and a mask of clock skew.

    SGLang's router calls both servers at once, and the decode server waits for the KV cache.
    A vLLM proxy calls them in turn.
    """
    if side_by_side:
        arrival, lead = decode["arrival_ns"], pa.repeat(0, decode.num_rows)
        handover = pc.subtract(
            pc.add(decode["arrival_ns"], decode["ttft_ns"]), pc.add(prefill["arrival_ns"], prefill["ttft_ns"])
        )
        phases = {name: prefill[name] for name in ("queue_ns", "prefill_ns")}
    else:
        arrival = prefill["arrival_ns"]
        handover = pc.subtract(decode["arrival_ns"], pc.add(arrival, prefill["e2e_ns"]))
        lead = pc.add(prefill["e2e_ns"], pc.max_element_wise(handover, 0))
        phases = {name: pc.add(prefill[name], decode[name]) for name in ("queue_ns", "prefill_ns")}
    skewed = pc.less(handover, 0).fill_null(False)
    columns = {
        **phases,
        "arrival_ns": arrival,
        "e2e_ns": pc.add(lead, decode["e2e_ns"]),
        "ttft_ns": pc.add(lead, decode["ttft_ns"]),
        "transfer_ns": pc.if_else(skewed, None, handover),
        "cached_tokens": prefill["cached_tokens"],
        "outcome": pc.if_else(
            holds(prefill["outcome"], Outcome.COMPLETED), decode["outcome"], prefill["outcome"]
        ),
        "part": pa.repeat(Part.WHOLE.value, decode.num_rows),
        "attributes": with_entry(decode["attributes"], "prefill_replica", prefill["replica"]),
        "discarded": pc.if_else(
            pc.equal(pc.list_value_length(decode["discarded"]), 0), prefill["discarded"], decode["discarded"]
        ),
    }
    for name, values in columns.items():
        decode = with_column(decode, name, values)
    return decode, skewed
