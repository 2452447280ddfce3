"""The ledger on real runs of the torch engine. README.md says how they were made."""

import gzip
from pathlib import Path

import numpy as np
import pytest

import taillens
from tests.probe.recording import read

FOLDER = Path(__file__).parent
PLANTED = {"mixed-static": "mixed_batch", "batch-window": "batch_window", "kv-pressure": "kv_pressure"}
each_run = pytest.mark.parametrize("name", PLANTED)


def path_of(name):
    return FOLDER / f"{name}.jsonl.gz"


def leading_cause(diagnosis):
    return max(diagnosis.tail.causes_ms, key=diagnosis.tail.causes_ms.get)


@each_run
def test_the_planted_cause_leads_with_recorded_evidence(name):
    diagnosis = taillens.diagnose(path_of(name))
    assert leading_cause(diagnosis) == diagnosis.finding.cause == PLANTED[name]
    assert diagnosis.finding.evidence == "recorded"
    assert sum(diagnosis.tail.causes_ms.values()) == pytest.approx(diagnosis.tail.mean_ms)


@each_run
def test_itl_is_every_gap_between_the_steps_that_gave_a_request_a_token(name):
    last_ns, gaps_ms = {}, []
    for step in read(path_of(name)).steps:
        for request, (_, produced) in step["members"].items():
            if produced:
                gaps_ms += [(step["end"] - last_ns[request]) / 1e6] if request in last_ns else []
                last_ns[request] = step["end"]
    itl = taillens.diagnose(path_of(name)).metrics.itl_ms
    assert itl.count == len(gaps_ms)
    assert [itl.p50, itl.p99] == pytest.approx(np.percentile(gaps_ms, [50, 99]), rel=1e-3)


@each_run
def test_without_its_steps_a_run_has_the_same_leading_cause(name, tmp_path):
    with gzip.open(path_of(name)) as lines:
        (tmp_path / "spans.jsonl").write_bytes(b"".join(x for x in lines if b'"taillens.steps"' not in x))
    diagnosis = taillens.diagnose(tmp_path)
    assert leading_cause(diagnosis) == diagnosis.finding.cause == PLANTED[name]
    assert (diagnosis.finding.evidence, diagnosis.metrics.itl_ms) == ("inferred", None)
    assert diagnosis.requests.completed == len(read(path_of(name)).requests)


def test_the_documents_are_the_culprits_and_the_chats_their_victims():
    batches = taillens.diagnose(path_of("mixed-static")).mixed_batches
    assert {name.partition("-")[0] for batch in batches for name in batch.long} == {"document"}
    assert {name.partition("-")[0] for batch in batches for name in batch.short} == {"chat"}
