import os
import stat

import pytest

from taillens_data.errors import TaillensError
from taillens_data.store import derived
from taillens_data.store.derived import Name
from tests.data.upkeep import DELETING, add_live, after, traffic


@pytest.fixture
def folder(store):
    add_live(store, traffic([0, 1]))
    return derived.folder_of(store.folder, store.runs()[0])


@pytest.fixture
def add(folder, tmp_path):
    def added(name, used_at=None):
        path = derived.add(
            folder, tmp_path / "scratch", name, lambda draft: (draft / "a").write_bytes(bytes(10**5))
        )
        if used_at is not None:
            os.utime(path, (used_at, used_at))
        return path

    return added


def names(folder):
    return sorted(map(Name.of, folder.glob("*")))


def test_a_partition_is_private_and_is_there_whole_or_not_at_all(folder, add, tmp_path):
    path = add(Name(0, 1, "kind", "v"))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, folder)] == [0o700, 0o700]

    def fail(draft):
        (draft / "a").write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(TaillensError, match=r"No space left on device.*TMPDIR"):
        derived.add(folder, tmp_path / "scratch", Name(1, 2, "kind", "v"), fail)
    assert list(folder.glob("*")) == [path]


def test_a_new_version_replaces_those_of_its_kind_that_nobody_is_reading(folder, add):
    others = [Name(0, 2, "other kind", "v1"), Name(2, 4, "kind", "v1")]
    for name in (*others, Name(0, 2, "kind", "v1")):
        add(name, used_at=1)
    add(in_use := Name(0, 2, "kind", "v2"))
    add(newest := Name(0, 1, "kind", "v3"))
    assert names(folder) == sorted([*others, in_use, newest])


def test_the_least_used_go_beyond_the_limit_and_all_when_the_disk_is_short(store, folder, add, monkeypatch):
    first, second, third = (Name(at, at + 1, "kind", "v") for at in range(3))
    for age, name in enumerate((first, second, third)):
        add(name, used_at=age)
    derived.use(folder, first)
    derived.trim(store.folder, 250_000)
    assert names(folder) == [first, third]
    derived.trim(store.folder, 1)
    assert names(folder) == [first]  # a diagnosis may still be reading it
    monkeypatch.setattr(derived, "MIN_FREE_BYTES", 2**60)
    derived.trim(store.folder)
    assert add(second).parent.name == "scratch"
    assert names(folder) == []


def test_they_go_with_their_requests_and_with_their_run(store, folder, add):
    first_ns = store.runs()[0].first_ns
    add(Name(first_ns, first_ns + 1, "kind", "v"))
    add_live(store, traffic([2]))
    add(late := Name(store.runs()[0].last_ns, 2**62, "kind", "v"))
    after(store, 1, DELETING)
    assert len(names(folder)) == 2
    with store.database.writing() as cursor:
        cursor.execute("UPDATE requests SET stored_ns = 0 WHERE arrival_ns = ?", [first_ns]).fetchall()
    after(store, 1, DELETING)
    assert names(folder) == [late]
    store.delete_run("live")
    assert not folder.exists()
    add(late)  # by a diagnosis that was still running
    after(store, 1, DELETING)
    assert not folder.exists()
