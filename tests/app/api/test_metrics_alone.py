"""Comparing, alerting and reporting with only the plain simulator's scrapes."""

import json
import re

import pytest

import taillens as library
from taillens.alerts.replay import replay
from taillens.base.alert_settings import Alerts
from tests.diagnosis.plain.inputs import Slowdown
from tests.diagnosis.plain.scrapes import to_text
from tests.diagnosis.scrapes.engines import START_NS, chats, fleet_text, text_of, with_more


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.prom"
        path.write_text(text)
        return path

    return save


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (lambda: to_text(chats(1)), ("no_change", None, None)),
        (lambda: to_text(chats(1, slower=1.5)), ("regression", "slow_steps", "engine")),
        (lambda: to_text(chats(1, slower=0.6)), ("improvement", "slow_steps", "engine")),
        (lambda: text_of("slot_limit"), ("regression", "slot_limit", "engine")),
        (lambda: text_of("stall"), ("regression", "stall", "engine")),
        (lambda: to_text(chats(1, seconds=8)), ("inconclusive", None, None)),
    ],
)
def test_two_runs_are_compared_by_their_metrics(saved, candidate, expected):
    result = library.compare(saved(text_of(None)), saved(candidate()))
    assert (result.verdict, result.cause, result.origin) == expected


@pytest.mark.slow
def test_the_slo_decides_for_metrics_too(saved):
    base, drifted, slower = (saved(to_text(chats(2, slower=times))) for times in (1, 1.05, 1.1))
    assert library.compare(base, slower).verdict != "regression"  # no mean rose by the minimum effect
    result = library.compare(base, slower, slo="e2e=2s")
    assert (result.verdict, result.summary[:26]) == ("regression", "Attainment of the SLO fell")
    assert library.compare(slower, base, slo="e2e=2s").verdict == "improvement"
    assert library.compare(base, drifted, slo="e2e=2s").verdict == "no_change"
    assert library.compare(base, base).summary == "Both sides are the same run."


def test_options_that_need_requests_are_not_ignored_in_silence(saved):
    trace = library.load(saved(text_of(None)))
    assert library.diagnose(trace).warnings == ()
    [warning] = library.diagnose(trace, metric="ttft", percentile=95).warnings
    assert warning.endswith("Not used: --metric, --percentile.")


@pytest.mark.slow
def test_the_commands_print_what_there_is(saved, taillens, tmp_path):
    fleet, report = saved(fleet_text("slow_steps")), tmp_path / "report.html"
    shown = taillens("diagnose", fleet, "--slo", "ttft=200ms", "--html", report)
    assert shown.status == 0
    for text in (shown.out, report.read_text()):
        assert all(
            each in text for each in ("Slow steps: on replica pod-1", "Mean ITL", "only bounds", "Drain")
        )
    found = json.loads(taillens("diagnose", fleet, "--json").out)
    assert (found["tail"], found["metrics"]["e2e_ms"], found["finding"]["replicas"]) == (
        None,
        None,
        ["pod-1"],
    )
    compared = taillens("compare", saved(text_of(None)), saved(text_of("slot_limit")))
    assert (compared.status, "mean TTFT" in compared.out) == (1, True)
    predicted = taillens("whatif", fleet, "--set", "max_num_seqs=64")
    assert (predicted.status, "estimated" in predicted.out) == (0, True)
    assert (
        library.tables(library.diagnose(fleet))["histograms"].loc["e2e_ms", "count"]
        == found["requests"]["completed"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("every_s", [15, 60])
def test_alerts_fire_on_lasting_slow_steps_and_stay_until_they_end(saved, every_s):
    workload = chats(per_s=3, seconds=2700).with_engine(slowdowns=(Slowdown(900_000, 2_100_000, 2),))
    result = replay(
        library.load(saved(to_text(workload, every_s=every_s))), Alerts().resolve("e2e=2.5s"), 10, {}
    )
    for rule in ("scraped_fault", "regression", "slo_burn"):
        own = [each for each in result.history if each.rule == rule and each.state != "pending"]
        assert [each.state for each in own] == ["firing", "resolved"]
        fired, resolved = ((each.time_ns - START_NS) / 1e9 for each in own)
        assert 900 < fired < (1900 if rule == "slo_burn" else 1300)
        assert resolved > 2100
    assert result.notifications[0].explanation.cause == "slow_steps"


@pytest.mark.slow
def test_a_healthy_half_hour_of_metrics_raises_no_alert(saved):
    trace = library.load(saved(to_text(chats(per_s=3, seconds=1800), every_s=15)))
    result = replay(trace, Alerts().resolve("e2e=5s"), 10, {})
    assert (result.history, {"scraped_fault", "regression", "slo_burn"} & set(result.never_judged)) == (
        (),
        set(),
    )


def test_a_limit_that_a_lighter_load_reaches_is_the_engines(saved):
    result = library.compare(saved(text_of(None)), saved(to_text(chats(1, per_s=4, slots=6))))
    assert (result.verdict, result.cause, result.origin) == ("regression", "slot_limit", "engine")


def test_counters_of_no_failure_do_not_show_that_none_failed(saved):
    """vLLM counts its refusals, but not a client's abort."""
    base = saved(text_of(None))
    failures = library.compare(base, saved(text_of("slot_limit"))).failures
    assert (failures.base, failures.candidate, failures.outcome) == (None, None, None)
    refusing = re.sub(
        r"(rejections_total\S+) \S+ (\d+)",
        lambda line: f"{line[1]} {(int(line[2]) - START_NS // 10**6) // 1000} {line[2]}",
        to_text(chats(1)),
    )
    assert library.compare(base, saved(refusing)).failures.outcome == "worse"


@pytest.mark.slow
def test_a_replica_that_got_too_many_requests_is_not_to_be_drained(saved):
    result = library.compare(saved(fleet_text(None)), saved(fleet_text("imbalance")))
    assert (result.cause, result.replicas, result.next_step) == ("imbalance", ("pod-1",), "Roll back.")


def test_means_alone_do_not_pass_a_candidate_whose_tail_a_fault_sets(saved):
    def documents(seed):
        workload = with_more(chats(seed), range(15_000, 110_000, 21_000), prompt=14_000)
        return saved(to_text(workload, every_s=1, histograms=False))

    result = library.compare(documents(0), documents(1))
    assert (result.verdict, "no histogram shows" in result.summary) == ("inconclusive", True)
