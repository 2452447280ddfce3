"""The rows that a diagnosis reads, and the ledger that is made of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Rows, Signal
from taillens_diagnosis.core.arrays import Mask
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.fit.speed import Speed
from taillens_diagnosis.ledger.replica import ReplicaLedger
from taillens_diagnosis.measure.metrics import Gaps
from taillens_diagnosis.measure.selection import Selection, select
from taillens_diagnosis.table.ledger import Ledger
from taillens_diagnosis.table.partition import Builder, Partition
from taillens_diagnosis.table.past import Served, against_past
from taillens_diagnosis.table.survey import Map


class Dataset:
    """Joined rows in memory, which are one partition. The app extends it for windows too large for that."""

    is_large = False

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
                partition, tables = replace(builder, past=past).in_memory(selection.chosen)
        return Ledger(selection, options.slo, [partition], tables)

    def discard_ledger(self) -> None:
        """Nothing is kept here."""

    def gaps(self, selection: Selection, options: AnalysisOptions) -> Gaps:
        return Gaps.of(selection.everything, selection.chosen, self.rows.steps)

    def replica_ledgers(
        self, ledger: Ledger, replica: str | None = None, around_ns: int | None = None
    ) -> Iterator[tuple[ReplicaLedger, Mask]]:
        """The ledger keeps no model, so these are fitted again. See `Builder.replica_ledgers`."""
        partitions, scope = ledger.partitions, ledger.selection.scope
        if around_ns is not None:
            begun = sum((each.interval.since_ns or 0) <= around_ns for each in partitions)
            partitions = [partitions[max(begun - 1, 0)]]
        replica = replica or scope.window.replica
        with self.workers() as spread:
            for partition in partitions:
                as_fitted = (
                    each for each in partition.peer_groups if ledger.names.get(each, each) == replica
                )
                own = replace(scope, window=replace(scope.window, replica=next(as_fitted, replica)))
                yield from self.builder_of(partition, spread).replica_ledgers(own, around_ns)

    def builder_of(self, partition: Partition, spread: Map) -> Builder:
        return Builder(self.rows, partition.options, past=partition.past, map=spread)

    def samples(self, signals: Sequence[Signal]) -> pa.Table:
        return self.rows.samples.filter(pc.field("name").isin(list(map(str, signals))))

    def workers(self) -> AbstractContextManager[Map]:
        return nullcontext(map)

    def earlier_speeds(
        self, paces_ms: Mapping[Served, float], options: AnalysisOptions, spread: Map
    ) -> Mapping[Served, Speed]:
        """Nothing is known here of the time before the rows."""
        return {}
