"""The ledger of a run: its replicas' ledgers, addressed by the run's own rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from taillens_data.tables import Rows
from taillens_diagnosis.core.arrays import Floats, Ints, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.ledger.blame import Blame
from taillens_diagnosis.ledger.peers import NO_PEERS, Peers
from taillens_diagnosis.ledger.replica import ReplicaLedger, replica_ledgers
from taillens_diagnosis.measure.selection import Selection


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
            own = np.flatnonzero(wanted[rows] & replica.own)
            if len(own):
                for cause, ms in replica.causes_ms(metric, own).items():
                    parts[cause][place[rows[own]]] = ms
        return parts

    @property
    def computed_tokens(self) -> Floats:
        computed = np.full(len(self.traffic), np.nan)
        for replica, rows in self.each():
            computed[rows[replica.own]] = replica.computed_tokens[replica.own]
        return computed

    @property
    def delayed_by_peers_ms(self) -> Floats:
        delay = np.zeros(len(self.traffic))
        for replica, rows in self.each():
            delay[rows[replica.own]] = replica.delayed_by_peers_ms[replica.own]
        return delay

    def blame(self) -> Blame:
        """Every pair of a selected victim and a culprit, with the delay in ms."""
        victims, culprits, delays = [], [], []
        for replica, rows in self.each():
            blame = replica.blame(self.selection.chosen[rows])
            victims.append(rows[blame.victim])
            culprits.append(rows[blame.culprit])
            delays.append(blame.delay)
        return Blame(np.concatenate(victims), np.concatenate(culprits), np.concatenate(delays))


def build_ledger(
    rows: Rows,
    selection: Selection,
    options: AnalysisOptions,
    replica: str | None = None,
    peers: Mapping[str, Peers] | None = None,
) -> Ledger:
    if replica is not None:
        selection = selection.on_replica(replica)
    pieces = [
        (ledger, members)
        for own, members in by_replica(rows, selection)
        for ledger in replica_ledgers(
            own,
            selection.everything.take(members),
            options,
            selection.chosen[members],
            (peers or {}).get(own.requests["replica"][0].as_py(), NO_PEERS),
        )
    ]
    return Ledger(selection, tuple(ledger for ledger, _ in pieces), tuple(members for _, members in pieces))


def pool_ledger(rows: Rows, selection: Selection, options: AnalysisOptions, peers: Peers) -> Ledger:
    """`rows` are those of one pool of short-lived replicas."""
    ledgers = replica_ledgers(rows, selection.everything, options, selection.chosen, peers)
    return Ledger(selection, tuple(ledgers), (np.arange(len(selection.everything)),))


def by_replica(rows: Rows, selection: Selection) -> Iterator[tuple[Rows, Ints]]:
    """Each replica with a selected request: all its rows, and their places in `selection.everything`."""
    everything = selection.everything
    for name in sorted(pc.unique(selection.traffic.table["replica"]).to_pylist()):
        members, mine = everything.where("replica", name), pc.field("replica") == name
        requests = everything.take(members).table
        own = replace(
            rows, requests=requests, steps=rows.steps.filter(mine), samples=rows.samples.filter(mine)
        )
        yield own, np.flatnonzero(members)
