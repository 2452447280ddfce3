"""Sends notices from the outbox. Each receiver has a thread, so one that hangs delays no other."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit, urlunsplit

import anyio
import httpx
import msgspec

from taillens.alerts.formats import render
from taillens.alerts.status import MOST_DELIVERIES, Delivery, Explanation, Notice, read_deliveries
from taillens.base.alert_settings import Receiver, ReceiverKind
from taillens.base.times import SECOND
from taillens_collectors.formats.prometheus import is_loopback
from taillens_data.database import Database
from taillens_data.errors import StoreWriteError
from taillens_data.store import alerts as tables
from taillens_diagnosis.alerts.rules import Kind, Severity
from taillens_diagnosis.alerts.states import State

_log = logging.getLogger(__name__)
_MOST_WAIT_S = 300
_EXPIRY_S = 86400
_MALFORMED = (400, 413, 422)  # sending it again cannot help; a wrong URL or token can be put right
_ALERTS_PATH = "/api/v2/alerts"


@dataclass(frozen=True)
class Failure:
    problem: str
    permanent: bool = False
    retry_after_s: float = 0


class Notifier:
    """It sends from memory, so that it can tell of a full disk. The store's outbox is for a restart."""

    def __init__(self, receiver: Receiver, database: Database) -> None:
        self.receiver, self._database = receiver, database
        with database.reading() as cursor:
            self.waiting = deque(tables.outbox(cursor, receiver.label))
            own = (each for each in read_deliveries(cursor) if each.receiver == receiver.label)
        self.deliveries = deque(own, MOST_DELIVERIES)  # the latest first
        earlier = self.deliveries or self.waiting
        self.problem = earlier[0].problem if earlier else None

    def entries(self, notices: Sequence[Notice], now_ns: int) -> Iterator[tables.OutboxEntry]:
        for number, notice in enumerate(notices):
            if notice.severity.at_least(self.receiver.min_severity):
                body = msgspec.json.encode(notice).decode()
                yield tables.OutboxEntry(
                    f"{now_ns:020}-{number:05}-{notice.incident}", self.receiver.label, body
                )

    def deliver(self, now_ns: int | None = None) -> None:
        """Sends each notice at least once, in order, so that no incident resolves before it fires."""
        while self.waiting and (entry := self.waiting[0]).due_ns <= (at_ns := now_ns or time.time_ns()):
            notice = msgspec.json.decode(entry.body, type=Notice)
            failure, state = (
                send(self.receiver, notice),
                State.RESOLVED if notice.resolved_ns else State.FIRING,
            )
            sent = Delivery(self.receiver.label, None, at_ns, notice.incident, state)
            expired = at_ns - int(entry.id.partition("-")[0]) > _EXPIRY_S * SECOND
            if failure is None or failure.permanent or expired:
                dropped = f"{failure.problem} The notice was dropped." if failure else None
                self.record(replace(sent, problem=dropped))
                self.waiting.popleft()
                with suppress(StoreWriteError), self._database.writing() as cursor:
                    tables.discard_up_to(cursor, entry)
            else:
                self.record(replace(sent, problem=failure.problem))
                wait_s = min(max(2.0 ** min(entry.attempts, 20), failure.retry_after_s), _MOST_WAIT_S)
                due_ns = (now_ns or time.time_ns()) + round(wait_s * SECOND)
                entry = replace(entry, attempts=entry.attempts + 1, due_ns=due_ns, problem=failure.problem)
                self.waiting[0] = entry
                with suppress(StoreWriteError), self._database.writing() as cursor:
                    tables.postpone(cursor, entry)

    def record(self, sent: Delivery) -> None:
        """A retry or a repeat is kept only if it went differently."""
        is_repeat = sent.incident and any(
            replace(each, time_ns=sent.time_ns) == sent for each in list(self.deliveries)
        )
        if sent.problem != self.problem:
            _log.warning("The receiver %s: %s", sent.receiver, sent.problem or "It works again.")
        elif is_repeat:
            return
        self.problem = sent.problem
        self.deliveries.appendleft(sent)
        with suppress(StoreWriteError), self._database.writing() as cursor:
            tables.add_history(cursor, [sent.row()])


def send(receiver: Receiver, notice: Notice) -> Failure | None:
    """A failure's message never includes the URL, which may be a secret."""
    try:
        response = anyio.run(_post, receiver, render(receiver.kind, notice, time.time_ns()))
    except (TimeoutError, httpx.TimeoutException):
        return Failure(f"It did not answer within {receiver.timeout_s:g} s.")
    except httpx.ConnectError as error:
        untrusted = "CERTIFICATE" in str(error)
        refused = "its certificate is not trusted" if untrusted else "check its URL, and that it runs"
        return Failure(f"No connection could be made; {refused}.")
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        return Failure(f"The exchange broke off ({type(error).__name__}).")
    if response.is_success:
        return None
    wait = response.headers.get("retry-after", "")
    said = f"It answered {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}".strip()
    return Failure(f"{said}.", response.status_code in _MALFORMED, float(wait) if wait.isdecimal() else 0)


def send_test(receivers: Sequence[Receiver], url: str | None) -> list[Delivery]:
    """Straight to each receiver, so that the answer is known at once."""
    now_ns, found = time.time_ns(), []
    notice = Notice(
        secrets.token_hex(4),
        "trial",
        Kind.REGRESSION,
        Severity.WARNING,
        "trial",
        {},
        now_ns,
        "This is a trial from taillens. Nothing is wrong.",
        (),
        Explanation(remedy="None is needed."),
        {},
        url,
    )
    for receiver in receivers:
        failure = send(receiver, replace(notice, severity=receiver.min_severity))
        found.append(
            Delivery(receiver.label, failure.problem if failure else None, now_ns, None, State.FIRING)
        )
    return found


async def _post(receiver: Receiver, body: object) -> httpx.Response:
    """One deadline in all: a receiver that sends a byte at a time would outlast a time-out on each read."""
    parts, token = urlsplit(receiver.address()), receiver.token()
    if receiver.kind is ReceiverKind.ALERTMANAGER and not parts.path.rstrip("/").endswith(_ALERTS_PATH):
        parts = parts._replace(path=parts.path.rstrip("/") + _ALERTS_PATH)
    headers = {"authorization": f"Bearer {token}"} if token else {}
    async with httpx.AsyncClient(timeout=None, trust_env=not is_loopback(parts.hostname or "")) as client:
        with anyio.fail_after(receiver.timeout_s):
            async with client.stream("POST", urlunsplit(parts), json=body, headers=headers) as response:
                return response
