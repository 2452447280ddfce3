"""The worked examples of docs/metrics.md, and the percentiles and phases of any requests."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taillens_data.errors import InputError, NoDataError
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis import diagnose
from taillens_diagnosis.core.options import AnalysisOptions, Lengths
from taillens_diagnosis.core.slo import Metric, parse_slo
from taillens_diagnosis.table.dataset import Dataset
from tests.diagnosis.simulated import START_NS, nanoseconds, requests_table


def summary_of(count, options=None, **columns):
    """Columns that end in `_ms` are given in ms."""
    for name in [name for name in columns if name.endswith("_ms")]:
        values = nanoseconds(np.broadcast_to(columns.pop(name), count))
        columns[name.replace("_ms", "_ns")] = values + START_NS * (name == "arrival_ms")
    rows, options = Rows(requests_table(count, **columns)), options or AnalysisOptions()
    return diagnose.summary(Dataset(rows), options)[0]


def test_tpot_leaves_out_the_first_token():
    metrics = summary_of(1, arrival_ms=0, ttft_ms=800, e2e_ms=2800, output_tokens=81).metrics
    assert (metrics.ttft_ms.p50, metrics.tpot_ms.p50, 1000 / metrics.tpot_ms.p50) == (800, 25, 40)


def test_throughput_is_of_the_whole_system_from_first_arrival_to_last_finish():
    result = summary_of(
        50, arrival_ms=np.linspace(0, 9000, 50), e2e_ms=1000, output_tokens=60, prompt_tokens=40
    )
    assert vars(result.throughput) == {
        "requests_per_s": 5,
        "output_tokens_per_s": 300,
        "all_tokens_per_s": 500,
    }


def test_goodput_counts_only_requests_that_meet_the_slo():
    options = AnalysisOptions(slo=parse_slo("ttft=200ms"))
    ttft = np.where(np.arange(100) % 10 < 7, 500, 100)
    result = summary_of(100, options, arrival_ms=np.linspace(0, 9000, 100), e2e_ms=1000, ttft_ms=ttft)
    assert (result.throughput.requests_per_s, result.goodput.requests_per_s, result.goodput.attainment) == (
        10,
        3,
        0.3,
    )


def test_a_class_is_held_to_its_own_slo_and_a_failure_misses():
    options = AnalysisOptions(slo=parse_slo("e2e=1s,offline.e2e=1min"))
    classes = [[("class", name)] for name in ("realtime", "offline", "offline", "realtime")]
    outcomes = ["completed"] * 3 + ["failed"]
    result = summary_of(
        4, options, arrival_ms=0, e2e_ms=[2000, 2000, 70_000, 5], attributes=classes, outcome=outcomes
    )
    assert (result.goodput.met, result.goodput.judged) == (1, 4)
    assert (result.requests.failed, result.metrics.e2e_ms.count) == (1, 3)


def test_one_token_has_no_tpot():
    result = summary_of(2, arrival_ms=0, ttft_ms=100, e2e_ms=[100, 300], output_tokens=[1, 3])
    assert (result.metrics.tpot_ms.count, result.metrics.tpot_ms.p50) == (1, 100)
    with pytest.raises(NoDataError, match="--metric e2e"):
        summary_of(
            1, AnalysisOptions(metric=Metric.TPOT), arrival_ms=0, ttft_ms=100, e2e_ms=100, output_tokens=1
        )


def test_itl_pools_the_gaps():
    gaps = [nanoseconds([10] * 9).tolist(), nanoseconds([100]).tolist()]
    metrics = summary_of(2, arrival_ms=0, e2e_ms=200, chunk_gaps_ns=gaps).metrics
    assert (metrics.itl_ms.mean, metrics.itl_ms.count, metrics.worst_gap_ms.mean) == (19, 10, 55)


def test_a_decode_that_outlasts_the_front_ends_clock_still_adds_up():
    times = {
        "arrival_ms": 0,
        "e2e_ms": 1000,
        "ttft_ms": 100,
        "queue_ms": 20,
        "prefill_ms": 70,
        "decode_ms": 903,
    }
    whole = summary_of(1, **times)
    assert whole.tail.phases_ms == {"queue": 20, "prefill": 70, "decode": 903, "outside": 7}
    assert any("rests on" in text for text in whole.warnings)
    per_token = summary_of(1, AnalysisOptions(Metric.TPOT), output_tokens=10, **times)
    assert per_token.tail.phases_ms == {"decode": 100, "outside": 0}


def test_a_window_selects_by_arrival():
    options = AnalysisOptions(window=Window(START_NS + 10**9, START_NS + 3 * 10**9))
    result = summary_of(4, options, arrival_ms=[999, 1000, 2999, 3000], e2e_ms=[5000, 1, 9000, 7])
    assert (result.metrics.e2e_ms.count, result.metrics.e2e_ms.max) == (2, 9000)


@pytest.mark.parametrize(
    ("wanted", "count"), [(Lengths.SHORT, 17), (Lengths.LONG_PROMPT, 2), (Lengths.LONG_OUTPUT, 1)]
)
def test_a_length_class_is_relative_to_the_traffic(wanted, count):
    lengths = {"prompt_tokens": [100] * 18 + [5000] * 2, "output_tokens": [900] + [20] * 19}
    assert (
        summary_of(
            20, AnalysisOptions(length_class=wanted), arrival_ms=0, e2e_ms=5, **lengths
        ).requests.completed
        == count
    )


@pytest.mark.parametrize("text", ["", "ttft=200", "itl=5ms", "ttft=0ms", "ttft=1s,target=0.9", "target=90%"])
def test_a_bad_slo_shows_a_good_one(text):
    with pytest.raises(InputError, match="ttft=200ms"):
        parse_slo(text)


lengths = st.integers(0, 10**10)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(*[lengths] * 5, st.integers(2, 500)), min_size=1, max_size=40),
    st.sampled_from(Metric),
    st.sampled_from([50, 90, 99, 99.9]),
)
def test_percentiles_are_numpys_and_phases_add_up(requests, metric, percentile):
    ttft, rest, queue, prefill, decode, output = np.array(requests).T
    columns = {
        "ttft_ns": ttft,
        "e2e_ns": ttft + rest,
        "queue_ns": queue,
        "prefill_ns": prefill,
        "decode_ns": decode,
    }
    options = AnalysisOptions(metric, percentile)
    result = summary_of(
        len(requests), options, arrival_ms=0, output_tokens=output.astype(np.int32), **columns
    )
    values = {"e2e": ttft + rest, "ttft": ttft, "tpot": rest / (output - 1)}[metric] / 1e6
    stats = getattr(result.metrics, f"{metric}_ms")
    assert [stats.p50, stats.p95, stats.p99] == pytest.approx(np.percentile(values, [50, 95, 99]), rel=1e-12)
    assert result.tail.value_ms == pytest.approx(np.percentile(values, percentile), rel=1e-12)
    for split in (result.tail, result.typical):
        assert sum(split.phases_ms.values()) == pytest.approx(split.mean_ms, rel=1e-9, abs=1e-9)
        assert min(split.phases_ms.values()) >= 0
