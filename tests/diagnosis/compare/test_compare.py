import functools
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from taillens_data.errors import InputError
from taillens_data.tables import Rows
from taillens_diagnosis.compare.attribution import origin_of
from taillens_diagnosis.compare.compare import against, compare
from taillens_diagnosis.compare.results import Condition, Outcome
from taillens_diagnosis.compare.side import Side
from taillens_diagnosis.compare.speed import observed_slowdown
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric, parse_slo
from tests.diagnosis.pipeline import analyze
from tests.diagnosis.simulated import SETTINGS, chats, documents, load, served, slowdown_of, together
from tests.diagnosis.steady import Mix, slower, traffic

QUESTION = AnalysisOptions(slo=parse_slo("ttft=200ms"))
CHATS = chats(2, 30)
COUNT = len(CHATS.entry)


def side(rows, base=None):
    return Side.of(analyze(rows, against(base, QUESTION) if base else QUESTION))


@functools.cache
def healthy():
    return side(served(chats(1, 30)))


def versus(rows, base=None):
    base = base or healthy()
    return compare(base, side(rows, base))


def judged(base, candidate, slo):
    sides = (
        replace(each, options=replace(each.options, slo=slo and parse_slo(slo))) for each in (base, candidate)
    )
    return compare(*sides)


@functools.cache
def rerun(times_slower=1):
    return side(served(CHATS, slower(times_slower)))


def bound(metric, percentile):
    return f"{metric}={np.percentile(healthy().traffic.metric_ms(Metric(metric)), percentile):.2f}ms"


def failing(every):
    return np.where(np.arange(COUNT) % every == 7, "failed", "completed").tolist()


def test_the_same_engine_on_other_requests_ships():
    result = versus(served(CHATS))
    assert (result.verdict, result.cause, result.origin, result.next_step) == (
        "no_change",
        None,
        None,
        "Ship.",
    )
    assert result.comparable
    assert [each.name for each in result.percentiles[:4]] == ["P50 TTFT", "P95 TTFT", "P99 TTFT", "P50 TPOT"]


FAULTS = {
    "mixed_batch": ("traffic", "prompt length", lambda: served(together(CHATS, documents([9, 14, 19, 24])))),
    "overload": ("traffic", "arrival rate", lambda: served(together(CHATS, chats(3, 2, 300, 12)))),
    "stall": ("engine", "TTFT", lambda: served(CHATS, slowdown=slowdown_of((12, 13.5, np.inf)))),
    "slot_limit": ("engine", "TTFT", lambda: served(CHATS, settings=SETTINGS._replace(max_num_seqs=14.0))),
    "slow_steps": ("engine", None, lambda: served(CHATS, slower(1.5))),
    "long_output": (
        "traffic",
        "answer length",
        lambda: served(together(CHATS, load(np.arange(5, 30) * 1e3, 200, 900))),
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_regression_has_its_cause_and_origin_and_its_cure_is_an_improvement(cause):
    origin, first, make = FAULTS[cause]
    candidate = side(make())
    result = compare(healthy(), candidate)
    assert (result.verdict, result.cause, result.origin) == ("regression", cause, origin)
    assert result.next_step.startswith("Roll back")
    assert result.remedies[0].cause == cause
    assert first in (None, result.onsets[0].signal)
    for tail in result.tails:
        assert sum(tail.causes_ms.values()) == pytest.approx(tail.candidate_ms - tail.base_ms)
        assert tail.traffic_ms + tail.engine_ms == pytest.approx(tail.candidate_ms - tail.base_ms)
    cure = compare(candidate, healthy())
    assert (cure.verdict, cure.cause, cure.origin) == ("improvement", cause, origin)


def test_prompts_that_only_a_smaller_budget_made_slower_are_not_to_be_shortened():
    requests = together(chats(1, 30, 4), documents(range(1, 30, 2), 8000))
    small = SETTINGS._replace(max_num_batched_tokens=256.0)
    result = versus(served(requests, settings=small), side(served(requests)))
    assert (result.verdict, result.cause, result.origin, result.remedies) == (
        "regression",
        "long_input",
        "engine",
        (),
    )


def test_a_prefix_that_stops_hitting():
    def prefixed(seed, cached):
        requests = chats(seed, 30, 7)
        requests = requests.with_columns(prompt=requests.prompt + 3000, cached=requests.cached + cached)
        return served(requests, cached_tokens=cached)

    assert versus(prefixed(2, 0), side(prefixed(1, 3000))).cause == "prefix_cache_miss"


@pytest.mark.slow
def test_bursts_on_both_sides_are_no_verdict_though_one_side_overloads():
    mild, wild = (
        side(served(traffic(Mix(long_share=0, burst_requests=sizes), seed, 40, bursts=3)))
        for seed, sizes in ((1, (40, 60)), (2, (250, 300)))
    )
    assert wild.analysis.total_causes()["overload"] > 20 * mild.analysis.total_causes()["overload"]
    result = compare(mild, wild)
    assert result.verdict == "inconclusive"
    assert "may be chance" in result.summary


def test_too_few_requests_ask_for_more():
    result = versus(served(chats(2, 1)))
    assert result.verdict == "inconclusive"
    assert result.more_requests >= 60
    assert f"about {result.more_requests} more" in result.next_step


def test_failures_are_a_regression_whatever_the_latencies():
    result = versus(served(CHATS, slower(0.5), outcome=failing(20)))
    assert (result.verdict, result.failures.outcome) == ("regression", Outcome.WORSE)
    assert result.failures.candidate == pytest.approx(0.05, abs=0.002)
    assert "while" in result.summary


def test_a_first_outage_counts_though_it_struck_once():
    outcome = np.where(abs(np.arange(COUNT) - 400) < 15, "refused", "completed").tolist()
    assert versus(served(CHATS, outcome=outcome)).verdict == "regression"


@pytest.mark.parametrize(("every", "verdict"), [(10_000, "improvement"), (250, "inconclusive")])
def test_a_few_more_failures_keep_a_gain_from_being_an_improvement_but_one_does_not(every, verdict):
    result = versus(served(CHATS, slower(0.5), outcome=failing(every)))
    assert result.verdict == verdict
    assert ("failures rose" in result.summary) == (verdict == "inconclusive")


@pytest.mark.parametrize("cap", [80, 30])
def test_answers_cut_short_are_no_improvement(cap):
    result = versus(served(CHATS.with_output(np.minimum(CHATS.output, cap))))
    assert any(each.outcome is Outcome.BETTER for each in result.percentiles)
    assert result.verdict == "inconclusive"
    assert "cut off" in result.summary


def test_answers_that_all_shrank_are_no_improvement():
    assert "median answer shrank" in versus(served(chats(2, 30, output=30))).summary


def test_a_gain_for_one_class_at_anothers_cost_is_shown_as_that():
    def mixed(seed, budget):
        requests = together(chats(seed, 60, 10), documents(np.arange(1, 60, 2), 12_000))
        return served(
            requests,
            settings=SETTINGS._replace(max_num_batched_tokens=8192.0, long_prefill_token_threshold=budget),
        )

    base = side(mixed(1, np.inf))
    candidate = side(mixed(2, 200.0), base)
    result = judged(base, candidate, None)
    outcomes = {(c.length_class, f.name): f.outcome for c in result.classes for f in c.percentiles}
    assert outcomes["long-prompt", "P50 TTFT"] is Outcome.WORSE
    assert outcomes["short", "P95 TTFT"] is Outcome.BETTER
    assert result.verdict == "trade_off"
    assert judged(base, candidate, "ttft=200ms").verdict == "improvement"
    assert judged(candidate, base, "ttft=200ms").verdict == "regression"


@pytest.mark.slow
def test_unlike_conditions_do_not_pass_but_settings_and_notes_may_differ():
    def stated(before, after, candidate=None):
        return compare(replace(healthy(), conditions=before), replace(candidate or rerun(), conditions=after))

    settings = {"note": "a", "max_num_seqs": "8"}, {"note": "b", "max_num_seqs": "9"}
    assert stated(*settings).next_step == "Ship."
    result = stated({"precision": "bf16"} | settings[0], {"precision": "fp8"} | settings[1])
    assert (result.verdict, result.comparable) == ("inconclusive", False)
    assert [each.name for each in result.conditions if each.differs] == ["precision", "max_num_seqs"]
    assert stated({"hardware": "H100"}, {}).comparable

    quicker = stated({"precision": "bf16"}, {"precision": "fp8"}, rerun(0.5))
    assert quicker.verdict == "improvement"
    assert "answer quality" in quicker.next_step
    for name in ("model", "boundary"):
        for times in (0.5, 1.16):
            assert stated({name: "a"}, {name: "b"}, rerun(times)).verdict == "inconclusive"


def test_an_adapter_that_one_side_served_once_is_not_another_model():
    assert versus(served(CHATS, model=["adapter"] + ["model"] * (COUNT - 1))).next_step == "Ship."


def test_an_engine_16_percent_slower_breaks_a_tight_slo():
    slo = bound("tpot", 95)
    result = judged(healthy(), rerun(1.16), slo)
    assert (result.verdict, result.cause, result.origin) == ("regression", "slow_steps", "engine")
    assert result.summary.startswith("Attainment of the SLO fell")
    assert judged(rerun(1.16), healthy(), slo).next_step == "Ship."


@pytest.mark.parametrize("metric", list(Metric))
@pytest.mark.parametrize("percentile", [50, 90, 99])
def test_a_drift_of_four_percent_passes_under_any_slo_but_ships_only_if_it_is_met(metric, percentile):
    result = judged(healthy(), rerun(1.04), f"{bound(metric, percentile)},target=90%")
    assert result.verdict == "no_change"
    assert (result.next_step == "Ship.") == (result.attainment.candidate >= 0.9)


def test_a_gain_that_still_misses_the_slo_does_not_ship():
    result = judged(healthy(), rerun(0.5), "ttft=18ms,target=99%")
    assert result.verdict == "improvement"
    assert "misses the SLO" in result.next_step


@pytest.mark.slow
def test_one_bunch_of_misses_that_breaks_the_slo_may_be_chance_but_does_not_pass():
    def with_documents(seed, at_s):
        return side(served(together(chats(seed, 30), documents(at_s, 16_000))))

    base, candidate = with_documents(1, [15]), with_documents(2, [15, 15.2, 15.4])
    result = judged(base, candidate, "ttft=600ms,target=99%")
    assert (result.verdict, result.attainment.outcome) == ("inconclusive", Outcome.UNPROVEN)
    assert result.summary.startswith("Attainment of the SLO fell")


def test_an_slo_that_cannot_be_judged_is_not_passed():
    def unstreamed(seed):
        requests = served(chats(seed, 30)).requests
        place = requests.schema.get_field_index("ttft_ns")
        return side(Rows(requests.set_column(place, "ttft_ns", pa.nulls(len(requests), pa.int64()))))

    base, candidate = unstreamed(1), unstreamed(2)
    assert judged(base, candidate, "ttft=200ms").verdict == "inconclusive"
    assert judged(base, candidate, "e2e=5s").next_step == "Ship."


@pytest.mark.slow
def test_fewer_failures_outweigh_latency_but_not_a_fall_in_attainment():
    base = side(served(chats(1, 30), outcome=(failing(20) * 2)[: len(healthy().traffic)]))
    assert judged(base, rerun(1.5), None).verdict == "improvement"
    assert judged(base, rerun(1.5), bound("tpot", 99)).verdict == "regression"
    assert "requests failed" in versus(served(CHATS, outcome=failing(20)), base).next_step


def test_an_easier_load_does_not_ship_and_a_heavier_one_is_no_obstacle():
    lighter = side(served(chats(2, 40, 22)))
    result = compare(healthy(), lighter)
    assert (result.verdict, result.comparable) == ("inconclusive", False)
    assert "arrival rate" in result.summary
    assert compare(lighter, healthy()).verdict == "no_change"


def test_a_run_against_itself_is_inconclusive_under_any_name():
    result = compare(healthy(), replace(healthy(), label="a copy"))
    assert (result.verdict, result.summary) == ("inconclusive", "Both sides are the same run.")


@pytest.mark.parametrize("effect", [0, -1, float("nan"), 11])
def test_a_senseless_minimum_effect_is_refused(effect):
    with pytest.raises(InputError, match="minimum effect"):
        compare(healthy(), healthy(), effect)


@pytest.mark.slow
def test_the_one_replica_that_got_slower_is_named():
    def fleet(seed, times_slower):
        costs = [slower(1), slower(1), slower(times_slower)]
        return Rows.concat(
            served(chats(seed + k, 15), each, replica=f"pod-{k}") for k, each in enumerate(costs)
        )

    base = side(fleet(1, 1))
    result = versus(fleet(11, 1.7), base)
    assert (result.verdict, result.replicas) == ("regression", ("pod-2",))
    assert result.next_step == "Roll back or drain replica pod-2."
    everywhere = Rows.concat(served(chats(k, 15), slower(1.5), replica=f"pod-{k}") for k in range(3))
    assert versus(everywhere, base).replicas == ()


@pytest.mark.slow
def test_the_same_requests_are_paired_and_a_tail_that_cannot_be_judged_does_not_ship():
    def run(seed, budget):
        requests = together(chats(seed, 60, 10), documents(np.arange(4, 60, 7)))
        return served(requests, settings=SETTINGS._replace(max_num_batched_tokens=budget), seed=budget)

    base = side(run(1, 8192))
    paired, apart = (versus(run(seed, 256), base) for seed in (1, 2))
    assert (paired.verdict, paired.paired_requests) == ("regression", len(base.traffic))
    assert paired.percentiles[2].outcome is Outcome.WORSE
    assert (apart.percentiles[2].outcome, apart.paired_requests) == (Outcome.UNPROVEN, 0)
    assert not apart.next_step.startswith("Ship")
    assert versus(run(1, 8191), base).verdict == "no_change"


@pytest.mark.slow
def test_a_slower_gpu_is_told_from_cache_misses_even_without_a_model():
    base = healthy()
    gpu = slower(1.4)._replace(prefill_token=slower(3.5).prefill_token)
    assert versus(served(CHATS, gpu)).cause == "slow_steps"

    busier = served(together(CHATS, chats(3, 30, 25)))
    assert observed_slowdown(base.traffic, side(busier).traffic) is None
    assert observed_slowdown(side(busier).traffic, side(served(CHATS, slower(1.6))).traffic).decode > 1.2


@pytest.mark.parametrize(("cause", "origin"), [(Cause.STALL, "engine"), (Cause.OVERLOAD, "traffic")])
def test_without_a_replay_a_heavier_load_is_still_not_blamed_for_a_stall(cause, origin):
    heavier = Condition("arrival_rate", "10 requests/s", "15 requests/s", True, 0.5)
    assert origin_of(cause, False, [heavier])[0] == origin
