"""The one list of a report's sections. Each is there if the diagnosis has something for it."""

from dataclasses import replace

from taillens.base.zones import Zone
from taillens.render.table import Table
from taillens.render.tables import fleet, latencies, model, requests, review
from taillens_diagnosis.core.results import Diagnosis

# The columns that do not fit in a terminal.
_WIDE = {
    "incidents": ("#",),
    "fleet": ("Requests",),
    "latencies": ("Definition",),
    "batches": ("Rank", "Evidence", "Replica"),
}


def sections(result: Diagnosis, zone: Zone, brief: bool, by_time: bool = False) -> dict[str, Table]:
    """In the order of reading. A terminal or a comment gets fewer rows, and nothing that is ordinary."""
    most_replicas, most_incidents, most_batches, most_ids = (8, 8, 3, 1) if brief else (50, 20, 10, 3)
    culprits = requests.notable(result.culprits) if brief else result.culprits
    found = {
        "incidents": fleet.incidents(result.incidents, zone, most_incidents, by_time),
        "phases": latencies.phases(result),
        "causes": latencies.causes(result),
        "days": review.days(result, zone),
        "error-budget": review.error_budget(result),
        "fleet": fleet.replicas(result.fleet, most_replicas),
        "latencies": latencies.latencies(result),
        "gateway": latencies.gateway(result) if result.outside or not brief else None,
        "histograms": latencies.histograms(result),
        "load": latencies.load(result),
        "batches": requests.batches(result.mixed_batches, zone, most_batches, most_ids),
        "culprits": requests.culprits(culprits[:most_batches]) if result.mixed_batches or not brief else None,
        "classes": None if brief else requests.classes(result),
        "tenants": requests.tenants(result) if len(result.tenants) > 1 else None,
        "behaviour": _behaviour(result, zone, most_replicas, brief),
        "fitted": None if brief else model.fitted(result.replicas[:most_replicas], zone),
        "conditions": None if brief else model.conditions(result.conditions),
    }
    shown = {name: table for name, table in found.items() if table and table.rows}
    for name, table in shown.items():
        same = ("Replica", "Replicas") if name in ("incidents", "batches") and not result.fleet else ()
        shown[name] = table.without(*same, *(_WIDE.get(name, ()) if brief else ()))
    return shown


def _behaviour(result: Diagnosis, zone: Zone, most: int, only_unusual: bool) -> Table:
    models = [each for each in result.replicas if model.is_unusual(each) or not only_unusual]
    models.sort(key=lambda each: each.changed is None)
    more = len(models) - most
    return replace(
        model.behaviour(models[:most], zone), note=f"--json has {more:,} more." if more > 0 else None
    )
