"""`taillens requests`, `whatif` and `tune`, on a real recording."""

import csv
import io
import json

import pyarrow.parquet as pq
import pytest

import taillens as package
from taillens_data.recordings import FOLDER

SPANS = FOLDER / "kv-pressure" / "spans.jsonl.gz"


@pytest.mark.slow
def test_every_format_holds_the_same_ledger(taillens, tmp_path):
    lines = [json.loads(line) for line in taillens("requests", SPANS, "--format", "jsonl").out.splitlines()]
    cells = list(csv.DictReader(io.StringIO(taillens("requests", SPANS).out)))
    taillens("requests", SPANS, "--format", "parquet", "--out", tmp_path / "ledger.parquet")
    expected = [row["causes_ms"]["kv_pressure"] for row in lines]
    assert len(lines) == 324
    assert max(expected) > 4000
    assert all(sum(row["causes_ms"].values()) == pytest.approx(row["e2e_ms"]) for row in lines)
    assert [float(row["causes_ms.kv_pressure"]) for row in cells] == expected
    assert (
        pq.read_table(tmp_path / "ledger.parquet").flatten()["causes_ms.kv_pressure"].to_pylist() == expected
    )
    assert package.requests(SPANS)["causes_ms.kv_pressure"].tolist() == expected


def test_a_file_that_cannot_be_written_is_named(taillens, tmp_path):
    done = taillens("requests", SPANS, "--out", tmp_path / "absent" / "ledger.csv")
    assert (done.status, "absent" in done.err) == (2, True)


@pytest.mark.slow
def test_whatif_reports_in_words_and_in_json(taillens):
    options = ("--current", "max_num_seqs=256", "--set", "kv_cache_tokens=100000", "--slo", "ttft=1s")
    result = json.loads(taillens("whatif", SPANS, *options, "--json").out)
    predicted = result["predicted"]["ttft_ms"]
    assert predicted["p99_low"] < predicted["p99"] < predicted["p99_high"] < 300
    assert result["observed"]["ttft_ms"]["p99"] == pytest.approx(5794.278)
    report = taillens("whatif", SPANS, *options).out
    assert all(
        words in report
        for words in ("5,794", "met the SLO", "max_num_seqs=256", "the replay misses the real P99 by")
    )


def test_only_a_setting_of_the_engine_can_be_stated(taillens):
    done = taillens("whatif", SPANS, "--current", "replicas=2")
    assert (done.status, "max_num_batched_tokens" in done.err) == (2, True)


def test_tune_says_when_no_setting_suffices(taillens):
    report = " ".join(taillens("tune", SPANS, "--slo", "ttft=500ms").out.split())
    assert "No setting meets the SLO" in report
    assert "2 replicas would" in report


def test_a_record_that_the_ledger_lacks_is_told(taillens, tmp_path):
    (tmp_path / "table.csv").write_text("e2e_ms,ttft_ms\n" + "750,50\n" * 3 + "broken,broken\n")
    done = taillens("requests", tmp_path / "table.csv", "--format", "jsonl")
    told = package.load(tmp_path / "table.csv").rows.warnings
    assert (done.status, len(done.out.splitlines())) == (0, 3)
    assert told
    assert all(each in done.err for each in told)
