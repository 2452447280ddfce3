"""The tables of the model that was fitted to each replica, and of the run's conditions."""

from collections.abc import Mapping, Sequence

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.table import Cell, Table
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
    header = ["Replica", f"From ({zone.label})", "Evidence", "Requests", "Fit error, %"]
    rows: list[list[Cell]] = [
        [
            model.replica,
            None if model.start_ns is None else zone.exact(model.start_ns)[:19],
            str(model.evidence),
            model.requests,
            None if model.fit_error is None else round(model.fit_error * 100, 1),
            phrases.assignments(model.settings),
            phrases.assignments({name: f"{ms:.3g}" for name, ms in model.costs_ms.items()}),
        ]
        for model in models
    ]
    return Table("The fitted engine", [*header, "Settings", "Costs, ms"], rows)


def behaviour(models: Sequence[ReplicaModel], zone: Zone) -> Table:
    rows: list[list[Cell]] = [
        [
            model.replica,
            model.scheduler and SCHEDULERS.get(model.scheduler, model.scheduler),
            None
            if model.cache_hit_rate is None
            else f"{model.cache_hit_rate:.0%} of prompt tokens" + " (inferred)" * model.cache_hits_inferred,
            None if model.tokens_per_step is None else f"{model.tokens_per_step:.1f} tokens a step",
            f"{model.changed.setting}, at {zone.exact(model.changed.time_ns)[:19]} {zone.label}"
            if model.changed
            else None,
        ]
        for model in models
        if model.scheduler or is_unusual(model)
    ]
    header = ["Replica", "Scheduling", "Found in the cache", "Speculative decoding", "Setting that changed"]
    return Table("How the engine works, as the model sees it", header, rows).known()


def conditions(known: Mapping[str, str]) -> Table:
    return Table("Conditions", ["Condition", "Value"], sorted(known.items()))


def is_unusual(model: ReplicaModel) -> bool:
    """Whether there is more to say than that it is a plain engine."""
    other_scheduler = model.scheduler not in (None, _USUAL_SCHEDULER)
    return bool(other_scheduler or model.cache_hit_rate or model.tokens_per_step or model.changed)
