"""Spans per second from the socket until queryable, beside a bare Arrow insert of the same rows.

    python -m benchmarks.ingest [--spans N] [--stored N]

The spans are synthetic, shaped like vLLM's. An export is acknowledged only after its commit, so the clock
stops at the last acknowledgement; the store is then counted. Exits 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import taillens
from taillens_collectors.live import decode_traces
from taillens_data.store import Store
from taillens_data.tables import Rows
from tests.app.servers import TRACE_SERVICE, Server
from tests.app.spans import SPACING_NS, export
from tests.data.rows import EPOCH

SENDERS, SPANS_PER_MESSAGE, ROWS_PER_COMMIT = 8, 512, 8192
WARM_UP_SPANS = 16 * SPANS_PER_MESSAGE
TARGET_SHARE = 1 / 6
NOISE = 0.8  # a full store counts as no worse if it keeps this share of the empty one's rate


def messages(first, count):
    starts = range(first, first + count, SPANS_PER_MESSAGE)
    return [export(range(n, n + SPANS_PER_MESSAGE), f"engine-{i % SENDERS}") for i, n in enumerate(starts)]


def bare_insert(table, path):
    with duckdb.connect(path) as connection:
        connection.from_arrow(table.slice(0, 0)).create("requests")
        started = time.perf_counter()
        for offset in range(0, table.num_rows, ROWS_PER_COMMIT):
            connection.from_arrow(table.slice(offset, ROWS_PER_COMMIT)).insert_into("requests")
        return table.num_rows / (time.perf_counter() - started)


def through_server(server, bodies, transport):
    before = stored_requests(server)
    with server.channel() as channel, ThreadPoolExecutor(SENDERS) as senders:
        over_grpc = channel.unary_unary(TRACE_SERVICE)
        send = over_grpc if transport == "gRPC" else lambda body: server.post(body).raise_for_status()
        started = time.perf_counter()
        list(senders.map(send, bodies))
        seconds = time.perf_counter() - started
    added = stored_requests(server) - before
    assert added == len(bodies) * SPANS_PER_MESSAGE, f"{added:,} rows were stored"
    return added / seconds


def stored_requests(server):
    return int(taillens.runs(server.data_dir)["requests"].sum())


def fill(folder, template, count):
    """Earlier traffic in the same run, up to the moment when the measured spans begin."""
    with Store(folder) as store:
        for first in range(0, count, template.num_rows):
            numbers = np.arange(first, min(first + template.num_rows, count))
            table = template.slice(0, len(numbers))
            labels = pa.array(numbers).cast(pa.string())
            columns = {
                "arrival_ns": pa.array(EPOCH - (count - numbers) * SPACING_NS),
                "trace_id": pc.binary_join_element_wise(labels, table["trace_id"].combine_chunks(), ""),
            }
            for name, values in columns.items():
                table = table.set_column(table.schema.get_field_index(name), name, values)
            with store.live_commit("live") as commit:
                commit.add(Rows(table))


def measure(scratch, spans, stored, rounds):
    """The cases take turns, so that a noisy moment falls on all of them."""
    table = Rows.concat(decode_traces(body).rows for body in messages(0, spans)).requests.combine_chunks()
    print(f"Storing {stored:,} requests first.", file=sys.stderr)
    fill(scratch / "full", table, stored)
    rates = {}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(Server(scratch / name)) for name in ("empty", "full")}
        for server in servers.values():  # untimed, so that starting the decoder processes is not measured
            through_server(server, messages(0, WARM_UP_SPANS), "HTTP")
        for turn, transport in enumerate(["gRPC", "HTTP"] * rounds):
            print(f"Turn {turn + 1} of {2 * rounds}.", file=sys.stderr)
            bodies = messages(WARM_UP_SPANS + turn * table.num_rows, spans)
            rates.setdefault("bare", []).append(bare_insert(table, scratch / f"bare-{turn}.duckdb"))
            for name, server in servers.items():
                rates.setdefault((transport, name), []).append(through_server(server, bodies, transport))
    return {case: statistics.median(values) for case, values in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--spans", type=int, default=102_400, help="sent in each turn")
    parser.add_argument("--stored", type=int, default=2_000_000, help="requests in the full store")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        rates = measure(Path(scratch), arguments.spans, arguments.stored, arguments.rounds)
    bare = rates.pop("bare")
    print(f"{'bare Arrow insert':<36}{bare:>10,.0f} rows/s")
    missed = False
    for (transport, name), rate in rates.items():
        short = rate < TARGET_SHARE * bare or rate < NOISE * rates[transport, "empty"]
        label = (
            f"{transport}, {arguments.stored:,} stored" if name == "full" else f"{transport}, starting empty"
        )
        print(f"{label:<36}{rate:>10,.0f} spans/s  {rate / bare:.2f} of bare{'  MISSED' * short}")
        missed |= short
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
