"""Policies and stores for the tests of retention and of the archive."""

import time

from taillens_data.archive import catalog, manifests, moves
from taillens_data.query import LATEST, Query, Table
from taillens_data.store.retention import ArchivePolicy, Policy, enforce
from taillens_data.window import Window
from tests.data.rows import SECOND, request, rows, sample, step

DAY = 86400 * SECOND
LIVES = {Table.REQUESTS: 30 * DAY, Table.SAMPLES: 7 * DAY, Table.STEPS: 2 * DAY}
DELETING = Policy(LIVES, 2**40)
ARCHIVING = Policy(LIVES, 2**40, ArchivePolicy("archive", 365 * DAY, 2**40))


def traffic(numbers, **columns):
    """Each number is a request, a step and a sample, six hours after the one before."""
    return rows(*([kind(n, n * 6 * 3600, **columns) for n in numbers] for kind in (request, step, sample)))


def add_live(store, added, run="live"):
    with store.live_commit(run) as commit:
        return commit.add(added)


def after(store, days, policy=DELETING):
    enforce(store.database, policy, time.time_ns() + int(days * DAY))


def flush(store, root, keep_ns=DAY):
    moves.check_mounted(store.database, str(root))
    for run in store.runs():
        for table in Table:
            moves.move(store.database, str(root), run, table, LATEST)
    manifests.publish(store.database, str(root), keep_ns, False)


def contents(store, run="live"):
    """What a read gives, in one order."""
    found = store.read(run, Window())
    return [sorted(getattr(found, table).to_pylist(), key=repr) for table in Table]


def counts(store, run="live"):
    """As read, which must be what the list of runs says."""
    [listed] = [each for each in store.runs() if each.name == run]
    read = [len(table) for table in contents(store, run)]
    assert read == [listed.requests, listed.steps, listed.samples]
    return read


def listed_files(store):
    with store.database.reading() as cursor:
        return {entry.location(store.folder) for entry in catalog.entries(cursor, catalog.OWN)}


def requests_so_far(store):
    """A query that goes on giving the requests that the run has now."""
    [run] = store.runs()
    return Query(Table.REQUESTS, run.run_id, run.updated_ns)
