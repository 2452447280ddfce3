"""Running totals of a live source, for each model and replica."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from taillens_diagnosis.core.arrays import Ints, Mask
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.table.ledger import Ledger

Source = tuple[str, str]  # a model and a replica; an unknown model is ""


@dataclass(frozen=True)
class Total:
    requests: int = 0
    causes_ms: Mapping[Cause, float] = field(default_factory=dict)

    def __add__(self, other: "Total") -> "Total":
        sums = {cause: self.causes_ms.get(cause, 0.0) + other.causes_ms.get(cause, 0.0) for cause in Cause}
        return Total(self.requests + other.requests, sums)


def not_yet_counted(ledger: Ledger, counted_ns: Ints, ended_by_ns: int) -> tuple[dict[Source, Total], Ints]:
    """The totals of the completed requests that are new, and the arrivals of all that are then counted.

    A request is known by its arrival, which neither a resent span nor a late part of it changes.
    Of those that share one, as many are new as there are more than before: those that ended last.
    """
    every = ledger.table("""
        SELECT fit, row, arrival_ns, arrival_ns + e2e_ns AS end_ns FROM requests
        WHERE e2e_ms IS NOT NULL AND arrival_ns IS NOT NULL ORDER BY arrival_ns, end_ns""")
    arrival = every["arrival_ns"].to_numpy()
    place_in_tie = np.arange(len(arrival)) - np.searchsorted(arrival, arrival)
    before = np.searchsorted(counted_ns, arrival, "right") - np.searchsorted(counted_ns, arrival)
    new = every.filter((place_in_tie >= before) & (every["end_ns"].to_numpy() <= ended_by_ns))
    rows = ledger.sql(
        f"""SELECT coalesce(model, ''), fit, count(*), {", ".join(f"sum(e2e_{cause})" for cause in Cause)}
            FROM requests SEMI JOIN new USING (fit, row) GROUP BY ALL ORDER BY ALL""",
        new=pa.table({"fit": new["fit"], "row": new["row"]}),
    )
    replicas, totals = {fit.key: fit.model.replica for fit in ledger.fits}, dict[Source, Total]()
    for model, key, requests, *sums in rows:
        source, more = (model, replicas[key]), Total(requests, dict(zip(Cause, sums, strict=True)))
        totals[source] = totals.get(source, Total()) + more
    return totals, np.sort(np.concatenate([counted_ns, new["arrival_ns"].to_numpy()]))


def by_source(traffic: Traffic) -> Iterator[tuple[Source, Ints]]:
    """The rows of each, the busiest first."""
    (model, models), (replica, replicas) = traffic.codes("model"), traffic.codes("replica")
    pair = (model.astype(np.int64) + 1) * len(replicas) + replica
    order = np.argsort(pair, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(pair[order])) + 1) if len(order) else []
    for rows in sorted(groups, key=len, reverse=True):
        yield (["", *models][int(model[rows[0]]) + 1], replicas[replica[rows[0]]]), rows


def ended_since(traffic: Traffic, time_ns: int) -> Mask:
    return np.asarray(traffic.arrival + np.nan_to_num(traffic.e2e) >= time_ns - traffic.origin_ns)
