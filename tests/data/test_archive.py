import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from taillens_data.archive import moves
from taillens_data.errors import ArchiveError, InputError
from taillens_data.query import LATEST, Table
from taillens_data.store import Store
from taillens_data.store.writes import Counts
from taillens_data.window import Window
from tests.data.rows import EPOCH, FULL, SECOND, ids, request, rows, sample
from tests.data.upkeep import (
    ARCHIVING,
    DAY,
    add_live,
    after,
    contents,
    counts,
    flush,
    listed_files,
    requests_so_far,
    traffic,
)

ODD = "../ä b/'*[x]?" + "y" * 300


def on_disk(folder):
    return set(folder.rglob("*.parquet*"))


def test_expired_requests_move_by_day_and_replica_and_read_as_before(store):
    add_live(store, traffic(range(4)))
    add_live(store, rows([request("b", replica=ODD, model="m"), request("untimed", at=None)]))
    before, listed = contents(store)[0], store.traffic("live")
    after(store, 31, ARCHIVING)
    assert (contents(store)[0], store.traffic("live"), counts(store)) == (before, listed, [6, 0, 0])
    with store.database.reading() as cursor:
        assert cursor.sql("SELECT count(*) FROM requests").fetchall() == [(0,)]
    folders = {path.parent.relative_to(store.folder / "archive").as_posix() for path in listed_files(store)}
    assert len(folders) == 4
    assert {"requests/day=2027-01-15/replica=a", "requests/day=2027-01-16/replica=a"} < folders
    window = Window(EPOCH + DAY // 4, EPOCH + DAY // 4 + 1)
    assert ids(store.read("live", window)) == ["1", "untimed"]


def test_every_column_survives_the_archive_in_a_folder_of_any_name(tmp_path):
    with Store(tmp_path / "store") as store:
        store.import_rows(FULL, "run")
        flush(store, tmp_path / "it's [a] *folder?")
        assert store.read("run", Window()) == FULL


def test_archived_rows_that_come_again_count_once(store, tmp_path):
    untimed = rows([request("x", at=None)], samples=[sample(1, at=None)])
    for added in (traffic(range(3)), untimed):
        add_live(store, added)
    flush(store, tmp_path / "archive")
    assert add_live(store, traffic(range(4))) == Counts(1, 1, 1)
    assert add_live(store, untimed) == Counts()
    assert counts(store) == [5, 4, 5]


def test_the_archive_has_an_age_and_a_size_of_its_own(store, caplog):
    for name in ("a", "b", "pinned"):
        store.import_rows(traffic([0]), name)
    after(store, 31, ARCHIVING)
    store.pin_run("pinned")
    size = max(path.stat().st_size for path in listed_files(store))
    after(store, 31, replace(ARCHIVING, archive=replace(ARCHIVING.archive, max_bytes=size)))
    assert [run.name for run in store.runs()] == ["pinned", "b"]
    assert "Deleted 1 of the requests of run 'a', as archive.max_gib says." in caplog.messages
    after(store, 366, ARCHIVING)
    assert [run.name for run in store.runs()] == ["pinned"]
    assert on_disk(store.folder) == listed_files(store)
    store.pin_run("pinned", False)
    store.delete_run("pinned")
    assert on_disk(store.folder) == set()


def test_a_snapshot_is_the_same_while_rows_come_move_and_merge(store, tmp_path):
    root = tmp_path / "archive"
    add_live(store, rows([request(0)]))
    query = requests_so_far(store)
    fetched = None
    for number in range(1, 13):
        add_live(store, rows([request(number, number)]))
        flush(store, root)
        fetched = fetched or store.fetch(query)
    moves.merge(store.database, str(root), time.time_ns())
    assert (len(listed_files(store)), counts(store)) == (1, [13, 0, 0])
    for each in (fetched, store.fetch(query)):
        assert each.table()["request_id"].to_pylist() == ["0"]
    moves.sweep(store.database, LATEST)
    assert on_disk(root) == listed_files(store)


def test_a_large_move_goes_in_batches(store, tmp_path, monkeypatch):
    monkeypatch.setitem(moves._BATCH, Table.REQUESTS, 4)
    store.import_rows(rows([request(n, n // 2) for n in range(10)]), "live")
    flush(store, tmp_path / "archive")
    assert (len(listed_files(store)), counts(store)) == (3, [10, 0, 0])


def test_files_follow_the_archives_folder(store, tmp_path):
    add_live(store, traffic(range(3)))
    after(store, 31, ARCHIVING)
    after(store, 31, replace(ARCHIVING, archive=replace(ARCHIVING.archive, root=str(tmp_path / "new"))))
    assert on_disk(tmp_path / "new") == listed_files(store)
    assert (on_disk(store.folder), counts(store)) == (set(), [3, 0, 0])


def test_an_archive_that_is_not_mounted_is_named_and_not_written(store, tmp_path):
    root = tmp_path / "archive"
    add_live(store, traffic([0]))
    flush(store, root)
    root.rename(tmp_path / "away")
    root.mkdir()
    assert add_live(store, rows([request(1, -1)])).requests == 1
    with pytest.raises(ArchiveError, match="is missing; mount the archive"):
        contents(store)
    with pytest.raises(ArchiveError, match="is gone; mount it"):
        flush(store, root)
    (root / "manifests").mkdir()
    assert moves.unlist_lost(store.database, str(root)) == 3
    assert counts(store) == [1, 0, 0]
    shutil.rmtree(root)
    (tmp_path / "away").rename(root)
    after(store, 1)
    assert (moves.relist_found(store.database, str(root)), counts(store)) == (3, [2, 1, 1])


def test_an_archive_that_holds_nothing_yet_is_missed_too(store):
    after(store, 0, ARCHIVING)
    (store.folder / "archive" / "manifests").rmdir()
    with pytest.raises(ArchiveError, match="is gone; mount it"):
        after(store, 0, ARCHIVING)


def test_a_run_that_is_deleted_while_the_archive_is_missing_goes_once_that_is_back(store, tmp_path):
    root = tmp_path / "archive"
    store.import_rows(traffic([0]), "run")
    flush(store, root)
    root.rename(tmp_path / "away")
    store.delete_run("run")
    (tmp_path / "away").rename(root)
    after(store, 1)
    assert on_disk(root) == set()


def test_reading_a_run_that_was_deleted_meanwhile_is_an_error(store):
    add_live(store, traffic([0]))
    query = requests_so_far(store)
    store.delete_run("live")
    with pytest.raises(InputError, match="was deleted"):
        store.fetch(query)


DYING, STAGES = Path(__file__).with_name("dying.py"), 13


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    template, home = tmp_path_factory.mktemp("template"), tmp_path_factory.mktemp("killed")
    with Store(template) as store:
        add_live(store, rows([request(0)]))
        flush(store, "archive")
        add_live(store, rows([request(1, 1), request(2, 2)]))
    for stage in range(1, STAGES + 2):
        shutil.copytree(template, home / f"{stage:02}")
    said = subprocess.run([sys.executable, DYING, home], check=True, stdout=subprocess.PIPE, text=True).stdout
    # The last one lived, so every stage has had its turn.
    assert [int(line.split()[1]) for line in said.splitlines()] == [-signal.SIGKILL] * STAGES + [0]
    return home


@pytest.mark.parametrize("stage", range(1, STAGES + 1))
@pytest.mark.slow
def test_a_kill_at_any_stage_of_a_move_loses_and_doubles_nothing(killed, stage):
    folder = killed / f"{stage:02}"
    with Store(folder) as store:
        assert ids(store.read("live", Window())) == ["0", "1", "2"]
        flush(store, "archive")
        moves.sweep(store.database, LATEST)
        assert counts(store) == [3, 0, 0]
        assert on_disk(folder) == listed_files(store)
    with Store(folder / "archive", read_only=True) as peer:
        assert ids(peer.read("live", Window(EPOCH, EPOCH + 9 * SECOND))) == ["0", "1", "2"]
