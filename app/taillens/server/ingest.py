"""Live data's way into the store: one writer thread, which commits together whatever is queued."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from taillens.base.config import Config
from taillens.base.escaping import for_terminal
from taillens.base.times import SECOND
from taillens.server.decoders import Decoders
from taillens.server.monitoring import Monitor
from taillens.server.replicas import ReplicaLimit
from taillens_collectors import live
from taillens_collectors.core.options import ReadOptions
from taillens_collectors.receivers.exports import MIB, Export, Reason, Receipt, RefusedError, Telemetry
from taillens_data.errors import StoreWriteError, TaillensError
from taillens_data.privacy.rows import DroppedKeys
from taillens_data.store import Store
from taillens_data.tables import Rows

COMMIT_WAIT_S = 4.0  # leaves an SDK time to retry within its 10 s deadline
GATHER_S = 0.1  # how long a commit may wait for exports that are still being decoded
PENDING_LIFE_NS = 3600 * SECOND

_log = logging.getLogger(__name__)
_SLOW = "The store is behind; retry shortly."


@dataclass(frozen=True, eq=False)
class _Job:
    batch: live.Decoded
    committed: Future[None] = field(default_factory=Future)


class Ingest:
    def __init__(self, store: Store, config: Config, monitor: Monitor) -> None:
        self.options = ReadOptions(replica_from=config.sources.replica_from, labels=config.sources.labels)
        self._dropped_keys = DroppedKeys()
        self._store, self._config, self._monitor = store, config, monitor
        self.replicas = ReplicaLimit(config.limits.max_replicas)
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()
        self._stopping = False
        self._decoding = 0
        self._decoders = Decoders(self.options)
        monitor.queued.set_function(lambda: len(self._jobs))
        monitor.check_store = self.check_store

    @contextmanager
    def running(self) -> Iterator[None]:
        writer = threading.Thread(target=self._write, name="writer")
        writer.start()
        try:
            yield
        finally:
            with self._changed:
                self._stopping = True
                self._changed.notify()
            writer.join()
            self._decoders.close()

    def receive(self, export: Export) -> Receipt:
        """Returns once the export is committed."""
        with self._changed:
            self._decoding += 1
        try:
            batch = self._decoders.decode(export)
        finally:
            with self._changed:
                self._decoding -= 1
                self._changed.notify()
        receipt = self.commit(batch)
        if export.telemetry is Telemetry.TRACES:
            self._monitor.accepted.inc(spans := max(0, batch.received - receipt.rejected))
            self._monitor.spans += spans
        if receipt.rejected:
            self._monitor.lost(None, receipt.message)
        return receipt

    def commit(self, batch: live.Decoded) -> Receipt:
        """Returns once the batch is on disk; raises RefusedError if it may not be."""
        rows, over_limit = self.replicas.admit(batch.rows)
        if batch.unassembled or rows != Rows(conditions=rows.conditions):
            self._wait_for(_Job(replace(batch, rows=rows)))
        rejected = min(batch.received, batch.rejected + over_limit)
        self._monitor.rejected.inc(rejected)
        message = f"{batch.message} {self.replicas.message}" if over_limit else batch.message
        return Receipt(rejected, message.strip())

    def expire_pending(self) -> None:
        """Forgets spans whose root never came, and imports whose command never finished."""
        self._store.uploads.expire()
        oldest_ns = time.time_ns() - PENDING_LIFE_NS
        self._monitor.pending.set(
            self._store.expire_pending(oldest_ns, self._config.limits.max_pending_spans)
        )

    def check_store(self) -> None:
        """Keeps the store's reported health true while no sender writes."""
        try:
            self._check_disk()
            if self._monitor.store_problem:
                self._store.try_write()
        except TaillensError as error:
            self._monitor.report_store(str(error))
        else:
            self._monitor.report_store(None)

    def _wait_for(self, job: _Job) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        try:
            job.committed.result(COMMIT_WAIT_S)
        except TimeoutError:
            # Withdrawn, so that a stuck store holds no backlog. If it is being written, a retry counts once.
            with self._changed:
                self._jobs = [other for other in self._jobs if other is not job]
            raise RefusedError(Reason.BUSY, _SLOW) from None

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._stopping)
                # A commit's fixed cost is that of about two thousand rows. Half of the exports
                # are enough: the other half keep the decoders busy meanwhile.
                self._changed.wait_for(lambda: len(self._jobs) >= self._decoding, GATHER_S)
                jobs, self._jobs = self._jobs, []
            if jobs:
                self._write_together(jobs)
            elif self._stopping:
                return

    def _write_together(self, jobs: Sequence[_Job]) -> None:
        try:
            self._store_batches([job.batch for job in jobs])
        except StoreWriteError as error:
            self._monitor.report_store(str(error))
            for job in jobs:
                job.committed.set_exception(RefusedError(Reason.BUSY, str(error)))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].committed.set_exception(error)
            else:  # one export's fault must not become the others'
                for job in jobs:
                    self._write_together([job])
        else:
            self._monitor.report_store(None)
            for job in jobs:
                job.committed.set_result(None)

    def _store_batches(self, batches: Sequence[live.Decoded]) -> None:
        self._check_disk()
        parts = [batch.rows for batch in batches]
        dropped = {key for batch in batches for key in batch.dropped}
        with self._store.live_commit(self._config.sources.run) as commit:
            if unassembled := [span for batch in batches for span in batch.unassembled]:
                assembled = live.assemble_traces(unassembled, commit.pending, self.options)
                commit.update_pending(keep=assembled.keep, drop=assembled.drop)
                parts.append(self.replicas.admit(assembled.rows)[0])
                dropped |= assembled.dropped
            if note := self._dropped_keys.note(dropped):
                _log.warning("%s", for_terminal(warning := f"OTLP export: {note}"))
                parts.append(Rows(warnings=(warning,)))
            rows = Rows.concat(parts)
            added = commit.add(rows)
        self._monitor.committed(rows, added)

    def _check_disk(self) -> None:
        folder, needed = self._store.path.parent, self._config.limits.min_free_disk_mib
        if not self._store.database.has_room(needed * MIB):
            raise StoreWriteError(
                f"{folder} has under {needed:,} MiB free; make room to take spans again, "
                "or lower limits.min_free_disk_mib."
            )
