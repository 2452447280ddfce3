"""Importing a table again adds nothing, even where an earlier release gave its rows other keys."""

from dataclasses import replace

import pyarrow.compute as pc
import pytest

from taillens_collectors.core.options import ReadOptions
from taillens_collectors.files import read_uploads
from taillens_data.joins.arrays import with_column
from taillens_data.store import Store

COLUMNS = {
    "ids and times": ("id,start,latency_ms,status", "r{n},{start},{ms},{status}"),
    "times": ("start,latency_ms,status", "{start},{ms},{status}"),
    "neither": ("latency_ms,status", "{ms},{status}"),
}


def table(kind, numbers):
    header, line = COLUMNS[kind]
    values = (
        {
            "n": n,
            "start": 1_800_000_000 + n,
            "ms": "" if n == 7 else 200 + n * n % 41,
            "status": 200 + 300 * (n == 7),
        }
        for n in numbers
    )
    text = "\n".join([header, *(line.format(**each) for each in values), ""])
    return read_uploads([("file", text.encode())]).rows


def under_other_keys(rows):
    span_ids = pc.utf8_reverse(rows.requests["span_id"])
    derived = pc.equal(rows.requests["request_id"], rows.requests["span_id"])
    requests = with_column(
        rows.requests, "request_id", pc.if_else(derived, span_ids, rows.requests["request_id"])
    )
    return replace(rows, requests=with_column(requests, "span_id", span_ids))


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path) as opened:
        yield opened


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("stored_as", [replace, under_other_keys])
def test_a_table_that_is_stored_adds_only_what_it_has_gained(store, kind, stored_as):
    store.import_rows(stored_as(table(kind, range(30))), None, "file")
    again = store.import_rows(table(kind, range(30)), None, "renamed")
    assert (again.run, again.added.requests, again.already_stored.requests) == ("file", 0, 30)
    assert [store.import_rows(table(kind, range(50)), "file").added.requests for _ in range(2)] == [20, 0]
    assert [run.requests for run in store.runs()] == [50]


@pytest.mark.parametrize("kind", COLUMNS)
def test_another_table_with_the_same_few_latencies_is_kept_whole(store, kind):
    store.import_rows(table(kind, range(10, 70)), None, "file")
    assert store.import_rows(table(kind, range(70, 130)), None, "file").run == "file-2"
    assert store.import_rows(table(kind, range(70, 130)), "file").added.requests == 60


def test_a_table_adds_nothing_when_more_of_its_labels_are_kept(store):
    upload = [("file", b"latency_ms,topic\n5,a long sentence that is no label\n")]
    store.import_rows(read_uploads(upload).rows, None, "file")
    again = store.import_rows(read_uploads(upload, ReadOptions(labels=["topic"])).rows, None, "file")
    assert (again.run, again.added.requests) == ("file", 0)
