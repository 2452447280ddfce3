"""Some of a file's rows, which may be waiting on disk, and what is known of them without reading them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from taillens_data.tables import Rows, count_requests

Hold = Callable[[Rows], Callable[[], Rows]]  # keeps rows, and returns the function that reads them
Range = tuple[int, int] | None  # the first and the last time


def in_memory(rows: Rows) -> Callable[[], Rows]:
    return lambda: rows


@dataclass(frozen=True)
class Batch:
    read: Callable[[], Rows]
    requests: int
    steps: int
    samples: int
    bytes: int
    arrivals: Range
    sample_times: Range

    @classmethod
    def of(cls, rows: Rows, hold: Hold) -> "Batch":
        requests, steps, samples = tables = rows.requests, rows.steps, rows.samples
        size = sum(table.get_total_buffer_size() for table in tables)
        times = _range(requests["arrival_ns"]), _range(samples["time_ns"])
        return cls(hold(rows), count_requests(requests), len(steps), len(samples), size, *times)


def joined(ranges: Iterable[Range]) -> Range:
    times = [time for each in ranges for time in each or ()]
    return (min(times), max(times)) if times else None


def _range(times: pa.ChunkedArray) -> Range:
    if times.null_count == len(times):
        return None
    first, last = pc.min_max(times).as_py().values()
    return first, last
