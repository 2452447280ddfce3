"""Simulated stores of any size: replicas of an engine with known costs, with incidents planted.

python -m benchmarks.fleet_store FOLDER --requests 1000000
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.store import Store
from taillens_data.tables import GATEWAY_MARK, GATEWAY_SPAN_KEYS, REQUESTS, SAMPLES, Rows, Signal
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import Engine, Settings, SlowdownProfile
from taillens_diagnosis.simulator.replay import replay
from taillens_diagnosis.simulator.workload import Workload

RUN = "fleet"
START_NS = 1_790_000_000 * 10**9
RATE = 30.0  # requests/s on each replica
SLOWER = 2.5

_COSTS = Costs(5.0, 0.04, 3e-5, 0.025, 6e-7, 2.0, 12.0, 0.0, 4.0)  # ms, about an 8B model on an H200
_SETTINGS = Settings(max_num_batched_tokens=8192.0, async_scheduling=True)
_TENANTS = pa.array([*(f"team-{number}" for number in range(20)), "archive"])
_BATCH = 250_000
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


@dataclass(frozen=True)
class Incident:
    cause: str
    replica: str
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Fleet:
    """Chats on every replica, as stock vLLM reports them, and a scrape of each once a second."""

    requests: int
    replicas: int = 8
    start_ns: int = START_NS
    seed: int = 0
    incidents: bool = True
    joined: str | None = None  # one of `JOINED`: each request then has a second row

    @property
    def seconds(self) -> float:
        return self.requests / self.replicas / RATE

    def planted(self) -> list[Incident]:
        """Documents among the chats for a tenth of the time, slow steps for a fiftieth, and one stall."""
        spans = {
            "mixed_batch": (0.30 * self.seconds, 0.40 * self.seconds),
            "slow_steps": (0.60 * self.seconds, 0.62 * self.seconds),
            "stall": (0.80 * self.seconds, 0.80 * self.seconds + 3),
        }
        return [
            Incident(cause, _name(place % self.replicas), *(self.start_ns + round(s * 1e9) for s in span))
            for place, (cause, span) in enumerate(spans.items())
            if self.incidents
        ]

    def batches(self) -> Iterator[Rows]:
        """In order of time, a few hundred thousand requests each."""
        random = np.random.default_rng(self.seed)
        counts = np.diff(np.linspace(0, self.requests, self.replicas + 1).astype(int))
        served = [self._served(_name(number), count, random) for number, count in enumerate(counts)]
        edges = np.linspace(0, np.ceil(self.seconds), -(-self.requests // _BATCH) + 1).round() * 1e9
        edges = self.start_ns + edges.astype(np.int64)
        for since, until in pairwise(edges):
            parts = [
                Rows(
                    _requests(name, columns, since, until, random),
                    samples=_scrapes(name, columns, since, until),
                )
                for name, columns in zip(map(_name, range(self.replicas)), served, strict=True)
            ]
            rows = Rows.concat(parts)
            yield (
                Rows.concat([rows, Rows(JOINED[self.joined](rows.requests, random))]) if self.joined else rows
            )

    def _served(self, replica: str, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        arrival = np.sort(random.uniform(0, self.seconds * 1000, count))
        prompt, output = (np.ceil(median * random.lognormal(0, 0.45, count)) + 1 for median in (200, 60))
        output[random.random(count) < 0.002] = 1  # health checks and classifiers
        tenant = random.integers(0, len(_TENANTS) - 1, count)
        since, factor = [-np.inf], [1.0]
        for incident in self.planted():
            start, end = ((ns - self.start_ns) / 1e6 for ns in (incident.start_ns, incident.end_ns))
            if incident.replica != replica:
                continue
            if incident.cause == "mixed_batch":
                documents = (arrival >= start) & (arrival < end) & (random.random(count) < 0.006)
                prompt[documents] = random.integers(12_000, 20_000, documents.sum())
                tenant[documents] = len(_TENANTS) - 1
            else:
                since += [start, end]
                factor += [SLOWER if incident.cause == "slow_steps" else np.inf, 1.0]
        load = Workload.of(arrival + _COSTS.frontend_overhead, prompt, np.zeros(count), output)
        pace = SlowdownProfile(np.array([*since, np.inf]), np.array([*factor, 1.0]))
        times = replay(load, Engine(_COSTS, _SETTINGS, pace), random.lognormal(0, 0.15, 4093))
        spans = {
            "arrival_ns": arrival,
            "e2e_ns": times.finish - arrival,
            "ttft_ns": times.first - arrival,
            "queue_ns": times.admitted - times.queued,
            "prefill_ns": times.first - times.admitted,
            "decode_ns": times.finish - times.first,
        }
        columns = {name: np.round(ms * 1e6).astype(np.int64) for name, ms in spans.items()}
        columns["arrival_ns"] += self.start_ns
        counts = {"prompt_tokens": prompt, "output_tokens": output, "tenant": tenant}
        return columns | {name: values.astype(np.int32) for name, values in counts.items()}


def fill(store: Store, fleet: Fleet, run: str = RUN, *, live: bool = False) -> None:
    for rows in fleet.batches():
        if live:
            with store.live_commit(run) as commit:
                commit.add(rows)
        else:
            store.import_rows(rows, run)


def _gateway_rows(requests: pa.Table, _: np.random.Generator) -> pa.Table:
    """A server span around each request, with a route."""
    count, arrival = requests.num_rows, requests["arrival_ns"]
    edges = (pc.subtract(arrival, 10**6), pc.add(pc.add(arrival, requests["e2e_ns"]), 10**6))
    values = [pa.repeat("/v1/chat", count), pa.repeat("gateway", count)]
    values += [each.cast(pa.string()).combine_chunks() for each in edges]
    order = np.arange(4 * count).reshape(4, -1).T.ravel()
    keys = pa.array(["http.route", *GATEWAY_SPAN_KEYS]).take(order // count)
    offsets = np.arange(count + 1, dtype=np.int32) * 4
    columns = {name: requests[name] for name in ("trace_id", "request_id", "replica", "arrival_ns", "e2e_ns")}
    columns["span_id"] = pc.binary_join_element_wise(requests["span_id"], "000001", GATEWAY_MARK)
    columns["attributes"] = pa.MapArray.from_arrays(offsets, keys, pa.concat_arrays(values).take(order))
    same = {"boundary": "client", "part": "gateway", "outcome": "completed", "failures_visible": True}
    return _table(REQUESTS, count, columns, same)


def _plug_in_rows(requests: pa.Table, random: np.random.Generator) -> pa.Table:
    """The scheduler's record of each request, without steps."""
    count = requests.num_rows
    columns = {name: requests[name] for name in requests.column_names}
    columns |= {"trace_id": _ids(random, count, 32), "part": pa.repeat("scheduler", count)}
    return _table(REQUESTS, count, columns | {"preemptions": pa.array(np.zeros(count, np.int32))}, {})


JOINED = {"gateway": _gateway_rows, "plug-in": _plug_in_rows}


def _name(number: int) -> str:
    return f"vllm/pod-{number}"


def _requests(
    replica: str, served: dict[str, np.ndarray], since: int, until: int, random: np.random.Generator
) -> pa.Table:
    first, stop = np.searchsorted(served["arrival_ns"], [since, until])
    count = stop - first
    columns = {name: pa.array(values[first:stop]) for name, values in served.items()}
    keys = pa.array(["tenant", "gen_ai.request.max_tokens"]).take(np.tile([0, 1], count))
    values = pa.concat_arrays([_TENANTS.take(columns["tenant"]), columns["output_tokens"].cast(pa.string())])
    values = values.take(np.arange(2 * count).reshape(2, -1).T.ravel())
    columns |= {
        "trace_id": _ids(random, count, 32),
        "span_id": _ids(random, count, 16),
        "request_id": _ids(random, count, 16, b"chatcmpl-"),
        "attributes": pa.MapArray.from_arrays(np.arange(count + 1, dtype=np.int32) * 2, keys, values),
    }
    same = {"replica": replica, "model": "simulated-8b", "engine": "vllm", "boundary": "server"}
    same |= {"part": "whole", "outcome": "completed", "failures_visible": False, "discarded": []}
    return _table(REQUESTS, count, columns, same)


def _scrapes(replica: str, served: dict[str, np.ndarray], since: int, until: int) -> pa.Table:
    now = np.arange(since, until, 10**9)
    arrival = served["arrival_ns"]
    finish = arrival + served["e2e_ns"]
    order = np.argsort(finish, kind="stable")
    arrived, done = np.searchsorted(arrival, now), np.searchsorted(finish[order], now)
    admitted = np.searchsorted(np.sort(arrival + served["ttft_ns"] - served["prefill_ns"]), now)
    readings = {
        Signal.RUNNING: admitted - done,
        Signal.WAITING: arrived - admitted,
        Signal.KV_USAGE: (admitted - done) * 260 / 400_000,
        Signal.COMPLETED: done,
        Signal.FAILED: 0 * done,
        Signal.PREEMPTIONS: 0 * done,
        Signal.PROMPT_TOKENS: np.r_[0, np.cumsum(served["prompt_tokens"], dtype=np.int64)][admitted],
        Signal.OUTPUT_TOKENS: np.r_[0, np.cumsum(served["output_tokens"][order], dtype=np.int64)][done],
    }
    return pa.concat_tables(
        _table(
            SAMPLES,
            len(now),
            {"time_ns": pa.array(now), "value": pa.array(values, pa.float64())},
            {"replica": replica, "name": signal.value, "series": "engine=0"},
        )
        for signal, values in readings.items()
    )


def _table(schema: pa.Schema, count: int, columns: dict[str, pa.Array], same: dict[str, object]) -> pa.Table:
    arrays = [
        columns[each.name]
        if each.name in columns
        else pa.repeat(pa.scalar(same.get(each.name), each.type), count)
        for each in schema
    ]
    return pa.table(arrays, schema=schema)


def _ids(random: np.random.Generator, count: int, digits: int, prefix: bytes = b"") -> pa.Array:
    start = np.broadcast_to(np.frombuffer(prefix, np.uint8), (count, len(prefix)))
    text = np.hstack([start, _HEX[random.integers(0, 16, (count, digits), np.uint8)]])
    offsets = np.arange(count + 1, dtype=np.int32) * text.shape[1]
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(text))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--live", action="store_true", help="as a live run, not an import")
    asked = parser.parse_args()
    with Store(asked.folder) as opened:
        fill(opened, Fleet(asked.requests, asked.replicas), live=asked.live)
