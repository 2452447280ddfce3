"""Traces that are not one engine's whole traffic are named as such, and get no confident causes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import taillens
from taillens_data.recordings import FOLDER
from taillens_data.tables import Rows
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.ledger.causes import FAULTS
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import SETTINGS, START_NS, chats, documents, load, served, together


def recording(name, *files):
    return taillens.load(*(FOLDER / name / file for file in ("spans.jsonl.gz", *files))).rows


def some(rows, share, seed=0):
    kept = np.random.default_rng(seed).random(rows.requests.num_rows) < share
    return replace(rows, requests=rows.requests.filter(kept))


def as_one(first, second):
    """Both at the same time, under the first one's name."""
    table = second.requests
    shift = pc.subtract(pc.min(first.requests["arrival_ns"]), pc.min(table["arrival_ns"]))
    columns = {
        "arrival_ns": pc.add(table["arrival_ns"], shift),
        "replica": pa.repeat(first.requests["replica"][0], len(table)),
    }
    for name, column in columns.items():
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return Rows.concat([first, Rows(table)])


def assert_declined(rows, words):
    result = diagnose(rows, AnalysisOptions())
    assert any(words in text for text in result.warnings), result.warnings
    assert not any(result.tail.causes_ms[cause] for cause in FAULTS)
    assert (result.mixed_batches, result.finding.fault) == ((), False)
    assert "Nothing is wrong" not in result.finding.text


def test_a_sweep_is_named_and_is_no_fault():
    levels = together(*(chats(seed, 15, rate, 15 * seed) for seed, rate in enumerate([3, 12, 40])))
    stages = [[("stage", str(entry // 15_000))] for entry in levels.entry]
    result = diagnose(served(levels, attributes=stages), AnalysisOptions())
    assert any("a sweep of 3 load levels" in text for text in result.warnings)
    assert not result.finding.fault


@pytest.mark.slow
def test_steady_traffic_is_not_called_a_sweep_or_a_sample():
    for seed in range(4):
        assert (
            diagnose(
                served(chats(seed, seconds=40, rate=8 + 12 * seed), seed=seed), AnalysisOptions()
            ).warnings
            == ()
        )


def test_a_sample_is_seen_from_its_trace_ids():
    rows = recording("mixed-8192")
    kept = [int(each[16:], 16) < 2**64 / 4 for each in rows.requests["trace_id"].to_pylist()]
    assert_declined(replace(rows, requests=rows.requests.filter(kept)), "a sample of about 25%")


def test_a_sample_is_seen_from_the_counters():
    result = diagnose(some(recording("mixed-8192", "metrics.prom.gz"), 0.5), AnalysisOptions())
    assert (result.sampling.basis, result.sampling.rate) == ("counters", pytest.approx(0.48, abs=0.01))
    assert (result.finding.cause, result.finding.evidence) == (Cause.MIXED_BATCH, "sampled")
    assert (result.mixed_batches, result.culprits) == ((), ())


@pytest.mark.parametrize("name", ["healthy-a", "mixed-8192", "slot-limit"])
@pytest.mark.parametrize("share", [0.1, 0.3])
@pytest.mark.slow
def test_a_sample_is_seen_from_its_timing(name, share):
    assert_declined(some(recording(name), share), "sample")


@pytest.mark.parametrize("other", ["mixed-8192", "shared-gpu"])
@pytest.mark.slow
def test_two_engines_under_one_name_are_seen(other):
    assert_declined(as_one(recording("healthy-a"), recording(other)), "--replica-from")


def test_a_second_engine_that_only_queues_is_noticed_and_its_wait_left_unexplained():
    result = diagnose(as_one(recording("healthy-a"), recording("kv-pressure")), AnalysisOptions())
    assert any("--replica-from" in text for text in result.warnings)
    assert result.finding.cause is Cause.UNEXPLAINED


@pytest.mark.parametrize(
    "traffic", [chats(0, 20, 150), load(np.arange(500), 1024, 128)], ids=["steady", "at once"]
)
def test_a_run_that_is_saturated_throughout_is_overload(traffic):
    result = diagnose(
        served(traffic, settings=SETTINGS._replace(max_num_seqs=256.0)), AnalysisOptions(Metric.TTFT)
    )
    assert result.finding.cause is Cause.OVERLOAD


def test_too_few_requests_say_so():
    rows = served(chats())
    assert_declined(Rows(rows.requests.slice(0, 3)), "only 3 complete requests")


def test_a_clients_file_without_start_times_supports_only_own_work():
    table = served(chats(), boundary="client").requests
    table = table.set_column(
        table.column_names.index("arrival_ns"), "arrival_ns", pa.nulls(len(table), pa.int64())
    )
    result = diagnose(Rows(table), AnalysisOptions())
    assert result.finding.evidence == "client only"
    assert "start times" in result.finding.record_next
    assert {cause for cause, ms in result.tail.causes_ms.items() if ms} == {
        Cause.LONG_INPUT,
        Cause.LONG_OUTPUT,
        Cause.UNEXPLAINED,
    }


def test_a_clients_standstills_lead_the_finding_and_are_not_own_output():
    count, gap_ns, still_ns = 200, 20 * 10**6, 12 * 10**9
    gaps = [[gap_ns] * 50 + [still_ns if k % 5 else gap_ns] + [gap_ns] * 49 for k in range(count)]
    table = served(load(np.arange(count) * 100.0, 100, 101), boundary="client").requests
    columns = {"chunk_gaps_ns": gaps, "e2e_ns": pc.add(table["ttft_ns"], pa.array(map(sum, gaps)))}
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))
    result = diagnose(Rows(table), AnalysisOptions())
    assert result.finding.text.startswith("Half of the requests stood still for 12.0 s or more")
    assert result.tail.causes_ms[Cause.LONG_OUTPUT] == pytest.approx(2000, rel=0.05)
    assert result.remedies == ()


@pytest.mark.parametrize(("since", "until"), [(0, 0.55), (0, 0.8), (0.3, 0.75), (0.45, 1)])
@pytest.mark.slow
def test_the_edges_of_a_trace_cut_from_running_traffic_are_no_faults(since, until):
    rows = recording("healthy-a")
    arrival = rows.requests["arrival_ns"].to_numpy()
    place = (arrival - arrival.min()) / np.ptp(arrival)
    [model] = diagnose(
        Rows(rows.requests.filter((place >= since) & (place <= until))), AnalysisOptions()
    ).replicas
    assert (model.stalls, model.slow_steps) == ((), ())


def test_a_long_prompt_that_has_not_reported_yet_is_no_stall():
    table = served(together(chats(seconds=30), documents([20], output=600))).requests
    now_ns = START_NS + 21_200_000_000
    reported = Rows(table.filter(pc.less(pc.add(table["arrival_ns"], table["e2e_ns"]), now_ns)))
    assert diagnose(reported, AnalysisOptions()).replicas[0].stalls != ()
    assert diagnose(reported, AnalysisOptions(now_ns=now_ns)).replicas[0].stalls == ()


def test_many_failures_lead_the_finding():
    traffic = chats()
    outcomes = np.where(np.arange(len(traffic.entry)) % 4, "completed", "failed")
    text = diagnose(served(traffic, outcome=outcomes), AnalysisOptions()).finding.text
    assert text.startswith("25% of requests failed. No fault shows in the latencies")
