"""The server's passes over a real store, on a clock that the test moves."""

import time
from urllib.parse import parse_qs, urlsplit

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from taillens.alerts.evaluator import Evaluator
from taillens.alerts.service import AlertService
from taillens.alerts.status import Explanation
from taillens.base.config import Config
from taillens.base.times import parse_time_ns
from taillens.server.diagnosing import BackgroundDiagnosis
from taillens.server.monitoring import Monitor
from taillens_data.errors import InputError
from taillens_data.store import alerts as tables
from taillens_data.tables import Rows
from tests.diagnosis.alerts.flow import flow
from tests.diagnosis.simulated import START_NS, chats, documents, served, slowdown_of, together

SECOND = 10**9
# Silences end by the real clock, so the test's own runs just behind it.
BEGIN_NS = (time.time_ns() // (10 * SECOND) - 360) * 10 * SECOND


class Live:
    def __init__(self, store, inbox, slo=None, **alerts):
        self.store, self.inbox, self.second = store, inbox, 0
        receivers = [{"kind": "webhook", "url": inbox.url}]
        self.config = msgspec.convert({"slo": slo, "alerts": {"receivers": receivers} | alerts}, Config)
        self.restart()

    @property
    def now_ns(self):
        return BEGIN_NS + self.second * SECOND

    def restart(self):
        self.evaluator = Evaluator(self.store, self.config, "https://lens.example", self.now_ns)
        self.service = AlertService(self.store, self.evaluator)
        self.rounds = BackgroundDiagnosis(self.store, self.config, Monitor(), self.evaluator)

    def diagnose(self):
        self.rounds.run_once(self.now_ns)

    def send(self, requests):
        moved = pc.add(requests["arrival_ns"], BEGIN_NS - START_NS)
        with self.store.live_commit("live") as commit:
            commit.add(
                Rows(requests.set_column(requests.column_names.index("arrival_ns"), "arrival_ns", moved))
            )

    def at(self, second):
        self.second = second
        self.evaluator.evaluate(self.now_ns)
        for notifier in self.evaluator.notifiers:
            notifier.deliver(self.now_ns)
        return self.told()

    def run(self, requests, until, step=30, late=0):
        """Sends each request once it has ended."""
        end = pc.add(requests["arrival_ns"], requests["e2e_ns"]).to_numpy() - START_NS + late * SECOND
        for second in range(self.second + step, until + 1, step):
            self.send(requests.filter((end > self.second * SECOND) & (end <= second * SECOND)))
            self.at(second)
        return self.told()

    def told(self):
        return [(body["status"], body["rule"]) for body in self.inbox.bodies]

    def learn(self, until=600):
        self.run(flow(0, until), until, step=until)
        return self


@pytest.fixture
def unexplained(monkeypatch):
    """Fitting an engine takes most of a firing's time, and these tests are about when it fires."""
    monkeypatch.setattr("taillens.alerts.evaluator.explain", lambda *_: Explanation())


FIRING, RESOLVED = ("firing", "regression"), ("resolved", "regression")


@pytest.mark.slow
def test_one_incident_is_told_once_with_all_that_is_needed_to_act(store, inbox):
    live = Live(store, inbox, slo="ttft=200ms,target=99%")
    requests = served(together(chats(1, 1200, 10), documents(np.arange(600, 800, 2)))).requests
    live.run(requests, 600, step=600)
    assert [status for status, _ in live.run(requests, 780)] == ["firing"]
    assert {each.rule for each in live.service.status().alerts} == {"regression", "mixed_batch", "slo_burn"}
    [body] = inbox.bodies
    assert (body["cause"], body["origin"], body["labels"]) == ("mixed_batch", "traffic", {"model": "model"})
    assert any(text.startswith("P99 TTFT") and "(was " in text for text in body["figures"])
    long = set(requests.filter(pc.field("prompt_tokens") == 16_000)["request_id"].to_pylist())
    assert body["culprits"][0].split()[0] in long
    assert "Send long prompts to a replica of their own" in body["remedy"]
    query = {name: value for name, [value] in parse_qs(urlsplit(body["link"]).query).items()}
    assert (body["link"].partition("?")[0], query["run"]) == ("https://lens.example/", "live")
    assert parse_time_ns(query["since"]) < BEGIN_NS + 660 * SECOND
    assert parse_time_ns(query["until"]) > BEGIN_NS + 610 * SECOND
    assert [status for status, _ in live.run(requests, 1080, step=60)] == ["firing", "resolved"]
    assert inbox.bodies[1]["incident"] == body["incident"]


@pytest.mark.slow
def test_a_slower_engine_is_named_though_its_own_window_looks_healthy(store, inbox):
    live = Live(store, inbox)
    requests = served(chats(1, 800, 10), slowdown=slowdown_of((600, 9999, 2))).requests
    live.run(requests, 600, step=600)
    assert live.run(requests, 780, step=90) == [FIRING]
    assert (inbox.bodies[0]["cause"], inbox.bodies[0]["origin"]) == ("slow_steps", "engine")
    live.service.accept(inbox.bodies[0]["incident"])
    assert [marker.label for marker in store.markers("live")] == ["accepted"]


@pytest.mark.usefixtures("unexplained")
def test_a_restart_neither_repeats_an_incident_nor_learns_it(store, inbox):
    live = Live(store, inbox, rules=[{"name": "regression", "baseline_s": 300, "long_window_s": 120}]).learn()
    assert live.run(flow(600, 720, 3), 720) == [FIRING]
    live.run(flow(720, 1800, 3), 1800, step=1080)
    live.restart()
    assert live.run(flow(1800, 2040, 3), 2040, step=60) == [FIRING]
    assert live.run(flow(2040, 2280), 2280, step=60) == [FIRING, RESOLVED]
    live.restart()
    assert live.run(flow(2280, 2400, 3), 2400) == [FIRING, RESOLVED, FIRING]
    assert [each.state for each in live.service.status().history[:3]] == ["firing", "pending", "resolved"]


def test_downtime_of_the_server_is_not_a_silent_source(store, inbox):
    live = Live(store, inbox).learn()
    live.second = 1000
    live.restart()
    assert live.at(1010) == []
    assert live.at(1130) == [("firing", "silent")]
    live.restart()
    assert live.at(1200) == [("firing", "silent")]
    assert live.run(flow(1200, 1230), 1230)[-1] == ("resolved", "silent")


def test_old_slow_spans_that_come_late_fake_nothing(store, inbox):
    live = Live(store, inbox).learn(900)
    live.send(flow(300, 330, 20, rate=100))
    assert live.run(flow(900, 1080), 1080) == []


@pytest.mark.usefixtures("unexplained")
def test_a_source_that_is_always_late_is_neither_silent_nor_missed(store, inbox):
    live = Live(store, inbox)
    requests = flow(0, 1000, lambda at: np.where(at > 700, 3, 1))
    live.at(0)
    live.run(requests, 900, step=900, late=300)
    assert live.run(requests, 990, late=300) == []
    assert live.run(requests, 1140, late=300) == [FIRING]


@pytest.mark.slow
def test_requests_too_slow_to_have_reported_do_not_hide_an_incident(store, inbox):
    """A tenth take over a minute: by arrival, the newest minute would always look healthy."""
    live = Live(store, inbox).learn()
    assert live.run(flow(600, 900, lambda at: np.where(np.arange(len(at)) % 10, 1, 150)), 840) == [FIRING]


@pytest.mark.usefixtures("unexplained")
def test_a_span_from_the_future_blinds_nothing(store, inbox):
    live = Live(store, inbox).learn()
    live.send(flow(880, 881, rate=1))
    assert live.run(flow(600, 720, 3), 720) == [FIRING]


@pytest.mark.usefixtures("unexplained")
def test_a_silenced_incident_is_recorded_and_told_if_it_outlasts_the_silence(store, inbox):
    live = Live(store, inbox).learn()
    silence = live.service.silence({"rule": "regression", "model": "model"}, 3600, "load test")
    live.service.silence({"model": "another"}, 3600)
    assert live.run(flow(600, 720, 3), 720) == []
    assert [(each.state, each.silenced) for each in live.service.status().alerts] == [("firing", True)]
    live.service.end_silence(silence.id)
    assert live.run(flow(720, 750, 3), 750) == [FIRING]


@pytest.mark.usefixtures("unexplained")
def test_an_accepted_incident_ends_and_stays_ended(store, inbox):
    live = Live(store, inbox).learn()
    live.run(flow(600, 720, 3), 720)
    live.service.accept(inbox.bodies[0]["incident"])
    assert live.run(flow(720, 780, 3), 780) == [FIRING, RESOLVED]
    assert "accepted" in inbox.bodies[1]["ending"]
    assert store.markers("live") == []  # nothing showed that it was about the engine's speed
    live.restart()
    assert live.run(flow(780, 1500, 3), 1500, step=120) == [FIRING, RESOLVED]


def test_many_replicas_at_once_are_one_notice_and_errors_are_their_own(store, inbox):
    live = Live(store, inbox)
    for number in range(8):
        live.send(flow(0, 600, rate=1, replica=f"r{number}"))
    live.at(600)
    assert live.at(730) == [("firing", "silent")]
    assert inbox.bodies[0]["also"][-1] == "And 2 more."
    live.send(flow(700, 740, replica="new", outcome="failed"))
    assert live.at(740) == [("firing", "silent"), ("firing", "errors")]
    assert "failed" in inbox.bodies[1]["why"]


@pytest.mark.slow
def test_a_pinned_baseline_must_exist_and_then_judges_from_the_start(store, inbox):
    rules = [{"name": "regression", "baseline": "v1"}]
    with pytest.raises(InputError, match="no such run"):
        Live(store, inbox, rules=rules)
    store.import_rows(Rows(flow(0, 60)), "v1")
    assert Live(store, inbox, rules=rules).run(flow(0, 120, 3), 120) == [FIRING]


@pytest.mark.usefixtures("unexplained")
def test_notices_wait_in_order_across_a_restart_for_a_receiver_that_is_down(store, inbox):
    live = Live(store, inbox).learn()
    inbox.answers = [503] * 100
    live.run(flow(600, 720, 3), 720)
    assert live.run(flow(720, 960), 960, step=60) == []
    [receiver] = live.service.status().receivers
    assert (receiver.waiting, receiver.problem) == (2, "It answered 503 Service Unavailable.")
    live.restart()
    inbox.answers = [429]
    assert live.run(flow(960, 1080), 1080, step=120) == live.at(1109) == []
    assert live.run(flow(1080, 1400), 1400, step=291) == [FIRING, RESOLVED]


@pytest.mark.usefixtures("unexplained")
def test_a_notice_that_is_refused_as_malformed_blocks_no_other(store, inbox):
    live = Live(store, inbox).learn()
    inbox.answers = [400]
    live.run(flow(600, 720, 3), 720)
    assert "dropped" in live.service.status().receivers[0].problem
    assert live.run(flow(720, 960), 960, step=60) == [RESOLVED]


def test_a_pass_reads_only_what_is_new(store, inbox, monkeypatch):
    live, read, ended = Live(store, inbox).learn(3000), [], tables.ended
    monkeypatch.setattr(
        tables, "ended", lambda *given, **more: read.append(ended(*given, **more)) or read[-1]
    )
    live.run(flow(3000, 3010), 3010, step=10)
    live.at(3020)
    assert len(read) == 1
    assert read[0].num_rows < 500


def test_a_plug_ins_record_and_the_engines_span_are_one_request(store, inbox):
    live = Live(store, inbox)
    live.send(flow(0, 60, failures_visible=False))
    live.send(flow(0, 60, part="scheduler", span_id=lambda at: [f"record-{n}" for n in range(len(at))]))
    live.send(flow(60, 70, part="scheduler", outcome="failed"))
    assert live.at(80) == [("firing", "errors")]
    assert inbox.bodies[0]["summary"].startswith("100 of 700 requests failed")


@pytest.mark.usefixtures("unexplained")
def test_an_incident_that_is_silenced_while_it_fires_still_ends_at_its_receiver(store, inbox):
    live = Live(store, inbox).learn()
    assert live.run(flow(600, 720, 3), 720) == [FIRING]
    live.service.silence({"severity": "Warning"}, 3600)
    assert [each.silenced for each in live.service.status().alerts] == [True]
    assert live.run(flow(720, 960), 960, step=60) == [FIRING, RESOLVED]
    assert live.service.status().history[0].state == "resolved"


@pytest.mark.parametrize("matchers", [{"severity": "warn"}, {"length": "long"}, {"tenant.id": "a"}])
def test_a_silence_that_could_never_match_is_refused(store, inbox, matchers):
    with pytest.raises(InputError, match="choose from"):
        Live(store, inbox).service.silence(matchers, 60)


def test_a_trial_that_fails_is_the_last_delivery(store, inbox):
    service, inbox.answers = Live(store, inbox).service, [500]
    for problem in ("It answered 500 Internal Server Error.", None):
        service.send_test()
        assert service.status().receivers[0].problem == problem


@pytest.mark.slow
@pytest.mark.parametrize("restart", [False, True])
def test_an_earlier_incident_of_another_rule_is_not_the_baseline(store, inbox, restart):
    """The first comes before any baseline is learned, so that only the SLO's rule sees it."""
    live = Live(store, inbox, slo="ttft=500ms,target=99%")
    live.run(flow(0, 420, lambda at: np.where(at > 150, 30, 1)), 420, step=60)
    live.run(flow(420, 900), 900, step=120)
    assert live.told() == [("firing", "slo_burn"), ("resolved", "slo_burn")]
    if restart:
        live.restart()
    live.run(flow(900, 1020, 9), 1020, step=60)
    [was] = [text for text in inbox.bodies[2]["figures"] if text.startswith("P99 TTFT")]
    assert 70 < float(was.partition("(was ")[2].removesuffix(" ms)")) < 110


@pytest.mark.parametrize(
    ("off_s", "said"), [(-1200, "old when they come"), (3 * 3600, "ahead"), (-300, None), (20, None)]
)
def test_a_sender_with_a_wrong_clock_gets_an_alert(store, inbox, monkeypatch, off_s, said):
    live = Live(store, inbox)
    for second in (30, 60):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda second=second: BEGIN_NS + second * SECOND)
            live.send(flow(second - 30, second, start_ns=START_NS + off_s * SECOND))
            live.send(flow(second - 30, second, replica="right"))
            live.send(flow(second, second + 1, rate=1, replica="right", start_ns=START_NS + 10**17))
        assert live.at(second + 1) == [("firing", "clock_skew")] * (second == 60 and said is not None)
    if said:
        assert inbox.bodies[0]["labels"] == {"replica": "engine"}
        assert said in inbox.bodies[0]["summary"]


def tenants(since_s, until_s, archive):
    """The archive's requests are a tenth of all."""
    return pa.concat_tables(
        flow(
            since_s,
            until_s,
            times,
            rate,
            name,
            attributes=lambda at, name=name: [{"tenant.id": name}] * len(at),
        )
        for name, times, rate in (("chat", 1, 18), ("archive", archive, 2))
    )


@pytest.mark.slow
def test_a_rule_can_watch_one_tenant_against_its_own_slo(store, inbox):
    rules = [
        {"name": name, "kind": "slo_burn", "where": where, "slo": slo}
        for name, where, slo in (
            ("archive", {"tenant": {"id": "archive"}}, "ttft=300ms,target=99%"),
            ("lax", {"tenant.id": ["archive", "other"]}, "ttft=5s,target=99%"),
            ("chat", {"tenant.id": "chat"}, "ttft=300ms,target=99%"),
        )
    ]
    live = Live(store, inbox, defaults=False, rules=rules)
    assert live.run(tenants(0, 120, 10), 120, step=120) == [("firing", "archive")]
    assert [each.rule for each in live.service.status().alerts] == ["archive"]
    [body] = inbox.bodies
    assert body["labels"] == {"model": "model", "tenant.id": "archive"}
    assert body["figures"][0].startswith("P50 TTFT 5")
    assert body["query"]["where"] == "tenant.id=archive"
    live.service.silence({"tenant.id": "archive"}, 60)
    assert live.service.status().alerts[0].silenced


@pytest.mark.usefixtures("unexplained")
def test_a_rule_can_split_by_an_attribute_with_an_slo_for_each_value(store, inbox):
    slo = "ttft=20ms,archive.ttft=5s,target=99%"
    rules = [{"name": "slo_burn", "group_by": "tenant.id", "slo": slo}]
    Live(store, inbox, rules=rules).run(tenants(0, 120, 10), 120, step=120)
    assert [body["labels"]["tenant.id"] for body in inbox.bodies] == ["chat"]


@pytest.mark.parametrize(
    "rule",
    [
        {"name": "regression", "where": {"tenant.id": []}},
        {"name": "regression", "where": {"replica": "a"}},
        {"name": "kv_cache", "where": {"tenant.id": "a"}},
        {"name": "stalls", "match": {"length": "short"}},
    ],
)
def test_a_filter_that_could_select_nothing_stops_the_start(rule):
    with pytest.raises(msgspec.ValidationError, match=r"where|label|cannot match"):
        msgspec.convert({"alerts": {"rules": [rule]}}, Config)
