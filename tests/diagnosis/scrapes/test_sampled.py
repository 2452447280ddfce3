"""A sample of the plain simulator's spans, with its scrapes and without."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from taillens_data.errors import InputError
from taillens_data.joins.arrays import with_column
from taillens_data.tables import REQUESTS, Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain.scrapes import to_rows, to_text
from tests.diagnosis.scrapes.engines import (
    FAULTS,
    FLEETS,
    START_NS,
    chats,
    fleet_text,
    scraped,
    together,
    traced,
)

ASKED = AnalysisOptions(any_metric=True)


def a_tenth(_, place):
    return place < 0.1


def without_ids(rows, **columns):
    requests = with_column(rows.requests, "trace_id", rows.requests["span_id"])
    for name, value in columns.items():
        requests = with_column(requests, name, pa.array([value] * len(requests), REQUESTS.field(name).type))
    return Rows(requests)


@pytest.mark.parametrize("fault", ["slot_limit", "mixed_batch", None])
def test_the_cause_and_the_throughput_come_from_the_metrics_and_nobody_is_blamed(fault):
    result = diagnose(together(traced(FAULTS[fault](), a_tenth), scraped(fault)), ASKED)
    assert (result.finding.cause if result.finding.fault else None, result.finding.evidence) == (
        fault,
        "sampled",
    )
    assert (result.sampling.kind, result.sampling.basis) == ("head", "counters")
    assert result.sampling.rate == pytest.approx(0.1, rel=0.25)
    ends_s = [each.finish / 1000 for each in FAULTS[fault]().run().results]
    assert result.throughput.requests_per_s == pytest.approx(len(ends_s) / max(ends_s), rel=0.05)
    assert (result.mixed_batches, result.culprits) == ((), ())
    assert sum(result.tail.causes_ms.values()) == pytest.approx(result.tail.mean_ms)
    assert not fault or result.tail.causes_ms[fault] > 0.1 * result.tail.mean_ms


def test_tail_sampling_is_told_with_bounds_that_hold():
    workload = FAULTS["slot_limit"]()
    e2e = [each.finish - each.request.arrival for each in workload.run().results]
    slow = np.percentile(e2e, 90)
    rows = without_ids(traced(workload, lambda r, place: place < 0.05 or r.finish - r.request.arrival > slow))
    result = diagnose(together(rows, scraped("slot_limit")), AnalysisOptions(slo=parse_slo("e2e=10s")))
    assert (result.sampling.kind, result.finding.cause) == ("tail", "slot_limit")
    met = np.mean(np.array(e2e) <= 10_000)
    assert (result.goodput, result.scraped.attainment.high) == (None, pytest.approx(met, abs=0.03))
    assert any("too high" in each and "E2E between" in each for each in result.warnings)
    bounds = result.scraped.histograms["e2e_ms"].p50
    assert bounds.low < np.median(e2e) <= bounds.high < result.metrics.e2e_ms.p50


@pytest.mark.parametrize(
    ("basis", "rows", "stated"),
    [
        ("trace ids", lambda rows: rows, None),
        ("stated", without_ids, 0.1),
        ("spans", lambda rows: without_ids(rows, attributes=[("sampling", "th:e666")]), None),
        ("spans", lambda rows: without_ids(rows, attributes=[("sampling", "traceidratio:0.1")]), None),
    ],
)
def test_without_metrics_the_rate_scales_the_throughput_and_no_fault_is_ruled_out(basis, rows, stated):
    result = diagnose(rows(traced(chats(), a_tenth)), AnalysisOptions(sample_rate=stated))
    assert (result.sampling.basis, result.sampling.rate) == (basis, pytest.approx(0.1, rel=0.05))
    assert result.throughput.requests_per_s == pytest.approx(6, rel=0.25)
    assert (result.finding.cause, result.finding.evidence) == ("unexplained", "sampled")
    assert "/metrics" in result.finding.record_next


@pytest.mark.parametrize("fault", FLEETS)
def test_a_fair_sample_alone_shows_the_odd_replica(fault):
    parts = [
        traced(each, lambda _, place: place < 0.15, f"pod-{n}") for n, each in enumerate(FLEETS[fault]())
    ]
    found = diagnose(together(*parts), ASKED).finding
    assert (found.cause, found.replicas) == (fault or "unexplained", ("pod-1",) * bool(fault))


def test_a_whole_trace_of_one_pod_is_not_given_its_peers_scrapes():
    rows = together(
        traced(FLEETS["imbalance"]()[0], lambda *_: True, "pod-0"), to_rows(fleet_text("imbalance"))
    )
    result = diagnose(rows, ASKED)
    assert (result.sampling, result.finding.evidence, result.finding.fault) == (None, "inferred", False)


@pytest.mark.parametrize("share", [1, 0.15])
def test_a_replica_that_no_pod_is_named_after_is_not_given_the_fleets_scrapes(share):
    spans = traced(FLEETS["slow_steps"]()[0], lambda _, place: place < share, "vllm/3f2a")
    result = diagnose(together(spans, to_rows(fleet_text("slow_steps"))), ASKED)
    assert (result.finding.fault, result.scraped) == (False, None)
    assert (result.sampling.rate if result.sampling else 1) == pytest.approx(share, rel=0.1)
    assert any("3 engines, none of that name" in each for each in result.warnings)


def test_an_odd_replica_is_named_though_the_scrapes_know_it_by_another_name():
    fleet = list(enumerate(FLEETS["slow_steps"]()))
    spans = [traced(each, lambda _, place: place < 0.15, f"vllm/{n}") for n, each in fleet]
    text = "".join(to_text(each, pod=f"pod-{n}", every_s=60, histograms=False) for n, each in fleet)
    counts_only = "".join(re.findall(r".*(?:num_requests|request_success).*\n", text))
    result = diagnose(together(*spans, to_rows(counts_only)), ASKED)
    assert result.sampling.kind == "head"  # three readings of a gauge give no mean to compare with
    assert (result.finding.cause, result.finding.replicas) == ("slow_steps", ("vllm/1",))


def test_a_short_window_of_long_requests_is_no_sample():
    workload = chats(per_s=3)
    workload = workload.with_requests(replace(each, output=300) for each in workload.requests)
    spans = without_ids(traced(workload, lambda *_: True), prompt_tokens=None)
    window = Window(START_NS + 60 * 10**9, START_NS + 100 * 10**9)
    result = diagnose(together(spans, to_rows(to_text(workload))), replace(ASKED, window=window))
    assert result.sampling is None


@pytest.mark.parametrize("rate", [0, 10, float("nan")])
def test_a_rate_is_a_share(rate):
    with pytest.raises(InputError, match=r"such as 0\.1"):
        AnalysisOptions(sample_rate=rate)
