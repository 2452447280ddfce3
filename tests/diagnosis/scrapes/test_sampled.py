"""A sample of the plain simulator's spans, with its scrapes and without."""

import numpy as np
import pyarrow as pa
import pytest

from taillens_data.errors import InputError
from taillens_data.joins.arrays import with_column
from taillens_data.tables import REQUESTS, Rows
from taillens_diagnosis.core.options import AnalysisOptions
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.plain.scrapes import to_rows
from tests.diagnosis.scrapes.engines import FAULTS, FLEETS, chats, fleet_text, scraped, together, traced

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
    result = diagnose(together(rows, scraped("slot_limit")), ASKED)
    assert (result.sampling.kind, result.finding.cause) == ("tail", "slot_limit")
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


@pytest.mark.parametrize("rate", [0, 10, float("nan")])
def test_a_rate_is_a_share(rate):
    with pytest.raises(InputError, match=r"such as 0\.1"):
        AnalysisOptions(sample_rate=rate)
