"""Rows are checked against each other when they are read, so a run that already holds a bad one recovers."""

from dataclasses import dataclass, replace

import pyarrow as pa

from taillens_data.joins.impossible import Limits, without_impossible
from taillens_data.joins.misdated import (
    Bulks,
    bulks_of,
    stray_warnings,
    without_misdated,
    without_misdated_rows,
)
from taillens_data.tables import Rows


@dataclass(frozen=True)
class Checks:
    """Limits that were computed from all requests, and can be applied to any subset."""

    bulks: Bulks
    limits: Limits
    set_aside: int
    warnings: tuple[str, ...]

    def applied(self, requests: pa.Table) -> pa.Table:
        return without_impossible(without_misdated(requests, self.bulks)[0], self.limits)[0]

    def noted(self, rows: Rows) -> Rows:
        """With the warnings about its requests, and without misdated steps and samples."""
        steps, of_steps = without_misdated_rows(rows.steps, "start_ns", "steps")
        samples, of_samples = without_misdated_rows(rows.samples, "time_ns", "samples")
        warnings = (*rows.warnings, *self.warnings, *of_steps, *of_samples)
        skipped = rows.skipped + self.set_aside
        return replace(rows, steps=steps, samples=samples, skipped=skipped, warnings=warnings)


def checked(requests: pa.Table) -> tuple[pa.Table, Checks]:
    """For whole requests, or a projection of them with its labels."""
    bulks = bulks_of(requests)
    dated, of_clocks = without_misdated(requests, bulks)
    limits = Limits.of(dated)
    possible, of_values = without_impossible(dated, limits)
    warnings = (*of_clocks, *stray_warnings(dated, bulks), *of_values)
    return possible, Checks(bulks, limits, requests.num_rows - dated.num_rows, warnings)
