"""The files that release 0.1.0 archived have a column that later ones lack."""

from taillens_data.archive import moves
from taillens_data.query import LATEST, Table
from taillens_data.store import Store
from tests.data.rows import request, rows
from tests.data.upkeep import add_live, counts, listed_files
from tests.release.test_stored_files import unpack


def test_old_and_new_files_are_read_and_merged_together(tmp_path):
    with Store(unpack("backup", tmp_path)) as store:
        [live] = [run for run in store.runs() if run.name == "live"]
        add_live(store, rows([request("new", replica="engine", arrival_ns=live.first_ns + 1)]))
        moves.move(store.database, "archive", store.runs()[0], Table.REQUESTS, LATEST)
        apart = listed_files(store)
        assert counts(store)[0] == 501
        moves.merge(store.database, "archive", LATEST)
        assert (counts(store)[0], len(listed_files(store)) < len(apart)) == (501, True)
