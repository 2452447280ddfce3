"""Static batching: a batch starts when it is full or its oldest has waited enough, padded to its longest."""

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Ints
from taillens_diagnosis.simulator.clients import Clients, send
from taillens_diagnosis.simulator.compiled import entry_point
from taillens_diagnosis.simulator.costs import Costs, attention_pairs, gpu_time, launch_time
from taillens_diagnosis.simulator.engine import Settings, SlowdownProfile
from taillens_diagnosis.simulator.slowdown import resume
from taillens_diagnosis.simulator.state import Record
from taillens_diagnosis.simulator.workload import Times


@entry_point
def run(
    entry: Floats,
    clients: Clients,
    requests: Record,
    bucket: Ints,
    costs: Costs,
    settings: Settings,
    slowdown: SlowdownProfile,
    noise: Floats,
) -> Times:
    """`entry` is in order. The requests of one bucket have one priority."""
    n = len(entry)
    times = Times(entry, np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(n), entry)
    waiting, batch = np.empty(n, np.int64), np.empty(n, np.int64)
    in_bucket = np.zeros(bucket.max() + 1)
    n_waiting = arrived = interval = launches = 0
    now = -np.inf
    sent, finished = send(clients, entry, 0, 0.0, now), 0.0

    while arrived < n or n_waiting:
        interval, now = resume(slowdown, interval, now if n_waiting else max(now, entry[arrived]))
        while arrived < n and entry[arrived] <= now:
            waiting[n_waiting] = arrived
            in_bucket[bucket[arrived]] += 1
            n_waiting += 1
            arrived += 1
        chosen, due, best = -1, entry[arrived] if arrived < n else np.inf, np.inf
        for i in waiting[:n_waiting]:
            best = min(best, requests[i].priority)
        for i in waiting[:n_waiting]:
            if requests[i].priority == best:
                due = min(due, entry[i] + settings.max_wait)
                if due <= now or in_bucket[bucket[i]] >= settings.max_num_seqs:
                    chosen = bucket[i]
                    break
        if chosen < 0:
            now = due
            continue

        size = kept = 0
        prompt = output = context = pairs = 0.0
        for i in waiting[:n_waiting]:
            if bucket[i] == chosen and size < settings.max_num_seqs:
                request, batch[size], times.admitted[i] = requests[i], i, now
                size += 1
                prompt, output = max(prompt, request.prompt - request.cached), max(output, request.output)
                context += request.prompt
                pairs += attention_pairs(request.prompt - request.cached, request.cached)
            else:
                waiting[kept] = i
                kept += 1
        n_waiting = kept
        in_bucket[chosen] -= size
        if not settings.packed:
            context, pairs = size * prompt, size * attention_pairs(prompt, 0.0)

        for step in range(int(output)):
            interval, resumed = resume(slowdown, interval, now)
            tokens, read = (0.0, context + size * (step - 1)) if step else (size * prompt, 0.0)
            gpu = gpu_time(
                costs, settings.experts_half_read_at, float(size), read, tokens, 0.0 if step else pairs
            )
            jitter = noise[launches % len(noise)]
            launch = launch_time(costs, tokens, tokens > settings.max_cudagraph_capture_size) * jitter
            launches += 1
            previous, now = (
                now,
                resumed + launch + (jitter - 1) * costs.step + gpu * slowdown.factor[interval],
            )
            for i in batch[:size]:
                if not step:
                    times.first[i] = now
                elif step < requests[i].output:
                    times.worst_gap[i] = max(times.worst_gap[i], now - previous)
                if step < requests[i].output or settings.return_with_batch:
                    times.finish[i] = now
                finished += step + 1 == int(output if settings.return_with_batch else requests[i].output)
            sent = send(clients, entry, sent, finished, now)
    return times
