import secrets
import shutil
import time
from dataclasses import replace

import pytest

from taillens_data.errors import ArchiveError, InputError
from taillens_data.store import retention
from taillens_data.store.retention import enforce
from taillens_data.window import Window
from tests.data.rows import EPOCH, SECOND, ids, request, rows
from tests.data.upkeep import ARCHIVING, DAY, DELETING, add_live, after, counts, flush, traffic

MIB = 2**20


def test_steps_go_first_then_samples_then_requests(store):
    add_live(store, traffic(range(3)))
    seen = []
    for days in (1.9, 2.1, 7.1, 29.9, 30.1):
        after(store, days)
        seen.append(counts(store))
    assert seen == [[3, 3, 3], [3, 0, 3], [3, 0, 0], [3, 0, 0], [0, 0, 0]]


def test_only_what_was_stored_long_enough_ago_goes_with_its_notes_and_markers(store):
    long_ago = -400 * 86400
    add_live(store, rows([request("first", long_ago, e2e=900)], skipped=1, warnings=("old",)))
    store.mark("live", "v1", EPOCH + long_ago * SECOND)
    between = time.time_ns()
    add_live(store, rows([request("second", long_ago + 5)], warnings=("new",)))
    revision = store.runs()[0].revision
    retention._expire(store.database, DELETING, between + 30 * DAY, DELETING.max_ages_ns)
    found, [run] = store.read("live", Window()), store.runs()
    assert (ids(found), found.skipped, found.warnings, store.markers("live")) == (["second"], 0, ("new",), [])
    assert (run.first_ns, run.longest_ns) == (EPOCH + (long_ago + 5) * SECOND, SECOND)
    assert run.revision > revision


def test_an_import_lives_from_the_day_it_was_imported_unless_it_is_pinned(store):
    for name in ("old file", "baseline"):
        store.import_rows(traffic([-20_000, -19_999]), name)
    store.pin_run("baseline")
    after(store, 1)
    assert counts(store, "old file") == [2, 2, 2]
    after(store, 5000, ARCHIVING)
    assert [run.name for run in store.runs()] == ["baseline"]
    assert counts(store, "baseline") == [2, 2, 2]
    store.pin_run("baseline", False)
    after(store, 31)
    assert store.runs() == []


def test_a_live_run_is_pinned_a_interval_at_a_time(store):
    add_live(store, traffic(range(4)))
    store.state_conditions("live", {"hardware": "H200"})
    with pytest.raises(InputError, match="would grow without end"):
        store.pin_run("live")
    store.pin_window("live", Window(EPOCH + DAY // 4, EPOCH + DAY // 2 + 1), "monday")
    after(store, 31)
    kept = store.read("monday", Window())
    assert (ids(kept), kept.conditions, counts(store)) == (["1", "2"], {"hardware": "H200"}, [0, 0, 0])


def bulky(store, name):
    """An import of about 1 MiB that does not compress."""
    noise = [request(n, n, attributes={"noise": secrets.token_hex(500)}) for n in range(1000)]
    store.import_rows(rows(noise), name)
    store.database.checkpoint()


@pytest.fixture
def crowded(store):
    for name in ("pinned", "a", "b", "c", "d"):
        bulky(store, name)
    store.pin_run("pinned")
    return store


def test_over_its_size_the_store_drops_the_oldest_rows_that_are_not_pinned_and_names_them(crowded, caplog):
    unpinned = crowded.database.used_bytes() * 4 / 5
    after(crowded, 0, replace(DELETING, max_bytes=int(unpinned * 1.2)))
    assert (len(crowded.runs()), caplog.messages) == (5, [])
    after(crowded, 0, replace(DELETING, max_bytes=int(unpinned * 0.6)))
    assert [run.name for run in crowded.runs()] == ["d", "c", "pinned"]
    assert caplog.messages[-2:] == [
        "Deleted 1,000 of the requests of run 'a', as retention.max_gib says.",
        "Deleted run 'a', which had no rows left.",
    ]


@pytest.mark.parametrize("policy", [DELETING, ARCHIVING])
@pytest.mark.parametrize("free", [0, 127 * MIB])
def test_a_full_disk_deletes_nothing(store, monkeypatch, policy, free):
    store.import_rows(traffic([0]), "archived")
    flush(store, "archive")
    store.import_rows(traffic([1]), "stored")
    usage = shutil.disk_usage(store.folder)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    after(store, 1, policy)
    assert counts(store, "archived") == counts(store, "stored") == [1, 1, 1]


def test_nothing_is_deleted_while_the_archive_is_out_of_reach(store):
    store.import_rows(traffic([0]), "run")
    (store.folder / "archive").write_text("not a folder")
    with pytest.raises(ArchiveError, match="cannot be used"):
        after(store, 31, replace(ARCHIVING, max_bytes=1))
    assert counts(store, "run") == [1, 1, 1]


@pytest.mark.slow
def test_a_store_that_is_written_without_end_stops_growing(store):
    policy, sizes = replace(DELETING, max_bytes=3 * MIB), []
    for number in range(14):
        bulky(store, f"run-{number}")
        enforce(store.database, policy, time.time_ns())
        sizes.append(store.path.stat().st_size)
    assert max(sizes) <= 3 * policy.max_bytes
    assert counts(store, "run-13") == [1000, 0, 0]
