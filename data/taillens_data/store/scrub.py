"""Passes all that a store holds through the filter, and writes its files anew so that no byte is left."""

import json
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from urllib.parse import quote, quote_plus

import pyarrow as pa

from taillens_data import permissions
from taillens_data.archive import catalog, files, manifests, moves
from taillens_data.database import FILE_NAME, Cursor, Database
from taillens_data.privacy.rows import Filter
from taillens_data.privacy.text import without_addresses, without_quotes
from taillens_data.query import ID_HASHES, Table
from taillens_data.runs import Run, RunKind, list_runs, update_run
from taillens_data.store import backup, derived
from taillens_data.store.writes import incoming
from taillens_data.tables import Rows

FilterSpans = Callable[[list[bytes], Filter], list[bytes]]  # pending spans are in the collectors' encoding

_BATCH_ROWS = 50_000
_ALERT_COLUMNS = (
    ("alerts", "key"),
    ("alerts", "detail"),
    ("alert_history", "key"),
    ("alert_history", "detail"),
    ("outbox", "body"),
    ("silences", "matchers"),
)
_ALERT_LABELS = """SELECT key::JSON->1 FROM alerts UNION SELECT try_cast(key AS JSON)->1 FROM alert_history
                   UNION SELECT body->'labels' FROM outbox UNION SELECT matchers FROM silences"""
# The two sentences in which a notice names the attribute that the culprits share.
_CULPRIT = re.compile(
    r"(?:^|(?<=Requests with ))((?:(?!Requests with )[^=])+)=(.*?)(?=: \d+% of the delay| caused \d+% of it)",
    re.DOTALL,
)


@dataclass
class Removed:
    """How many of each held something private."""

    rows: dict[str, int] = field(default_factory=dict)  # by the name of their run
    keys: dict[str, set[str]] = field(default_factory=dict)  # of the attributes that were dropped, likewise
    archive_files: int = 0
    pending_spans: int = 0
    messages: int = 0  # notes, alerts, notices and silences


class Scrub:
    """Each step leaves a whole store, so a scrub that was stopped can be run again."""

    def __init__(self, database: Database, listed: Collection[str], *, dry_run: bool) -> None:
        self._database, self._listed, self._writes = database, listed, not dry_run
        self._home, self._removed = database.path.parent, Removed()
        self._replicas: set[str] = set()

    def run(self, filter_spans: FilterSpans) -> Removed:
        """The database must be closed next: its file has been replaced."""
        with self._database.reading() as cursor:
            runs, archived = list_runs(cursor), catalog.entries(cursor, catalog.OWN)
        for root in {entry.root for entry in archived}:
            moves.check_mounted(self._database, root)
        for run in runs:
            privacy = Filter.of_run(run.conditions, self._listed)
            with self._database.writing() as cursor:
                for table in Table:
                    self._stored_rows(cursor, run, table, privacy)
                self._pending(cursor, run, privacy, filter_spans)
                conditions = privacy.conditions(run.conditions)
                if self._writes:
                    update_run(cursor, run, revised=True, conditions=conditions)
            for entry in (entry for entry in archived if entry.run_id == run.run_id):
                self._archived_rows(entry, run, privacy)
            self._removed.keys[run.name] = privacy.dropped
        listed = Filter.of_run(
            next((run.conditions for run in runs if run.kind is RunKind.LIVE), {}), self._listed
        )
        with self._database.writing() as cursor:
            self._messages(cursor, listed)
        if self._writes:
            self._replace_files()
        return self._removed

    def _filtered(self, stored: pa.Table, run: Run, table: Table, privacy: Filter) -> pa.Table | None:
        """None if nothing in the rows is private."""
        given = stored.select(table.schema.names).cast(table.schema)
        # Which rows came from a table is not recorded. Those of an engine's spans name it.
        has_no_engine = table is Table.REQUESTS and given["engine"].null_count == len(given)
        from_table = has_no_engine and run.kind is RunKind.IMPORT
        kept = getattr(privacy.rows(Rows(**{table.value: given}), from_table=from_table), table)
        self._replicas.update(kept["replica"].unique().drop_null().to_pylist())
        if kept == given:
            return None
        changed = [name for name in given.column_names if kept[name] != given[name]]
        pairs = zip(given.select(changed).to_pylist(), kept.select(changed).to_pylist(), strict=True)
        self._removed.rows[run.name] = self._removed.rows.get(run.name, 0) + sum(a != b for a, b in pairs)
        kept = kept.append_column("stored_ns", stored["stored_ns"])
        if table is not Table.REQUESTS:
            return kept
        with self._database.reading() as cursor, incoming(cursor, kept):
            return cursor.sql(f"SELECT *, {ID_HASHES} FROM incoming").to_arrow_table()

    def _stored_rows(self, cursor: Cursor, run: Run, table: Table, privacy: Filter) -> None:
        for batch in _batches(cursor, run, table):
            stored = cursor.sql(f"SELECT * EXCLUDE run_id FROM {batch}").to_arrow_table()
            if (kept := self._filtered(stored, run, table, privacy)) is not None and self._writes:
                _replace(cursor, run, table, batch, kept)

    def _archived_rows(self, entry: catalog.Entry, run: Run, privacy: Filter) -> None:
        with files.using(self._home / entry.root):
            stored = files.read_parquet(entry.location(self._home))
        if (kept := self._filtered(stored, run, entry.file.holds, privacy)) is None:
            return

        def retire(cursor: Cursor) -> bool:
            catalog.retire(cursor, [entry])
            return True

        self._removed.archive_files += 1
        if self._writes:
            file = entry.file
            moves.replace_rows(self._database, entry.root, run.run_id, file.holds, kept, file.merges, retire)

    def _pending(self, cursor: Cursor, run: Run, privacy: Filter, filter_spans: FilterSpans) -> None:
        for batch in _batches(cursor, run, "pending_spans"):
            stored = cursor.sql(f"SELECT * EXCLUDE run_id FROM {batch}").to_arrow_table()
            kept = filter_spans(given := stored["span"].to_pylist(), privacy)
            self._removed.pending_spans += sum(a != b for a, b in zip(given, kept, strict=True))
            if kept != given and self._writes:
                rows = stored.drop("span").append_column("span", [kept])
                _replace(cursor, run, "pending_spans", batch, rows)

    def _messages(self, cursor: Cursor, privacy: Filter) -> None:
        labels = [json.loads(each or "{}") for (each,) in cursor.sql(_ALERT_LABELS).fetchall()]
        pairs = [(key, value) for each in labels for key, value in each.items() if key != "rule"]
        renamed = {value: privacy.label(key, value) for key, value in pairs}
        self._replicas.update(renamed[each["replica"]] for each in labels if "replica" in each)
        machines = [name for name in self._replicas if without_addresses(name) != name]
        private = [(value, stored) for value, stored in renamed.items() if value != stored]

        def cleared(text: str) -> str:
            for value, stored in private:
                for spelling in (value, quote_plus(value), quote(value)):  # a notice has a link
                    text = text.replace(spelling, stored)
            text = _CULPRIT.sub(lambda found: privacy.pair(found[1], found[2]), text)
            names_machine = text.startswith(("http://", "https://")) or any(name in text for name in machines)
            return without_addresses(text, keep_ip=names_machine)

        def cleared_json(text: str) -> str:
            return re.sub(r'"(?:[^"\\]|\\.)*"', cleared_string, text)

        def cleared_string(found: re.Match[str]) -> str:
            kept = cleared(given := json.loads(found[0]))
            return found[0] if kept == given else json.dumps(kept)

        self._update(cursor, "notes", "warning", lambda text: cleared(without_quotes(text)))
        for table, column in _ALERT_COLUMNS:
            self._update(cursor, table, column, cleared_json)

    def _update(self, cursor: Cursor, table: str, column: str, change: Callable[[str], str]) -> None:
        query = f"SELECT {column}, count(*) FROM {table} WHERE {column} IS NOT NULL GROUP BY 1"
        for given, count in cursor.sql(query).fetchall():
            if (kept := change(given)) != given:
                self._removed.messages += count * (column != "key")  # its detail repeats a key
                if self._writes:
                    update = f"UPDATE {table} SET {column} = ? WHERE {column}::TEXT = ?"
                    cursor.execute(update, [kept, given]).fetchall()

    def _replace_files(self) -> None:
        """DuckDB leaves what was deleted in its free blocks, and a copy has none."""
        manifests.publish_again(self._database)
        moves.sweep(self._database, time.time_ns())
        for folder in (derived.FOLDER, backup.COPIES):
            shutil.rmtree(self._home / folder, ignore_errors=True)
        self._database.checkpoint()
        copy = self._home / backup.copy_database(self._database)
        permissions.keep_private(copy / FILE_NAME)
        (copy / FILE_NAME).replace(self._database.path)
        shutil.rmtree(copy.parent)


def _batches(cursor: Cursor, run: Run, table: str) -> Iterator[str]:
    """SQL's FROM and WHERE for each. Within a transaction a row keeps its rowid, and new ones come last."""
    own = f"{table} WHERE run_id = {run.run_id}"
    for (number,) in cursor.sql(f"SELECT DISTINCT rowid // {_BATCH_ROWS} FROM {own} ORDER BY 1").fetchall():
        yield f"{own} AND rowid BETWEEN {number * _BATCH_ROWS} AND {(number + 1) * _BATCH_ROWS - 1}"


def _replace(cursor: Cursor, run: Run, table: str, batch: str, rows: pa.Table) -> None:
    cursor.execute(f"DELETE FROM {batch}").fetchall()
    with incoming(cursor, rows):
        cursor.execute(
            f"INSERT INTO {table} BY NAME SELECT *, {run.run_id} AS run_id FROM incoming"
        ).fetchall()
