"""The parts of a diagnosis's report that have a row for each incident or replica."""

from dataclasses import replace

from taillens.base.zones import Zone
from taillens.render.tables import fleet, model
from taillens.render.terminal.layout import Report, table
from taillens_diagnosis.core.results import AnyDiagnosis

_MOST_ROWS = 8


def incidents_and_replicas(result: AnyDiagnosis) -> Report:
    incidents = fleet.incidents(result.incidents, Zone(), _MOST_ROWS)
    yield from table(incidents.without("#") if result.fleet else incidents.without("#", "Replicas"))
    replicas = fleet.replicas(result.fleet, _MOST_ROWS).without("Requests")
    replicas = replicas.compact(f"{replicas.title}, with {'P99s' if result.tail else 'times'} in ms")
    yield from table(replace(replicas, header=[name.removeprefix("P99 ") for name in replicas.header]))


def unusual_engines(result: AnyDiagnosis) -> Report:
    unusual = sorted(filter(model.is_unusual, result.replicas), key=lambda each: each.changed is None)
    listed = model.behaviour(unusual[:_MOST_ROWS], Zone())
    more = len(unusual) - _MOST_ROWS
    yield from table(replace(listed, note=f"--json has {more:,} more." if more > 0 else None))
