"""The archive's Parquet files: a folder for each table, day and replica."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from taillens_data import permissions
from taillens_data.archive.catalog import File
from taillens_data.clocks import DAY_NS
from taillens_data.database import first_line
from taillens_data.errors import ArchiveError
from taillens_data.query import Table
from taillens_data.tables import is_gateway

_UNKNOWN = "__HIVE_DEFAULT_PARTITION__"
_LONGEST_NAME = 180
_ROW_GROUP = 65_536


def partitions(
    table: Table, rows: pa.Table, collector: str, merges: int = 0
) -> Iterator[tuple[File, pa.Table]]:
    """Splits rows by day and replica. Each part gets a new, unique file name."""
    rows = rows.sort_by(table.clock)
    days = pc.divide(rows[table.clock], DAY_NS)
    keys = pa.table({"day": days, "replica": rows["replica"], "row": np.arange(rows.num_rows)})
    groups = keys.group_by(["day", "replica"], use_threads=False).aggregate([("row", "list")])
    for day, replica, places in zip(
        groups["day"].to_pylist(), groups["replica"].to_pylist(), groups["row_list"], strict=True
    ):
        date = _UNKNOWN if day is None else np.datetime64(day, "D")
        folder = f"{table}/day={date}/replica={_folder_name(replica)}"
        path = f"{folder}/{collector}-{secrets.token_hex(8)}.parquet"
        own = rows.take(places.values)
        yield _described(path, table, replica, merges, own), own


def write_parquet(path: Path, rows: pa.Table, *, group: bool = False) -> int:
    """Returns its size."""
    with permissions.replacing(path, group=group) as file:
        pq.write_table(rows, file, _ROW_GROUP, compression="zstd")
    return path.stat().st_size


def read_parquet(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read([name for name in file.schema_arrow.names if name != "kind"])  # which 0.1.0 wrote


def remove(path: Path) -> None:
    for each in (path, *path.parent.glob(f".{path.name}.*new")):  # with any draft that a crash left
        each.unlink(missing_ok=True)
    for folder in path.parents[:2]:
        with suppress(OSError):  # it holds other files
            folder.rmdir()


@contextmanager
def using(folder: Path) -> Iterator[None]:
    """Turns I/O errors in the block into an `ArchiveError`."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise ArchiveError(
            f"The archive in {folder} cannot be used ({first_line(error)}); "
            "check that it is mounted, writable and not full."
        ) from error


def _folder_name(replica: str | None) -> str:
    if replica is None:
        return _UNKNOWN
    name = quote(replica, safe="")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _described(path: str, table: Table, replica: str | None, merges: int, rows: pa.Table) -> File:
    first, last = pc.min_max(rows[table.clock]).as_py().values()
    finish, longest, traffic = last, 0, []
    if table is Table.REQUESTS:
        finish = pc.max(pc.add(rows["arrival_ns"], rows["e2e_ns"].fill_null(0))).as_py()
        longest = pc.max(rows["e2e_ns"]).as_py() or 0
        counted = rows.select(["model", "arrival_ns"]).filter(pc.invert(is_gateway(rows)))
        models = counted.group_by("model").aggregate([([], "count_all"), ("arrival_ns", "max")])
        traffic = models.rename_columns({"count_all": "count", "arrival_ns_max": "last_ns"}).to_pylist()
    stored = pc.max(rows["stored_ns"]).as_py()
    models_json = json.dumps(traffic)
    return File(path, table, replica, merges, len(rows), 0, stored, first, last, finish, longest, models_json)
