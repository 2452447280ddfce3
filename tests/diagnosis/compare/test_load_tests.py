from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from taillens_data.errors import NoDataError
from taillens_data.joins import assemble
from taillens_data.joins.arrays import with_column
from taillens_data.summaries import LoadSummary
from taillens_data.tables import Rows
from taillens_diagnosis.compare.cells import pairs_of
from taillens_diagnosis.compare.compare import MIN_CHANGE, compare
from taillens_diagnosis.compare.side import Side, SummarySide
from taillens_diagnosis.compare.sweep import compare_cells
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import parse_slo
from taillens_diagnosis.measure.selection import select
from tests.diagnosis.looped import at_client, closed_loop
from tests.diagnosis.pipeline import analyze
from tests.diagnosis.simulated import START_NS, nanoseconds, requests_table

ASKED = AnalysisOptions()


def measured(*tables):
    return Side("run", ASKED, select(Rows(pa.concat_tables(tables)), ASKED))


def fitted(*tables):
    return Side.of(analyze(assemble(Rows(pa.concat_tables(tables))), ASKED))


def like_with_like(base, candidate):
    sides = [each if isinstance(each, list) else [each] for each in (base, candidate)]
    return compare_cells(pairs_of(*sides), MIN_CHANGE, lambda old, new, _: (old, new))


def test_a_higher_cap_under_the_same_clients_is_the_engines_gain():
    capped, raised = fitted(closed_loop(64, cap=12)), fitted(closed_loop(64, cap=40))
    result = compare(capped, raised)
    assert (result.verdict, result.cause, result.origin) == ("improvement", "slot_limit", "engine")
    assert (result.comparable, result.base.clients, result.next_step) == (True, 64, "Ship.")
    back = compare(raised, capped)
    assert (back.verdict, back.origin) == ("regression", "engine")


@pytest.mark.parametrize("count", [48, 400])
def test_throughput_outweighs_slower_tokens_though_the_requests_are_few(count):
    before = measured(at_client(closed_loop(16, count, cap=3)))
    after = measured(at_client(closed_loop(16, count, seed=1, slower=0.95)))
    result = compare(before, after)
    assert result.candidate.throughput.requests_per_s > 1.8 * result.base.throughput.requests_per_s
    assert next(each for each in result.percentiles if each.name == "P50 TPOT").outcome == "worse"
    assert (result.verdict, result.origin) == ("improvement", "engine")


def test_without_start_times_the_stated_rate_is_the_load():
    def run(seed, slower, rate):
        client = at_client(closed_loop(8, seed=seed, slower=slower))
        untimed = with_column(client, "arrival_ns", pa.nulls(len(client)))
        return replace(measured(untimed), conditions={"request_rate": rate})

    assert compare(run(0, 1, "4"), run(1, 1.5, "4")).origin == "engine"
    assert compare(run(0, 1, "4"), run(1, 1.5, "16")).origin == "traffic"


def test_more_clients_are_another_load():
    few, many = measured(closed_loop(8)), measured(closed_loop(48, seed=1))
    result = compare(few, many)
    assert (result.verdict, result.origin, result.comparable) == ("regression", "traffic", False)
    assert "clients rose by 500%" in result.origin_reason
    assert "easier load" in compare(many, few).next_step


@pytest.mark.parametrize("equal", [False, True])
@pytest.mark.parametrize("clients", [1, 8, 48])
def test_a_rerun_of_a_closed_loop_passes(clients, equal):
    runs = [measured(closed_loop(clients, seed=k, slower=1 + k / 50, equal=equal)) for k in range(3)]
    assert [compare(runs[k - 1], runs[k]).verdict for k in range(3)] == ["no_change"] * 3


def test_waves_that_split_differently_in_a_rerun_are_no_verdict():
    def run(seed, slower=1):
        return measured(
            closed_loop(128, 256, seed=seed, slower=slower, equal=True, late_ms=25, prefill_ms=0.1)
        )

    runs = [run(seed) for seed in range(4)]
    results = [compare(runs[k - 1], runs[k]) for k in range(4)]
    assert max(each.percentiles[0].change for each in results) > 0.3
    assert {each.verdict for each in results} <= {"no_change", "inconclusive"}
    assert compare(runs[0], run(1, slower=1.4)).verdict == "regression"


def sweep(seed, levels=(2, 8, 32), **engine):
    def level(place, clients):
        labels = [[("stage", f"{clients} users"), ("concurrency", str(clients))]] * 200
        spans = closed_loop(clients, 200, seed=seed + place, **engine)
        return at_client(spans, clock_s=1000 * place, attributes=labels)

    return measured(*(level(*each) for each in enumerate(levels)))


def test_a_sweep_is_judged_level_by_level():
    base = sweep(0)
    assert like_with_like(base, sweep(10, slower=1.02)).verdict == "no_change"
    result = like_with_like(base, sweep(10, cap=12))
    assert [(each.name, each.verdict) for each in result.cells] == [
        ("2 users", "no_change"),
        ("8 users", "no_change"),
        ("32 users", "regression"),
    ]
    assert (result.verdict, result.cell, result.origin) == ("regression", "32 users", "engine")
    assert like_with_like(base, sweep(10, cap=4, slower=0.7)).verdict == "trade_off"


def test_a_level_that_one_side_lacks_is_named_and_keeps_the_rest_from_shipping():
    result = like_with_like(sweep(0), sweep(10, levels=(2, 8)))
    assert (result.verdict, result.cells[2].verdict) == ("no_change", None)
    assert "nothing is known at 32 users" in result.next_step
    with pytest.raises(NoDataError, match="no load in common"):
        like_with_like(sweep(0), sweep(0, levels=(3, 5)))


def grid(seed, cached=True, repeats=4):
    """Cold and warm prompts of five lengths, on three routes, sent one at a time."""
    random = np.random.default_rng(seed)
    every = [
        (state, route, tokens, repeat)
        for tokens in (1000, 2000, 4000, 8000, 16_000)
        for route in range(3)
        for repeat in range(repeats)
        for state in ("cold", "warm")
    ]
    work = [
        (1 + route) * (30 + tokens / (200 if cached and state == "warm" else 20))
        for state, route, tokens, _ in every
    ]
    ttft = work * random.lognormal(0, 0.08, len(every))
    return requests_table(
        len(every),
        boundary="client",
        arrival_ns=START_NS + nanoseconds(np.arange(len(every)) * 5000),
        ttft_ns=nanoseconds(ttft),
        e2e_ns=nanoseconds(ttft + random.normal(600, 20, len(every))),
        prompt_tokens=[tokens + int(random.integers(20)) for _, _, tokens, _ in every],
        output_tokens=50,
        attributes=[
            [("cache", state), ("route", f"r{route}"), ("repeat", str(k))] for state, route, _, k in every
        ],
    )


def test_a_grid_without_its_prefix_cache_is_slower_in_every_warm_cell():
    result = like_with_like(measured(grid(0)), measured(grid(1, cached=False)))
    assert (result.verdict, result.origin, len(result.cells)) == ("regression", "engine", 30)
    for each in result.cells:
        assert each.verdict == ("regression" if "cache=warm" in each.name else "no_change")
    assert like_with_like(measured(grid(1, cached=False)), measured(grid(0))).verdict == "improvement"


def test_a_rerun_of_a_grid_passes():
    assert like_with_like(measured(grid(2)), measured(grid(3))).verdict == "no_change"


def test_failures_that_no_cell_has_enough_of_still_count():
    rerun = grid(1)
    failing = with_column(rerun, "outcome", pa.array(["failed", *["completed"] * 5] * 20))
    result = like_with_like(measured(grid(0)), measured(failing))
    assert (result.verdict, result.next_step) == ("regression", "Roll back.")


def test_labels_of_requests_that_ran_together_make_no_grid():
    def run(seed):
        spans = closed_loop(8, seed=seed)
        order = np.argsort(np.argsort(spans["e2e_ns"].to_numpy()))
        return measured(at_client(spans, attributes=[[("tenant", f"t{rank // 200}")] for rank in order]))

    assert pairs_of([run(0)], [run(1)]) == []


def summary(ttft=100, tpot=20, p99=400, per_s=8, slo=None, **more):
    latencies = {"ttft": {"mean": ttft, "p50": 0.9 * ttft, "p99": p99}, "tpot": {"mean": tpot, "p50": tpot}}
    stated = {"concurrency": 16, "completed": 1000, "failed": 0, "mean_output_tokens": 100} | more
    own = LoadSummary(tool="vllm", requests_per_s=per_s, latencies_ms=latencies, **stated)
    return SummarySide("summary", replace(ASKED, slo=slo and parse_slo(slo)), own)


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [
        (summary(104, 20.5, 450), "no_change"),
        (summary(), "inconclusive"),
        (summary(tpot=30, per_s=5.4), "regression"),
        (summary(ttft=40, tpot=26), "trade_off"),
        (summary(ttft=40, tpot=26, per_s=15), "improvement"),
        (summary(p99=900), "inconclusive"),
        (summary(tpot=10, failed=80), "regression"),
        (summary(ttft=50, mean_output_tokens=60), "inconclusive"),
        (summary(tpot=30, completed=5), "inconclusive"),
        (summary(ttft=700, p99=900, tpot=10, per_s=12, slo="ttft=500ms"), "regression"),
    ],
)
def test_summaries_are_judged_by_what_they_state_and_never_ship(candidate, verdict):
    result = compare(summary(), candidate)
    assert result.verdict == verdict
    assert result.next_step != "Ship."
    assert "by more than chance" not in result.summary
    assert (result.percentiles, result.cause) == ((), None)


def test_a_summary_is_set_against_a_clients_requests_and_not_against_spans():
    spans = closed_loop(16)
    client = measured(at_client(spans))
    stated = replace(measured(at_client(closed_loop(16, slower=1.5))).summary, concurrency=16)
    assert compare(client, SummarySide("", ASKED, stated)).verdict == "regression"
    assert "boundary" in compare(measured(spans), SummarySide("", ASKED, stated)).summary


def test_a_sweep_of_summaries_is_judged_level_by_level():
    def levels(slow_tpot):
        return [
            summary(tpot=tpot, concurrency=n, stage=f"{n} users")
            for n, tpot in ((4, slow_tpot / 100 + 10), (64, slow_tpot))
        ]

    result = like_with_like(levels(30), levels(60))
    assert [each.verdict for each in (result, *result.cells)] == ["regression", "no_change", "regression"]


def test_chunks_that_are_held_back_are_a_regression_though_no_latency_moved():
    def streamed(seed, together):
        spans = closed_loop(8, 150, seed=seed)
        gaps = [
            [ns // (tokens - 1) * together if k % together == 0 else 1000 for k in range(tokens - 1)]
            for ns, tokens in zip(
                spans["decode_ns"].to_pylist(), spans["output_tokens"].to_pylist(), strict=True
            )
        ]
        return fitted(at_client(spans, chunk_gaps_ns=gaps))

    smooth, held = streamed(0, 1), streamed(1, 4)
    result = compare(smooth, held)
    assert (result.verdict, result.cause) == ("regression", "frontend")
    assert "chunks are held back outside the engine" in result.summary
    assert "buffering" in result.remedies[0].action
    assert compare(held, smooth).verdict == "improvement"


def test_a_pool_before_the_engine_is_a_regression_though_the_server_got_quicker():
    free, pooled = closed_loop(48), closed_loop(16, seed=1)
    result = compare(
        fitted(free, at_client(free)), fitted(pooled, at_client(pooled, np.linspace(0, 9000, 400)))
    )
    assert (result.verdict, result.cause) == ("regression", "frontend")
    assert "only 16 through" in result.summary
