import os
import stat

import pytest

from taillens_data.store import derived
from taillens_data.store.derived import Derived
from tests.data.upkeep import DELETING, add_live, after, traffic


@pytest.fixture
def files(store):
    add_live(store, traffic([0, 1]))
    return Derived(store.folder, store.runs()[0])


def test_a_file_is_private_and_any_damage_makes_it_a_miss(files):
    files.write("0_a", b"head", b"", b"tail")
    assert [files.read("0_a", section) for section in range(3)] == [b"head", b"", b"tail"]
    path = files.folder / "0_a"
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, files.folder)] == [0o600, 0o700]
    whole = path.read_bytes()
    for damaged in (b"", whole[:20], whole[:-1], whole[:-1] + b"!", b"\xff" * len(whole)):
        path.write_bytes(damaged)
        assert files.read("0_a", 2) is None
    assert files.read("0_missing", 0) is None


def test_the_oldest_go_beyond_the_limit_and_all_when_the_disk_is_short(files, monkeypatch):
    for age, name in enumerate("abc"):
        files.write(name, bytes(1000))
        os.utime(files.folder / name, (age, age))
    derived.trim(files.home, 2500)
    assert sorted(files.names()) == ["b", "c"]
    monkeypatch.setattr(derived, "MIN_FREE_BYTES", 2**60)
    derived.trim(files.home)
    files.write("d", b"")
    assert files.names() == []


def test_they_go_with_their_requests_and_with_their_run(store, files):
    run = files.run
    files.write(f"{run.first_ns}_early", b"")
    add_live(store, traffic([2]))
    files.write(late := f"{store.runs()[0].last_ns}_late", b"")
    after(store, 1, DELETING)
    assert len(files.names()) == 2
    with store.database.writing() as cursor:
        cursor.execute("UPDATE requests SET stored_ns = 0 WHERE arrival_ns = ?", [run.first_ns]).fetchall()
    after(store, 1, DELETING)
    assert files.names() == [late]
    store.delete_run("live")
    assert not files.folder.exists()
    files.write(late, b"")  # by a diagnosis that was still running
    after(store, 1, DELETING)
    assert not files.folder.exists()
