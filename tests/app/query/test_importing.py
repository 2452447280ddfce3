"""An import in many batches."""

import threading
from contextlib import closing

import pyarrow as pa
import pytest

import taillens as package
from taillens_collectors import files
from taillens_collectors.tabular import table
from taillens_data.errors import InputError
from taillens_data.store.spool import Spool
from taillens_data.window import Window
from tests.app.servers import Server
from tests.data.rows import request, rows

HEADER = "timestamp,latency_ms,tenant\n"
LINES = [f"{1_800_000_000 + n},{500 + n * 37 % 101},{'ab'[n % 2]}\n" for n in range(90)]


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(table, "CHUNK_ROWS", 30)
    monkeypatch.setattr(table, "MIN_LAST_CHUNK", 5)
    monkeypatch.setattr(files, "BATCH_BYTES", 1)
    monkeypatch.setattr("taillens_data.store.spool._IN_MEMORY_BYTES", 1)


def written(folder, lines, name="log.csv"):
    (folder / name).write_text(HEADER + "".join(lines))
    return folder / name


def stored(folder, run):
    return package.load(run=run, data_dir=folder).rows.requests.sort_by("arrival_ns").to_pylist()


def test_batches_store_what_reading_at_once_gives_and_a_grown_file_adds_its_new_rows(tmp_path):
    folder, path = tmp_path / "store", written(tmp_path, LINES[:70])
    with closing(Spool()) as spool:
        assert len(list(files.read_paths([path], hold=spool.hold).batches())) == 3
    assert package.import_files(path, data_dir=folder).added.requests == 70
    grown = package.import_files(written(tmp_path, LINES), data_dir=folder)
    assert (grown.run, grown.added.requests, grown.already_stored.requests, grown.warnings) == (
        "log",
        20,
        70,
        (),
    )
    assert stored(folder, "log") == package.load(path).rows.requests.to_pylist()


def test_batches_are_cut_to_whole_row_groups_and_lose_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BATCH_BYTES", 2**20)
    monkeypatch.setattr(files, "_BATCH_REQUESTS", 40)
    reading = files.read_paths([written(tmp_path, LINES)])
    batches = [batch.requests for batch in reading.batches()]
    assert ([len(batch) for batch in batches], pa.concat_tables(batches)) == ([40, 50], reading.rows.requests)


def test_a_failure_to_hold_the_rows_is_not_lost_in_its_thread(tmp_path):
    def hold(rows):
        raise InputError("no room")

    for lines in (LINES[:10], LINES):
        with pytest.raises(InputError, match="no room"):
            files.read_paths([written(tmp_path, lines)], hold=hold)


def test_files_that_overlap_across_batches_count_each_request_once(tmp_path):
    paths = written(tmp_path, LINES[:70]), written(tmp_path, LINES[20:], "later.csv")
    done = package.import_files(*paths, run="both", data_dir=tmp_path / "store")
    assert (done.added.requests, "50 of its requests are in an earlier file" in done.warnings[0]) == (
        90,
        True,
    )


@pytest.mark.parametrize(
    ("arrivals_s", "repeats"),
    [((2, 3, 9), 2), ((11, 12, 13), 0), ((1.5, 2, 2.5), 0)],
    ids=["the same times", "later ones", "one by chance"],
)
def test_the_same_requests_under_other_keys_are_left_out(store, arrivals_s, repeats):
    store.import_rows(rows([request(n, n, request_id=None) for n in (1, 2, 3, 4)]), "run")
    done = store.import_rows(rows([request(10 + n, at) for n, at in enumerate(arrivals_s)]), "run")
    assert [text.partition(" of the requests")[0] for text in done.warnings] == [str(repeats)] * bool(repeats)
    assert store.runs()[0].requests == 7 - repeats


def test_a_file_that_fails_late_leaves_no_store(tmp_path):
    path = written(tmp_path, [*LINES, "12.5,500,a\n"])  # a time without a unit
    with pytest.raises(InputError, match="in what unit"):
        package.import_files(path, data_dir=tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("run", ["new", "old", "live"])
def test_an_import_that_fails_half_way_leaves_nothing(store, run):
    def batches():
        yield rows([request(2)])
        raise OSError("the disk is gone")

    store.import_rows(rows([request(1)]), "old")
    with store.live_commit("live") as commit:
        commit.add(rows([request(1)]))
    before = store.runs()
    with pytest.raises(OSError, match="is gone"):
        store.import_batches(batches, rows(), run, "")
    assert store.runs() == before
    with store.database.writing() as cursor:
        assert cursor.sql("SELECT count(*) FROM requests").fetchall() == [(2,)]


def test_a_batch_is_let_go_once_it_is_inserted(store):
    held = []

    def batches():
        for first in range(0, 3000, 1000):
            held.append(pa.total_allocated_bytes())
            yield rows([request(n, n) for n in range(first, first + 1000)])

    store.import_batches(batches, rows(), "run", "")
    assert held[2] - held[1] < (held[1] - held[0]) / 2  # the last batch is still held while the next is made


def meanwhile(work):
    """Two batches, and between them `work` in another thread."""

    def batches():
        yield rows([request(2)])
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(30)
        assert not thread.is_alive(), "the import held it up"
        yield rows([request(3)])

    return batches


def test_live_commits_go_on_during_an_import_which_is_seen_only_when_whole(store):
    seen = []

    def ingest():
        with store.live_commit("live") as commit:
            commit.add(rows([request(1)]))
        store.database.checkpoint()
        seen.extend(run.name for run in store.runs())

    store.import_batches(meanwhile(ingest), rows(), "import", "")
    assert seen == ["live"]
    assert {run.name: len(store.read(run.name, Window()).requests) for run in store.runs()} == {
        "live": 1,
        "import": 2,
    }


def test_a_run_that_is_pinned_during_an_import_takes_none_of_it(store):
    store.import_rows(rows([request(1)]), "base")
    with pytest.raises(InputError, match="changed during the import"):
        store.import_batches(meanwhile(lambda: store.pin_run("base")), rows(), "base", "")
    assert len(store.read("base", Window()).requests) == 1


def test_an_upload_that_the_server_forgot_is_not_stored_in_part(store):
    store.upload_rows("u", 0, rows([request(1)]))
    store.uploads.expire(0)
    with pytest.raises(InputError, match="stored none of it"):
        store.upload_rows("u", 1, rows([request(2)]))


@pytest.mark.slow
def test_batches_go_through_a_running_server(tmp_path):
    path = written(tmp_path, LINES)
    with Server(tmp_path / "store") as server:
        first, second = (package.import_files(path, data_dir=server.data_dir) for _ in range(2))
    assert (first.added.requests, second.run, second.added.requests) == (90, "log", 0)
    assert stored(tmp_path / "store", "log") == package.load(path).rows.requests.to_pylist()
