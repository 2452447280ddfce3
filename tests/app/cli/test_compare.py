import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import taillens as package
from taillens_data import recordings
from taillens_data.tables import Rows
from tests.diagnosis.alerts.flow import flow

SAMPLES = Path(recordings.__file__).parent
HEALTHY, STALL = SAMPLES / "healthy-a", SAMPLES / "engine-stall"
MODEL = "@team <b>|[x](http://a)"
PAST_NS = 1_700_000_000 * 10**9  # 2023-11-14T22:13:20


@pytest.fixture
def stored(store):
    """A run that doubles at its marker, one that is slow only at first, and one that only fails."""
    store.import_rows(Rows(flow(0, 120, lambda at: np.where(at < 60, 1, 2), start_ns=PAST_NS)), "deploy")
    store.mark("deploy", "v2", PAST_NS + 60 * 10**9)
    store.import_rows(Rows(flow(0, 60, model=MODEL)), "calm")
    store.import_rows(
        Rows(pa.concat_tables([flow(0, 40, 5, model=MODEL), flow(40, 61, model=MODEL)])), "cold"
    )
    store.import_rows(Rows(flow(0, 60, outcome="failed")), "broken")
    store.close()
    return "--data-dir", store.path.parent


def test_a_regression_exits_1_with_its_cause(taillens):
    done = taillens("compare", HEALTHY, STALL, "--slo", "ttft=200ms")
    assert done.status == 1
    for expected in (
        "Regression: Attainment of the SLO fell from 100% to 94.3%",
        "TTFT 84 ms → 998 ms",
        "engine stall",
        "Roll back.",
        "Goodput",
        "KV cache, peak",
    ):
        assert expected in done.out


def test_the_library_gives_the_same_answer():
    result = package.compare(STALL, HEALTHY, candidate_conditions={"hardware": "A100"})
    assert (result.verdict, result.cause, result.comparable) == ("improvement", "stall", False)


@pytest.mark.slow
def test_the_slo_settles_a_trade_off_as_tune_does(taillens):
    # Real recordings of the same requests, under token budgets of 512 and 8,192.
    small, large = Path(__file__).with_name("mixed-512.jsonl.gz"), SAMPLES / "mixed-8192"
    slo = "tpot=20ms,target=99%"
    done = taillens("compare", small, large)
    assert (done.status, "Trade-off: P95 TTFT fell" in done.out) == (3, True)
    assert int(package.tune(large, slo=slo).best.changes["max_num_batched_tokens"]) <= 512
    assert package.compare(large, small, slo=slo).verdict == "improvement"

    done = taillens("compare", small, large, "--slo", slo, "--format", "markdown")
    opening, _, folded = done.out.partition("<details>")
    assert done.status == 1
    assert len(opening.splitlines()) <= 12
    for expected in ("regression", "512 → 8192", "100% → 93.8%", "others' long requests", "Roll back."):
        assert expected in opening
    assert folded.endswith("</details>\n")


def test_e2e_settles_a_gain_in_ttft_against_a_loss_in_tpot():
    result = package.compare(SAMPLES / "slot-limit", HEALTHY)
    assert (result.verdict, result.cause, result.next_step) == ("improvement", "slot_limit", "Ship.")
    assert "while P99 TPOT rose" in result.summary


def test_two_halves_of_one_file(taillens):
    middle = package.load(HEALTHY).requests["arrival_ns"].median()
    at = f"{np.datetime64(int(middle), 'ns'):}"[:23]
    done = taillens("compare", HEALTHY, HEALTHY, "--base-until", at, "--candidate-since", at, "--json")
    result = json.loads(done.out)
    assert (done.status, result["verdict"]) == (0, "no_change")
    assert result["base"]["requests"]["completed"] + result["candidate"]["requests"]["completed"] == 1168


@pytest.mark.slow
def test_before_and_after_a_marker(taillens, stored):
    done = taillens("compare", "--run", "deploy", "--marker", "v2", "--span", "30s", "--json", *stored)
    result = json.loads(done.out)
    assert (done.status, result["candidate"]["label"]) == (1, "run 'deploy', after 'v2'")
    assert result["percentiles"][0]["change"] == pytest.approx(1, abs=0.15)
    assert result["base"]["period"]["duration_s"] == 30
    assert (
        taillens("compare", "--run", "deploy", "--marker", "v2", "--min-effect", "200%", *stored).status == 0
    )
    assert taillens("compare", "--run", "deploy", "--marker", "v2", "--span", "0.5s", *stored).status == 3


@pytest.mark.slow
def test_warm_up_is_left_out_of_both_sides(taillens, stored):
    assert taillens("compare", "run:calm", "run:cold", *stored).status == 1
    assert taillens("compare", "run:calm", "run:cold", "--warmup", "41s", *stored).status == 0


def test_a_candidate_that_only_fails_is_a_regression_and_markdown_keeps_names_as_text(taillens, stored):
    done = taillens("compare", "run:calm", "run:broken", "--format", "markdown", *stored)
    assert done.status == 1
    assert "**Failures rose from 0% to 100%.**" in done.out
    assert "team" in done.out
    assert not re.search(r"@team|(?<!\\)<b|(?<!\\)\[x|http://|>\|", done.out)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("run:calm",), "Name both sides"),
        (("run:calm", "run:nope"), "no run named 'nope'"),
        (("run:calm", "run:cold", "--marker", "v2"), "--marker picks both sides"),
        (("--run", "deploy", "--marker", "v3"), "v3"),
        (("run:calm", "run:cold", "--span", "1m"), "give --marker"),
        (("run:calm", "run:cold", "--min-effect", "20"), "% sign"),
        (("run:calm", "run:cold", "--base-condition", "fp8"), "needs a name and a value"),
    ],
)
def test_wrong_usage_exits_2(taillens, stored, arguments, said):
    done = taillens("compare", *arguments, *stored)
    assert done.status == 2
    assert said in done.err
