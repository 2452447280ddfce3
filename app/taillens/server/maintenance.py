"""Keeps the store within its bounds and, in a fleet, in step with the shared archive."""

import logging
import threading
import time
from contextlib import ExitStack, suppress

from taillens.base.config import Config
from taillens.server.services import Services
from taillens.server.tasks import Task
from taillens_data.archive import manifests, moves
from taillens_data.clocks import DAY_NS
from taillens_data.errors import ArchiveError
from taillens_data.query import LATEST, Table
from taillens_data.runs import RunKind
from taillens_data.store import Store, backup
from taillens_data.store.retention import ArchivePolicy, Policy, enforce

_GIB = 2**30
_RETENTION_S = 60

_log = logging.getLogger(__name__)


def maintenance_tasks(services: Services, stopping: ExitStack) -> list[Task]:
    """A collector of a fleet flushes once more as `stopping` unwinds, for it may never start again."""
    maintenance, fleet = Maintenance(services.store, services.config), services.config.fleet
    retention = services.monitor.task("Retention", _RETENTION_S, maintenance.retain)
    if fleet.flush_s is None:
        return [retention]
    flushing = services.monitor.task("Flushing", fleet.flush_s, maintenance.flush)
    stopping.callback(flushing.run)
    return [retention, flushing, services.monitor.task("The fleet", fleet.sync_s, maintenance.sync)]


class Maintenance:
    """Each round returns what the operator should know, if anything."""

    def __init__(self, store: Store, config: Config) -> None:
        self._store, self._fleet, self._policy = store, config.fleet, policy_of(config)
        self._moving = threading.Lock()
        self._started = time.monotonic()
        database, archive = store.database, self._policy.archive
        self._files_checked = False  # since the archive was last found missing
        if archive is not None and config.fleet.flush_s is not None:
            with suppress(ArchiveError):  # each flush checks again, and reports it
                manifests.check_current(database, archive.root)
        elif store.shared_archive() is not None:  # it has left its fleet
            with database.writing() as cursor:
                manifests.drop_peers(cursor)

    def retain(self, now_ns: int | None = None) -> None:
        backup.remove_abandoned(self._store.folder)
        with self._moving:
            try:
                self._check_files()
                enforce(self._store.database, self._policy, now_ns or time.time_ns())
            except ArchiveError:
                self._files_checked = False
                raise

    def _check_files(self) -> None:
        if self._policy.archive is None:
            return
        database, root = self._store.database, self._policy.archive.root
        if not self._files_checked and (lost := moves.unlist_lost(database, root)):
            _log.warning("%s of the archive's files are gone; their rows are left out.", f"{lost:,}")
        self._files_checked = True
        if found := moves.relist_found(database, root):
            _log.warning("%s of the archive's files are back, with their rows.", f"{found:,}")

    def flush(self) -> None:
        database, archive = self._store.database, self._archive
        with self._moving:
            moves.check_mounted(database, archive.root)
            manifests.check_current(database, archive.root)
            for run in self._store.runs():
                if run.kind is RunKind.LIVE:
                    for table in Table:
                        moves.move(database, archive.root, run, table, LATEST)
            manifests.publish(database, archive.root, archive.max_age_ns, self._fleet.evaluates_alerts)

    def sync(self) -> str | None:
        root, now_ns = self._archive.root, time.time_ns()
        peers = self._store.peers.sync(root)
        manifests.remove_expired_peers(self._store.folder / root, peers, now_ns)
        silence_s = max(5 * self._fleet.lag_s, 300)
        heard = [peer for peer in peers if now_ns - peer.written_ns < silence_s * 1e9]
        hosts = [peer.host for peer in heard if peer.evaluates_alerts]
        if hosts and self._fleet.evaluates_alerts:
            return f"The collector on {hosts[0]} evaluates alerts too; set fleet.alerts = true on one alone."
        if not (hosts or self._fleet.evaluates_alerts) and time.monotonic() - self._started > silence_s:
            return "No collector evaluates the fleet's alerts; set fleet.alerts = true on one."
        return None

    @property
    def _archive(self) -> ArchivePolicy:
        assert self._policy.archive is not None  # the settings of a fleet have one
        return self._policy.archive


def policy_of(config: Config) -> Policy:
    retention, archive = config.retention, config.archive
    days = {
        Table.REQUESTS: retention.requests_days,
        Table.STEPS: retention.steps_days,
        Table.SAMPLES: retention.samples_days,
    }
    ages_ns, archived = {table: round(count * DAY_NS) for table, count in days.items()}, None
    if archive.folder is not None:
        archived = ArchivePolicy(archive.folder, round(archive.days * DAY_NS), _bytes(archive.max_gib))
    return Policy(ages_ns, _bytes(retention.max_gib), archived)


def _bytes(gib: float | None) -> int | None:
    return None if gib is None else round(gib * _GIB)
