"""Whose the samples are."""

import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.joins.arrays import holds, joined, with_column
from taillens_data.tables import Boundary


def with_owners(samples: pa.Table, requests: pa.Table) -> pa.Table:
    """In a run with one replica, that replica owns every sample."""
    if not samples.num_rows:
        return samples
    replicas = pc.unique(requests["replica"].filter(holds(requests["boundary"], Boundary.SERVER)))
    replicas = replicas if len(replicas) else pc.unique(requests["replica"])
    if len(replicas) != 1:
        return samples
    if pc.count_distinct(samples["replica"], mode="all").as_py() > 1:
        # Two sources may use one series name, and their counters must not be mixed.
        other = pc.not_equal(samples["replica"], replicas[0]).fill_null(False)
        series = pc.if_else(other, joined(samples["replica"], " ", samples["series"]), samples["series"])
        samples = with_column(samples, "series", series)
    return with_column(samples, "replica", pa.repeat(replicas[0], samples.num_rows))
