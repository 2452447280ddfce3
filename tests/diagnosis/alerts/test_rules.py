"""Every kind of rule has a case that fires and one that stays quiet."""

import numpy as np
import pytest

from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.rules import DEFAULTS
from taillens_diagnosis.alerts.states import CALM, Reading, advance
from taillens_diagnosis.core.slo import parse_slo
from tests.diagnosis.alerts.flow import changes, flow, gauge, rule, story
from tests.diagnosis.simulated import SETTINGS, START_NS, chats, documents, load, served, together
from tests.diagnosis.steady import Mix, nameless, timings, traffic

REGRESSION = [rule("regression")]
SECOND = 10**9


def about(*events):
    return [(pytest.approx(at, abs=within), state) for at, within, state in events]


def test_states_hold_before_firing_and_before_resolving():
    bad, alert, states = Reading(True), None, []
    for second, reading in enumerate([bad, CALM, bad, bad, bad, CALM, bad, None, CALM, CALM, CALM]):
        alert = advance(alert, rule("errors", for_s=2, clear_s=2), (), reading, second * SECOND)
        states.append(alert.state[0] if alert else "-")
    assert "".join(states) == "p-ppffffffr"


def test_a_firing_alert_without_data_gives_up_and_says_so():
    alert = advance(None, rule("errors"), (), Reading(True), 0)
    assert advance(alert, rule("errors"), (), None, 899 * SECOND).state == "firing"
    assert "too little data" in advance(alert, rule("errors"), (), None, 900 * SECOND).ending


def test_steady_traffic_with_long_prompts_and_bursts_is_quiet():
    rules = [each for each in DEFAULTS.values() if each.kind != "slo_burn"]
    assert story(rules, nameless(timings(traffic(Mix(long_share=0.005), 1, 2400))).requests) == []


def test_a_doubling_fires_once_within_two_minutes_and_resolves():
    found = changes(REGRESSION, flow(0, 900), flow(900, 1200, 2), flow(1200, 1800))
    assert [(at, alert.state) for at, alert in found] == about(
        (950, 40, "pending"), (970, 50, "firing"), (1380, 30, "resolved")
    )
    assert found[1][1].scope == (("model", "model"),)
    assert "times" in found[1][1].reading.text


def test_half_a_minute_of_trouble_is_no_regression():
    assert story(REGRESSION, flow(0, 900), flow(900, 930, 20, rate=100), flow(930, 1600)) == []


def test_trouble_that_keeps_coming_back_is_a_regression():
    stalls = flow(1500, 2700, lambda at: np.where(at % 20 < 1, 20, 1))
    assert [state for _, state in story(REGRESSION, flow(0, 1500), stalls)] == ["firing"]


def test_ten_times_the_traffic_at_the_same_latency_is_quiet():
    assert story(REGRESSION, flow(0, 1200, rate=2), flow(1200, 1900, rate=20)) == []


def test_a_quiet_service_is_judged_over_the_long_window():
    assert [
        state for _, state in story(REGRESSION, flow(0, 3600, rate=0.2), flow(3600, 4500, 3, rate=0.2))
    ] == ["firing"]


def test_an_incident_is_never_learned_as_normal():
    """It outlasts the whole baseline, and the next one is caught against the old normal."""
    short = [rule("regression", baseline_s=600, long_window_s=240)]
    found = story(short, flow(0, 900), flow(900, 3000, 2), flow(3000, 3240), flow(3240, 3500, 2))
    assert found == about((970, 50, "firing"), (3180, 30, "resolved"), (3310, 50, "firing"))


def test_an_accepted_change_becomes_the_normal():
    rule_engine = RuleEngine(REGRESSION, START_NS)
    assert story(REGRESSION, flow(0, 900), flow(900, 1100, 2), rule_engine=rule_engine)[0][1] == "firing"
    rule_engine.accept(("regression", (("model", "model"),)), START_NS + 1130 * SECOND)
    assert story(REGRESSION, flow(1130, 2000, 2), flow(2000, 2200, 4), rule_engine=rule_engine) == about(
        (2070, 50, "firing")
    )


def test_a_pinned_baseline_sees_what_was_slow_from_the_start():
    pinned = rule("regression", baseline="v1")
    for times, states in ((2, ["firing"]), (1, [])):
        rule_engine = RuleEngine([pinned], START_NS)
        rule_engine.baselines.pin(pinned, flow(5000, 5060, replica="old"))
        assert [state for _, state in story([pinned], flow(0, 300, times), rule_engine=rule_engine)] == states


@pytest.mark.parametrize(
    ("settings", "scopes"),
    [
        ({"by": ("replica",)}, [{"replica": "bb"}]),
        ({"by": ("class", "length")}, [{"class": "offline", "length": "short"}]),
        ({"by": (), "match": {"replica": "a"}}, []),
    ],
)
def test_a_rule_fires_for_each_scope_that_it_groups_by(settings, scopes):
    def of_class(name):
        return lambda at: [[("class", name)]] * len(at)

    calm = flow(0, 800, replica="a", attributes=of_class("chat"))
    ailing = flow(0, 800, lambda at: np.where(at > 600, 3, 1), replica="bb", attributes=of_class("offline"))
    found = changes([rule("regression", **settings)], calm, ailing)
    assert [dict(alert.scope) for _, alert in found if alert.state == "firing"] == scopes


def test_burn_rate_needs_both_windows():
    burn = [rule("slo_burn", slo=parse_slo("ttft=200ms,target=95%"))]
    assert story(burn, flow(0, 900), flow(900, 1000, 10), flow(1000, 1200)) == []
    # A fifth of 15 minutes has missed after 180 s; the short window ends it long before the long one would.
    found = story(burn, flow(0, 900), flow(900, 1300, 10), flow(1300, 1700))
    assert found == about((1090, 20, "firing"), (1485, 20, "resolved"))


def test_harm_from_long_prompts_is_news_only_when_it_is_not_usual():
    def mixed(*at_s):
        return served(together(chats(1, 900, 10), *map(documents, at_s))).requests

    harm = [rule("mixed_batch")]
    assert story(harm, mixed(np.arange(0, 900, 30))) == []
    assert story(harm, mixed(np.arange(600, 900, 2))) == about((670, 50, "firing"))
    chronic = changes(harm, mixed(np.arange(0, 900, 2)))
    assert [alert.state for _, alert in chronic] == ["pending", "firing", "resolved"]
    assert "goes on" in chronic[-1][1].ending


def test_a_long_answer_harms_only_in_static_batches():
    requests = together(chats(1, 200, 5), load(np.arange(0, 200, 10) * 1e3, 200, 800))
    for static, fired in ((True, ["firing"]), (False, [])):
        rows = served(requests, settings=SETTINGS._replace(static=static, max_num_seqs=64.0))
        assert [state for _, state in story([rule("mixed_batch")], rows.requests, static=static)] == fired


@pytest.mark.parametrize(
    ("outcome", "share", "fires"), [("failed", 0.2, 1), ("failed", 0.03, 0), ("cancelled", 0.5, 0)]
)
def test_the_error_rule_fires_by_outcome_and_share(outcome, share, fires):
    def outcomes(at):
        return np.where(np.random.default_rng(0).random(len(at)) < share, outcome, "completed").tolist()

    assert len(story([rule("errors")], flow(0, 600, outcome=outcomes))) == fires


def test_a_source_that_hides_its_failures_is_not_called_free_of_them():
    rule_engine = RuleEngine([rule("errors")], START_NS)
    assert story(rule_engine.rules, flow(0, 300, failures_visible=False), rule_engine=rule_engine) == []
    assert "reports failures" in rule_engine.notes["errors"]


def test_errors_that_only_a_counter_sees_fire():
    counters = [
        gauge("completed_total", 0, 600, lambda s: s * 10),
        gauge("failed_total", 0, 600, lambda s: max(s - 300, 0) * 5),
    ]
    assert story([rule("errors")], flow(0, 600), samples=counters) == about((330, 20, "firing"))


def test_watermarks_ignore_a_spike():
    rules, capacity = [rule("kv_cache"), rule("gpu_memory")], gauge("gpu_memory_capacity_bytes", 0, 600, 80e9)
    for seconds, fired in ((10, []), (100, ["kv_cache", "gpu_memory"])):

        def full(second, seconds=seconds):
            return 0.99 if 200 <= second < 200 + seconds else 0.85

        samples = [
            gauge("kv_usage", 0, 600, full),
            capacity,
            gauge("gpu_memory_used_bytes", 0, 600, lambda s: full(s) * 80e9),
        ]
        found = changes(rules, flow(0, 600), samples=samples)
        assert [alert.rule for _, alert in found] == fired * 2


def test_a_silent_replica_fires_and_resolves_when_it_returns():
    found = changes(
        [rule("silent")],
        flow(0, 1200, replica="a"),
        flow(0, 600, replica="bb"),
        flow(1000, 1200, replica="bb"),
    )
    assert [(at, alert.state) for at, alert in found] == about((910, 15, "firing"), (1010, 15, "resolved"))
    assert found[0][1].scope == (("replica", "bb"),)


def test_a_restart_is_silence_only_where_no_peer_serves():
    restarts = flow(0, 600, replica="vllm/a"), flow(780, 1200, replica="vllm/a")
    assert story([rule("silent")], *restarts, flow(0, 1200, replica="vllm/b")) == []
    found = changes([rule("silent")], *restarts, flow(0, 1200, replica="other/b"))
    assert [(at, alert.state) for at, alert in found] == about((730, 15, "firing"), (790, 15, "resolved"))


def test_a_retired_replica_is_told_once():
    found = changes([rule("silent")], flow(0, 5400, rate=1, replica="a"), flow(0, 600, replica="bb"))
    assert [alert.state for _, alert in found] == ["firing", "resolved"]
    assert "retired" in found[1][1].ending


def test_sparse_brief_or_idle_sources_are_not_silent():
    busy, silent = flow(0, 3000, rate=1, replica="a"), [rule("silent")]
    assert story(silent, busy, flow(0, 3000, rate=0.02, replica="bb")) == []
    assert story(silent, busy, flow(0, 60, replica="bb")) == []
    assert story(silent, busy, flow(0, 600, replica="bb"), samples=[gauge("running", 0, 3100, 0, "bb")]) == []


def test_the_first_request_after_an_idle_spell_is_no_silence_but_a_hang_is():
    for back_at, states in ((1560, []), (1800, ["firing", "resolved"])):
        running = gauge("running", 0, 2000, lambda second: float(not 600 < second < 1500))
        found = story([rule("silent")], flow(0, 600), flow(back_at, 2000), samples=[running])
        assert [state for _, state in found] == states


def test_requests_that_all_fail_do_not_resolve_a_regression():
    found = story(REGRESSION, flow(0, 600), flow(600, 800, 3), flow(800, 1200, outcome="failed"))
    assert [state for _, state in found] == ["firing"]


def test_a_scrape_that_stops_is_a_silent_source():
    [(at, alert)] = changes([rule("silent")], flow(0, 900), samples=[gauge("running", 0, 600, 3)])
    assert (at, alert.scope) == (pytest.approx(730, abs=15), (("source", "engine"),))


def test_a_replica_that_comes_back_under_a_new_name_is_not_silent():
    old = [flow(0, 600, replica=name) for name in ("vllm/a", "vllm/bb")]
    steady = flow(0, 1200, replica="vllm/steady")
    assert story([rule("silent")], old[0], steady, flow(660, 1200, replica="vllm/new")) == []
    assert len(story([rule("silent")], old[0], steady, flow(660, 1200, replica="other/new"))) == 1
    assert len(story([rule("silent")], *old, steady, flow(660, 1200, replica="vllm/new"))) == 1


@pytest.mark.parametrize(
    ("stated", "others", "above", "fires"),
    [
        ({}, 0, 0.98, False),
        ({"gpu_memory_utilization": "None"}, 0, 0.98, False),
        ({"gpu_memory_utilization": "1.0"}, 0, 0.98, False),
        ({"gpu_memory_utilization": "0.9"}, 0, 0.98, True),
        ({}, 8e9, 0.98, True),
        ({}, 0, 0.9, True),
    ],
)
def test_a_gpu_that_vllm_fills_by_design_is_no_alert(stated, others, above, fires):
    held = {"used": 79.5e9, "capacity": 80e9, "others": others}
    samples = [gauge(f"gpu_memory_{name}_bytes", 0, 200, value) for name, value in held.items()]
    rule_engine = RuleEngine([rule("gpu_memory", above=above)], START_NS)
    rule_engine.conditions = stated
    assert bool(story([], flow(0, 200, engine="vllm"), samples=samples, rule_engine=rule_engine)) == fires


@pytest.mark.parametrize("spans_see_failures", [True, False])
def test_the_probes_counter_is_read_only_without_its_spans(spans_see_failures):
    """An older plug-in counts every stop string in it."""
    rates = {"failed_total": 5, "completed_total": 5, "probe_dropped_total": 0}
    samples = [gauge(name, 0, 300, lambda second, rate=rate: rate * second) for name, rate in rates.items()]
    found = story([rule("errors")], flow(0, 300, failures_visible=spans_see_failures), samples=samples)
    assert bool(found) != spans_see_failures
