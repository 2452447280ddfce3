"""Whatever happens to a file, reading it gives rows or a sentence."""

import json
import random
from contextlib import suppress

import pytest

from taillens_collectors import live
from taillens_data.errors import InputError
from tests.collectors.builders import SECRET, protobuf, read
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
def test_damaged_files(name):
    rng = random.Random(name)
    for _ in range(ROUNDS):
        check(damaged(EVERY[name], rng))


@pytest.mark.parametrize(
    ("decode", "body"),
    [
        (live.decode_traces, protobuf(OTLP)),
        (live.decode_traces, json.dumps(OTLP).encode()),
        (live.decode_metrics, json.dumps(METRICS).encode()),
    ],
    ids=["protobuf", "json", "metrics"],
)
def test_damaged_exports(decode, body):
    rng = random.Random(0)
    for _ in range(ROUNDS * 4):
        with suppress(InputError):
            export = decode(damaged(body, rng), json=body.startswith(b"{"))
            assert export.rows.requests.num_rows + export.rejected <= export.received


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
def test_hostile_shapes(content):
    with pytest.raises(InputError):
        read(content)


@pytest.mark.parametrize("name", EVERY)
def test_no_prompt_or_answer_reaches_a_row(name):
    rows = read(EVERY[name])
    assert SECRET not in repr((rows.requests.to_pylist(), rows.warnings, rows.conditions))
