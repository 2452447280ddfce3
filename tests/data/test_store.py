import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taillens_data.errors import InputError
from taillens_data.store import Store
from taillens_data.store.writes import Counts
from taillens_data.tables import PENDING_SPANS
from taillens_data.window import Window
from taillens_data.wire import decode_rows, encode_rows
from tests.data.rows import EPOCH, FULL, SECOND, ids, request, rows, sample, step

ALL = Window()


def window(since, until):
    return Window(EPOCH + since * SECOND, EPOCH + until * SECOND)


def test_every_column_survives_a_restart(tmp_path):
    with Store(tmp_path) as store:
        store.import_rows(FULL, "run")
    with Store(tmp_path, read_only=True) as store:
        assert store.read("run", ALL) == FULL


def test_every_column_survives_the_wire():
    assert decode_rows(encode_rows(FULL)) == FULL
    with pytest.raises(InputError, match="could not be read"):
        decode_rows(encode_rows(FULL)[:-9])


@pytest.mark.parametrize("name", [None, "named"])
def test_a_second_import_changes_nothing(store, name):
    first = store.import_rows(FULL, name, "spans")
    before = store.runs()
    second = store.import_rows(FULL, name, "a copy under another name")
    assert (second.run, second.added, second.already_stored) == (first.run, Counts(), Counts(1, 1, 1))
    assert store.runs() == before
    assert store.read(first.run, ALL) == FULL


def test_unrelated_files_of_one_name_stay_apart(store):
    names = [store.import_rows(rows([request(n)]), None, "spans").run for n in (1, 2, 3, 2)]
    assert names == ["spans", "spans-2", "spans-3", "spans-2"]


def test_a_file_that_grew_joins_its_run_and_skips_once(store):
    store.import_rows(rows([request(1)], skipped=2), None, "spans")
    grown = store.import_rows(rows([request(1), request(2)], skipped=3), None, "spans")
    assert (grown.run, grown.added.requests, grown.already_stored.requests) == ("spans", 1, 1)
    assert store.read("spans", ALL).skipped == 3


def test_a_stored_file_given_with_another_does_not_pollute_its_run(store):
    store.import_rows(rows([request(1)]), None, "a")
    assert store.import_rows(rows([request(1), request(2)]), None, "both").run == "both"
    assert ids(store.read("a", ALL)) == ["1"]


def test_separate_files_add_up_in_a_named_run(store):
    store.import_rows(rows([request(1)], skipped=2, conditions={"a": "1"}), "run")
    store.import_rows(rows([request(2)], skipped=3, conditions={"b": "2"}), "run")
    found = store.read("run", ALL)
    assert (ids(found), found.skipped, found.conditions) == (["1", "2"], 5, {"a": "1", "b": "2"})


def test_two_runs_can_hold_one_span_and_lose_it_separately(store):
    store.import_rows(FULL, "one")
    store.import_rows(FULL, "two")
    store.delete_run("one")
    assert [run.name for run in store.runs()] == ["two"]
    assert store.read("two", ALL) == FULL
    assert store.import_rows(FULL, "one").added == Counts(1, 1, 1)


def test_rows_without_times_are_kept_once_and_always_read(store):
    untimed = rows([request(1, at=None)], samples=[sample(0.1, at=None), sample(0.2, at=None)])
    store.import_rows(untimed, "run")
    assert store.import_rows(untimed, "run").added == Counts()
    found = store.read("run", window(500, 600))
    assert (found.requests.num_rows, found.samples.num_rows) == (1, 2)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=25), min_size=1, max_size=3))
@pytest.mark.slow
def test_overlapping_batches_count_each_row_once(tmp_path_factory, batches):
    with Store(tmp_path_factory.mktemp("store")) as store:
        for batch in batches:
            times = [(n, n**3 * 10) for n in batch]  # near together and far apart
            made = [[kind(n, at) for n, at in times] for kind in (request, step, sample)]
            with store.live_commit("live") as commit:
                commit.add(rows(*made))
        found, [run] = store.read("live", ALL), store.runs()
    distinct = {n for batch in batches for n in batch}
    assert ids(found) == sorted(map(str, distinct))
    counts = [found.steps.num_rows, found.samples.num_rows, run.requests, run.steps, run.samples]
    assert counts == [len(distinct)] * 5
    assert [run.first_ns, run.last_ns] == [EPOCH + n**3 * 10 * SECOND for n in (min(distinct), max(distinct))]


def test_a_window_brings_everything_that_could_have_delayed_it(store):
    traffic = [
        request("long gone", at=0),
        request("still running", at=10, e2e=1000),
        request("just ended", at=950, model="other"),
        request("inside", at=1005, e2e=300),
        request("other replica", at=1006, replica="b"),
        request("arrives while it runs", at=1290),
        request("after", at=1400),
    ]
    store.import_rows(rows(traffic, [step(1, 5), step(2, 1200)], [sample(1, 5), sample(2, 1200)]), "run")
    found = store.read("run", Window(EPOCH + 1000 * SECOND, EPOCH + 1010 * SECOND, "model", "a"))
    assert ids(found) == sorted(row["request_id"] for row in traffic[1:-1])
    assert (found.steps["step_id"].to_pylist(), found.samples["value"].to_pylist()) == (["2"], [2])


def test_a_live_warning_belongs_to_its_time(store):
    for at in (0, 5000):
        with store.live_commit("live") as commit:
            commit.add(rows([request(at, at)], skipped=1, warnings=(f"at {at}",)))
    found = store.read("live", window(4000, 6000))
    assert (found.skipped, found.warnings) == (1, ("at 5000",))


def spans(*keys):
    records = [{"trace_id": trace, "span_id": span, "end_ns": 1, "span": b"x"} for trace, span in keys]
    return pa.Table.from_pylist(records, PENDING_SPANS)


def test_pending_spans_are_kept_once_until_dropped_or_expired(store):
    for batch in (spans(("t", "1"), ("t", "1")), spans(("t", "1"), ("u", "2")), spans(("v", "3"))):
        with store.live_commit("live") as commit:
            commit.update_pending(keep=batch, drop=spans())
    with store.live_commit("live") as commit:
        assert commit.pending(["t", "other"]) == spans(("t", "1"))
        commit.update_pending(keep=spans(), drop=spans(("t", "1"), ("u", "other")))
    assert store.expire_pending(0, keep_at_most=10) == 2
    assert store.expire_pending(0, keep_at_most=1) == 1
    with store.live_commit("live") as commit:
        assert commit.pending(["t", "u", "v"]) == spans(("v", "3"))
    assert store.read("live", Window()).skipped == 1
    assert store.expire_pending(2**62, keep_at_most=10) == 0
    noted = store.read("live", Window())
    assert (noted.skipped, ["root span did not come" in each for each in noted.warnings]) == (2, [True])


def test_a_failed_commit_leaves_rows_and_pending_spans_as_they_were(store):
    def commit_batch(number, then):
        with store.live_commit("live") as commit:
            commit.add(rows([request(number)]))
            commit.update_pending(keep=spans(("t", str(number))), drop=spans(("t", str(number - 1))))
            then()

    commit_batch(1, then=lambda: None)
    with pytest.raises(ZeroDivisionError):
        commit_batch(2, then=lambda: 1 / 0)
    assert ids(store.read("live", ALL)) == ["1"]
    with store.live_commit("live") as commit:
        assert commit.pending(["t"]) == spans(("t", "1"))


def test_mistakes_about_runs_are_named(store):
    store.import_rows(FULL, "one")
    store.import_rows(FULL, "two")
    with pytest.raises(InputError, match="no run named 'three'; it holds two, one"):
        store.read("three", ALL)
    with pytest.raises(InputError, match="exists already"):
        store.rename_run("one", "two")
    with pytest.raises(InputError, match="cannot name a run"):
        store.import_rows(FULL, "\x1b[2J")
    with pytest.raises(InputError, match="holds no requests"):
        store.import_rows(rows(), "empty")
    store.rename_run("one", "first")
    assert [run.name for run in store.runs()] == ["two", "first"]
