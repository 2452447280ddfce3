"""Runs a workload on an engine."""

from collections.abc import Callable

import numpy as np

from taillens_diagnosis.core.arrays import Floats, Mask
from taillens_diagnosis.simulator import continuous, own_work, static
from taillens_diagnosis.simulator.clients import OPEN_LOOP, Clients
from taillens_diagnosis.simulator.costs import Costs
from taillens_diagnosis.simulator.engine import Engine, Settings
from taillens_diagnosis.simulator.own_work import OwnWork
from taillens_diagnosis.simulator.policies import POLICIES
from taillens_diagnosis.simulator.state import BATCH, REQUEST, TOTALS, Record
from taillens_diagnosis.simulator.workload import Times, Workload, last_turns

NO_NOISE = np.ones(1)
_NO_GAPS = np.zeros(0, dtype=np.bool_)
_GIVEN = [name for name in REQUEST.names or () if name in Workload.__dataclass_fields__]
_TYPES: list[Callable[..., object]] = [
    POLICIES.index if isinstance(default, str) else type(default) for default in Settings()
]


def replay(
    workload: Workload,
    engine: Engine,
    noise: Floats = NO_NOISE,
    blocks: Mask = _NO_GAPS,
    clients: Clients = OPEN_LOOP,
) -> Times:
    """The workload may come in any order, and the times follow it.

    `noise` multiplies successive launch times, which without async scheduling are part of a step's base cost.
    A launch that `blocks` returns only when its own step is done. That holds back the result before it,
    which lengthens a gap but no request. Worst gaps are a third of the work, and unknown without `blocks`.
    With `clients`, they send the workload in its order, and its entries and holds do not count.
    """
    hold = 0.0 if len(clients.limit) else workload.hold
    entry = np.full(len(workload), np.inf) if len(clients.limit) else workload.entry + hold
    if not len(entry):
        return Times(*[entry] * len(Times._fields))
    order = np.argsort(entry, kind="stable") if (entry[1:] < entry[:-1]).any() else slice(None)
    entry, requests = np.array(entry[order]), _requests(workload, order)
    costs, settings = _typed(engine)
    if settings.static:
        pairs = np.c_[workload.priority, workload.bucket][order]
        bucket = np.ravel_multi_index(tuple((pairs - pairs.min(axis=0)).T), np.ptp(pairs, axis=0) + 1)
        costs = costs._replace(prefill_overlap=0.0)
        times = static.run(entry, clients, requests, bucket, costs, settings, engine.slowdown, noise)
    else:
        if settings.evicts_sessions:
            requests["last_turn"] = last_turns(workload.session[order])
        totals, batch = np.zeros(1, TOTALS)[0], np.zeros(1, BATCH)[0]
        lists = np.empty((3, len(entry)), np.int64)
        times = continuous.run(
            entry, clients, requests, costs, settings, engine.slowdown, noise, blocks, totals, batch, lists
        )
    if not isinstance(order, slice):
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        times = Times(*(each[back] for each in times))
    return times._replace(queued=times.queued - hold, entry=times.entry - hold)


def alone(workload: Workload, engine: Engine) -> OwnWork:
    return own_work.run(_requests(workload, slice(None)), *_typed(engine))


def warm_up() -> None:
    """Compiles the simulator, which takes seconds once after an install, or loads it from the cache."""
    one = np.ones(1)
    workload, costs = Workload.of(one, one, one * 0, one), Costs(*[1.0] * len(Costs._fields))
    alone(workload, Engine(costs, Settings()))
    for is_static in (False, True):
        replay(workload, Engine(costs, Settings(static=is_static)))


def _requests(workload: Workload, order: np.ndarray | slice) -> Record:
    requests = np.zeros(len(workload), REQUEST)
    for name in _GIVEN:
        requests[name] = getattr(workload, name)[order]
    requests["to_compute"] = requests["prompt"]
    requests["last_turn"] = -1
    requests["tokens_per_step"] = np.maximum((workload.output - 1) / np.maximum(workload.decode_steps, 1), 1)[
        order
    ]
    requests["last_step"] = requests["admitted"] = np.inf
    return requests


def _typed(engine: Engine) -> tuple[Costs, Settings]:
    """One type for each field, or numba would compile again for a whole number."""
    typed = (convert(value) for convert, value in zip(_TYPES, engine.settings, strict=True))
    return Costs(*map(float, engine.costs)), Settings._make(typed)
