"""The rows that an analysis reads, whether they come from files or from the store."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc

from taillens.query.executor import Executor, executor_for
from taillens.query.stored import StoredWindow
from taillens_data.joins.arrays import distinct
from taillens_data.tables import Rows, Signal
from taillens_diagnosis.measure.shards import Shard

ShardRows = Callable[[], Rows]  # can be pickled, and called on any machine of a cluster


@dataclass(frozen=True)
class Scan:
    """What the two passes of an analysis read."""

    rows: Rows  # the first pass: every request, with at least the columns that a summary needs
    shard: Callable[[Shard], ShardRows]  # the second pass: all columns, a shard at a time
    has_gaps: bool  # whether the gaps between tokens are recorded
    executor: Executor


class Dataset:
    """Reads its rows once, and holds them. `StreamedDataset` is for windows that are too large for that."""

    def __init__(self, source: Rows | StoredWindow, cluster: str | None = None) -> None:
        self._source = source
        self.cluster = cluster  # the address of a Dask scheduler
        self.most_threads: int | None = None

    @cached_property
    def rows(self) -> Rows:
        return self._source if isinstance(self._source, Rows) else self._source.read_all()

    @property
    def conditions(self) -> Mapping[str, str]:
        return self.rows.conditions

    @contextmanager
    def scan(self, attributes: Sequence[str] = ()) -> Iterator[Scan]:
        """The first pass has at least these attributes of every request."""
        with executor_for(self.cluster, self.most_threads) as executor:
            rows = self.rows
            yield Scan(rows, lambda shard: partial(replace, shard.own(rows)), has_gaps(rows), executor)

    def samples(self, signals: Sequence[Signal]) -> pa.Table:
        return self.rows.samples.filter(pc.field("name").isin(list(map(str, signals))))

    def steps(self) -> pa.Table:
        """With a count of `members` in place of their ids and tokens."""
        steps = self.rows.steps.append_column("members", pc.list_value_length(self.rows.steps["request_ids"]))
        return steps.select(["replica", "start_ns", "end_ns", "gpu_ns", "members", "waiting", "kv_usage"])

    def requests_at(self, arrivals_ns: Sequence[int]) -> pa.Table:
        """All columns of the requests that arrived at just these times."""
        return self.rows.requests.filter(pc.field("arrival_ns").isin(pa.array(arrivals_ns, pa.int64())))

    def find(self, text: str) -> pa.Table:
        """The requests with this request id or trace id, in the window or out of it."""
        found = self.rows.requests.filter((pc.field("request_id") == text) | (pc.field("trace_id") == text))
        if isinstance(self._source, StoredWindow):  # the window's own come first: their replicas are merged
            return distinct(pa.concat_tables([found, self._source.find(text)]), ["trace_id", "span_id"])
        return found


def has_gaps(rows: Rows) -> bool:
    chunks = rows.requests["chunk_gaps_ns"]
    return bool(rows.steps.num_rows or chunks.null_count < len(chunks))
