"""SGLang: a step holds only prefills whenever any can run, so decodes stand still through a long prompt.

Admission keeps a share of the running requests' possible output free. That share falls with each decode
step, and rises again when it proves too small and a request is retracted.
"""

import numpy as np

from taillens_diagnosis.simulator import cache, scheduling, wait_queue
from taillens_diagnosis.simulator.compiled import compiled
from taillens_diagnosis.simulator.state import Record, State

# SGLang's defaults.
FIRST_RATIO = 0.7  # of the possible output, for which KV cache is kept free at first
LEAST_RATIO = 0.098  # and in the end. These five values are SGLang's
_DECAY_STEPS = 600  # decode steps in which it falls from the first to the least
MOST_ALLOWANCE = 4096  # tokens of output that are allowed for
_RETRACTION_MARGIN = 20  # tokens a request


@compiled
def form_batch(state: State) -> None:
    prefill(state)
    if not state.batch.prefills:
        decode(state)


@compiled
def prefill(state: State) -> None:
    totals = state.totals
    if totals.was_idle:
        totals.reserve_ratio, totals.reserve_since = FIRST_RATIO, totals.decode_steps
    if totals.prefilling:
        i = state.prefilling[0]
        if totals.running > 1 and scheduling.next_chunk(state, i, np.inf) > cache.free_tokens(state):
            return
        scheduling.prefill(state, i, np.inf)
    while totals.shut_at != totals.finished and scheduling.has_budget(state):
        head = state.requests[state.waiting[0]]
        needed = cache.needed_tokens(head) + _allowance(head, head.to_compute) + 1
        fits = not totals.running + totals.leaving or needed <= _room(state)
        if fits and scheduling.has_slot(state):
            scheduling.prefill(state, scheduling.admit(state), np.inf)
        else:
            totals.shut_at = totals.finished  # until a request leaves


@compiled
def decode(state: State) -> None:
    while not scheduling.decodes_fit(state) and state.totals.running > state.totals.prefilling:
        _retract(state)
    scheduling.decode_all(state)


@compiled
def _allowance(request: Record, tokens: float) -> float:
    """For the output that may follow so many tokens."""
    return float(min(request.max_tokens + request.prompt - tokens, MOST_ALLOWANCE))


@compiled
def _room(state: State) -> float:
    totals, room = state.totals, cache.free_tokens(state)
    if np.isinf(room):
        return room
    decay = (FIRST_RATIO - LEAST_RATIO) * (totals.decode_steps - totals.reserve_since) / _DECAY_STEPS
    ratio = max(totals.reserve_ratio - decay, LEAST_RATIO)
    for k in range(totals.running):
        request = state.requests[state.running[k]]
        if np.isinf(request.last_step):
            room -= _allowance(request, request.to_compute)
        else:
            room -= ratio * _allowance(request, scheduling.length(state, request) + 1)
    return room


@compiled
def _retract(state: State) -> None:
    """The request with the least output, and then the longest prompt, joins the back of the queue."""
    totals, victim, least = state.totals, 0, (np.inf, 0.0)
    produced = allowed = 0.0
    for k in range(totals.running):
        request = state.requests[state.running[k]]
        if np.isfinite(request.last_step):
            output = scheduling.length(state, request) + 1 - request.prompt
            produced, allowed = produced + output + _RETRACTION_MARGIN, allowed + request.max_tokens
            if (output, -request.prompt) < least:
                victim, least = k, (output, -request.prompt)
    i = scheduling.preempt(state, victim, False)
    wait_queue.push_back(state, i)
    produced, allowed = produced - least[0] - _RETRACTION_MARGIN, allowed - state.requests[i].max_tokens
    totals.reserve_ratio, totals.reserve_since = min(produced / (allowed + 1), 1.0), totals.decode_steps
    totals.shut_at = -1
