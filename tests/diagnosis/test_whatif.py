"""Predictions, against simulated reruns on an engine whose costs the prediction is not told."""

import numpy as np
import pytest

from taillens_data.errors import InputError
from taillens_data.tables import Rows
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric, parse_slo
from taillens_diagnosis.findings.shard import baseline_of
from taillens_diagnosis.simulator.engine import Engine
from taillens_diagnosis.simulator.noise import blocking_launches
from taillens_diagnosis.simulator.replay import replay
from taillens_diagnosis.whatif.changes import KEYS, parse_changes
from taillens_diagnosis.whatif.predict import predict
from taillens_diagnosis.whatif.tune import tune
from tests.diagnosis.pipeline import analyze, diagnose
from tests.diagnosis.simulated import COSTS, SETTINGS, chats, documents, served, slowdown_of, together

CHATS = chats(seconds=25)
TRAFFIC = together(CHATS, documents([3, 8, 13, 17, 21], prompt=[9000, 16_000, 12_000, 19_000, 14_000]))
METRICS = ("ttft_ms", "tpot_ms", "e2e_ms")
SLO = parse_slo("ttft=250ms,tpot=25ms")


def fitted_to(rows, **current):
    return baseline_of(analyze(rows, AnalysisOptions(settings=current)).shards)


@pytest.fixture(scope="module")
def baseline():
    return fitted_to(served(TRAFFIC))


def what_if(baseline, **changes):
    return predict(baseline, parse_changes(changes), SLO)


def rerun(traffic=TRAFFIC, **settings):
    return served(traffic, settings=SETTINGS._replace(**settings), seed=1)


def halves():
    return Rows.concat(served(TRAFFIC.take(slice(k, None, 2)), replica=str(k)) for k in range(2))


RERUNS = {
    "budget": ({"max_num_batched_tokens": 2048}, lambda: rerun(max_num_batched_tokens=2048)),
    "prefill cap": ({"long_prefill_token_threshold": 1024}, lambda: rerun(long_prefill_token_threshold=1024)),
    "sequences": ({"max_num_seqs": 24}, lambda: rerun(max_num_seqs=24)),
    "kv": ({"kv_cache_tokens": 22_000}, lambda: rerun(kv_cache_tokens=22_000)),
    "policy": ({"policy": "continuous"}, lambda: rerun(max_num_batched_tokens=np.inf)),
    "isolate": ({"isolate_prompts_over": 5000}, lambda: rerun(CHATS)),
    "output": (
        {"max_output_tokens": 50},
        lambda: rerun(TRAFFIC.with_output(TRAFFIC.output.clip(0, 50))),
    ),
    "prompt": (
        {"max_prompt_tokens": 6000},
        lambda: rerun(TRAFFIC.with_columns(prompt=TRAFFIC.prompt.clip(0, 6000))),
    ),
    "hits": ({"prefix_hit_rate": "50%"}, lambda: rerun(TRAFFIC.with_columns(cached=TRAFFIC.prompt // 2))),
    "rate": ({"rate_scale": 1.3}, lambda: rerun(TRAFFIC.with_columns(entry=TRAFFIC.entry / 1.3))),
    "replicas": ({"replicas": 2}, halves),
}


@pytest.mark.parametrize("name", RERUNS)
@pytest.mark.slow
def test_a_prediction_is_near_the_rerun(baseline, name):
    changes, rows = RERUNS[name]
    real, result = diagnose(rows(), AnalysisOptions(slo=SLO)), what_if(baseline, **changes)
    for key in METRICS:
        assert getattr(result.predicted, key).p99 == pytest.approx(getattr(real.metrics, key).p99, rel=0.2), (
            key
        )
    if name != "isolate":
        assert result.rates.requests_per_s.predicted == pytest.approx(
            real.throughput.requests_per_s, rel=0.03
        )
        assert result.rates.attainment.predicted == pytest.approx(real.goodput.attainment, abs=0.04)


def test_no_change_predicts_what_was_observed_and_shows_the_replay(baseline):
    result = what_if(baseline)
    for key in METRICS:
        estimate, observed = getattr(result.predicted, key), getattr(result.observed, key)
        assert estimate.p99_low < estimate.p99 == pytest.approx(observed.p99)
        assert estimate.p99 < estimate.p99_high
        assert getattr(result.replayed, key).p99 / observed.p99 - 1 == pytest.approx(result.replay_error[key])
    assert result.rates.attainment.predicted == pytest.approx(result.rates.attainment.observed)
    assert [(each.name, each.predicted.e2e_ms.count) for each in result.classes] == [
        ("short", len(CHATS.entry)),
        ("long", 5),
    ]
    assert result.warnings == ()


def test_it_says_where_each_setting_came_from():
    current = what_if(fitted_to(served(TRAFFIC), max_num_seqs="256")).current
    sources = {each.name: (each.value, each.source) for each in current}
    assert sources["max_num_batched_tokens"] == ("8192", "inferred")
    assert sources["max_num_seqs"] == ("256", "stated")
    assert sources["kv_cache_tokens"] == ("0", "assumed")


@pytest.mark.parametrize("budget", [8192, 2048, 512])
def test_the_worst_gap_follows_the_budget_as_in_a_rerun(baseline, budget):
    settings = SETTINGS._replace(max_num_batched_tokens=budget)
    reruns = [
        replay(TRAFFIC, Engine(COSTS, settings), blocks=blocking_launches(seed)).worst_gap
        for seed in range(24)
    ]
    real = np.quantile([np.percentile(gaps, 99) for gaps in reruns], [0.25, 0.75])
    said = what_if(baseline, max_num_batched_tokens=budget).predicted.worst_gap_ms.p99
    assert 0.85 * real[0] < said < 1.15 * real[1]


@pytest.mark.slow
def test_a_stall_stays_unless_it_is_taken_away():
    stalled = fitted_to(served(CHATS, slowdown=slowdown_of((10, 11.5, np.inf))))
    steady = diagnose(served(CHATS), AnalysisOptions()).metrics.ttft_ms.p99
    assert what_if(stalled, max_num_seqs=500).predicted.ttft_ms.p99 > 10 * steady
    assert what_if(stalled, stalls=False).predicted.ttft_ms.p99 == pytest.approx(steady, rel=0.2)


@pytest.mark.slow
def test_slow_steps_meet_the_same_share_of_the_requests_at_another_rate():
    slowed = fitted_to(served(chats(seconds=60, rate=20), slowdown=slowdown_of((20, 40, 1.8))))
    real = diagnose(
        served(chats(1, seconds=60, rate=5), slowdown=slowdown_of((20, 40, 1.8))), AnalysisOptions()
    )
    predicted = what_if(slowed, rate_scale=0.25).predicted
    assert predicted.tpot_ms.mean == pytest.approx(real.metrics.tpot_ms.mean, rel=0.07)


@pytest.mark.slow
def test_an_engine_that_often_slows_down_may_strike_other_requests_in_a_rerun():
    traffic = together(chats(seconds=40, rate=15), documents([6, 16, 26, 36]))

    def run(*starts):
        return served(traffic, slowdown=slowdown_of(*((start, start + 3, 1.7) for start in starts)))

    first, shifted = fitted_to(run(1, 11, 21, 31)), diagnose(run(5.5, 15.5, 25.5, 35.5), AnalysisOptions())
    result = what_if(first)
    assert any("slowed down 4 times" in text for text in result.warnings)
    real, said = shifted.metrics.ttft_ms.p99, result.predicted.ttft_ms
    assert real > 1.5 * said.p99
    assert said.p99_high > 1.25 * said.p99
    steady = what_if(first, slow_steps=False)
    assert steady.predicted.ttft_ms.p99_high < 1.15 * steady.predicted.ttft_ms.p99
    assert not any("slowed down" in text for text in steady.warnings)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rate_scale": 4}, "would not keep up"),
        ({"rate_scale": 4}, "would decode together"),
        ({"max_num_seqs": 14}, "saturation"),
        ({"prompt_scale": 2}, "trace shows only 19,000"),
        ({"policy": "static", "max_num_seqs": 64}, "Another kind of batching"),
    ],
)
def test_leaving_what_the_trace_can_tell_warns_and_widens(baseline, changes, words):
    def width(result):
        return result.predicted.ttft_ms.p99_high / result.predicted.ttft_ms.p99_low

    result = what_if(baseline, **changes)
    assert any(words in text for text in result.warnings), result.warnings
    assert width(result) > 1.2 * width(what_if(baseline))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max_num_seq": 5}, ", ".join(KEYS)),
        ({"max_num_seqs": "-1"}, "a whole number"),
        ({"rate_scale": "nan"}, "from 0.01 to 100"),
        ({"policy": "fair"}, "static, bucketed, continuous, chunked"),
        ({"max_wait_ms": 5}, "no effect under the chunked policy"),
        ({"policy": "static"}, "needs max_num_seqs"),
        ({"isolate_prompts_over": 1}, "none would stay"),
    ],
)
def test_an_impossible_setting_is_refused_with_the_valid_ones(baseline, changes, words):
    with pytest.raises(InputError, match=words):
        what_if(baseline, **changes)


def test_remedies_are_ranked_by_gain_and_say_what_gets_worse():
    remedies = diagnose(served(TRAFFIC), AnalysisOptions(Metric.TTFT)).remedies
    gains = [each.gain.after_ms for each in remedies]
    assert gains == sorted(gains)
    assert all(each.gain.after_ms < each.gain.before_ms for each in remedies)
    assert "isolate_prompts_over" in remedies[0].gain.changes
    [chunks] = [each for each in remedies if "chunks" in each.action]
    assert (
        chunks.flag == f"--long-prefill-token-threshold {chunks.gain.changes['long_prefill_token_threshold']}"
    )
    assert ("long", "ttft_ms") in [(each.requests, each.metric) for each in chunks.gain.worse]


@pytest.mark.slow
def test_tune_lifts_a_cap_and_its_capacity_holds_in_a_rerun():
    traffic = chats(seconds=20)
    result = tune(fitted_to(served(traffic, settings=SETTINGS._replace(max_num_seqs=13))), SLO)
    cap = int(result.best.changes["max_num_seqs"])
    assert result.meets_slo
    assert result.current.attainment < SLO.target
    assert f"--max-num-seqs {cap}" in result.flags

    def attainment(share):
        faster = chats(5, seconds=20, rate=share * result.best.capacity_per_s)
        return diagnose(rerun(faster, max_num_seqs=cap), AnalysisOptions(slo=SLO)).goodput.attainment

    assert attainment(0.75) > SLO.target > attainment(1.35)
    assert result.best_curve[-1].attainment < SLO.target < result.best_curve[0].attainment


@pytest.mark.slow
def test_a_capacity_far_above_the_recorded_rate_gets_a_warning():
    result = tune(fitted_to(served(chats(seconds=40, rate=8))), SLO)
    assert result.best.capacity_per_s > 2 * result.offered_per_s
    assert "times the recorded rate" in result.warnings[0]


@pytest.mark.slow
def test_tune_says_how_many_replicas_it_would_take_or_that_none_would():
    busy = fitted_to(served(chats(seconds=6, rate=70)))
    result = tune(busy, parse_slo("tpot=7.5ms"))
    assert not result.meets_slo
    assert f"{result.replicas_needed} replicas would" in result.text
    assert what_if(busy, replicas=result.replicas_needed).predicted.tpot_ms.p50 < 7.5
    hopeless = tune(busy, parse_slo("tpot=1ms,target=99.95%")).text
    assert "the target is 99.95%; no number of replicas" in hopeless
