"""A large window's ledger: a folder of Parquet files for each partition, made again when its rows change."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from taillens.query.code_hash import code_hash
from taillens.query.layout import Interval
from taillens.query.source import Source
from taillens_data import permissions
from taillens_data.joins import joined
from taillens_data.joins.fragments import with_whole_steps
from taillens_data.joins.stats import JoinStats
from taillens_data.query import EARLIEST, MINUTE_NS, Table
from taillens_data.store import derived
from taillens_data.tables import Rows, Signal
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.fit.stated import stated_queues, stated_settings
from taillens_diagnosis.ledger.peers import Peers
from taillens_diagnosis.measure.shards import Shard
from taillens_diagnosis.table.columns import CAUSE_COLUMNS
from taillens_diagnosis.table.partition import EMPTY, Builder, Partition
from taillens_diagnosis.table.survey import Map

_NOTES = "fits.msgpack"
_FITTED_SIGNALS = tuple(signal.value for signal in Signal if not signal.endswith("_bucket"))
_MIN_REQUESTS = 500  # a replica with fewer in a partition is fitted together with its earlier requests
_EARLIER_LENGTHS = 16  # earlier requests are looked for up to this many partition lengths back
_MOST_EARLIER = 20_000  # at most this many earlier requests are read
_WITH_STATISTICS = ["fit", "arrival_ns", "held_from_ns"]
# Row groups are small enough for two cores to share a partition, and for a query of one fit to skip most.
_ROW_GROUP = 16_384
_LABELS = ["replica", "model", "engine", "boundary", "part", "outcome", "finish_reason", "tenant"]
_ENTRIES = ["attributes.key_value.key", "attributes.key_value.value", "gaps_ms.list.element"]
_REPETITIVE = [*_LABELS, "gateway_failure", *_ENTRIES]
_FLOAT32_COLUMNS = (
    *CAUSE_COLUMNS,
    "alone_ms",
    "engine_ms",
)  # half the size, and still far finer than the model


class Stored(NamedTuple):
    folder: Path
    interval: Interval
    partition: Partition
    joins: JoinStats


@dataclass(frozen=True)
class Partitions:
    source: Source
    conditions: Mapping[str, str]
    scratch: Path  # for those that cannot be kept beside a store

    def get(
        self, interval: Interval, options: AnalysisOptions, past: Mapping[str, Peers], spread: Map
    ) -> Stored:
        """`options` hold only what shapes a fit."""
        conditions = {**self.conditions, **options.settings}
        stated = sorted(stated_settings(conditions, 1.0).items()), stated_queues(conditions)
        kind = _hash(
            code_hash(), stated, conditions.get("engine_version"), replace(options, now_ns=None), bool(past)
        )
        version = _hash(interval.digest, options.now_ns, _encode(past))
        since_ns, until_ns = _edges(interval.window)
        name = derived.Name(max(since_ns, self.source.extent.first_ns or 0), until_ns, kind, version)
        for home in filter(None, (self.source.derived, self.scratch)):
            folder = derived.use(home, name)
            try:
                return Stored(folder, interval, *_decode((folder / _NOTES).read_bytes()))
            except (OSError, ValueError, TypeError):
                shutil.rmtree(folder, ignore_errors=True)
        builder, joins = self.builder(interval, options, past, spread)
        built: list[Partition] = []

        def write(folder: Path) -> None:
            with ExitStack() as files:
                adders = [
                    files.enter_context(_parquet(folder / f"{table}.parquet", empty.schema))
                    for table, empty in EMPTY._asdict().items()
                ]
                built.append(builder.build(lambda part: list(map(call, adders, part))))
            permissions.replace_file(folder / _NOTES, _encode((built[-1], joins)))

        folder = derived.add(self.source.derived, self.scratch, name, write)
        return Stored(folder, interval, built[-1], joins)

    def builder(
        self, interval: Interval, options: AnalysisOptions, past: Mapping[str, Peers], spread: Map
    ) -> tuple[Builder, JoinStats]:
        _, start_ns, end_ns, _, has_steps = interval
        requests = self.source.in_flight(Table.REQUESTS, start_ns, end_ns, untimed=start_ns == EARLIEST)
        earlier = self._before(interval, requests)
        samples = self.source.in_flight(Table.SAMPLES, start_ns, end_ns, signals=_FITTED_SIGNALS)
        rows = Rows(pa.concat_tables([earlier, requests]), samples=samples, conditions=self.conditions)
        rows, joins = joined(rows, interval.window)
        steps_of = partial(self._steps, interval, earlier) if has_steps else None
        return Builder(rows, options, interval.window, past, spread, steps_of), joins

    def _before(self, interval: Interval, requests: pa.Table) -> pa.Table:
        """The earlier requests of the replicas that are too quiet to be fitted on these alone."""
        counts, (since_ns, until_ns) = pc.value_counts(requests["replica"]), _edges(interval.window)
        quiet = tuple(
            counts.field("values").filter(pc.less(counts.field("counts"), _MIN_REQUESTS)).to_pylist()
        )
        if not quiet or since_ns == EARLIEST:
            return requests[:0]
        before = Window(since_ns - _EARLIER_LENGTHS * (until_ns - since_ns), interval.start_ns)
        found = self.source.count(Table.REQUESTS, before, replicas=quiet).sort_by([("minute", "descending")])
        wanted = pc.less_equal(
            pc.cumulative_sum(found["rows"]), min(_MOST_EARLIER, _MIN_REQUESTS * len(quiet))
        )
        if (minute := pc.min(found["minute"].filter(wanted)).as_py()) is None:
            return requests[:0]
        rows = self.source.fetch(
            Table.REQUESTS, minute * MINUTE_NS, interval.start_ns, untimed=False, replicas=quiet
        )
        return rows.filter(pc.field("arrival_ns") + pc.coalesce(pc.field("e2e_ns"), 0) < interval.start_ns)

    def _steps(self, interval: Interval, earlier: pa.Table, shard: Shard) -> pa.Table:
        own = earlier.filter(pc.field("replica").isin(shard.replicas))
        start_ns = shard.start_ns or pc.min(own["arrival_ns"]).as_py() or interval.start_ns
        end_ns = shard.end_ns or interval.end_ns
        return with_whole_steps(self.source.in_flight(Table.STEPS, start_ns, end_ns, replicas=shard.replicas))


def _edges(window: Window) -> tuple[int, int]:
    return EARLIEST if window.since_ns is None else window.since_ns, window.until_ns or 0


@contextmanager
def _parquet(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that adds rows to a new file. It holds back only what is too few for a row group."""
    schema = pa.schema(
        each.with_type(pa.float32()) if each.name in _FLOAT32_COLUMNS else each for each in schema
    )
    held: list[pa.Table] = []

    def flush() -> None:
        if held:
            writer.write_table(pa.concat_tables(held).cast(schema), 2 * _ROW_GROUP)
        held.clear()

    def add(rows: pa.Table) -> None:
        if rows.num_rows:
            held.append(rows)
        if sum(map(len, held)) >= _ROW_GROUP:
            flush()

    options = {"compression": "lz4", "use_dictionary": _REPETITIVE, "write_statistics": _WITH_STATISTICS}
    with permissions.create_file(path) as file, pq.ParquetWriter(file, schema, **options) as writer:
        yield add
        flush()


def _encode(notes: object) -> bytes:
    """Typed MessagePack, so that a file from elsewhere can make nothing run."""

    def plain(value: np.ndarray | np.generic) -> object:
        return value.item() if isinstance(value, np.generic) else (value.tolist(), value.dtype.str)

    return msgspec.msgpack.encode(notes, enc_hook=plain)


def _decode(data: bytes) -> tuple[Partition, JoinStats]:
    return msgspec.msgpack.decode(
        data, type=tuple[Partition, JoinStats], dec_hook=lambda _, plain: np.array(*plain)
    )


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
