"""Small engines of the plain simulator, with one thing wrong or none, and their scrapes and spans."""

import random
from dataclasses import replace
from functools import cache

import pyarrow as pa

from taillens_data.joins import assemble
from taillens_data.joins.arrays import with_column
from taillens_data.tables import Rows
from tests.diagnosis.plain import scrapes, spans
from tests.diagnosis.plain.costs import LinearCosts
from tests.diagnosis.plain.inputs import Engine, Request, Settings, Slowdown
from tests.diagnosis.plain.workloads import Workload

START_NS = spans.START_NS


def chats(seed=0, per_s=6, seconds=120, slower=1, **settings):
    rng = random.Random(seed)
    requests = [
        Request(
            f"{seed}-{number}", rng.uniform(0, 1000 * seconds), rng.randint(150, 450), rng.randint(15, 45)
        )
        for number in range(round(per_s * seconds))
    ]
    costs = LinearCosts(base=40 * slower, sequence=0.2 * slower, prefill_token=0.16 * slower)
    return Workload(Engine(Settings(**{"kv_tokens": 500_000} | settings), costs), ()).with_requests(requests)


def with_more(workload, arrivals, **changes):
    like = workload.requests[0]
    more = [replace(like, id=f"more-{number}", arrival=at, **changes) for number, at in enumerate(arrivals)]
    return workload.with_requests([*workload.requests, *more])


def sharing_a_prefix(until_ms):
    workload = chats(per_s=3)
    return workload.with_requests(
        replace(
            each,
            prompt=each.prompt + 900,
            system="a" if each.arrival < until_ms else None,
            system_tokens=900 * (each.arrival < until_ms),
        )
        for each in workload.requests
    )


FAULTS = {
    None: chats,
    "slot_limit": lambda: chats(slots=9),
    "kv_pressure": lambda: chats(kv_tokens=3200),
    "overload": lambda: with_more(chats(), range(60_000, 61_500, 10)),
    "mixed_batch": lambda: with_more(chats(), range(15_000, 110_000, 21_000), prompt=14_000),
    "stall": lambda: chats().with_engine(slowdowns=(Slowdown(50_000, 54_000),)),
    "slow_steps": lambda: chats().with_engine(slowdowns=(Slowdown(45_000, 80_000, 1.8),)),
    "prefix_cache_miss": lambda: sharing_a_prefix(60_000),
}
FLEETS = {
    None: lambda: [chats(seed, 4) for seed in range(3)],
    "slow_steps": lambda: [chats(seed, 4, slower=1.7 if seed == 1 else 1) for seed in range(3)],
    "imbalance": lambda: [chats(seed, 12 if seed == 1 else 2.5) for seed in range(3)],
}


@cache
def text_of(fault, **how):
    return scrapes.to_text(FAULTS[fault](), **how)


@cache
def scraped(fault, **how):
    return scrapes.to_rows(text_of(fault, **how))


@cache
def fleet_text(fault):
    return "".join(
        scrapes.to_text(each, pod=f"pod-{number}", offset_s=number)
        for number, each in enumerate(FLEETS[fault]())
    )


def traced(workload, keep, replica="engine"):
    """The spans for which `keep(result, place)` holds. A ratio sampler keeps the low places."""
    rng = random.Random(replica)
    kept = [(each, place) for each in workload.run().results if keep(each, place := rng.random())]
    requests = spans.to_rows([each for each, _ in kept], replica=replica).requests
    ids = [f"{rng.getrandbits(64):016x}{int(place * 2**64):016x}" for _, place in kept]
    return Rows(with_column(requests, "trace_id", pa.array(ids)))


def together(*parts):
    return assemble(Rows.concat(parts))
