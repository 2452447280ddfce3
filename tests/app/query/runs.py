"""Simulated runs of every shape that is stored in pieces, and a way to tell two answers apart."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from taillens_data.joins.arrays import with_column
from taillens_data.tables import GATEWAY_MARK, GATEWAY_SPAN_KEYS, SAMPLES, STEPS, Rows
from tests.diagnosis.simulated import START_NS, chats, documents, served, together

SECONDS = 400


def engine(name, seed, **columns):
    traffic = together(chats(seed, SECONDS, rate=1, output=12), documents([100, 300]))
    classes = [[("class", "batch" if n % 3 else "chat")] for n in range(len(traffic.entry))]
    rows = served(traffic, seed=seed, replica=name, attributes=classes, **columns)
    scrapes = [
        {"replica": name, "name": signal, "series": "", "time_ns": START_NS + at * 10**9, "value": value}
        for at in range(0, SECONDS, 10)
        for signal, value in (("kv_usage", (at + seed) / 1000), ("failed_total", at // 100))
    ]
    return replace(rows, samples=pa.Table.from_pylist(scrapes, SAMPLES))


def changed(table, **columns):
    for name, value in columns.items():
        kind = table.schema.field(name).type
        if isinstance(value, list):
            value = pa.array(value, kind)
        elif not isinstance(value, pa.Array | pa.ChunkedArray):
            value = pa.repeat(pa.scalar(value, kind), len(table))
        table = with_column(table, name, value)
    return table


def prefixed(prefix, column):
    return pc.binary_join_element_wise(prefix, column, "")


def stock():
    a, b = engine("a", 1), engine("b", 2)
    count = b.requests.num_rows
    flawed = changed(
        b.requests,
        outcome=["completed" if n % 40 else "failed" for n in range(count)],
        discarded=[[] if n % 50 else ["queue_ns", "decode_ns"] for n in range(count)],
        output_tokens=pc.if_else(np.arange(count) % 97 == 1, 1, b.requests["output_tokens"]),
    )
    return Rows.concat([a, replace(b, requests=flawed, skipped=2, warnings=("odd",), conditions={"a": "b"})])


def absurd():
    """Two requests from faulty clocks, and two with impossible lengths."""
    rows = engine("a", 1)
    faults = [
        {"arrival_ns": 10**13},
        {"arrival_ns": 4102444800 * 10**9},
        {"output_tokens": 100_000},
        {"prompt_tokens": 2 * 10**9},
    ]
    odd = [changed(rows.requests[50 * n : 50 * n + 1], span_id="odd", **f) for n, f in enumerate(faults, 1)]
    return replace(rows, requests=pa.concat_tables([rows.requests, *odd]))


def halves():
    """A vLLM proxy asks one server for a token, then another for the rest. Some clocks disagree."""
    decode = engine("decode", 3)
    lead = np.where(np.arange(decode.requests.num_rows) % 20, 9 * 10**9, 10**6)
    prefill = changed(
        decode.requests,
        replica="prefill",
        span_id="prefill",
        arrival_ns=pc.subtract(decode.requests["arrival_ns"], lead),
        e2e_ns=decode.requests["ttft_ns"],
        decode_ns=0,
        output_tokens=1,
    )
    lone = changed(prefill[::100], part="prefill", engine="sglang", span_id="lone")
    return Rows.concat([decode, Rows(prefill), Rows(lone)])


def plug_in():
    """The front end's spans, and the scheduler's records of most of them, with its steps."""
    front = engine("front", 4)
    spans = front.requests.slice(5)
    records = changed(
        spans, replica="core", part="scheduler", trace_id=prefixed("r", spans["trace_id"]), preemptions=0
    )
    aborted = changed(records[:3], request_id=["x", "y", "z"], span_id="aborted", outcome="cancelled")
    steps = [
        {"replica": "core", "step_id": f"{row['request_id']}/{token}", "start_ns": end - 10**6, "end_ns": end}
        | {"request_ids": [row["request_id"]], "prefill_tokens": [0], "output_tokens": [1]}
        for row in spans[::4].to_pylist()
        for token, end in enumerate(
            row["arrival_ns"] + np.geomspace(row["ttft_ns"], row["e2e_ns"], 5).astype(int)
        )
    ]
    return Rows.concat(
        [front, Rows(records), Rows(aborted, pa.Table.from_pylist(steps, STEPS)), engine("b", 5)]
    )


def clients():
    """Both sides. The client knows a request by the id without its prefix, and sent one more."""
    server = engine("a", 6)
    seen = server.requests
    client = changed(
        seen,
        boundary="client",
        replica="client",
        trace_id=prefixed("c", seen["trace_id"]),
        e2e_ns=pc.add(seen["e2e_ns"], 10**6),
        chunk_gaps_ns=[[10**6 + n, 2 * 10**6] for n in range(len(seen))],
    )
    spans = changed(seen, request_id=prefixed("chatcmpl-", seen["request_id"])).slice(1)
    return Rows.concat(
        [replace(server, requests=spans, samples=changed(server.samples, replica=None)), Rows(client)]
    )


def behind_gateway(attributes=(("tenant.id", "shop"),)):
    """Pods whose scrapes name them by a label, and a gateway that also refused a few requests."""
    rows = Rows.concat([engine("vllm/pod-1", 7), engine("vllm/pod-10", 8)])
    requests = changed(rows.requests, attributes=[[]] * len(rows.requests))
    labels = pc.replace_substring(rows.samples["replica"], "vllm/", "pod=")
    spans = [
        zip(GATEWAY_SPAN_KEYS, ("g", str(at - 9), str(at + 10**9)), strict=True)
        for at in requests["arrival_ns"].to_numpy()
    ]
    above = changed(
        requests,
        boundary="client",
        part="gateway",
        span_id=pc.binary_join_element_wise(requests["span_id"], "000001", GATEWAY_MARK),
        attributes=[[*attributes, *span] for span in spans],
    )
    refused = changed(above[::50], replica="gateway", span_id="g" + GATEWAY_MARK, outcome="refused")
    refused = changed(refused, trace_id=prefixed("refused", refused["trace_id"]))
    samples = changed(rows.samples, replica=None, series=labels)
    return Rows(pa.concat_tables([requests, above, refused]), samples=samples)


def classed_by_gateway():
    return behind_gateway([("class", "chat")])


def api_servers():
    """Three processes of one engine, beside another engine."""
    shared, other = (served(chats(seed, 15), seed=seed, replica=str(seed)).requests for seed in (1, 2))
    names = [f"vllm/node:{100 + n % 3}" for n in range(len(shared))]
    return Rows(pa.concat_tables([changed(shared, replica=names), changed(other, replica="vllm/node:200")]))


def untimed():
    seen = clients().requests.filter(pc.field("boundary") == "client")
    return Rows(changed(seen, arrival_ns=None), conditions={"duration_s": "400"})


def plain(answer):
    """A ledger in Parquet has its causes in single precision."""

    def loosened(value):
        if isinstance(value, dict):
            return {key: loosened(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [loosened(each) for each in value]
        if isinstance(value, int) and value > START_NS / 2:
            return pytest.approx(value, abs=10**4, rel=0)
        return pytest.approx(value, rel=1e-6, abs=1e-6) if isinstance(value, float) else value

    return loosened(exact(answer))


def exact(answer):
    return msgspec.json.decode(msgspec.json.encode(answer))


def percentiles(summary):
    figures = vars(summary.metrics).values()
    return [each and (each.count, each.p50, each.p95, each.p99, each.max) for each in figures]
