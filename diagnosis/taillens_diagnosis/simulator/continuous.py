"""The loop of continuous batching: the policy forms a batch, the cost model times it, and time advances.

With async scheduling two steps are in flight, and a result is seen only after the next launch:

    CPU   launch 1 | launch 2 |  wait  | see 1, launch 3 | ...
    GPU     |      step 1              |      step 2      | ...
"""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.simulator import cache, policies, scheduling, wait_queue
from taillens_diagnosis.simulator.clients import Clients, send
from taillens_diagnosis.simulator.compiled import borrowed, compiled, entry_point
from taillens_diagnosis.simulator.costs import Costs, gpu_time, launch_time, step_time
from taillens_diagnosis.simulator.engine import Settings, SlowdownProfile
from taillens_diagnosis.simulator.slowdown import resume
from taillens_diagnosis.simulator.state import Record, State
from taillens_diagnosis.simulator.workload import Times


@entry_point
def run(
    entry: Floats,
    clients: Clients,
    requests: Record,
    costs: Costs,
    settings: Settings,
    slowdown: SlowdownProfile,
    noise: Floats,
    blocks: Mask,
    totals: Record,
    batch: Record,
    lists: Ints,
) -> Times:
    """`entry` is in order, `totals` and `batch` are zeroed, and `lists` has room for three lists of requests.

    `replay` says what the others are.
    """
    n = len(entry)
    waiting, running, prefilling = borrowed(lists[0]), borrowed(lists[1]), borrowed(lists[2])
    state = State(costs, settings, totals, batch, borrowed(requests), waiting, running, prefilling)
    queued = np.zeros(n)
    seen, gaps = [0.0], [0.0]  # for each round of the loop: when it saw a result, and how long after the last
    arrived = interval = launches = 0
    now = gpu_free = until = -np.inf
    factor, totals.next_finish = 1.0, np.inf
    totals.oldest_idle = totals.newest_idle = totals.shut_at = -1
    in_flight = steady = False
    sent = send(clients, entry, 0, 0.0, now)

    while arrived < n or totals.waiting or totals.running or in_flight:
        previous = now
        totals.was_idle = not (totals.waiting or totals.running or in_flight)
        if totals.was_idle:
            now = max(now, entry[arrived])
        if now >= until:
            interval, now = resume(slowdown, interval, now)
            factor, until = slowdown.factor[interval], slowdown.since[interval + 1]
        while arrived < n and entry[arrived] <= now:
            queued[arrived] = now
            wait_queue.push_back(state, arrived)
            arrived += 1

        _next_batch(state, now)
        working = batch.decodes + batch.prefills > 0
        launches = launches + 1 if launches + 1 < len(noise) else 0
        eager = batch.prefill_tokens + batch.decodes > settings.max_cudagraph_capture_size
        launch = launch_time(costs, batch.prefill_tokens, eager, batch.decodes) * noise[launches] * working
        gpu = gpu_time(
            costs,
            settings.experts_half_read_at,
            batch.decodes + batch.prefills,
            batch.context,
            batch.prefill_tokens,
            batch.pairs,
        )
        gpu *= factor * working
        if settings.async_scheduling:
            now, gpu_free = max(now + launch, gpu_free), max(max(now, gpu_free) + gpu, now + launch)
            in_flight = working
        else:
            now += launch + gpu + (noise[launches] - 1) * costs.step * working
        seen.append(now)
        if len(blocks):
            blocked = settings.async_scheduling and blocks[len(seen) % len(blocks)]
            gaps.append((gpu_free if blocked else now) - previous)

        only_decodes = working and not (batch.prefills or batch.evicted)
        if steady and only_decodes and not totals.leaving:
            change = min(until, entry[arrived]) if arrived < n else until
            skipped = _repeat_decodes(state, change - now, gpu, factor)
            now, gpu_free = now + skipped, gpu_free + skipped
        steady = only_decodes
        scheduling.finish_decodes(state)
        sent = send(clients, entry, sent, totals.finished, now)

    times = Times(queued, np.empty(n), np.empty(n), np.empty(n), np.full(n, np.nan), entry)
    for i in range(n):
        request = requests[i]
        first, last = (
            request.first_round + settings.async_scheduling,
            request.last_round + settings.async_scheduling,
        )
        times.admitted[i], times.first[i], times.finish[i] = request.admitted, seen[first], seen[last]
        if len(blocks):
            worst = request.evicted_for
            for k in range(first + 1, last + 1):
                worst = max(worst, gaps[k])
            times.worst_gap[i] = worst
    return times


@compiled
def _next_batch(state: State, now: float) -> None:
    batch = state.batch
    state.totals.now = now
    state.totals.round += 1
    batch.budget, batch.evicted = state.settings.max_num_batched_tokens, False
    batch.decodes = batch.context = batch.prefills = batch.prefill_tokens = batch.pairs = 0
    policies.form_batch(int(state.settings.scheduler), state)
    if batch.prefills:
        scheduling.start_decodes(state)
    cache.evict_idle(state)


@compiled
def _repeat_decodes(state: State, within: float, gpu: float, factor: float) -> float:
    """Until someone arrives or finishes, all steps are alike. Takes them at once, and returns the time."""
    costs, totals, settings = state.costs, state.totals, state.settings
    overlap, growth = settings.async_scheduling, totals.tokens_per_step
    fitting = within / step_time(costs.decode_launch, gpu, overlap)
    room = cache.free_tokens(state) / growth
    steps = max(np.floor(min(totals.next_finish - totals.decode_steps, fitting, room)) - 1, 0.0)
    mean_gpu = (
        gpu_time(
            costs,
            settings.experts_half_read_at,
            state.batch.decodes,
            totals.context + growth * (steps - 1) / 2,
            0.0,
            0.0,
        )
        * factor
    )
    scheduling.advance_decodes(state, steps)
    return float(steps * step_time(costs.decode_launch, mean_gpu, overlap))
