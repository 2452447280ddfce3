"""What must hold of the ledger whatever the traffic. The traffic is simulated."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric
from tests.diagnosis.paper import ledger_of
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import (
    COSTS,
    SETTINGS,
    START_NS,
    chats,
    documents,
    requests_table,
    served,
    slowdown_of,
    together,
)

LENGTHS = ("e2e_ns", "ttft_ns", "queue_ns", "prefill_ns", "decode_ns")
ENGINES = {
    "chunked": SETTINGS,
    "capped": SETTINGS._replace(max_num_seqs=12.0),
    "short of KV": SETTINGS._replace(kv_cache_tokens=18_000.0),
    "static": SETTINGS._replace(
        static=True, return_with_batch=True, async_scheduling=False, max_num_seqs=32.0, max_wait=80.0
    ),
}


def incident(seed=0, engine=SETTINGS, **more):
    traffic = together(chats(seed, seconds=10, rate=20), documents([2, 7], prompt=[9000, 14_000]))
    return served(traffic, settings=engine, slowdown=slowdown_of((4.5, 5.2, np.inf)), seed=seed, **more)


def changed(rows, **columns):
    table = rows.requests
    for name, change in columns.items():
        table = table.set_column(
            table.schema.get_field_index(name), name, pa.array(change(table[name].to_numpy()))
        )
    return replace(rows, requests=table)


def matrix(ledger, names):
    return np.array([list(ledger[name]["causes_ms"].values()) for name in names])


def assert_adds_up(rows):
    for metric in Metric:
        for row in ledger_of(rows, metric=metric).values():
            if row[f"{metric}_ms"] is None:
                continue
            parts = row["causes_ms"]
            assert sum(parts.values()) == pytest.approx(row[f"{metric}_ms"], rel=1e-6, abs=1e-6)
            assert min(parts.values()) >= -1e-9
            if metric is Metric.E2E:
                assert sum(each["ms"] for each in row["delayed_by"]) == pytest.approx(
                    parts["mixed_batch"], abs=1e-6
                )


@pytest.mark.parametrize("engine", ENGINES)
def test_the_parts_add_up_and_none_is_negative(engine):
    assert_adds_up(incident(engine=ENGINES[engine]))


maybe = st.one_of(st.none(), st.sampled_from([0, 10**6]), st.integers(0, 3 * 10**9))
tokens = st.one_of(st.none(), st.integers(0, 30), st.integers(0, 20_000))


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=30, deadline=None, phases=[Phase.generate])
@given(
    st.lists(
        st.tuples(st.integers(0, 10**10), *[st.integers(0, 10**9)] * 2, *[maybe] * 3, tokens, tokens),
        min_size=5,
        max_size=14,
    )
)
@pytest.mark.slow
def test_they_do_so_on_requests_that_no_engine_would_give(requests):
    arrival, ttft, rest, *others = map(list, zip(*requests, strict=True))
    columns = dict(
        zip(("queue_ns", "prefill_ns", "decode_ns", "prompt_tokens", "output_tokens"), others, strict=True)
    )
    columns["output_tokens"] = [2, *(each and each % 300 for each in columns["output_tokens"][1:])]
    times = {"arrival_ns": np.add(arrival, START_NS), "ttft_ns": ttft, "e2e_ns": np.add(ttft, rest)}
    rows = Rows(requests_table(len(requests), **times, **columns))
    assert_adds_up(rows)
    tail = diagnose(rows, AnalysisOptions()).tail
    assert sum(tail.causes_ms.values()) == pytest.approx(tail.mean_ms)


@pytest.fixture(scope="module", params=[0, 1])
def case(request):
    rows = incident(request.param)
    ledger = ledger_of(rows)
    assert all(
        sum(row["causes_ms"][cause] for row in ledger.values()) > 1000 for cause in ("mixed_batch", "stall")
    )
    return rows, list(ledger), matrix(ledger, ledger)


def test_the_order_of_records_changes_nothing(case):
    rows, names, expected = case
    shuffled = rows.requests.take(np.random.default_rng(0).permutation(len(names)))
    assert matrix(ledger_of(Rows(shuffled)), names) == pytest.approx(expected, abs=1e-9)


def test_a_shift_in_time_changes_nothing(case):
    rows, names, expected = case
    shifted = changed(rows, arrival_ns=lambda ns: ns - 123_456_789_012_345_678)
    assert matrix(ledger_of(shifted), names) == pytest.approx(expected, abs=1e-9)


def test_a_replica_of_another_model_changes_nothing(case):
    rows, names, expected = case
    other = served(
        together(chats(9, seconds=10, prompt=3000, rate=3), documents([3], 90_000)),
        replica="other",
        model="other",
    )
    assert matrix(ledger_of(Rows.concat([other, rows])), names) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("factor", [3, 100])
def test_scaling_all_times_scales_the_answer(case, factor):
    rows, names, expected = case
    scaled = changed(
        rows,
        arrival_ns=lambda ns: START_NS + (ns - START_NS) * factor,
        **dict.fromkeys(LENGTHS, lambda ns: ns * factor),
    )
    assert matrix(ledger_of(scaled), names) == pytest.approx(expected * factor, rel=1e-6, abs=1e-6)


def test_a_filter_hides_no_culprit(case):
    rows, names, expected = case
    after = ledger_of(rows, window=Window(START_NS + 7_100_000_000, START_NS + 7_400_000_000))
    assert not any(row["long_prompt"] for row in after.values())
    assert all(row["delayed_by"] for row in after.values())
    assert matrix(after, after) == pytest.approx(expected[[names.index(name) for name in after]], abs=1e-9)


@pytest.mark.parametrize("step_ms", [1, 500])
def test_the_fit_finds_the_costs_at_any_speed(step_ms):
    factor = step_ms / COSTS.step
    costs = COSTS.scaled(factor)._replace(frontend_overhead=COSTS.frontend_overhead * factor)
    traffic = together(chats(3), documents([2, 6, 11, 16], prompt=[7000, 12_000, 20_000, 16_000]))
    rows = served(
        traffic.with_columns(entry=traffic.entry * factor),
        costs,
        SETTINGS._replace(max_num_batched_tokens=2048.0),
    )
    [model] = diagnose(rows, AnalysisOptions()).replicas
    assert model.fit_error < 0.02
    assert model.settings == {"policy": "chunked", "max_num_batched_tokens": "2048"}
    assert model.costs_ms["step"] == pytest.approx(step_ms, rel=0.05)
    per_token = (
        model.costs_ms["prefill_token"] + 8000 * model.costs_ms["attention"]
    )  # of a 16,000-token prompt
    assert per_token == pytest.approx(costs.prefill_token + 8000 * costs.attention, rel=0.07)


def test_a_long_trace_is_fitted_on_a_sample_that_holds_its_rare_documents():
    rows = served(together(chats(seconds=400), documents([123.4])))
    result = diagnose(rows, AnalysisOptions(Metric.TTFT, 99.9))
    [batch] = result.mixed_batches
    assert result.finding.cause == "mixed_batch"
    assert pc.filter(
        rows.requests["prompt_tokens"], pc.equal(rows.requests["request_id"], batch.long[0])
    ).to_pylist() == [16_000]


@pytest.mark.parametrize("slower", [1.5, 2.5])
@pytest.mark.slow
def test_slow_steps_are_measured_up_to_saturation(slower):
    result = diagnose(served(chats(seconds=150), slowdown=slowdown_of((60, 90, slower))), AnalysisOptions())
    [model] = result.replicas
    assert [each.slower for each in model.slow_steps] == [pytest.approx(slower, rel=0.12)]
    assert (result.finding.cause, model.stalls) == ("slow_steps", ())


@pytest.mark.slow
def test_the_backlog_of_slow_steps_that_overload_the_engine_is_theirs():
    result = diagnose(served(chats(seconds=150), slowdown=slowdown_of((60, 90, 4))), AnalysisOptions())
    assert result.tail.causes_ms["slow_steps"] > 0.8 * result.tail.mean_ms
    assert result.replicas[0].stalls == ()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_long_silences_of_very_slow_steps_are_no_stalls(seed):
    result = diagnose(
        served(chats(seed, seconds=90), slowdown=slowdown_of((30, 40, 6)), seed=seed), AnalysisOptions()
    )
    assert result.replicas[0].stalls == ()
    assert result.tail.causes_ms["slow_steps"] > 0.8 * result.tail.mean_ms


@pytest.mark.slow
def test_a_stall_among_slow_steps_is_found():
    slowdown = slowdown_of((10, 20, 2), (20.001, 22, np.inf), (22.001, 35, 2))
    [stall] = diagnose(served(chats(seconds=60), slowdown=slowdown), AnalysisOptions()).replicas[0].stalls
    assert (stall.end_ns - stall.start_ns) / 1e9 == pytest.approx(2, rel=0.1)


def test_a_first_token_that_sat_out_a_stall_owes_that_time_to_it():
    pauses = [(start, start + 0.3, np.inf) for start in np.arange(2, 40, 1.5)]
    result = diagnose(
        served(chats(seconds=40), slowdown=slowdown_of(*pauses)), AnalysisOptions(metric=Metric.TTFT)
    )
    assert result.tail.causes_ms["stall"] > 0.75 * result.tail.mean_ms


def test_catching_up_after_a_stall_is_no_further_stall():
    [stall] = (
        diagnose(served(chats(seconds=60), slowdown=slowdown_of((20, 30, np.inf))), AnalysisOptions())
        .replicas[0]
        .stalls
    )
    assert (stall.end_ns - stall.start_ns) / 1e9 == pytest.approx(10, rel=0.03)
