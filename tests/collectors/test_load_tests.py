"""Load testers' folders, levels and summaries.

data/load_tests.tar.xz holds what vLLM 0.33, SGLang 0.5.23, AIPerf 0.13, GuideLLM 0.8.1 and inference-perf 0.7
wrote against a llama-server with two slots. Prompts, answers and paths were taken out, and files that are
never opened were emptied. `capped` is AIPerf's totals of 16 users on four slots.
"""

import csv
import json
import re
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import taillens
from taillens.query.importing import import_files
from taillens_collectors.files import read_paths, read_uploads
from taillens_data.errors import InputError, NoDataError
from tests.collectors.builders import T0, as_bytes, lines, read, requests
from tests.collectors.examples import AIPERF, BENCH, GUIDELLM_REQUEST, OTLP
from tests.diagnosis.scrapes.logs import statistics

ARCHIVE = Path(__file__).parent / "data" / "load_tests.tar.xz"


@pytest.fixture(scope="module")
def left(tmp_path_factory):
    folder = tmp_path_factory.mktemp("left")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def levels(rows):
    keys = ("stage", "concurrency", "request_rate")
    return Counter(tuple(map(row["attributes"].get, keys)) for row in requests(rows))


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def without(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


ONE, FOUR = ("1 user", "1", None), ("4 users", "4", None)
LEVELS = {
    "vllm": {(None, "4", None): 8},
    "vllm-sweep": {(f"{name}, run={run}", users, None): 8 for name, users, _ in (ONE, FOUR) for run in "01"},
    "sglang.jsonl": {ONE: 8, FOUR: 8, ("8/s", None, "8"): 8},
    "aiperf": {ONE: 8, FOUR: 8},
    "aiperf/concurrency_4": {(None, "4", None): 8},
    "guidellm": {ONE: 5, ("throughput", None, None): 5, ("11.84/s", None, "11.8402"): 5},
    "inference-perf-concurrent": {ONE: 4, FOUR: 8},
    "inference-perf-constant": {("2/s", None, "2"): 4, ("4/s", None, "4"): 8},
}


@pytest.mark.parametrize("name", LEVELS)
def test_what_a_tool_leaves_is_read_as_its_levels_with_no_noise(left, name):
    reading = read_paths([left / name])
    assert (levels(reading.rows), reading.summaries) == (LEVELS[name], ())
    assert ["2 × warm-up" in each for each in reading.rows.warnings] == [True] * ("aiperf" in name)


def test_an_archive_and_an_upload_of_the_files_read_like_the_folder(left, tmp_path):
    packed = shutil.make_archive(tmp_path / "sweep", "zip", left, "aiperf")
    assert read_paths([packed]).rows.requests == read_paths([left / "aiperf"]).rows.requests
    folder = left / "inference-perf-constant"
    rows = read_uploads((file.name, file.read_bytes()) for file in sorted(folder.iterdir())).rows
    assert (levels(rows), rows.warnings) == (LEVELS[folder.name], ())


@pytest.mark.parametrize(
    ("results", "log"),
    [
        ("vllm", "vllm.log"),
        ("sglang.jsonl", "sglang.log"),
        ("aiperf", "aiperf.log"),
        ("guidellm", "guidellm.log"),
    ],
)
def test_a_log_of_the_same_runs_adds_nothing(left, results, log):
    both = read_paths([left / log, left / results])
    assert (both.rows, both.summaries) == (read_paths([left / results]).rows, ())


@pytest.mark.parametrize(
    ("summary", "results", "metrics"),
    [
        ("vllm.log", "vllm", "ttft tpot itl"),
        ("vllm-sweep/summary.csv", "vllm-sweep", "ttft tpot itl e2e"),
        ("sglang.log", "sglang.jsonl", "ttft itl"),
        ("aiperf/concurrency_4/profile_export_aiperf.json", "aiperf/concurrency_4", "ttft tpot itl e2e"),
        ("aiperf/concurrency_4/profile_export_aiperf.csv", "aiperf/concurrency_4", "ttft tpot itl e2e"),
        ("aiperf/concurrency_4/profile_export_console.txt", "aiperf/concurrency_4", "ttft tpot e2e"),
        ("guidellm/benchmarks.csv", "guidellm", "ttft tpot e2e"),
        ("inference-perf-concurrent/stage_*", "inference-perf-concurrent", "ttft"),
    ],
)
def test_a_summary_states_what_its_requests_show(left, summary, results, metrics):
    by_stage = {}
    for row in requests(read_paths([left / results]).rows):
        by_stage.setdefault(row["attributes"].get("stage"), []).append(row)
    summaries = read_paths(sorted(left.glob(summary))).summaries
    for stated, every in zip(summaries, by_stage.values(), strict=True):
        rows, load = [row for row in every if row["outcome"] == "completed"], every[0]["attributes"]
        assert (stated.completed, stated.failed or 0) == (len(rows), len(every) - len(rows))
        assert str(stated.concurrency) == load.get("concurrency", "None")
        assert (stated.request_rate or 0) == pytest.approx(float(load.get("request_rate", 0)), abs=0.005)
        prompt, output = (np.mean([row[key] for row in rows]) for key in ("prompt_tokens", "output_tokens"))
        # SGLang's summary counts the prompt tokens that it planned, and its rows those that the server saw.
        assert stated.mean_prompt_tokens == pytest.approx(8 if "sglang" in summary else prompt, abs=0.01)
        assert stated.mean_output_tokens == pytest.approx(output, abs=0.01)
        assert stated.output_tokens_per_s == pytest.approx(stated.requests_per_s * output, rel=0.01)
        own = {
            "ttft": [row["ttft_ns"] for row in rows],
            "tpot": [(row["e2e_ns"] - row["ttft_ns"]) / (row["output_tokens"] - 1) for row in rows],
            "itl": [gap for row in rows for gap in row["chunk_gaps_ns"] or ()],
            "e2e": [row["e2e_ns"] for row in rows],
        }
        for metric in metrics.split():
            # Some tools end a request when its stream closes, and some at its last token.
            tolerance = 0.05 if metric == "e2e" else 0.001
            assert stated.latencies_ms[metric]["mean"] == pytest.approx(
                np.mean(own[metric]) / 1e6, rel=tolerance
            )


@pytest.mark.parametrize("name", ["vllm-sweep/summary.csv", "aiperf/concurrency_4/profile_export_aiperf.csv"])
def test_a_summary_that_a_spreadsheet_saved_again_reads_the_same(left, name):
    rows = csv.reader((left / name).read_text().splitlines())
    saved = "".join(";".join(f'"{cell}"'.replace(".", ",") for cell in row) + "\r\n" for row in rows)
    original = read_uploads([(name, (left / name).read_bytes())]).summaries
    assert read_uploads([(name, saved.encode())]).summaries == original != ()


def test_percentiles_have_one_spelling(left):
    report = json.loads((left / "guidellm/benchmarks.json").read_text())
    theirs = report["benchmarks"][1]["metrics"]["request_latency"]["successful"]["percentiles"]
    for benchmark in report["benchmarks"]:
        benchmark["requests"] = {}
    from_json = read_uploads([("report", as_bytes(report))]).summaries[1].latencies_ms["e2e"]
    from_csv = read_paths([left / "guidellm/benchmarks.csv"]).summaries[1].latencies_ms["e2e"]
    assert from_json["p99.9"] == theirs["p999"] * 1000
    for ours in (from_json, from_csv):
        assert [ours[key] for key in ("p25", "p50", "p75")] == [
            theirs[key] * 1000 for key in ("p25", "p50", "p75")
        ]


def test_a_sweep_of_summaries_has_each_run_once(left, tmp_path):
    folder = shutil.copytree(left / "vllm-sweep", tmp_path / "sweep")
    for file in folder.glob("*/run=*.json"):
        file.write_text(json.dumps(without(json.loads(file.read_text()), "ttfts")))
    for file in folder.glob("*/summary.json"):
        file.write_text(json.dumps([without(run, "ttfts") for run in json.loads(file.read_text())]))
    assert [each.stage for each in read_paths([folder]).summaries] == [key[0] for key in LEVELS["vllm-sweep"]]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (
            "==== Serving Benchmark Result ====\nSuccessful requests: 5\nP99 TTFT (ms): 1200\n",
            "--save-detailed",
        ),
        (
            {"request_count": {"avg": 5}, "request_latency": {"avg": 1200, "unit": "ms"}},
            "profile_export.jsonl",
        ),
        (
            {"results_num_completed_requests": 5, "results_end_to_end_latency_s_mean": 1.2},
            "individual_responses",
        ),
    ],
)
def test_diagnose_says_what_a_summary_shows_and_what_to_give(tmp_path, content, advice):
    with pytest.raises(NoDataError, match=rf"5 completed, .* 1,200\.0 ms.*taillens capacity.*{advice}"):
        taillens.diagnose(written(tmp_path, {"summary": content}))


def test_rounded_figures_are_refused(left):
    with pytest.raises(InputError, match="give the tool's JSON"):
        read_paths([left / "guidellm.log"])


def test_each_of_guidellms_numbers_of_users_is_a_level():
    def level(users):
        request = GUIDELLM_REQUEST | {"request_start_time": T0 / 1e9 + users}
        strategy = {"type_": "concurrent", "max_concurrency": users, "streams": users}
        return {"config": {"strategy": strategy}, "requests": {"successful": [request]}}

    rows = read({"benchmarks": [level(users) for users in (1, 2, 4, 8, 16)]})
    assert [stage for stage, *_ in levels(rows)] == ["1 user", "2 users", "4 users", "8 users", "16 users"]


def test_guidellms_e2e_ends_at_the_last_token():
    request = GUIDELLM_REQUEST | {"info": {"timings": {"last_token_iteration": T0 / 1e9 + 0.25}}}
    assert (
        requests(read({"benchmarks": [{"requests": {"successful": [request]}}]}))[0]["e2e_ns"] == 250_000_000
    )


def aiperf(seconds):
    return AIPERF | {"metadata": {"x_request_id": "r", "request_start_ns": T0 + seconds * 10**9}}


def test_without_its_summary_aiperfs_load_is_in_the_folders_name(tmp_path):
    files = {f"concurrency_{users}/profile_export.jsonl": aiperf(users) for users in (1, 4, 16)}
    assert list(levels(read_paths([written(tmp_path, files)]).rows)) == [ONE, FOUR, ("16 users", "16", None)]


def test_other_folders_subfolders_are_still_not_read(tmp_path):
    with_spans = read_paths([written(tmp_path / "a", {"spans": lines(OTLP), "old/bench": BENCH})]).rows
    assert (len(with_spans.requests), "not read ('old')" in with_spans.warnings[0]) == (1, True)
    with pytest.raises(InputError, match="give one of its subfolders"):
        read_paths([written(tmp_path / "b", {"x/spans": OTLP, "y/spans": OTLP, "z/bench": BENCH})])


def test_what_a_load_tests_folder_holds_besides_is_named(tmp_path):
    files = {
        "x/results": aiperf(1),
        "x/spans": OTLP,
        "y/results": aiperf(9),
        "failed/run_config.json": {"a": 1},
    }
    rows = read_paths([written(tmp_path, files)]).rows
    assert [stage for stage, *_ in levels(rows)] == ["x", "y"]
    assert ("not read ('failed')" in rows.warnings[0], "x/spans is not" in rows.warnings[1]) == (True, True)


def test_levels_without_a_date_are_put_one_after_another():
    runs = [without(BENCH, "date") | {"max_concurrency": users, "ttfts": [users]} for users in (1, 4)]
    first, second = requests(read(*runs))
    assert second["arrival_ns"] > first["arrival_ns"] + first["e2e_ns"]
    assert "max_concurrency" not in read(*runs).conditions


def test_testers_that_ran_at_once_are_one_level():
    runs = [BENCH | {"ttfts": [ttft], "max_concurrency": users} for ttft, users in ((5.0, 1), (6.0, 4))]
    rows = read(*runs)
    assert (levels(rows), {row["arrival_ns"] for row in requests(rows)}) == ({(None, "5", None): 2}, {T0})


def test_start_times_that_are_worked_out_match_those_that_were_saved(left):
    run = json.loads(next((left / "vllm").iterdir()).read_text())
    rows = read_uploads([("run", as_bytes(without(run, "start_times")))]).rows
    starts = rows.requests["arrival_ns"].to_numpy()
    assert (starts - starts[0]) / 1e9 == pytest.approx(
        np.subtract(run["start_times"], run["start_times"][0]), abs=0.003
    )
    assert "worked out" in rows.warnings[0]
    for change in ({"request_rate": 50}, {"max_concurrency": 2}, {"duration": run["duration"] * 1.1}):
        assert read(without(run, "start_times") | change).requests["arrival_ns"].null_count == 8


def test_a_level_without_start_times_has_its_stated_duration(left):
    stated = json.loads((left / "sglang.jsonl").read_text().splitlines()[2])["duration"]
    result = taillens.diagnose(taillens.load(left / "sglang.jsonl", where={"stage": "8/s"}))
    assert result.period.duration_s == pytest.approx(stated, abs=0.001)


def series(rows, name):
    return [row["value"] for row in rows.samples.sort_by("time_ns").to_pylist() if row["name"] == name]


def test_aiperfs_scrapes_are_read_in_place_of_their_totals(left):
    folder = left / "aiperf/concurrency_4"
    scrapes = [json.loads(line) for line in (folder / "server_metrics_export.jsonl").read_text().splitlines()]
    rows = read_paths([folder]).rows
    for ours, theirs in (("waiting", "requests_deferred"), ("output_tokens_total", "tokens_predicted")):
        assert series(rows, ours) == [each["metrics"][f"llamacpp:{theirs}"][0]["value"] for each in scrapes]


def test_aiperfs_totals_show_the_servers_cap(left):
    trace = taillens.load(left / "capped")
    assert (max(series(trace.rows, "waiting")), series(trace.rows, "output_tokens_total")[-1]) == (12, 2856)
    assert taillens.diagnose(trace).finding.cause == "slot_limit"


def test_aiperfs_histograms_are_read():
    given = {
        "stats": {"count": 8, "sum": 2.0},
        "buckets": {"0.5": 6, "+Inf": 8},
        "endpoint_url": "http://a:1/m",
    }
    period = {"phase_time_ranges": {"profiling": {"start_ns": T0, "end_ns": T0 + 10**10}}}
    metrics = {"vllm:time_to_first_token_seconds": {"series": [given]}}
    samples = read({"aiperf_version": "0.13.0", "summary": period, "metrics": metrics}).samples.to_pylist()
    last = {(row["name"], row["bound"]): row["value"] for row in samples if row["time_ns"] == T0 + 10**10}
    assert last == {
        ("ttft_sum", None): 2,
        ("ttft_count", None): 8,
        ("ttft_bucket", 0.5): 6,
        ("ttft_bucket", np.inf): 8,
    }


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("vllm", "f0eb50dc75bb35c1"),
        ("sglang.jsonl", "0b54b1e5ebf2266c"),
        ("guidellm", "665814865ad37297"),
        ("aiperf", "a2d744bd44bce02a"),
    ],
)
def test_rows_have_the_keys_under_which_a_release_stored_them(left, name, key):
    assert read_paths([left / name]).rows.requests["span_id"][-1].as_py() == key


def test_levels_are_stored_once(left, tmp_path):
    first, again = (import_files(left / "vllm-sweep", data_dir=tmp_path) for _ in range(2))
    assert (first.added.requests, again.added.total) == (32, 0)
    assert levels(taillens.load(data_dir=tmp_path).rows) == LEVELS["vllm-sweep"]


SAVED_AGAIN = {
    "under a title": lambda text: f"Load test of Monday\n\n{text}",
    "with Excel's separator line": lambda text: f"sep=,\n{text}",
    "in a Markdown fence": lambda text: f"```csv\n{text}```\n",
    "with an empty first column": lambda text: "".join(f",{line}" for line in text.splitlines(True)),
    "with words for names": lambda text: text.replace("request_throughput", "Request Throughput", 1).replace(
        "model_id", "Model Id", 1
    ),
}


@pytest.mark.parametrize("change", SAVED_AGAIN)
@pytest.mark.parametrize(
    "name",
    ["vllm-sweep/summary.csv", "aiperf/concurrency_4/profile_export_aiperf.csv", "guidellm/benchmarks.csv"],
)
def test_an_edited_summary_is_not_taken_for_a_table_of_requests(left, name, change):
    text = (left / name).read_text()
    edited, original = (read_uploads([(name, each.encode())]) for each in (SAVED_AGAIN[change](text), text))
    assert edited.summaries == original.summaries != ()


def test_a_table_whose_prompt_quotes_a_testers_output_is_a_table():
    rows = read('ttft_ms,latency_ms,prompt\n5,50,"Explain: ==== Serving Benchmark Result ===="\n6,60,x\n')
    assert len(rows.requests) == 2


def test_aiperfs_times_may_have_passed_through_floats(left):
    text = (left / "aiperf/concurrency_4/server_metrics_export.jsonl").read_text()
    floats = [json.loads(line, parse_int=float) for line in text.splitlines()]
    assert series(read(lines(*floats)), "waiting") == series(read(text), "waiting") != []


def test_a_start_time_that_is_no_number_is_skipped_and_counted(left):
    listed = json.loads((left / "inference-perf-constant/per_request_lifecycle_metrics.json").read_text())
    listed[3]["start_time"] = float("nan")
    rows = read(json.dumps(listed))
    assert (len(rows.requests), rows.skipped, "record 4" in rows.warnings[0]) == (11, 1, True)


@pytest.mark.parametrize("name", ["vllm.log", "aiperf/concurrency_4/profile_export_console.txt"])
@pytest.mark.parametrize("quiet_lines", [0, 5000])
def test_a_jobs_log_gives_both_the_engines_lines_and_the_testers_summary(left, name, quiet_lines):
    engine, printed = "".join(statistics(at, 3) for at in (0, 10, 20)), (left / name).read_text()
    log = engine + "GET /health HTTP/1.1 200 OK\n" * quiet_lines + printed + statistics(30, 5)
    both = read_uploads([(name, log.encode())])
    assert series(both.rows, "running") == [3, 3, 3, 5]
    assert both.summaries == read_uploads([(name, printed.encode())]).summaries != ()


PRINTED_AGAIN = {
    "in colour": lambda line: f"\x1b[32m{line.rstrip()}\x1b[0m\n",
    "by Docker": lambda line: (
        json.dumps({"log": line, "time": "2026-09-21T14:13:20Z"}, ensure_ascii=False) + "\n"
    ),
    "in ASCII": lambda line: line.translate(str.maketrans("│┃─━┡┩╇", "||--||+")),
    "without a title": lambda line: "" if "Benchmark Result" in line or "Starting main" in line else line,
}


@pytest.mark.parametrize("change", PRINTED_AGAIN)
@pytest.mark.parametrize("name", ["vllm.log", "aiperf/concurrency_4/profile_export_console.txt"])
def test_a_printed_table_reads_the_same_however_it_was_saved(left, name, change):
    text = (left / name).read_text()
    saved = "".join(map(PRINTED_AGAIN[change], text.splitlines(True)))
    edited, original = (read_uploads([(name, each.encode())]) for each in (saved, text))
    assert (edited.summaries, edited.rows.warnings) == (original.summaries, original.rows.warnings)


@pytest.mark.parametrize(
    ("name", "cut_after"),
    [
        ("vllm.log", r"P99 TTFT \(ms\): +\d"),
        ("aiperf/concurrency_4/profile_export_aiperf.csv", r"\nTime to First Token \(ms\)(,[\d.]*){12},\d"),
    ],
)
def test_a_summary_cut_inside_a_number_does_not_give_its_first_digits(left, name, cut_after):
    text = (left / name).read_text()
    reading = read_uploads([(name, text[: re.search(cut_after, text).end()].encode())])
    assert "p99" not in reading.summaries[0].latencies_ms.get("ttft", {})
    assert "cut off" in reading.rows.warnings[0]


def test_the_files_that_windows_adds_to_a_folder_are_passed_over(tmp_path):
    files = {"bench.json": BENCH, "Thumbs.db": b"\xd0\xcf\x11\xe0", "desktop.ini": "[.ShellClassInfo]\n"}
    assert [each.format for each in read_paths([written(tmp_path, files)]).files] == [
        "vLLM or SGLang benchmark"
    ]
