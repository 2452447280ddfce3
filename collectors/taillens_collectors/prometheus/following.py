"""Follows a Prometheus server: each poll gives the scrapes that it has stored since the last."""

from dataclasses import dataclass

from taillens_collectors.prometheus.client import Client
from taillens_collectors.prometheus.history import read_history, why_empty
from taillens_collectors.prometheus.targets import Marks
from taillens_data.tables import Rows

# Remote write delivers one scrape in several batches, 5 s apart by default. Part of one would sum wrongly.
SETTLE_MS = 10_000
# A scrape is stamped when it starts, and stored when it ends, so each poll looks back this far again.
_OVERLAP_MS = 120_000
_OUTAGE_MS = 3_600_000  # how long scrapes are waited for while none come, as when remote write is down
_CATCH_UP_MS = 600_000  # in one poll


@dataclass(frozen=True)
class Position:
    """On Prometheus's clock."""

    asked_ms: int  # the end of the last poll
    newest_ms: int | None  # the newest scrape so far


@dataclass(frozen=True)
class Poll:
    rows: Rows
    position: Position
    marks: Marks
    is_behind: bool
    problem: str | None  # why Prometheus has no recent scrape


class Follower:
    """Starts at `position`, but at most `longest_gap_ms` ago; with none, `backfill_ms` ago."""

    def __init__(
        self,
        client: Client,
        matchers: tuple[str, ...],
        position: Position | None,
        backfill_ms: int,
        longest_gap_ms: int,
    ) -> None:
        self._client, self._matchers, self._position = client, matchers, position
        self._backfill_ms, self._longest_gap_ms = backfill_ms, longest_gap_ms
        self._marks: Marks = {}  # after a restart the overlap comes again, and the store leaves it out

    def poll(self) -> Poll:
        """Gives the same scrapes again until they are acknowledged."""
        now_ms = self._client.now_ms() - SETTLE_MS
        self._position = at = self._position or Position(now_ms - self._backfill_ms, None)
        asked_ms = min(max(at.asked_ms, now_ms - self._longest_gap_ms), now_ms)
        newest_ms = min(max(at.newest_ms or asked_ms, asked_ms - _OUTAGE_MS), asked_ms)
        start_ms, end_ms = newest_ms - _OVERLAP_MS, min(asked_ms + _CATCH_UP_MS, now_ms)
        found = read_history(self._client, self._matchers, start_ms, end_ms, read_before=self._marks)
        found_ms = round(max(found.marks.values(), default=0) * 1000)
        problem = None
        if end_ms == now_ms and found_ms < now_ms - _OVERLAP_MS:
            why = why_empty(self._client, self._matchers, now_ms - _OVERLAP_MS, now_ms)
            problem = f"{self._client.url} has no scrape of an engine in the last two minutes. {why}"
        position = Position(end_ms, found_ms or at.newest_ms)
        return Poll(found.rows, position, found.marks, end_ms < now_ms, problem)

    def acknowledge(self, poll: Poll) -> None:
        """Says that its rows are stored."""
        self._position, self._marks = poll.position, poll.marks
