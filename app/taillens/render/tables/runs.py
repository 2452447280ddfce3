"""The stored runs, as a table and as `taillens runs list --json` gives them."""

from collections.abc import Iterable, Mapping, Sequence

from taillens.base.zones import Zone
from taillens.render.table import Cell, Table
from taillens_data.markers import Marker
from taillens_data.runs import Run

_KEYS = ("name", "kind", "pinned", "requests", "steps", "samples", "first_ns", "last_ns")


def run_records(runs: Sequence[Run], markers: Mapping[str, Sequence[Marker]]) -> list[dict[str, object]]:
    return [
        {key: getattr(run, key) for key in _KEYS}
        | {"conditions": run.known_conditions, "markers": markers[run.name]}
        for run in runs
    ]


def runs_table(runs: Iterable[Run], zone: Zone) -> Table:
    rows: list[list[Cell]] = [
        [
            run.name,
            f"{run.kind}, pinned" if run.pinned else str(run.kind),
            run.requests,
            run.steps,
            run.samples,
            None if run.first_ns is None or run.last_ns is None else zone.range(run.first_ns, run.last_ns),
            run.known_conditions.get("note"),
        ]
        for run in runs
    ]
    return Table("", ["Run", "Kind", "Requests", "Steps", "Samples", "Arrivals", "Note"], rows).known()
