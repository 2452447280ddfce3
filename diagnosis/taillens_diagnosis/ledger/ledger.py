"""The ledger of a run: its replicas' ledgers, addressed by the run's own rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from taillens_data.tables import Rows
from taillens_diagnosis.arrays import Floats, Ints, Mask
from taillens_diagnosis.causes import Cause
from taillens_diagnosis.ledger.blame import Blame
from taillens_diagnosis.ledger.replica import ReplicaLedger, replica_ledger
from taillens_diagnosis.question import Question
from taillens_diagnosis.selection import Selection
from taillens_diagnosis.slo import Metric
from taillens_diagnosis.traffic import Traffic


@dataclass(frozen=True)
class Ledger:
    """Rows are those of `selection.everything`. A replica with no selected request is left out."""

    selection: Selection
    replicas: tuple[ReplicaLedger, ...]
    rows: tuple[Ints, ...]  # of each replica

    @property
    def traffic(self) -> Traffic:
        return self.selection.everything

    def each(self) -> Iterator[tuple[ReplicaLedger, Ints]]:
        return zip(self.replicas, self.rows, strict=True)

    def causes_ms(self, metric: Metric, wanted: Mask) -> dict[Cause, Floats]:
        """For the wanted requests, in order. They must be selected ones whose metric is known."""
        place = np.cumsum(wanted) - 1
        parts = {cause: np.zeros(int(wanted.sum())) for cause in Cause}
        for replica, rows in self.each():
            own = np.flatnonzero(wanted[rows])
            if len(own):
                for cause, ms in replica.causes_ms(metric, own).items():
                    parts[cause][place[rows[own]]] = ms
        return parts

    def long_prompt(self) -> Mask:
        return self._gather([replica.long_prompt for replica in self.replicas])

    def long_output(self) -> Mask:
        return self._gather([replica.long_output for replica in self.replicas])

    def blame(self) -> Blame:
        """Every pair of a selected victim and a culprit, with the delay in ms."""
        nobody = np.empty(0, dtype=np.int64)
        victims, culprits, delays = [nobody], [nobody], [np.empty(0)]
        for replica, rows in self.each():
            if replica.account:
                trace, blame = replica.account.model.scene.trace, replica.account.blame
                victims.append(rows[trace.row[blame.victim]])
                culprits.append(rows[trace.row[blame.culprit]])
                delays.append(blame.delay * trace.clock.unit_ms)
        victim = np.concatenate(victims)
        chosen = self.selection.chosen[victim]
        return Blame(victim[chosen], np.concatenate(culprits)[chosen], np.concatenate(delays)[chosen])

    def _gather(self, flags: list[Mask]) -> Mask:
        gathered = np.zeros(len(self.traffic), dtype=np.bool_)
        for rows, values in zip(self.rows, flags, strict=True):
            gathered[rows] = values
        return gathered


def build_ledger(rows: Rows, selection: Selection, question: Question) -> Ledger:
    everything = selection.everything
    names = sorted(pc.unique(selection.traffic.table["replica"]).to_pylist())
    members = [np.flatnonzero(everything.where("replica", name)) for name in names]
    replicas = (
        replica_ledger(name, _of_replica(rows, name), everything.take(own), question)
        for name, own in zip(names, members, strict=True)
    )
    return Ledger(selection, tuple(replicas), tuple(members))


def _of_replica(rows: Rows, name: str) -> Rows:
    mine = pc.field("replica") == name
    return replace(rows, steps=rows.steps.filter(mine), samples=rows.samples.filter(mine))
