"""What the joins found. The statistics of a window's partitions add up to those of the window."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa

from taillens_data.joins.arrays import translated, with_column
from taillens_data.tables import Rows


@dataclass(frozen=True)
class JoinStats:
    front_ends: frozenset[tuple[str, str]] = frozenset()  # each with an engine that it serves
    prefilling: frozenset[str] = frozenset()  # the replicas that handed a request over to another
    set_aside: int = 0  # the requests that were left out
    warnings: tuple[str, ...] = ()
    # For each warning about some requests, which go in its `{}`: how many they are, and the first.
    flawed: Mapping[str, tuple[int, str]] = field(default_factory=dict)

    @classmethod
    def about(cls, requests: pa.Table, warning: str) -> "JoinStats":
        if not requests.num_rows:
            return cls()
        has_ids = "request_id" in requests.column_names
        first = (
            f"{requests['request_id'][0].as_py()!r}" if has_ids else f"on {requests['replica'][0].as_py()!r}"
        )
        return cls(flawed={warning: (requests.num_rows, first)})

    def __add__(self, other: "JoinStats") -> "JoinStats":
        flawed = dict(self.flawed)
        for warning, (count, first) in other.flawed.items():
            before, earliest = flawed.get(warning, (0, first))
            flawed[warning] = before + count, earliest
        return JoinStats(
            self.front_ends | other.front_ends,
            self.prefilling | other.prefilling,
            self.set_aside + other.set_aside,
            self.warnings + other.warnings,
            flawed,
        )

    def preferring(self, name: str | None) -> "JoinStats":
        """If `name` is a front end, its engine is renamed to that."""
        aliases = self.aliases()
        if name not in aliases or name is None:
            return self
        engine = aliases[name]
        pairs = {(old, name if new == engine else new) for old, new in aliases.items() if old != name}
        return replace(self, front_ends=frozenset({*pairs, (engine, name)}))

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

    def noted(self, rows: Rows) -> Rows:
        warnings = [*rows.warnings, *dict.fromkeys(self.warnings)]
        for warning, (count, first) in self.flawed.items():
            which = f"1 request ({first})" if count == 1 else f"{count:,} requests (first {first})"
            warnings.append(warning.format(which))
        return replace(rows, skipped=rows.skipped + self.set_aside, warnings=tuple(warnings))
