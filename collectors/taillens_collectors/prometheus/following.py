"""Follows a Prometheus server: each poll gives the scrapes that it has stored since the last."""

from dataclasses import dataclass, replace

from taillens_collectors.prometheus.client import Client
from taillens_collectors.prometheus.history import read_history, why_empty
from taillens_collectors.prometheus.targets import Marks, Target
from taillens_data.tables import Rows

# Remote write delivers one scrape in several batches, 5 s apart by default. Part of one would sum wrongly.
SETTLE_MS = 10_000
# A scrape is stamped when it starts, and stored when it ends, so each poll looks back this far again.
_OVERLAP_MS = 120_000
_OUTAGE_MS = 3_600_000  # how long scrapes are waited for while none come, as when remote write is down
_CATCH_UP_MS = 600_000  # in one poll


@dataclass(frozen=True)
class Position:
    """How far a follower has read. The times are on Prometheus's clock."""

    asked_ms: int  # the end of the last poll
    newest_ms: int | None  # the newest scrape so far
    partial_ms: tuple[int, int] | None = None  # the time that is to be asked for again


@dataclass(frozen=True)
class Poll:
    rows: Rows
    position: Position
    marks: Marks
    is_behind: bool
    problem: str | None  # why Prometheus has no recent scrape
    is_partial: bool  # the problem is that its replies have warnings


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
        self._gone_ms: dict[Target, int] = {}  # the newest scrape of each target that has stopped

    def poll(self) -> Poll:
        """Gives the same scrapes again until they are acknowledged."""
        now_ms = self._client.now_ms() - SETTLE_MS
        self._position = at = self._position or Position(now_ms - self._backfill_ms, None)
        asked_ms = min(max(at.asked_ms, now_ms - self._longest_gap_ms), now_ms)
        newest_ms = min(max(at.newest_ms or asked_ms, asked_ms - _OUTAGE_MS), asked_ms)
        start_ms, end_ms = newest_ms - _OVERLAP_MS, min(asked_ms + _CATCH_UP_MS, now_ms)
        found = read_history(self._client, self._matchers, start_ms, end_ms, read_before=self._marks)
        found_ms = round(max(found.marks.values(), default=0) * 1000)
        rows, warned, partial_ms = found.rows, found.warned, at.partial_ms
        if warned:
            partial_ms = (min(partial_ms[0], start_ms) if partial_ms else start_ms, end_ms)
        elif partial_ms:
            until_ms = partial_ms[1]
            since_ms = min(max(partial_ms[0], now_ms - self._longest_gap_ms), until_ms)
            reached_ms = min(since_ms + _CATCH_UP_MS, until_ms)
            again = read_history(self._client, self._matchers, since_ms, reached_ms)
            rows = replace(rows, samples=Rows.concat([again.rows, rows]).samples)
            if not (warned := again.warned):
                partial_ms = (reached_ms, until_ms) if reached_ms < until_ms else None
        # One cluster's remote write can be down while the others' scrapes come, and catch up later.
        if back_ms := [self._gone_ms[target] for target, _ in found.marks if target in self._gone_ms]:
            partial_ms = (min(*back_ms, partial_ms[0] if partial_ms else end_ms), end_ms)
        problem = None
        if warned:
            problem = (
                f"{self._client.url} gives partial replies ({warned}); what they lack is asked for again."
            )
        elif end_ms == now_ms and found_ms < now_ms - _OVERLAP_MS:
            why = why_empty(self._client, self._matchers, now_ms - _OVERLAP_MS, now_ms)
            problem = f"{self._client.url} has no scrape of an engine in the last two minutes. {why}"
        position = Position(end_ms, found_ms or at.newest_ms, partial_ms)
        return Poll(rows, position, found.marks, end_ms < now_ms, problem, warned is not None)

    def acknowledge(self, poll: Poll) -> None:
        """Says that its rows are stored."""
        last_ms = self._gone_ms | {target: round(at_s * 1000) for (target, _), at_s in self._marks.items()}
        current, oldest_ms = {target for target, _ in poll.marks}, poll.position.asked_ms - _OUTAGE_MS
        self._gone_ms = {each: at for each, at in last_ms.items() if each not in current and at > oldest_ms}
        self._position, self._marks = poll.position, poll.marks
