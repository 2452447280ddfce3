"""A client's row takes the id under which the server knew the request."""

import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.joins.arrays import holds, joined, unique_keys, with_column
from taillens_data.joins.by_time import partners
from taillens_data.tables import Boundary

# The prefixes and suffixes that vLLM adds to an X-Request-Id.
_SPELLINGS = (("", ""), ("", "-0"), ("chatcmpl-", ""), ("cmpl-", "-0"))
_BENCH_ID = r"^(?:chat)?cmpl-bench-[0-9a-f]+-(\d+)(?:-0)?$"
_BENCH_ROW = r"^request-(\d+)$"
_COMPARED = ("request_id", "trace_id", "arrival_ns", "ttft_ns", "e2e_ns", "prompt_tokens", "output_tokens")


def with_bench_as_client(requests: pa.Table) -> pa.Table:
    """A bench that got the server's phases stands in for the server, unless that has rows too."""
    served = holds(requests["boundary"], Boundary.SERVER)
    bench = pc.starts_with(requests["replica"], "bench/")
    if not pc.any(bench).as_py() or not pc.any(pc.and_not(served, bench)).as_py():
        return requests
    return with_column(requests, "boundary", pc.if_else(bench, Boundary.CLIENT.value, requests["boundary"]))


def with_server_ids(requests: pa.Table) -> pa.Table:
    is_client = holds(requests["boundary"], Boundary.CLIENT)
    if pc.count_distinct(is_client).as_py() < 2:
        return requests
    columns = requests.select(_COMPARED)
    clients, servers = columns.filter(is_client), columns.filter(pc.invert(is_client))
    ids = servers["request_id"].combine_chunks()
    matches = [
        pc.index_in(joined(before, clients["request_id"], after), value_set=ids)
        for before, after in _SPELLINGS
    ]
    for ours, theirs in (
        (clients["trace_id"], servers["trace_id"]),
        (_bench_key(clients, _BENCH_ROW), _bench_key(servers, _BENCH_ID)),
    ):
        matches.append(pc.index_in(unique_keys(ours), value_set=unique_keys(theirs), skip_nulls=True))
    found = ids.take(pc.coalesce(*matches))
    if found.null_count == len(found):
        rows = partners(clients, servers)
        found = unique_keys(servers["request_id"]).take(pa.array(rows, mask=rows < 0))
    renamed = pc.coalesce(found, clients["request_id"])
    every = pc.replace_with_mask(
        requests["request_id"].combine_chunks(), is_client.combine_chunks(), renamed.combine_chunks()
    )
    return with_column(requests, "request_id", every)


def _bench_key(table: pa.Table, pattern: str) -> pa.ChunkedArray:
    """`vllm bench serve` saves no ids, but numbers the ones it sends. Lengths tell runs apart."""
    position = pc.replace_substring_regex(table["request_id"], pattern, r"\1")
    key = joined(position, " ", table["output_tokens"])
    return pc.if_else(pc.match_substring_regex(table["request_id"], pattern), key, None)
