"""The tables of the model that was fitted to each replica, and of the run's conditions."""

from collections.abc import Mapping, Sequence

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.table import Cell, Table, in_percent
from taillens_diagnosis.core.results import ReplicaModel

_USUAL_SCHEDULER = "running_first"
SCHEDULERS = {
    _USUAL_SCHEDULER: "running requests first, then new prompts",
    "realtime_first": "real-time requests first",
    "prefill_first": "new prompts first, while answers wait",
    "mixed_chunks": "new prompts first, in the same steps as answers",
    "reserve_max_tokens": "admits a request once its longest answer would fit",
}


def fitted(models: Sequence[ReplicaModel], zone: Zone) -> Table:
    rows = [
        {
            "Replica": model.replica,
            f"From ({zone.label})": None if model.start_ns is None else zone.exact(model.start_ns)[:19],
            "Evidence": str(model.evidence),
            "Requests": model.requests,
            "Fit error, %": in_percent(model.fit_error),
            "Settings": phrases.assignments(model.settings),
            "Costs, ms": phrases.assignments({name: f"{ms:.3g}" for name, ms in model.costs_ms.items()}),
        }
        for model in models
    ]
    return Table.of("The fitted engine", rows)


def behaviour(models: Sequence[ReplicaModel], zone: Zone) -> Table:
    def row(model: ReplicaModel) -> dict[str, Cell]:
        hits, tokens, changed = model.cache_hit_rate, model.tokens_per_step, model.changed
        inferred = " (inferred)" if model.cache_hits_inferred else ""
        when = changed and f"{zone.exact(changed.time_ns)[:19]} {zone.label}"
        return {
            "Replica": model.replica,
            "Scheduling": model.scheduler and SCHEDULERS.get(model.scheduler, model.scheduler),
            "Found in the cache": None if hits is None else f"{hits:.0%} of prompt tokens{inferred}",
            "Speculative decoding": None if tokens is None else f"{tokens:.1f} tokens a step",
            "Setting that changed": f"{changed.setting}, at {when}" if changed else None,
        }

    rows = (row(model) for model in models if model.scheduler or is_unusual(model))
    return Table.of("How the engine works, as the model sees it", rows)


def conditions(known: Mapping[str, str]) -> Table:
    return Table("Conditions", ["Condition", "Value"], sorted(known.items()))


def is_unusual(model: ReplicaModel) -> bool:
    """Whether there is more to say than that it is a plain engine."""
    other_scheduler = model.scheduler not in (None, _USUAL_SCHEDULER)
    return bool(other_scheduler or model.cache_hit_rate or model.tokens_per_step or model.changed)
