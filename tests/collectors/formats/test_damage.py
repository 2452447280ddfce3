"""A damaged file gives valid rows or a one-line error, and damage to one record spares the others."""

import gzip
import json
import random
from contextlib import suppress
from functools import partial

import pytest
import zstandard

from taillens_collectors import live
from taillens_data.errors import InputError
from tests.collectors import examples
from tests.collectors.builders import (
    MS,
    SECRET,
    T0,
    export,
    framed,
    lines,
    protobuf,
    read,
    vllm_attributes,
    vllm_span,
)
from tests.collectors.examples import EVERY, METRICS, OTLP

ROUNDS = 25
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    1e308,
    float("nan"),
    "",
    "x",
    "9" * 5000,
    "\ud800",
    "²",
    [],
    [[]],
    {},
    {"a": 1},
]


def mutated(data, rng):
    at, size = rng.randrange(len(data)), rng.randint(1, 20)
    filler = rng.choice(
        [b"", rng.randbytes(size), data[at : at + size] * 2, *(bytes([c]) for c in b'\n"{[,9-')]
    )
    return rng.choice(
        [data[:at], data[at:], *[data[:at] + filler + data[at + rng.choice([0, 1, size]) :]] * 4]
    )


def retyped(value, rng):
    """The same JSON with one value somewhere replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
        copy = value.copy()
        copy[key] = retyped(value[key], rng)
        return copy
    return rng.choice(ODD_VALUES)


def damaged(data, rng):
    if rng.random() < 0.5:
        with suppress(ValueError):
            records = [json.loads(line) for line in data.splitlines()]
            row = rng.randrange(len(records))
            records[row] = retyped(records[row], rng)
            return "\n".join(map(json.dumps, records)).encode()
    return mutated(data, rng)


def check(content):
    try:
        rows = read(content)
    except InputError as error:
        message = str(error)
    else:
        for table in (rows.requests, rows.steps, rows.samples):
            table.validate(full=True)
        for request in rows.requests.to_pylist():
            assert all(request[key] for key in ("trace_id", "span_id", "request_id", "replica"))
            assert all(
                (request[key] or 0) >= 0 for key in request if key.endswith("_ns") and "gaps" not in key
            )
        return
    assert message.startswith("file")
    assert "\n" not in message


@pytest.mark.parametrize("name", EVERY)
def test_a_damaged_file_gives_valid_rows_or_a_one_line_error(name):
    intact = read(EVERY[name])
    assert intact.requests.num_rows + intact.samples.num_rows
    rng = random.Random(name)
    for _ in range(ROUNDS):
        check(damaged(EVERY[name], rng))


# Record `n` is a request with 100 + n prompt tokens, or a reading of 100 + n taken n seconds after `T0`.
RECORDS = range(9)


def otlp(n):
    return export(vllm_span(f"r{n}", n, prompt=100 + n))


def jaeger(n):
    tags = [{"key": key, "value": value} for key, value in vllm_attributes("r", prompt=100 + n).items()]
    return examples.JAEGER | {"spans": [examples.JAEGER["spans"][0] | {"spanID": f"{n + 1:x}", "tags": tags}]}


def zipkin(n):
    return [examples.ZIPKIN | {"id": f"{n + 1:x}", "tags": vllm_attributes("r", prompt=100 + n)}]


def aiperf(n):
    length = {"input_sequence_length": {"value": 100 + n, "unit": "tokens"}}
    return examples.AIPERF | {"metrics": examples.AIPERF["metrics"] | length}


def dynamo(n):
    return examples.DYNAMO | {"request": examples.DYNAMO["request"] | {"input_tokens": 100 + n}}


JSON_RECORDS = {
    **{make.__name__: make for make in (otlp, jaeger, zipkin, aiperf, dynamo)},
    "vllm bench": lambda n: examples.BENCH | {"input_lens": [100 + n]},
    "llmperf": lambda n: examples.LLMPERF | {"number_input_tokens": 100 + n},
    "sglang log": lambda n: examples.SGLANG_LOG | {"prompt_tokens": 100 + n},
    "json table": lambda n: examples.ROW | {"input_tokens": 100 + n},
}
TEXT_RECORDS = {  # the header, and a line
    "csv": ("ttft_ms,latency_s,input_tokens\n", "50,0.5,10{n}"),
    "csv with labels": ("ttft_ms,latency_s,input_tokens,tenant\n", '50,0.5,10{n},"a, b"'),
    "scrape": ("", 'vllm:num_requests_running{{engine="0"}} 10{n} 180000000{n}000'),
    "nvidia-smi": (
        "timestamp, clocks_event_reasons.active, memory.used\n",
        "2027/01/15 08:00:0{n}.000, 10{n}, N/A",
    ),
    "vllm log": (
        "",
        "2027-01-15 08:00:0{n} Avg prompt throughput: 0, Running: 10{n} reqs, GPU KV cache usage: 0%",
    ),
}


def as_lines(records):
    return b"".join(record + b"\n" for record in records)


def file_of(name):
    """The records as bytes, and the function that makes a file of them."""
    if name in JSON_RECORDS:
        return [json.dumps(JSON_RECORDS[name](n)).encode() for n in RECORDS], as_lines
    if name in TEXT_RECORDS:
        header, line = TEXT_RECORDS[name]
        return [line.format(n=n).encode() for n in RECORDS], lambda each: header.encode() + as_lines(each)
    pack = zstandard.compress if name == "zstd messages" else bytes
    return [pack(protobuf(otlp(n))) for n in RECORDS], lambda each: framed(*each)


def survivors(rows):
    """The records that were read with the right values."""
    requests = {(row["prompt_tokens"], row["ttft_ns"], row["e2e_ns"]) for row in rows.requests.to_pylist()}
    samples = {(row["value"], row["time_ns"]) for row in rows.samples.to_pylist()}
    return {
        n for n in RECORDS if (100 + n, 50 * MS, 500 * MS) in requests or (100 + n, T0 + n * 10**9) in samples
    }


@pytest.mark.parametrize("name", [*JSON_RECORDS, *TEXT_RECORDS, "protobuf messages", "zstd messages"])
def test_the_records_around_a_damaged_one_keep_their_values(name):
    records, join = file_of(name)
    assert survivors(read(join(records))) == set(RECORDS)
    rng, lost = random.Random(name), 0
    for _ in range(ROUNDS):
        victim = rng.choice(RECORDS[2:])  # the first records decide the file's format
        record = damaged(records[victim], rng)
        content = join([*records[:victim], record, *records[victim + 1 :]])
        found = survivors(read(content))
        assert found | {victim} == set(RECORDS), content
        lost += victim not in found
    assert lost, "the damage never reached a value"


@pytest.mark.parametrize("pack", [bytes, partial(gzip.compress, mtime=0), zstandard.compress])
def test_a_file_that_is_cut_keeps_the_records_before_the_cut(pack):
    parts = [pack(lines(otlp(n))) for n in RECORDS]
    for cut in RECORDS[1:]:
        rows = read(b"".join(parts[:cut]) + parts[cut][: len(parts[cut]) // 3])
        assert survivors(rows) == set(RECORDS[:cut])
        assert "cut off" in " ".join(rows.warnings)


def test_the_spans_around_a_malformed_one_in_an_export_keep_their_values():
    spans = [vllm_span(f"r{n}", n, prompt=100 + n) for n in RECORDS]
    rng = random.Random(0)
    for victim in [*RECORDS] * 10:
        body = export(*(retyped(span, rng) if n == victim else span for n, span in enumerate(spans)))
        rows = live.decode_traces(json.dumps(body).encode(), json=True).rows
        assert survivors(rows) | {victim} == set(RECORDS)


@pytest.mark.parametrize("value", [float("nan"), "a\ud800b"])
def test_a_value_that_is_not_json_spoils_no_other_span(value):
    body = export(
        *(vllm_span(f"r{n}", n, prompt=100 + n, extra={"odd": value} if n == 4 else {}) for n in RECORDS)
    )
    assert survivors(live.decode_traces(json.dumps(body).encode(), json=True).rows) == set(RECORDS)


def test_a_protobuf_string_that_is_not_utf8_spoils_only_itself():
    spans = [vllm_span(f"r{n}", n, prompt=100 + n, extra={"tenant": f"<{n}>team"}) for n in RECORDS]
    body = protobuf(export(*spans)).replace(b"<4>", "\ud800".encode(errors="surrogatepass"))
    for rows in (live.decode_traces(body).rows, read(body)):
        assert survivors(rows) == set(RECORDS)
        assert [("tenant", "???team")] in rows.requests["attributes"].to_pylist()


@pytest.mark.parametrize(
    ("decode", "body"),
    [
        (live.decode_traces, protobuf(OTLP)),
        (live.decode_traces, json.dumps(OTLP).encode()),
        (live.decode_metrics, json.dumps(METRICS).encode()),
    ],
    ids=["protobuf", "json", "metrics"],
)
def test_a_damaged_export_never_gives_more_than_it_held(decode, body):
    assert decode(body, json=body.startswith(b"{")).received
    rng = random.Random(0)
    for _ in range(ROUNDS * 4):
        with suppress(InputError):
            decoded = decode(damaged(body, rng), json=body.startswith(b"{"))
            assert decoded.rows.requests.num_rows + decoded.rejected <= decoded.received


@pytest.mark.parametrize(
    "content",
    [
        b"[" * 100_000,
        b'{"a":' * 100_000,
        b'{"a":1}x\n' * 20_000,
        b'a,b\n"' + b"1," * 200_000,
        b"\0" * 100_000,
    ],
    ids=["arrays", "objects", "litter", "quote", "zeros"],
)
def test_deep_or_endless_input_is_refused(content):
    with pytest.raises(InputError):
        read(content)


@pytest.mark.parametrize("name", EVERY)
def test_no_prompt_or_answer_reaches_a_row(name):
    rows = read(EVERY[name])
    assert SECRET not in repr((rows.requests.to_pylist(), rows.warnings, rows.conditions))
