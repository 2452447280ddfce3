"""The store's tables on disk, as the migrations that build them.

A released migration is never edited: add one to the end. The schema version is how many have run.
"""

from collections.abc import Sequence
from pathlib import Path

import duckdb

from taillens_data.errors import InputError

# No primary keys on the big tables: an index makes every commit scan them. One writer keeps rows unique.
_FIRST = """
CREATE SEQUENCE run_ids;
CREATE TABLE runs (
    run_id INTEGER NOT NULL, name TEXT NOT NULL, kind TEXT NOT NULL, pinned BOOLEAN NOT NULL,
    created_ns BIGINT NOT NULL, updated_ns BIGINT NOT NULL, revision BIGINT NOT NULL,
    requests BIGINT NOT NULL, steps BIGINT NOT NULL, samples BIGINT NOT NULL,
    first_ns BIGINT, last_ns BIGINT, longest_ns BIGINT NOT NULL, conditions JSON NOT NULL,
    stated JSON NOT NULL DEFAULT '{}', archived_ns BIGINT
);
CREATE TABLE notes (
    run_id INTEGER NOT NULL, time_ns BIGINT, skipped BIGINT NOT NULL, warning TEXT, peer TEXT
);
CREATE TABLE markers (run_id INTEGER NOT NULL, time_ns BIGINT NOT NULL, label TEXT NOT NULL, peer TEXT);
CREATE TABLE requests (
    run_id INTEGER NOT NULL, trace_id TEXT, span_id TEXT, request_id TEXT, replica TEXT, model TEXT,
    engine TEXT, boundary TEXT, part TEXT, outcome TEXT, failures_visible BOOLEAN, finish_reason TEXT,
    arrival_ns BIGINT, e2e_ns BIGINT, ttft_ns BIGINT, queue_ns BIGINT, prefill_ns BIGINT, decode_ns BIGINT,
    transfer_ns BIGINT, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
    preemptions INTEGER, chunk_gaps_ns BIGINT[], discarded TEXT[], attributes MAP(TEXT, TEXT),
    kind UBIGINT, id_mark UINTEGER, trace_mark UINTEGER, stored_ns BIGINT NOT NULL
);
CREATE TABLE steps (
    run_id INTEGER NOT NULL, replica TEXT, step_id TEXT, start_ns BIGINT, end_ns BIGINT, gpu_ns BIGINT,
    static BOOLEAN, request_ids TEXT[], prefill_tokens INTEGER[], output_tokens INTEGER[], preempted TEXT[],
    waiting INTEGER, kv_usage DOUBLE, stored_ns BIGINT NOT NULL
);
CREATE TABLE samples (
    run_id INTEGER NOT NULL, replica TEXT, name TEXT, series TEXT, time_ns BIGINT, bound DOUBLE, value DOUBLE,
    stored_ns BIGINT NOT NULL
);
CREATE TABLE files (
    run_id INTEGER NOT NULL, peer TEXT, root TEXT NOT NULL, path TEXT NOT NULL, holds TEXT NOT NULL,
    replica TEXT, merges INTEGER NOT NULL, count BIGINT NOT NULL, bytes BIGINT NOT NULL,
    stored_ns BIGINT NOT NULL, first_ns BIGINT, last_ns BIGINT, finish_ns BIGINT, longest_ns BIGINT NOT NULL,
    traffic TEXT NOT NULL, listed_ns BIGINT NOT NULL, retired_ns BIGINT
);
CREATE TABLE collector AS SELECT uuid()::TEXT AS name, 0::BIGINT AS edition, NULL::TEXT AS shared;
CREATE TABLE pending_spans (
    run_id INTEGER NOT NULL, received_ns BIGINT NOT NULL,
    trace_id TEXT, span_id TEXT, end_ns BIGINT, span BLOB
);
CREATE TABLE derived (
    run_id INTEGER NOT NULL, key TEXT NOT NULL, stored_ns BIGINT NOT NULL, bytes BIGINT NOT NULL,
    value BLOB NOT NULL
);
CREATE TABLE alerts (key TEXT NOT NULL, state TEXT NOT NULL, since_ns BIGINT NOT NULL, detail JSON);
CREATE TABLE alert_history (key TEXT NOT NULL, state TEXT NOT NULL, time_ns BIGINT NOT NULL, detail JSON);
CREATE TABLE silences (id TEXT NOT NULL, matchers JSON NOT NULL, until_ns BIGINT NOT NULL, comment TEXT);
CREATE TABLE outbox (
    id TEXT NOT NULL, receiver TEXT NOT NULL, body JSON NOT NULL, attempts INTEGER NOT NULL,
    due_ns BIGINT NOT NULL, problem TEXT
);
"""

_WITHOUT_UNUSED = "DROP TABLE derived; ALTER TABLE requests DROP COLUMN kind"

MIGRATIONS = (_FIRST, _WITHOUT_UNUSED)
# A store that lacks only these is read as it is, so that a backup on a read-only disk opens.
ONLY_FOR_WRITERS = {_WITHOUT_UNUSED}
# Deleting a run clears each of these, and retires its `files`.
RUN_TABLES = ("requests", "steps", "samples", "pending_spans", "markers", "notes", "runs")


def stored_version(connection: duckdb.DuckDBPyConnection, path: Path, known: int) -> int:
    """The file's schema version. Refuses a file that is newer than `known`, or not a store."""
    try:
        version, release = max(connection.execute("SELECT version, release FROM schema_version").fetchall())
    except duckdb.CatalogException as error:
        if not connection.execute("SELECT 1 FROM duckdb_tables()").fetchall():
            return 0
        raise InputError(
            f"{path} is a DuckDB file but not a taillens store; choose another --data-dir."
        ) from error
    if version > known:
        raise InputError(
            f"{path} has schema version {version}, written by taillens {release}, and this taillens reads "
            f"up to version {known}; upgrade taillens or choose another --data-dir."
        )
    return int(version)


def migrate(
    connection: duckdb.DuckDBPyConnection, path: Path, migrations: Sequence[str], release: str
) -> None:
    """Runs what is missing in one transaction, so a failure leaves the file at its old version."""
    version = stored_version(connection, path, len(migrations))
    if version == len(migrations):
        return
    connection.begin()
    connection.execute("CREATE TABLE IF NOT EXISTS schema_version (version INTEGER, release TEXT)")
    for number, script in enumerate(migrations[version:], start=version + 1):
        connection.execute(script)
        connection.execute("INSERT INTO schema_version VALUES (?, ?)", [number, release])
    connection.commit()
