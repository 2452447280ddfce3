"""The stored runs, as `taillens runs list --json` gives them."""

from collections.abc import Mapping, Sequence

from taillens_data.markers import Marker
from taillens_data.runs import Run

_KEYS = ("name", "kind", "pinned", "requests", "steps", "samples", "first_ns", "last_ns")


def run_records(runs: Sequence[Run], markers: Mapping[str, Sequence[Marker]]) -> list[dict[str, object]]:
    return [
        {key: getattr(run, key) for key in _KEYS}
        | {"conditions": run.known_conditions, "markers": markers[run.name]}
        for run in runs
    ]
