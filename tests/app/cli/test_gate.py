"""`taillens diagnose --fail-on`."""

import json
from pathlib import Path

import numpy as np
import pytest

from taillens_data import recordings
from taillens_data.tables import Rows
from tests.diagnosis.alerts.flow import flow
from tests.diagnosis.scrapes.engines import text_of

SAMPLES = Path(recordings.__file__).parent


@pytest.mark.parametrize(
    ("run", "gate", "status", "said"),
    [
        ("healthy-a", ["fault"], 0, "Gate passed: no fault shows."),
        ("engine-stall", ["fault"], 1, "stall"),
        ("engine-stall", ["slo", "--slo", "ttft=200ms"], 0, "94.3% of requests met the SLO"),
        ("engine-stall", ["slo", "--slo", "ttft=200ms,target=99%"], 1, "the target is 99%"),
        ("healthy-a", ["slo", "--slo", "ttft=1s,target=99.99%"], 3, "needs 10,000 requests"),
        ("healthy-a", ["slo"], 2, "needs an SLO"),
    ],
)
def test_spans(taillens, run, gate, status, said):
    done = taillens("diagnose", SAMPLES / run, "--fail-on", *gate)
    [line] = done.err.splitlines()
    assert (done.status, said in line) == (status, True)


@pytest.mark.parametrize(
    ("fault", "gate", "status"),
    [
        (None, ["fault"], 0),
        ("slot_limit", ["fault"], 1),
        (None, ["slo", "--slo", "ttft=1s"], 0),
        (None, ["slo", "--slo", "ttft=20ms"], 1),
        (None, ["slo", "--slo", "ttft=150ms,target=50%"], 3),  # inside the bucket that holds most requests
    ],
)
def test_scrapes_alone(taillens, tmp_path, fault, gate, status):
    (path := tmp_path / "metrics.prom").write_text(text_of(fault))
    done = taillens("diagnose", path, "--json", "--fail-on", *gate)
    assert done.status == status
    assert json.loads(done.out)["gate"]["status"] == {0: "passed", 1: "failed", 3: "undecided"}[status]


@pytest.mark.parametrize("gate", ["slo", "fault"])
@pytest.mark.parametrize(
    ("seconds", "outcome", "status"),
    [
        (3, "completed", 3),
        (30, "failed", 1),
        (30, lambda at: np.where(at < 10, "refused", "completed").tolist(), 1),
    ],
)
def test_failed_requests_fail_either_gate_and_too_few_decide_neither(
    taillens, store, gate, seconds, outcome, status
):
    store.import_rows(Rows(flow(0, seconds, outcome=outcome)), "run")
    store.close()
    done = taillens("diagnose", "--data-dir", store.path.parent, "--slo", "e2e=60s", "--fail-on", gate)
    assert (done.status, done.err[:5]) == (status, "Gate ")


def test_markdown_opens_with_the_gate_and_the_finding(taillens):
    done = taillens("diagnose", SAMPLES / "engine-stall", "--format", "markdown", "--fail-on", "fault")
    opening, _, folded = done.out.partition("<details>")
    assert opening.startswith("## taillens: gate failed")
    assert "stall" in opening
    assert "| TTFT |" in folded
