"""For each store FOLDER/N, a process moves, publishes, merges and sweeps, and is killed part-way.

It dies after its Nth commit or change to a file. Prints each N with its process's exit status.
"""

import itertools
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from taillens_data.archive import files, manifests, moves
from taillens_data.database import Database
from taillens_data.query import LATEST, Table
from taillens_data.store import Store

stages, writing = itertools.count(1), Database.writing


def stage_done():
    if next(stages) == int(folder.name):
        os.kill(os.getpid(), signal.SIGKILL)


def counted(function):
    def call(*arguments, **named):
        result = function(*arguments, **named)
        stage_done()
        return result

    return call


@contextmanager
def counted_writing(database):
    with writing(database) as cursor:
        yield cursor
    stage_done()


Database.writing = counted_writing
pq.write_table, Path.replace, files.remove = map(counted, (pq.write_table, Path.replace, files.remove))
pa.array([0])  # loads what pyarrow loads on first use, once for all the children
for folder in sorted(Path(sys.argv[1]).iterdir()):
    if child := os.fork():
        print(folder.name, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    with Store(folder) as store:
        moves.move(store.database, "archive", store.runs()[0], Table.REQUESTS, LATEST)
        manifests.publish(store.database, "archive", LATEST // 2, False)
        moves.merge(store.database, "archive", LATEST)
        moves.sweep(store.database, LATEST)
    os._exit(0)
