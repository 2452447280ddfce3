"""The alerts' tables, and the reads that a pass of the rules makes. Details are JSON that the app shapes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass

import pyarrow as pa

from taillens_data.database import Cursor
from taillens_data.query import FINISH, Table, texts
from taillens_data.runs import Run
from taillens_data.store.reads import relation
from taillens_data.tables import REQUESTS, Part
from taillens_data.window import ClockOffset

_LONGEST_NS = 6 * 3600 * 10**9  # one absurd span must not make every pass scan the whole store
_IDS = ("trace_id", "span_id", "request_id", "attributes")
_NEVER_READ = ("chunk_gaps_ns", "discarded")


@dataclass(frozen=True)
class Row:
    key: str
    state: str
    time_ns: int
    detail: str


@dataclass(frozen=True)
class Silence:
    id: str
    matchers: Mapping[str, str]
    until_ns: int
    comment: str

    def covers(self, labels: Mapping[str, str]) -> bool:
        """A replica is named like service/pod, and its pod's name is enough."""
        pods = labels.get("replica", "").split("/")[1:]
        return all(
            labels.get(name) == value or (name == "replica" and value in pods)
            for name, value in self.matchers.items()
        )


@dataclass(frozen=True)
class OutboxEntry:
    id: str  # sorts in the order of sending
    receiver: str
    body: str
    attempts: int = 0
    due_ns: int = 0
    problem: str | None = None


def active(cursor: Cursor) -> list[Row]:
    return [Row(*row) for row in cursor.sql("SELECT * FROM alerts ORDER BY since_ns, key").fetchall()]


def history(cursor: Cursor, since_ns: int, limit: int, *states: str) -> list[Row]:
    """The latest first."""
    found = cursor.execute(
        """SELECT * FROM alert_history WHERE time_ns >= ? AND list_contains(?::TEXT[], state)
           ORDER BY time_ns DESC, rowid DESC LIMIT ?""",
        [since_ns, list(map(str, states)), limit],
    ).fetchall()
    return [Row(*row) for row in found]


def replace_active(cursor: Cursor, rows: Sequence[Row]) -> None:
    cursor.execute("DELETE FROM alerts").fetchall()
    _insert(cursor, "alerts", rows)


def add_history(cursor: Cursor, rows: Sequence[Row]) -> None:
    _insert(cursor, "alert_history", rows)


def prune(cursor: Cursor, history_before_ns: int, now_ns: int) -> None:
    cursor.execute("DELETE FROM alert_history WHERE time_ns < ?", [history_before_ns]).fetchall()
    cursor.execute("DELETE FROM silences WHERE until_ns <= ?", [now_ns]).fetchall()


def silences(cursor: Cursor, now_ns: int) -> list[Silence]:
    found = cursor.execute("SELECT * FROM silences WHERE until_ns > ? ORDER BY until_ns", [now_ns]).fetchall()
    return [
        Silence(key, json.loads(matchers), until_ns, comment) for key, matchers, until_ns, comment in found
    ]


def add_silence(cursor: Cursor, silence: Silence) -> None:
    row = [silence.id, json.dumps(silence.matchers), silence.until_ns, silence.comment]
    cursor.execute("INSERT INTO silences VALUES (?, ?, ?, ?)", row).fetchall()


def end_silence(cursor: Cursor, silence_id: str) -> bool:
    return bool(cursor.execute("DELETE FROM silences WHERE id = ? RETURNING id", [silence_id]).fetchall())


def enqueue(cursor: Cursor, entries: Sequence[OutboxEntry]) -> None:
    _insert(cursor, "outbox", entries)


def outbox(cursor: Cursor, receiver: str) -> list[OutboxEntry]:
    found = cursor.execute("SELECT * FROM outbox WHERE receiver = ? ORDER BY id", [receiver]).fetchall()
    return [OutboxEntry(*row) for row in found]


def postpone(cursor: Cursor, entry: OutboxEntry) -> None:
    cursor.execute(
        "UPDATE outbox SET attempts = ?, due_ns = ?, problem = ? WHERE id = ? AND receiver = ?",
        [entry.attempts, entry.due_ns, entry.problem, entry.id, entry.receiver],
    ).fetchall()


def discard_up_to(cursor: Cursor, entry: OutboxEntry) -> None:
    """Earlier entries are still there if they were sent while the store took no writes."""
    cursor.execute("DELETE FROM outbox WHERE id <= ? AND receiver = ?", [entry.id, entry.receiver]).fetchall()


def discard_others(cursor: Cursor, receivers: Iterable[str]) -> None:
    cursor.execute(
        "DELETE FROM outbox WHERE NOT list_contains(?::TEXT[], receiver)", [list(receivers)]
    ).fetchall()


def backlog(cursor: Cursor) -> dict[str, tuple[int, str | None]]:
    """For each receiver, how many entries wait, and what went wrong with the first."""
    found = cursor.sql(
        "SELECT receiver, count(*), arg_min(problem, id) FROM outbox GROUP BY receiver"
    ).fetchall()
    return {receiver: (count, problem) for receiver, count, problem in found}


def endings(cursor: Cursor, run: Run, slot_ns: int, first: int, stop: int) -> dict[int, tuple[int, int]]:
    """For each slot of time: the rows that ended in it, and how many may be only part of a request."""
    is_part = f"part <> '{Part.WHOLE}' OR output_tokens = 1"  # a proxy asks vLLM's prefill half for one token
    found = cursor.sql(
        f"""SELECT (({FINISH}) // {slot_ns})::BIGINT, count(*), count_if({is_part})::BIGINT
            FROM {_ended(cursor, run, first * slot_ns, stop * slot_ns)} GROUP BY 1"""
    ).fetchall()
    return {slot: (count, parts or 0) for slot, count, parts in found}


def clock_offsets(cursor: Cursor, run: Run, since_ns: int, until_ns: int) -> list[ClockOffset]:
    """Of the requests stored between two times. Each of the archive's files counts as its newest request."""
    recent = f"run_id = {run.run_id} AND stored_ns BETWEEN {since_ns} AND {until_ns}"
    found = cursor.sql(
        f"""SELECT replica, min(offset_ns), max(offset_ns), max(stored_ns) - min(stored_ns) FROM (
                SELECT replica, stored_ns, {FINISH} - stored_ns AS offset_ns FROM requests
                WHERE {recent} AND part IS DISTINCT FROM '{Part.GATEWAY}'
                UNION ALL SELECT replica, stored_ns, finish_ns - stored_ns FROM files
                WHERE {recent} AND holds = 'requests' AND retired_ns IS NULL)
            WHERE offset_ns IS NOT NULL AND replica IS NOT NULL GROUP BY replica"""
    ).fetchall()
    return [ClockOffset(*row) for row in found]


def ended(
    cursor: Cursor, run: Run, since_ns: int, until_ns: int, *, ids: bool, attributes: Iterable[str]
) -> pa.Table:
    """The requests that ended in a time range. Without `ids`, ids and other attributes are null."""
    replaced = dict.fromkeys((*_NEVER_READ, *(() if ids else _IDS)), "NULL")
    if not ids:
        wanted = f"list_filter(map_entries(attributes), lambda pair: pair.key IN ({texts(attributes)}))"
        replaced["attributes"] = f"map_from_entries({wanted})"
    names = [name for name in REQUESTS.names if replaced.get(name) != "NULL"]
    columns = ", ".join(f"{replaced.get(name, name)} AS {name}" for name in names)
    table = cursor.sql(f"SELECT {columns} FROM {_ended(cursor, run, since_ns, until_ns)}").to_arrow_table()
    every = [table[each.name] if each.name in names else pa.nulls(len(table), each.type) for each in REQUESTS]
    return pa.table(every, names=REQUESTS.names).cast(REQUESTS)


def _ended(cursor: Cursor, run: Run, since_ns: int, until_ns: int) -> str:
    arrived = relation(cursor, run, Table.REQUESTS, since_ns - min(run.longest_ns, _LONGEST_NS), until_ns)
    return f"{arrived} WHERE {FINISH} >= {since_ns} AND {FINISH} < {until_ns}"


def _insert(cursor: Cursor, table: str, rows: Sequence[Row | OutboxEntry]) -> None:
    if rows:
        values = [astuple(row) for row in rows]
        cursor.executemany(
            f"INSERT INTO {table} VALUES ({', '.join('?' * len(values[0]))})", values
        ).fetchall()
