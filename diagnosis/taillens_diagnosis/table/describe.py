"""A replica's model, as it is reported."""

from collections.abc import Callable
from functools import partial

import numpy as np

from taillens_diagnosis.core.arrays import Mask, known
from taillens_diagnosis.core.intervals import Intervals, union
from taillens_diagnosis.core.results import Disruption, ReplicaModel
from taillens_diagnosis.fit.fitted_replay import FittedReplay
from taillens_diagnosis.fit.model import Model
from taillens_diagnosis.fit.slow_factor import slow_factor
from taillens_diagnosis.fit.stated import describe_costs, describe_settings
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure.unseen import adapter_slots


def describe(ledger: ReplicaLedger, chosen: Mask) -> ReplicaModel:
    model = ledger.attribution.model if ledger.attribution else None
    peers = ledger.attribution.replays.peers if ledger.attribution else None
    hot = peers.load[peers.load > 1] if peers else np.empty(0)
    slots = adapter_slots(ledger.rows.samples) if model and model.overtaken.any() else None
    arrivals = known(ledger.traffic.arrival[chosen])
    prompt, output = (
        int(tokens) if np.isfinite(tokens) else None
        for tokens in (ledger.long_prompt_tokens, ledger.long_output_tokens)
    )
    return ReplicaModel(
        replica=ledger.name,
        start_ns=ledger.traffic.epoch_ns(arrivals.min()) if len(arrivals) else None,
        end_ns=ledger.traffic.epoch_ns(arrivals.max()) if len(arrivals) else None,
        evidence=ledger.evidence,
        requests=int(chosen.sum()),
        long_prompt_tokens=prompt,
        long_output_tokens=output,
        fit_error=model.error if model else None,
        costs_ms=describe_costs(model.fitted) if model else {},
        settings=(describe_settings(model.fitted) if model else {})
        | ({"max_loras": str(slots)} if slots else {}),
        stalls=_intervals(model, model.stalls, chosen) if model else (),
        slow_steps=_intervals(model, union(*model.slow), chosen, partial(slow_factor, model))
        if model
        else (),
        scheduler=model.fitted.settings.scheduler if model and not model.batches else None,
        tokens_per_step=_tokens_per_step(model.fitted) if model else None,
        cache_hit_rate=_hit_rate(ledger, chosen),
        cache_hits_inferred=bool(model and model.infers_hits),
        changed=ledger.change,
        slower_than_peers=peers.slower if peers else None,
        times_even_load=float(np.median(hot)) if len(hot) else None,
        steps_with=peers.steps_with if peers else (),
        frontend_pauses=_intervals(model, model.held.frontend_pauses, chosen) if model else (),
    )


def _tokens_per_step(fitted: FittedReplay) -> float | None:
    timeline = fitted.timeline
    return (
        float((timeline.output - 1).sum() / max(timeline.decode_steps.sum(), 1))
        if fitted.settings.draft_tokens
        else None
    )


def _hit_rate(ledger: ReplicaLedger, chosen: Mask) -> float | None:
    counted = chosen & ~np.isnan(ledger.computed_tokens)
    asked, computed = ledger.traffic.prompt_tokens[counted].sum(), ledger.computed_tokens[counted].sum()
    recorded = ledger.traffic.table["cached_tokens"].null_count < len(ledger.traffic)
    return float(1 - computed / asked) if asked > computed or (recorded and asked) else None


def _intervals(
    model: Model, found: Intervals, chosen: Mask, slower: Callable[[float, float], float | None] | None = None
) -> tuple[Disruption, ...]:
    """Those that a selected request was in flight for."""
    timeline = model.fitted.timeline
    mine = chosen[timeline.row]
    felt = union(timeline.arrival[mine], timeline.end[mine]).covered(*found) > 0
    return tuple(
        Disruption(
            timeline.clock.epoch_ns(start), timeline.clock.epoch_ns(end), slower and slower(start, end)
        )
        for start, end in zip(found.start[felt], found.end[felt], strict=True)
    )
