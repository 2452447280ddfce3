import json
import shutil
import time

import pytest

from taillens_data.archive import manifests, moves
from taillens_data.errors import ArchiveError, InputError
from taillens_data.query import LATEST
from taillens_data.store import Store, alerts
from taillens_data.window import Window
from tests.data.rows import EPOCH, ids, request, rows
from tests.data.upkeep import DAY, add_live, contents, counts, flush, requests_so_far, traffic


@pytest.fixture
def root(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def peer(tmp_path, root):
    with Store(tmp_path / "peer") as opened:
        add_live(opened, traffic([0, 1], replica="b"))
        flush(opened, root)
        yield opened


def test_each_collector_reads_what_all_have_flushed_and_its_own_newest_rows(store, peer, root):
    add_live(peer, rows([request("b2", 5, replica="b")], skipped=2, warnings=("odd",), conditions={"a": "1"}))
    peer.mark("live", "v2", EPOCH)
    add_live(store, traffic([2]))
    for each in (store, peer):
        flush(each, root)
    add_live(store, traffic([3]))
    for each in (store, peer, store):
        each.peers.sync(str(root))
    assert (counts(store), counts(peer)) == ([5, 4, 4], [4, 3, 3])
    found = store.read("live", Window())
    assert (found.skipped, found.warnings, found.conditions) == (2, ("odd",), {"a": "1"})
    assert [marker.label for marker in store.markers("live")] == ["v2"]
    assert [(each.replica, each.requests) for each in store.traffic("live")] == [("a", 2), ("b", 3)]
    with Store(root, read_only=True) as archive:
        assert contents(archive) == contents(peer)
    with pytest.raises(InputError, match="is an archive"):
        Store(root)


def test_a_snapshot_outlasts_a_peers_flush_and_merge(store, peer, root):
    store.peers.sync(str(root))
    before = requests_so_far(store)
    add_live(peer, rows([request("late", 1, replica="b")]))
    flush(peer, root)
    moves.merge(peer.database, str(root), LATEST)
    flush(peer, root)
    store.peers.sync(str(root))
    assert sorted(store.fetch(before).table()["request_id"].to_pylist()) == [
        "0",
        "1",
    ]
    assert ids(store.read("live", Window())) == ["0", "1", "late"]


def test_a_span_that_is_sent_again_to_another_collector_counts_once(store, peer, root):
    store.peers.sync(str(root))
    assert add_live(store, traffic([1, 2], replica="b")).requests == 1


def test_rows_that_two_collectors_took_before_either_had_flushed_are_read_once(store, peer, root):
    add_live(store, traffic([1, 2], replica="b"))
    add_live(store, rows([request("another", 6 * 3600, replica="b")]))
    for _ in ("in its store", "in its files"):
        store.peers.sync(str(root))
        assert [len(table) for table in contents(store)] == [4, 3, 3]
        query = requests_so_far(store)
        assert len(store.fetch(query).table()) == 4
        with store.database.reading() as cursor:
            ended = alerts.ended(cursor, store.runs()[0], EPOCH, EPOCH + DAY, ids=False, attributes=())
        assert len(ended) == 4
        flush(store, root)
    with Store(root, read_only=True) as archive:
        assert contents(archive) == contents(store)


def test_an_import_keeps_its_name_and_its_rows_to_itself(store, peer, root):
    store.import_rows(traffic([7]), "live")
    flush(store, root)
    for each in (store, peer, store):
        each.peers.sync(str(root))
    assert (counts(store), counts(store, "live-2"), counts(peer)) == ([1, 1, 1], [2, 2, 2], [2, 2, 2])


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:-9], "truncated"),
        (lambda text: text.replace('"format":1', '"format":2'), "its format is 2"),
        (lambda text: text.replace('"requests/', '"../'), "outside the archive"),
    ],
)
def test_a_bad_manifest_is_named_and_keeps_no_other_out(store, peer, root, damage, reason):
    [good] = (root / "manifests").iterdir()
    text = good.read_text().replace(json.loads(good.read_text())["collector"], "0")
    good.with_name("0.json").write_text(damage(text))
    with pytest.raises(ArchiveError, match=rf"0\.json cannot be used .*{reason}"):
        store.peers.sync(str(root))
    assert counts(store) == [2, 2, 2]


def test_an_older_copy_of_a_collector_may_not_overwrite_its_manifest(peer, root, tmp_path):
    peer.database.checkpoint()
    shutil.copytree(peer.folder, tmp_path / "copy")
    flush(peer, root)
    with Store(tmp_path / "copy") as copy, pytest.raises(InputError, match="older copy"):
        flush(copy, root)


def test_a_collector_that_is_gone_is_read_until_its_files_would_have_expired(store, peer, root):
    manifests.remove_expired_peers(root, store.peers.sync(str(root)), time.time_ns())
    assert counts(store) == [2, 2, 2]
    manifests.remove_expired_peers(root, store.peers.sync(str(root)), time.time_ns() + 2 * DAY)
    assert (store.peers.sync(str(root)), counts(store), list(root.rglob("*.parquet"))) == ([], [0, 0, 0], [])
