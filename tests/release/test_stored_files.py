"""What each release stored opens whole. README.md says how the files were written."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import taillens
from tests.release import traffic
from tests.release.server import serving, wait_for

RELEASES = sorted((Path(__file__).parent / "files").iterdir())
FILES = RELEASES[0]
EVER = "2020-01-01T00:00"  # without --since, only a live run's last hour is read
NOTHING_EXPIRES = """
    alerts.enabled = false
    retention = { requests_days = 36500, samples_days = 36500, steps_days = 36500 }
    archive = { folder = "archive", days = 36500 }
"""


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def printed(release):
    return json.loads((release / "printed.json").read_text())


def unpack(name, folder, release=FILES):
    with tarfile.open(release / f"{name}.tar.xz") as packed:
        packed.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian's Python 3.11.2 has none
        packed.extractall(folder / name)
    return folder / name


def released_part(now, released):
    """`now` without the keys that were added after the release."""
    if isinstance(now, dict) and isinstance(released, dict):
        return {key: released_part(now[key], released[key]) for key in released if key in now}
    if isinstance(now, list) and isinstance(released, list) and len(now) == len(released):
        return [released_part(*pair) for pair in zip(now, released, strict=True)]
    return now


def check_live_requests(release, command, command_json, store, numbers):
    live = ("--data-dir", store, "--run", "live", "--since", EVER)
    rows = [json.loads(line) for line in command("requests", *live, "--format", "jsonl").splitlines()]
    keys = ("request_id", "replica", "arrival_ns", "prompt_tokens", "output_tokens", "attributes")
    assert [tuple(row[key] for key in keys) for row in rows] == [
        (
            f"r{n}",
            "engine",
            printed(release)["start_ns"] + n * traffic.SECOND,
            100 + n,
            61,
            {"tenant": f"tenant-{n % 3}"},
        )
        for n in numbers
    ]
    e2e_ms = np.array([traffic.e2e_ms(n) for n in numbers])
    assert [row["e2e_ms"] for row in rows] == pytest.approx(e2e_ms)
    for phase, share in {"queue": 0.02, "prefill": 0.07, "decode": 0.9}.items():
        assert [row["phases_ms"][phase] for row in rows] == pytest.approx(share * e2e_ms)
    metrics = command_json("diagnose", *live)["metrics"]
    for name, values in {"e2e_ms": e2e_ms, "ttft_ms": 0.1 * e2e_ms}.items():
        percentiles = [metrics[name][key] for key in ("p50", "p95", "p99")]
        assert percentiles == pytest.approx(np.percentile(values, [50, 95, 99]))


def check_probe_run(release, trace):
    samples = 19 if release.name == "0.1.0" else 21  # later probes read their process's memory too
    assert (len(trace.requests), len(trace.steps), len(trace.samples)) == (40, 100, samples)
    rows = taillens.requests(trace).set_index("request_id")
    counts = ["prompt_tokens", "output_tokens", "preemptions", "outcome", "model"]
    for n in range(20):
        assert list(rows.loc[f"short-{n}", [*counts, "cached_tokens"]]) == [50, 3, 0, "completed", "tiny", 16]
        outcome = "cancelled" if n == 19 else "completed"
        assert list(rows.loc[f"public-{n}", counts]) == [400, 4, 1, outcome, "tiny"]
    result = taillens.diagnose(trace)
    assert result.conditions["max_num_seqs"] == "2"
    for name, released in printed(release)["probe_metrics"].items():
        assert {key: getattr(getattr(result.metrics, name), key) for key in released} == pytest.approx(
            released
        )


def check_all_but_the_live_requests(release, command_json, store):
    runs = command_json("runs", "list", "--data-dir", store)
    assert [(run["name"], run["pinned"], run["requests"]) for run in runs] == [
        ("live", False, 500),
        ("baseline", True, 40),
    ]
    assert [marker["label"] for marker in runs[0]["markers"]] == ["v1.42"]
    assert released_part(runs, printed(release)["runs"]) == printed(release)["runs"]

    status = command_json("alerts", "list", "--data-dir", store)
    assert [(alert["rule"], alert["state"]) for alert in status["alerts"]] == [("slo_burn", "firing")]
    assert [silence["comment"] for silence in status["silences"]] == ["maintenance"]
    assert [receiver["waiting"] for receiver in status["receivers"]] == [1]
    for key in ("alerts", "history", "silences", "receivers"):
        assert released_part(status[key], printed(release)["alerts"][key]) == printed(release)["alerts"][key]

    check_probe_run(release, taillens.load(run="baseline", data_dir=store))


def test_a_probe_file_is_read_whole(release):
    check_probe_run(release, taillens.load(release / "probe.jsonl.gz"))


def test_a_store_keeps_its_pinned_run_marker_alert_and_silence(command_json, tmp_path, release):
    check_all_but_the_live_requests(release, command_json, unpack("store", tmp_path, release))


@pytest.mark.slow
def test_a_server_reads_a_store_together_with_its_archive(command, command_json, tmp_path, release):
    store = unpack("store", tmp_path, release)
    unpack("archive", tmp_path, release)

    def finds_the_archive():  # the store names the old folder, until the server's first round of retention
        try:
            return len(taillens.load(run="live", data_dir=store, since=EVER).requests)
        except taillens.TaillensError:
            return False

    with serving(tmp_path, NOTHING_EXPIRES):
        wait_for(finds_the_archive)
        check_live_requests(release, command, command_json, store, [*traffic.ARCHIVED, *traffic.RECENT])


def test_a_fleets_archive_is_read_without_its_collector(command, command_json, tmp_path, release):
    check_live_requests(
        release, command, command_json, unpack("fleet-archive", tmp_path, release), traffic.ARCHIVED
    )


@pytest.mark.parametrize("restored", [False, True], ids=["read in place", "restored"])
@pytest.mark.slow
def test_a_backup_holds_the_store_and_its_archive(command, command_json, tmp_path, release, restored):
    store = unpack("backup", tmp_path, release)
    if restored:
        command("restore", store, "--data-dir", store := tmp_path / "restored")
    check_all_but_the_live_requests(release, command_json, store)
    check_live_requests(release, command, command_json, store, [*traffic.ARCHIVED, *traffic.RECENT])


def test_a_backup_is_read_without_being_written(command, tmp_path, release):
    file = unpack("backup", tmp_path, release) / "taillens.duckdb"
    before = file.read_bytes()
    assert "baseline" in command("runs", "list", "--data-dir", file.parent)
    assert file.read_bytes() == before
