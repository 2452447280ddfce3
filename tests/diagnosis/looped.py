"""A closed loop on a plain engine that takes every step, as rows. Times are in ms."""

import numpy as np
import pyarrow as pa

from taillens_data.joins.arrays import with_column
from tests.diagnosis.simulated import START_NS, nanoseconds, requests_table


def closed_loop(
    clients,
    count=400,
    *,
    seed=0,
    cap=1000,
    slower=1,
    prefill_ms=0.03,
    equal=False,
    late_ms=0,
    base_ms=8,
    sequence_ms=0.1,
    chunks=False,
    **columns,
):
    """The spans. A client sends again 2 ms after its last answer ended, or up to `late_ms` later."""
    random = np.random.default_rng(seed)
    prompt, output = (random.integers(low, 2 * low, count) for low in (500, 40))
    if equal:
        prompt, output = np.full(count, 750), np.full(count, 60)
    arrival, admitted, first, end = np.full((4, count), np.inf)
    arrival[:clients] = np.arange(clients) * 0.05 + np.sort(random.uniform(0, late_ms, clients))
    now, running, left, started, sent = 1.0, [], output.copy(), 0, clients
    ends = []
    while started < count or running:
        if not running:
            now = max(now, arrival[started] + 1)
        new = [k for k in range(started, sent) if arrival[k] + 1 <= now][: min(cap - len(running), 8)]
        admitted[new], started, running = now, started + len(new), running + new
        step = base_ms + sequence_ms * len(running) + prefill_ms * prompt[new].sum()
        now += slower * step * random.lognormal(0, 0.03)
        ends.append(now)
        first[new] = now
        left[running] -= 1
        for k in [k for k in running if not left[k]]:
            running.remove(k)
            end[k] = now
            if sent < count:
                arrival[sent], sent = max(now + 2 + random.uniform(0, late_ms), arrival[sent - 1]), sent + 1
    if chunks:
        gaps = [np.diff(ends[ends.index(a) : ends.index(b) + 1]) for a, b in zip(first, end, strict=True)]
        columns["chunk_gaps_ns"] = [nanoseconds(each).tolist() for each in gaps]
    return requests_table(
        count,
        arrival_ns=START_NS + nanoseconds(arrival),
        e2e_ns=nanoseconds(end - arrival),
        ttft_ns=nanoseconds(first - arrival),
        queue_ns=nanoseconds(admitted - arrival - 1),
        prefill_ns=nanoseconds(first - admitted),
        decode_ns=nanoseconds(end - first),
        prompt_tokens=prompt.astype(np.int32),
        output_tokens=output.astype(np.int32),
        **columns,
    )


def at_client(spans, held_ms=0, clock_s=0, template=0, **columns):
    """The same requests, without ids: sent `held_ms` earlier, and a millisecond or two away."""
    count, random = len(spans), np.random.default_rng(1)
    way_in, first, last = (nanoseconds(random.uniform(0.5, 2, count)) for _ in range(3))
    way_in += nanoseconds(held_ms)
    ids = [f"row-{number}" for number in range(count)]
    table = requests_table(
        count,
        "client",
        boundary="client",
        engine=None,
        arrival_ns=spans["arrival_ns"].to_numpy() - way_in + clock_s * 10**9,
        ttft_ns=spans["ttft_ns"].to_numpy() + way_in + first,
        e2e_ns=spans["e2e_ns"].to_numpy() + way_in + last,
        prompt_tokens=spans["prompt_tokens"].to_numpy() - template,
        output_tokens=spans["output_tokens"].to_numpy(),
        **columns,
    )
    return with_column(table, "request_id", pa.array(ids))
