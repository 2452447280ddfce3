"""The server follows one Prometheus: that of its settings, or else the one connected on the Data page.

The connection and the progress are files beside the store, so both outlast a restart.
"""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from taillens.base.config import Config
from taillens.query.prometheus import Prometheus, prometheus_source
from taillens.server.ingest import Ingest
from taillens.server.services import Services
from taillens_collectors.live import Decoded
from taillens_collectors.prometheus.client import Client
from taillens_collectors.prometheus.following import Follower, Poll, Position
from taillens_collectors.prometheus.history import read_history, why_empty
from taillens_collectors.receivers.exports import RefusedError
from taillens_data import permissions
from taillens_data.errors import InputError, TaillensError
from taillens_data.tables import Rows
from taillens_diagnosis.alerts.rules import Component

T = TypeVar("T")

SOURCE_NAME = "Prometheus"
CONNECTION_FILE, PROGRESS_FILE = "prometheus.json", "prometheus-progress.json"
_ROWS_A_COMMIT = 50_000  # spans wait for the same writer
_TRIAL_MS = 120_000


@dataclass(frozen=True)
class Progress:
    source: Prometheus
    run: str
    position: Position
    warnings: tuple[str, ...]  # of the last poll


def configured(config: Config) -> Prometheus | None:
    sources = config.sources
    return prometheus_source(sources.prometheus, sources.selector, sources.prometheus_headers)


def followed(services: Services) -> Prometheus | None:
    path = services.store.folder / CONNECTION_FILE
    try:
        return configured(services.config) or _read(path, Prometheus)
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path} is damaged, so no Prometheus is read. Delete it and connect again."
        ) from error


def progress_of(services: Services, source: Prometheus) -> Progress | None:
    try:
        saved = _read(services.store.folder / PROGRESS_FILE, Progress)
    except msgspec.DecodeError:  # it is not written durably, and without it the polls start further back
        return None
    return saved if saved and (saved.source, saved.run) == (source, services.config.sources.run) else None


def connect(services: Services, url: str, selector: str) -> None:
    """For a URL that a visitor typed: it is tried first, and is never sent the credentials."""
    if configured(services.config):
        raise InputError("This server's settings name a Prometheus already; change it there.")
    source = Prometheus.of(url, selector)
    with Client(source.url, use_credentials=False) as client:
        now_ms = client.now_ms()
        if not read_history(client, source.matchers, now_ms - _TRIAL_MS, now_ms).marks:
            why = why_empty(client, source.matchers, now_ms - _TRIAL_MS, now_ms)
            raise InputError(f"{source.url} has no scrape of an engine in the last two minutes. {why}")
    _write(services.store.folder / CONNECTION_FILE, source, durable=True)


def disconnect(services: Services) -> None:
    for name in (CONNECTION_FILE, PROGRESS_FILE):
        (services.store.folder / name).unlink(missing_ok=True)


class Following:
    def __init__(self, services: Services, ingest: Ingest) -> None:
        self._services, self._ingest = services, ingest
        self._open: tuple[Prometheus, Client, Follower] | None = None
        self._due = 0.0
        self._follow(configured(services.config))  # so that wrong settings stop the server from starting

    def close(self) -> None:
        if self._open:
            self._open[1].close()

    def tick(self) -> None:
        """Call it often: it polls when that is due, and at once while it is behind."""
        monitor = self._services.monitor
        try:
            self._follow(followed(self._services))
            if self._open is None or time.monotonic() < self._due:
                return
            source, _, follower = self._open
            self._due = time.monotonic() + self._services.config.sources.prometheus_interval_s
            poll = follower.poll()
            self._store(source, poll)
            follower.acknowledge(poll)
        except RefusedError as error:
            monitor.report_source(SOURCE_NAME, f"What Prometheus gave was not stored yet: {error}")
        except TaillensError as error:
            monitor.report_source(SOURCE_NAME, str(error), Component.PROMETHEUS)
        else:
            self._due = 0 if poll.is_behind else self._due
            monitor.report_source(
                SOURCE_NAME, poll.problem, Component.PROMETHEUS if poll.is_partial else None
            )

    def _follow(self, source: Prometheus | None) -> None:
        if source == (self._open and self._open[0]):
            return
        self.close()
        self._open, self._due, config = None, 0, self._services.config
        if source is None:
            self._services.monitor.report_source(SOURCE_NAME)  # its last problem no longer holds
            return
        client = Client(source.url, source.headers, use_credentials=source == configured(config))
        backfill_ms = round(config.sources.prometheus_backfill_s * 1000)
        retention_ms = round(config.retention.samples_days * 86_400_000)
        saved = progress_of(self._services, source)
        position = saved.position if saved else None
        self._open = source, client, Follower(client, source.matchers, position, backfill_ms, retention_ms)

    def _store(self, source: Prometheus, poll: Poll) -> None:
        """The position moves last. After a crash before that, the store leaves out what comes again."""
        samples = poll.rows.samples
        for start in range(0, samples.num_rows, _ROWS_A_COMMIT):
            notes = Rows() if start else poll.rows
            self._ingest.commit(Decoded(replace(notes, samples=samples.slice(start, _ROWS_A_COMMIT))))
        source = replace(source, headers=())  # a secret is never written
        saved = Progress(source, self._services.config.sources.run, poll.position, poll.rows.warnings)
        _write(self._services.store.folder / PROGRESS_FILE, saved)


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None


def _write(path: Path, value: object, *, durable: bool = False) -> None:
    try:
        permissions.replace_file(path, msgspec.json.encode(value), durable=durable)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written ({error.strerror}); check the free disk space."
        ) from error
