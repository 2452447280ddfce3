"""Answers that took long to work out. A key names all that its answer rests on, so none goes stale."""

import time

from taillens_data.database import Cursor

MOST_BYTES = 512 * 2**20


def recall(cursor: Cursor, key: str) -> bytes | None:
    found = cursor.execute("SELECT value FROM derived WHERE key = ? LIMIT 1", [key]).fetchall()
    return bytes(found[0][0]) if found else None


def remember(cursor: Cursor, run_id: int, key: str, value: bytes) -> None:
    """The oldest answers make room."""
    cursor.execute("DELETE FROM derived WHERE key = ?", [key]).fetchall()
    cursor.execute(
        "INSERT INTO derived SELECT run_id, ?, ?, ?, ? FROM runs WHERE run_id = ?",
        [key, time.time_ns(), len(value), value, run_id],
    ).fetchall()
    cursor.execute(
        """DELETE FROM derived WHERE key IN (
               SELECT key FROM derived QUALIFY sum(bytes) OVER (ORDER BY stored_ns DESC) > ?)""",
        [MOST_BYTES],
    ).fetchall()
