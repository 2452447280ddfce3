import gzip
import json
import subprocess
import sys
import time

import pytest

from taillens_data.recordings import FOLDER
from taillens_data.store import Store
from tests.app.spans import export
from tests.data.rows import EPOCH, SECOND, request, rows

MIXED = FOLDER / "mixed-8192"


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.pb"
    path.write_bytes(export(range(40)))
    return path


@pytest.fixture
def data(tmp_path):
    return ("--data-dir", tmp_path / "data")


def rounded(text):
    """Rows come back from the store in another order, and sums differ in their last digits."""
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.7g}"))


def test_help_and_the_package_import_nothing_heavy():
    script = (
        "import sys, taillens, taillens.cli\n"
        "try: taillens.cli.app(['--help'])\n"
        "finally: print({'pandas', 'numpy', 'duckdb', 'numba', 'streamlit', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "diagnose" in done.stdout
    assert done.stdout.endswith("set()\n")


def test_the_report_of_a_real_recording(taillens):
    done = taillens("diagnose", MIXED, "--slo", "ttft=200ms,tpot=50ms")
    lines = [line.split() for line in done.out.splitlines()]
    assert done.status == 0
    assert ["E2E", "server", "563", "1,920", "2,822", "3,775", "764", "1,182"] in lines
    assert "Where the time went (P99 TTFT is 972 ms)" in done.out  # the latency that the finding is about
    assert ["queue", "501", "49%", "0.02", "0%"] in lines
    of_e2e = taillens("diagnose", MIXED, "--metric", "e2e").out
    assert ["decode", "3,018", "94%", "509", "90%"] in [line.split() for line in of_e2e.splitlines()]
    assert "84.2% (996 of 1,182)" in done.out
    assert "GPU memory 113.6 of 140.4 GiB" in done.out


@pytest.mark.slow
def test_a_stored_run_gives_what_its_files_give(taillens, data):
    assert (
        "Added 1,182 requests and 1,046 samples to the new run 'mixed-8192'"
        in taillens("import", MIXED, *data).out
    )
    asked = ("--json", "--metric", "ttft", "--percentile", "95", "--warmup", "5s")
    direct, stored = (rounded(taillens("diagnose", *source, *asked).out) for source in ([MIXED], data))
    assert (direct.pop("source")["paths"], stored.pop("source")["run"]) == ([str(MIXED)], "mixed-8192")
    assert stored == direct
    assert (direct["tail"]["metric"], direct["tail"]["percentile"]) == ("ttft", 95)


def test_importing_twice_changes_nothing(taillens, trace, data):
    taillens("import", trace, *data)
    before = taillens("runs", "list", "--json", *data).out
    copy = trace.with_name("copy.gz")
    copy.write_bytes(gzip.compress(trace.read_bytes()))
    assert (
        taillens("import", copy, *data).out
        == "Run 'trace' already holds these 40 requests; nothing changed.\n"
    )
    assert taillens("runs", "list", "--json", *data).out == before


@pytest.mark.slow
def test_with_no_path_one_run_is_read_and_named(taillens, trace, data):
    taillens("import", trace, "--run", "old", *data)
    trace.write_bytes(export(range(100, 110)))
    taillens("import", trace, "--run", "new", *data)
    report = taillens("diagnose", *data).out
    assert report.startswith("run 'new' (the latest of 2): 2027-01-15 08:00:01 to")
    assert "10 completed" in report
    assert "40 completed" in taillens("diagnose", "run:old", *data).out
    window = ("--since", "2027-01-15T09:00:00.1+01:00", "--until", "2027-01-15 08:00:00.3")
    assert "20 completed" in taillens("diagnose", "--run", "old", *window, *data).out


def test_a_live_run_is_read_for_its_last_hour_unless_told(taillens, data):
    now = (time.time_ns() - EPOCH) / SECOND
    with Store(data[1]) as store, store.live_commit("live") as commit:
        commit.add(rows([request(age, now - age) for age in (9000, 5000, 3000, 2000)]))
    assert taillens("diagnose", *data).out.startswith("run 'live', its last hour:")
    counts = [
        json.loads(taillens("diagnose", "--json", *data, *window).out)["requests"]["completed"]
        for window in ([], ["--since", "3h"], ["--until", "2h"])
    ]
    assert counts == [3, 4, 1]
    empty = taillens("diagnose", *data, "--since", "5m")
    assert (empty.status, "The run has arrivals from" in empty.err) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--metric", "p99"], 2, "choose from e2e, ttft, tpot"),
        (["--percentile", "100"], 2, "at least 1 and below 100"),
        (["--slo", "ttft=200"], 2, "with its unit"),
        (["--since", "yesterday"], 2, "is not a time"),
        (["--since", "9999-01-01"], 2, "out of range"),
        (["--since", "1m", "--until", "2m"], 2, "before the end"),
        (["--warmup", "5"], 2, "with its unit"),
        (["--column", "e2e"], 2, "NAME=VALUE"),
        (["--unit", "hours"], 2, "is not a unit"),
        (["--run", "x"], 2, "not both"),
        (["missing.json"], 2, "missing.json cannot be read"),
        (["--replica", "other"], 3, "there is 'engine'"),
        (["--until", "2001-01-01"], 3, "widen it"),
    ],
)
def test_a_mistake_gets_one_line(taillens, trace, arguments, status, message):
    done = taillens("diagnose", trace, *arguments)
    assert (done.status, done.out, done.err.count("\n")) == (status, "", 1)
    assert message in done.err


def test_a_bad_file_leaves_the_store_as_it_was(taillens, trace, data):
    bad = trace.with_name("notes.txt")
    bad.write_bytes(b"\x00\x01 nothing that we read")
    done = taillens("import", trace, bad, *data)
    assert (done.status, str(bad) in done.err, data[1].exists()) == (2, True, False)
    assert "holds no store" in taillens("diagnose", *data).err


def test_a_cut_file_keeps_its_warning_in_the_store(taillens, tmp_path, data):
    lines = gzip.decompress((MIXED / "spans.jsonl.gz").read_bytes()).splitlines(keepends=True)
    cut = tmp_path / "cut.jsonl"
    cut.write_bytes(lines[0] + lines[1][:500])
    warning = taillens("import", cut, *data).err.removeprefix("warning: ").strip()
    assert "cut.jsonl" in warning
    assert warning in json.loads(taillens("diagnose", "--json", *data).out)["warnings"]


def test_runs_are_renamed_and_deleted_only_when_confirmed(taillens, trace, data, monkeypatch):
    taillens("import", trace, *data)
    assert taillens("runs", "rename", "trace", "kept", *data).status == 0
    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    assert taillens("runs", "delete", "kept", *data).status == 2
    assert "kept" in taillens("runs", "list", *data).out
    assert taillens("runs", "delete", "kept", "--yes", *data).status == 0
    assert taillens("diagnose", *data).status == 3


@pytest.mark.parametrize("form", [[], ["--json"], ["--model", "none"]])
def test_names_cannot_control_the_terminal(taillens, tmp_path, form):
    name = "\x1b[2J\x9b[bold]\u202e"
    path = tmp_path / f"{name}.pb"
    path.write_bytes(export(range(3), name, more={"gen_ai.response.model": name}))
    done = taillens("diagnose", path, *form)
    assert "[bold]" in done.out + done.err
    assert not set("\x1b\x9b\u202e") & set(done.out + done.err)
