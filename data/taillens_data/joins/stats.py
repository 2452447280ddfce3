"""Statistics of the joins. Those of a run's time slices add up to the run's."""

from collections import Counter
from dataclasses import dataclass, replace

import pyarrow as pa

from taillens_data.joins.arrays import translated, with_column
from taillens_data.tables import Rows


@dataclass(frozen=True)
class JoinStats:
    front_ends: frozenset[tuple[str, str]] = frozenset()  # each with an engine that it serves
    handovers: frozenset[tuple[str, str]] = frozenset()  # from a prefill replica to a decode replica
    lone: int = 0  # prefill halves without a decode half
    skewed: int = 0
    warnings: tuple[str, ...] = ()

    def __add__(self, other: "JoinStats") -> "JoinStats":
        return JoinStats(
            self.front_ends | other.front_ends,
            self.handovers | other.handovers,
            self.lone + other.lone,
            self.skewed + other.skewed,
            self.warnings + other.warnings,
        )

    def aliases(self) -> dict[str, str]:
        """Each front end that serves a single engine, and that engine."""
        engines = Counter(front_end for front_end, _ in self.front_ends)
        return {front_end: engine for front_end, engine in self.front_ends if engines[front_end] == 1}

    def under_engines(self, table: pa.Table) -> pa.Table:
        if not (aliases := self.aliases()):
            return table
        old, new = pa.array(list(aliases)), pa.array(list(aliases.values()))
        return with_column(table, "replica", translated(table["replica"], old, new))

    def unpaired(self, replicas: frozenset[str]) -> frozenset[str]:
        """The replicas that no record of the plug-in links to an engine."""
        return replicas - {name for pair in self.front_ends for name in pair}

    def linked(self, *replicas: str) -> tuple[str, ...]:
        """The replicas that may have stored a part of these replicas' requests."""
        names, links = set(replicas), self.front_ends | self.handovers
        while more := {name for link in links if names.intersection(link) for name in link} - names:
            names |= more
        return tuple(sorted(names))

    def noted(self, rows: Rows) -> Rows:
        warnings = [*rows.warnings, *dict.fromkeys(self.warnings)]
        if self.skewed:
            warnings.append(
                f"In {self.skewed:,} disaggregated requests decode seems to start before prefill ends, so "
                "the servers' clocks disagree. The time between the halves is left out of their latency."
            )
        if self.lone:
            warnings.append(
                f"{self.lone:,} requests have a prefill half but no decode half, and are left out. "
                "They may still be running; if not, collect the decode servers' spans too."
            )
        return replace(rows, skipped=rows.skipped + self.lone, warnings=tuple(warnings))
