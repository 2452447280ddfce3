"""Replays the prefill pool of a disaggregated deployment, which hands each request on to its decoder."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taillens_data.errors import InputError
from taillens_diagnosis.core.arrays import MS, Floats
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.fit.timeline import SLACK_STEPS, RequestTimeline
from taillens_diagnosis.ledger.explanation import Changes
from taillens_diagnosis.ledger.halves import lead_ms, usual_pull
from taillens_diagnosis.simulator import router
from taillens_diagnosis.simulator.engine import LIMITS, NO_SLOWDOWN, Engine
from taillens_diagnosis.simulator.noise import launch_noise
from taillens_diagnosis.simulator.replay import alone, replay
from taillens_diagnosis.whatif.engines import changed_engine
from taillens_diagnosis.whatif.perturbations import Perturbation
from taillens_diagnosis.whatif.replay_case import PrefillPool, ReplayCase

ASSUMED_US_PER_TOKEN = 6.0  # a 70B model's 320 kB a token, over a link of 400 Gbit/s
_PREFILL_COSTS = ("prefill_token", "attention", "prefill_launch", "eager_launch")
_PREFILL_SETTINGS = (*LIMITS[:2], "max_cudagraph_capture_size", "shared_prefix_tokens")


def whole_case(case: ReplayCase, pool: PrefillPool, traffic: Traffic, computed: Floats) -> ReplayCase:
    """A decoder's case, as that of whole requests on an engine that could prefill them too."""
    requests, engine = case.requests, case.engine
    costs = engine.costs._replace(**{name: getattr(pool.engine.costs, name) for name in _PREFILL_COSTS})
    # Each fit is sure of a whole prefill's time, but not of how much of it is the base step.
    fixed = pool.engine.costs.step - pool.engine.costs.prefill_overlap
    costs = costs._replace(prefill_overlap=float(np.clip(costs.step - fixed, 0, costs.step)))
    settings = {name: getattr(pool.engine.settings, name) for name in _PREFILL_SETTINGS}
    lead = np.sum(list(lead_ms(traffic).values()), axis=0)[requests.row]
    split, arrival = lead > 0, requests.arrival - lead
    cached = np.where(split, np.nan_to_num(requests.prompt - computed[requests.row]), requests.cached)
    entry = np.where(split, arrival + pool.engine.costs.frontend_overhead, requests.entry)
    whole = replace(requests, arrival=arrival, entry=entry, cached=cached, reusable=cached, split=split)
    handover = float(
        np.median((requests.entry - requests.arrival + usual_pull(traffic)[requests.row] / MS)[split])
    )
    engine = replace(engine, costs=costs).with_limits(**settings)
    return replace(case, requests=whole, engine=engine, pool=replace(pool, handover=handover))


def changed_pool(case: ReplayCase, changes: Changes) -> PrefillPool | None:
    """Of the whole deployment. A new one has engines like this replica's."""
    pool, wanted = case.pool, changes.get("prefill_replicas")
    if wanted == 0 or not (pool or wanted):
        if "kv_transfer_us_per_token" in changes:
            raise InputError("kv_transfer_us_per_token needs a prefill pool; set prefill_replicas too.")
        return None
    if pool is None:
        # A decoder starts a pull in one step, and sees in the next that it is done.
        handover = case.engine.costs.frontend_overhead + SLACK_STEPS * case.requests.step
        engine = replace(case.engine, slowdown=NO_SLOWDOWN).with_limits(**dict.fromkeys(LIMITS[2:], np.inf))
        pool = PrefillPool(engine, 0, router.ROUND_ROBIN, handover, ASSUMED_US_PER_TOKEN)
    return replace(
        pool,
        engine=changed_engine(pool.engine, {name: changes[name] for name in LIMITS[:2] if name in changes}),
        replicas=wanted or pool.replicas,
        routing=changes.get("routing", pool.routing),
        us_per_token=changes.get("kv_transfer_us_per_token", pool.us_per_token),
    )


def on_pools(case: ReplayCase, pool: PrefillPool | None) -> ReplayCase:
    """With a pool the arrivals stay as they were, even those of a closed loop."""
    requests = case.requests
    if not pool:
        return replace(case, requests=replace(requests, hold=requests.hold * ~requests.split))
    split = requests.split if case.pool else np.ones_like(requests.split)
    return replace(case, requests=replace(requests, split=split, clients=requests.clients + np.inf))


def as_decoder(requests: RequestTimeline, engine: Engine) -> Engine:
    """The last token of a prompt is launched as a decode is."""
    return (
        replace(engine, costs=engine.costs._replace(prefill_launch=0.0)) if requests.split.all() else engine
    )


def handed_over(
    cases: Sequence[ReplayCase], pool: PrefillPool, perturbation: Perturbation
) -> list[RequestTimeline]:
    """Each case's requests as its decoder gets them."""
    every = RequestTimeline.concat([case.requests for case in cases])
    rows = np.flatnonzero(every.split)
    rows = rows[np.argsort(every.entry[rows], kind="stable")]
    prompts = replace(every.take(rows).with_output(np.ones(len(rows))), hold=np.zeros(len(rows)))
    engine = perturbation.applied_to(
        replace(cases[0], engine=pool.engine, usual=cases[0].usual._replace(sequences=0, context=0))
    )
    replica = router.route(pool.routing, prompts, alone(prompts, engine).prefill, np.ones(pool.replicas))
    ready, noise = every.entry.copy(), launch_noise(engine.jitter, perturbation.seed)
    for own in (replica == each for each in range(pool.replicas)):
        times = replay(prompts.take(own).sorted_into(engine.queues), engine, noise)
        ready[rows[own]] = times.first + pool.handover
    ready_by_case = np.split(ready, np.cumsum([len(case.requests) for case in cases])[:-1])
    return [_pulled(case.requests, own, pool) for case, own in zip(cases, ready_by_case, strict=True)]


def _pulled(requests: RequestTimeline, ready: Floats, pool: PrefillPool) -> RequestTimeline:
    hold = requests.hold
    if pool.us_per_token is not None:  # a decoder's link moves one prompt after another
        order = np.argsort(ready, kind="stable")
        moving = (requests.prompt * requests.split * pool.us_per_token / 1000)[order]
        total, hold = np.cumsum(moving), np.empty(len(order))
        hold[order] = total + np.maximum.accumulate(ready[order] - (total - moving)) - ready[order]
        # A short pull is done within the steps that the handover takes anyway.
        hold = np.maximum(hold - requests.step, 0) * requests.split
    cached = np.where(requests.split, requests.prompt - 1, requests.cached)
    return replace(requests, entry=ready, hold=hold, cached=cached, shared=requests.shared * ~requests.split)
