"""The rows that a diagnosis reads, and the ledger that is made of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import MappingProxyType

import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Rows, Signal
from taillens_diagnosis.core.arrays import Mask
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.ledger.peers import Peers
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.measure.selection import Scope, Selection, select
from taillens_diagnosis.table.ledger import Ledger
from taillens_diagnosis.table.partition import Builder
from taillens_diagnosis.table.past import Served, against_past
from taillens_diagnosis.table.survey import Map


class Dataset:
    """Joined rows in memory, which are one partition. The app extends it for windows too large for that."""

    is_large = False
    _past: Mapping[str, Peers] = MappingProxyType({})  # of the latest ledger

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    @property
    def rows(self) -> Rows:
        return self._rows

    @property
    def conditions(self) -> Mapping[str, str]:
        return self.rows.conditions

    def select(self, options: AnalysisOptions) -> Selection:
        return select(self.rows, options)

    def ledger(self, selection: Selection, options: AnalysisOptions) -> Ledger:
        with self.workers() as spread:
            builder = Builder(self.rows, options, map=spread)
            partition, tables = builder.in_memory(selection.chosen)
            [past] = against_past([partition], lambda paces: self.earlier_speeds(paces, options, spread))
            if past:
                self._past = past
                partition, tables = replace(builder, past=past).in_memory(selection.chosen)
        return Ledger(selection, options.slo, [partition], tables)

    def discard_ledger(self) -> None:
        """Nothing is kept here."""

    def gaps(self, selection: Selection, options: AnalysisOptions) -> Gaps:
        return Gaps.of(selection.everything, selection.chosen, self.rows.steps)

    def replica_ledgers(
        self, options: AnalysisOptions, scope: Scope, around_ns: int | None = None
    ) -> Iterator[tuple[ReplicaLedger, Mask]]:
        """The ledger keeps no model, so these are fitted again. See `Builder.replica_ledgers`."""
        with self.workers() as spread:
            yield from Builder(self.rows, options, past=dict(self._past), map=spread).replica_ledgers(
                scope, around_ns
            )

    def samples(self, signals: Sequence[Signal]) -> pa.Table:
        return self.rows.samples.filter(pc.field("name").isin(list(map(str, signals))))

    def requests_at(self, arrivals_ns: Sequence[int]) -> pa.Table:
        """All columns of the requests that arrived at just these times."""
        return self.rows.requests.filter(pc.field("arrival_ns").isin(pa.array(arrivals_ns, pa.int64())))

    def workers(self) -> AbstractContextManager[Map]:
        return nullcontext(map)

    def earlier_speeds(
        self, paces_ms: Mapping[Served, float], options: AnalysisOptions, spread: Map
    ) -> Mapping[Served, Speed]:
        """Nothing is known here of the time before the rows."""
        return {}
