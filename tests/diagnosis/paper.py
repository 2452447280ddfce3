"""An engine simple enough to follow on paper, written apart from the product's replay. Times are in ms.

A step takes 10 ms, plus 0.1 ms for each prompt token in it. So alone, a request with a prompt of 100 and
11 output tokens has its first token after 20 ms and its last after 120.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from taillens_data.tables import STEPS, Rows
from taillens_diagnosis.core.options import AnalysisOptions
from tests.diagnosis.pipeline import request_table
from tests.diagnosis.simulated import START_NS, nanoseconds, requests_table

STEP, TOKEN = 10.0, 0.1


@dataclass
class Request:
    name: str
    at: float
    prompt: int = 100
    output: int = 11
    cached: int = 0
    before: float = 0  # in the front end
    after: float = 0
    tenant: str = "chat"
    queued: float | None = None
    admitted: float = 0
    first: float = 0
    finish: float = 0
    said: int = 0


def calm(count=12, start=0.0, **same):
    """Requests that each have the engine to themselves, a second apart."""
    return [
        Request(
            f"calm-{start:g}-{k}", start + 1000 * k, **{"prompt": 60 + k % 5 * 20, "output": 9 + k % 4} | same
        )
        for k in range(count)
    ]


def run(requests, cap=np.inf, kv=np.inf, wait=None, slower=lambda now: 1, stall=(0, 0), steps=False):
    """With a `wait`, batches are static: padded, held to their end, and started when full or that old."""
    every = sorted(map(replace, requests), key=lambda each: each.at + each.before)
    waiting, running, log, now = list(every), [], [], 0.0
    while waiting or running:
        if not running:
            now = max(now, waiting[0].at + waiting[0].before)
            if wait is not None:
                full_at = waiting[cap - 1].at if len(waiting) >= cap else np.inf
                now = max(now, min(waiting[0].at + wait, full_at))
        now = stall[1] if stall[0] <= now < stall[1] else now
        arrived = [each for each in waiting if each.at + each.before <= now]
        for each in arrived:
            if each.queued is None:
                each.queued = now if wait is None else each.at
        joining = []
        for each in arrived if wait is None or not running else []:
            held = sum(one.prompt + one.output for one in [*running, *joining, each])
            if len(running) + len(joining) >= cap or held > kv:
                break
            each.admitted = now
            joining.append(each)
        del waiting[: len(joining)]
        running += joining
        tokens = [each.prompt - each.cached for each in joining]
        computed = sum(tokens) if wait is None else len(tokens) * max(tokens, default=0)
        start, now = now, now + (STEP + TOKEN * computed) * slower(now)
        log.append(
            (start, now, [(each.name, (each.prompt - each.cached) * (not each.said)) for each in running])
        )
        for each in running:
            each.first = each.first if each.said else now
            each.said, each.finish = each.said + 1, now
        if wait is None or all(each.said >= each.output for each in running):
            running = [each for each in running if each.said < each.output]
    return Rows(_requests(every), _steps(log, wait is not None) if steps else STEPS.empty_table())


def _requests(every):
    def ns(length):
        return nanoseconds([length(each) for each in every])

    return requests_table(
        len(every),
        request_id=[each.name for each in every],
        arrival_ns=START_NS + ns(lambda each: each.at),
        e2e_ns=ns(lambda each: each.finish + each.after - each.at),
        ttft_ns=ns(lambda each: each.first - each.at),
        queue_ns=ns(lambda each: each.admitted - each.queued),
        prefill_ns=ns(lambda each: each.first - each.admitted),
        decode_ns=ns(lambda each: each.finish - each.first),
        prompt_tokens=[each.prompt for each in every],
        cached_tokens=[each.cached for each in every] if any(each.cached for each in every) else None,
        output_tokens=[each.output for each in every],
        attributes=[[("tenant", each.tenant)] for each in every],
    )


def _steps(log, static):
    rows = [
        {
            "replica": "engine",
            "step_id": str(number),
            "start_ns": START_NS + round(start * 1e6),
            "end_ns": START_NS + round(end * 1e6),
            "static": static,
            "request_ids": [name for name, _ in members],
            "prefill_tokens": [tokens for _, tokens in members],
            "output_tokens": [1] * len(members),
        }
        for number, (start, end, members) in enumerate(log)
    ]
    return pa.Table.from_pylist(rows, STEPS)


def ledger_of(rows, **asked):
    """Each request's row of the ledger, by its id."""
    options = AnalysisOptions(**asked)
    table = request_table(rows, options)
    return {row["request_id"]: row for row in table.to_pylist()}
