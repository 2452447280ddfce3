"""`taillens sql` and `taillens.sql`."""

import csv
import io
import json
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import taillens as package
from taillens_data.recordings import FOLDER
from taillens_diagnosis.core.causes import Cause
from tests.app.servers import Server

ROOT = Path(__file__).parents[3]
MIXED = FOLDER / "mixed-8192"
WITH_STEPS = ROOT / "tests/release/files/0.1.0/probe.jsonl.gz"
EXAMPLES = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/sql.md").read_text(encoding="utf-8"), re.S)


@pytest.fixture(scope="module")
def mixed():
    return package.load(MIXED)


@pytest.mark.slow
def test_the_manuals_examples_give_rows_and_the_first_gives_the_tails_causes(mixed):
    frames = [package.sql(query, WITH_STEPS if "FROM steps" in query else mixed) for query in EXAMPLES]
    assert len(frames) == 5
    assert all(len(frame) for frame in frames)
    causes_ms = package.diagnose(mixed).tail.causes_ms
    assert frames[0]["cause"][0] == "mixed_batch"
    assert list(frames[0]["mean_ms"]) == pytest.approx([causes_ms[name] for name in frames[0]["cause"]])


def test_the_plain_columns_add_up_to_the_metric(mixed):
    causes = " + ".join(f"{cause}_ms" for cause in Cause)
    query = f"SELECT ttft_ms, {causes} AS causes, queue_ms + prefill_ms + outside_ms AS phases FROM requests"
    frame = package.sql(query, mixed, metric="ttft")
    assert len(frame) == 1182
    assert list(frame["causes"]) == pytest.approx(list(frame["ttft_ms"]))
    assert list(frame["phases"]) == pytest.approx(list(frame["ttft_ms"]))


def test_a_query_can_scan_a_view_twice_and_pivot_it():
    twice = "SELECT count(*) AS pairs FROM requests a JOIN requests b USING (trace_id, span_id)"
    assert package.sql(twice, WITH_STEPS)["pairs"][0] == 40
    assert package.sql("PIVOT requests ON outcome USING count(*) GROUP BY replica", WITH_STEPS)["completed"][
        0
    ]


def test_only_a_query_of_requests_is_diagnosed(monkeypatch):
    monkeypatch.setattr("taillens.api.sql.request_tables", None)
    assert package.sql("SELECT count(*) AS requests FROM steps", WITH_STEPS)["requests"][0] == 100
    assert list(package.sql("SHOW TABLES", WITH_STEPS)["name"]) == ["requests", "samples", "steps"]


def test_every_format_holds_the_same_rows(taillens, tmp_path):
    query = "SELECT count(*) AS n, sum(1) AS n, 1.5 AS x, [1, 2] AS l, NULL::INT AS unknown FROM steps"

    def printed(form, *more):
        done = taillens("sql", query, WITH_STEPS, "--format", form, *more)
        assert done.status == 0, done.err
        return done.out

    row = {"n": 100, "n_1": 100, "x": 1.5, "l": [1, 2], "unknown": None}
    assert printed("text") == "  n  n_1      x  l       unknown\n100  100  1.500  [1, 2]     NULL\n"
    assert printed("csv") == '"n","n_1","x","l","unknown"\n100,100,1.5,"[1, 2]",""\n'
    assert json.loads(printed("jsonl")) == row
    printed("parquet", "--out", tmp_path / "rows.parquet")
    assert pq.read_table(tmp_path / "rows.parquet").to_pylist() == [row]


@pytest.mark.parametrize("form", ["text", "csv"])
@pytest.mark.parametrize("rows", [0, 7])
def test_a_result_has_one_header_however_many_batches_it_has(taillens, monkeypatch, form, rows):
    monkeypatch.setattr("taillens.api.sql._BATCH_ROWS", 3)
    lines = taillens("sql", f"FROM range({rows}) t(i)", WITH_STEPS, "--format", form).out.splitlines()
    assert [line.strip('"') for line in lines] == ["i", *map(str, range(rows))]


def test_json_has_no_infinity(taillens):
    assert taillens("sql", "SELECT 'inf'::DOUBLE x", WITH_STEPS, "--format", "jsonl").out == '{"x": null}\n'


def test_text_from_a_trace_stays_text(taillens, tmp_path):
    (path := tmp_path / "requests.jsonl").write_text(
        json.dumps({"note": "=1+1\x1b[2J\nforged", "e2e_ms": 5}) + "\n"
    )
    query = "SELECT attributes['note'] AS note, [note] AS notes FROM requests"
    text, table = (
        taillens("sql", query, path, "--label", "note", "--format", form).out for form in ("text", "csv")
    )
    assert text.splitlines()[1].startswith(r"=1+1\x1b[2J\nforged")
    assert list(csv.reader(io.StringIO(table)))[1][0] == r"'=1+1\x1b[2J\nforged"
    assert "\x1b" not in text + table


@pytest.mark.parametrize(
    ("query", "told"),
    [
        ("DELETE FROM requests", "must be one SELECT"),
        ("COPY steps TO 'OUT'", "must be one SELECT"),
        ("SELECT 1; COPY steps TO 'OUT'", "must be one SELECT"),
        ("COPY (PIVOT steps ON static) TO 'OUT'", "must be one SELECT"),
        ("CREATE TABLE wide AS PIVOT steps ON static", "must be one SELECT"),
        ("FROM read_text('OUT')", "must be one SELECT"),
        ("", "must be one SELECT"),
        ("SELEC 1", 'syntax error at or near "SELEC"'),
        ("SELECT stop_ns FROM steps", '"stop_ns" not found'),
        ("FROM request", 'Did you mean "requests"?'),
        ("SELECT replica::INT FROM steps", "Could not convert"),
    ],
)
def test_a_bad_query_gets_one_line_and_leaves_the_file_alone(taillens, tmp_path, query, told):
    (out := tmp_path / "kept.csv").write_text("kept")
    done = taillens("sql", query.replace("OUT", str(out)), WITH_STEPS, "--out", out)
    assert (done.status, done.out, out.read_text()) == (2, "", "kept")
    assert told in done.err
    assert done.err.count("\n") == 1


@pytest.mark.slow
def test_a_streamed_window_of_the_store_gives_the_rows_of_its_file(taillens, tmp_path, streamed, monkeypatch):
    monkeypatch.setattr("taillens.api.sql._BATCH_ROWS", 7)
    assert taillens("import", WITH_STEPS, "--data-dir", tmp_path).status == 0
    starts = sorted(package.load(WITH_STEPS).steps["start_ns"])
    since, until = (
        package.sql(f"SELECT make_timestamp_ns({starts[i]}) t", WITH_STEPS)["t"][0] for i in (20, 70)
    )
    window = {"since": since.floor("us").isoformat(), "until": until.floor("us").isoformat()}
    stored, read = package.load(data_dir=tmp_path, **window), package.load(WITH_STEPS, **window)
    for query in ("FROM steps ORDER BY ALL", "SELECT span_id, e2e_ms FROM requests ORDER BY ALL"):
        assert package.sql(query, stored).equals(package.sql(query, read))
    assert list(package.sql("FROM steps ORDER BY start_ns", stored)["start_ns"]) == starts[20:70]
    assert "rows" not in vars(stored.dataset)  # the window was never held whole


@pytest.mark.slow
def test_it_works_while_a_server_holds_the_store(taillens, tmp_path):
    store = "--data-dir", tmp_path / "store"
    assert taillens("import", MIXED, *store).status == 0
    query = (
        "SELECT (SELECT count(*) FROM requests WHERE mixed_batch_ms > 100) delayed, count(*) n FROM samples"
    )
    with Server(tmp_path / "store"):
        done = taillens("sql", query, *store, "--format", "jsonl")
    assert done.out == taillens("sql", query, MIXED, "--format", "jsonl").out
    assert all(json.loads(done.out).values())
