"""A result's `repr`, and its view in a notebook."""

import html
import pickle
import re
from dataclasses import replace
from pathlib import Path

import pytest

import taillens
from taillens_data.recordings import FOLDER

SMALL = Path(__file__).parents[2] / "lab_runs/batch-window.jsonl.gz"


def shown(result):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", result._repr_html_())).split())


@pytest.fixture(scope="module")
def trace():
    return taillens.load(SMALL)


@pytest.mark.parametrize("source", [SMALL, FOLDER / "kv-pressure" / "metrics.prom.gz"])
def test_a_diagnosis_shows_its_finding(source):
    result = taillens.diagnose(source)
    assert repr(result) == f"<{type(result).__name__}: {result.finding.text}>"
    assert result.finding.text in shown(result)
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_comparison_shows_its_verdict(trace):
    result = taillens.compare(trace, trace)
    assert repr(result) == f"<Comparison: {result.verdict}. {result.summary}>"
    assert result.summary in shown(result)


@pytest.mark.slow
def test_a_prediction_and_a_tuning_show_their_outcome(trace):
    result = taillens.tune(trace, slo="ttft=200ms")
    assert repr(result) == f"<Tuning: {result.text}>"
    assert result.text in shown(result)
    prediction = taillens.whatif(trace, {"max_num_seqs": 2})
    assert re.fullmatch(r"<Prediction: with max_num_seqs=2, the P99s would be TTFT .{,50}>", repr(prediction))
    assert "what if max_num_seqs=2" in shown(prediction)


def test_text_from_a_trace_stays_text(trace):
    result = taillens.diagnose(trace)
    result = replace(result, finding=replace(result.finding, text="<script>{x}\x1b[2J"))
    assert "&lt;script&gt;{x}\\x1b[2J" in result._repr_html_()
    assert "\x1b" not in repr(result)
