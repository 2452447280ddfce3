"""The default rules on several replicas, on an engine's several processes, and across a changed setting."""

import json
import re
import subprocess
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from taillens_data.joins.arrays import with_column
from tests.app.alerts.test_evaluator import BEGIN_NS, SECOND, Live
from tests.app.servers import TAILLENS
from tests.data.joins.test_processes import recorded
from tests.diagnosis.simulated import SETTINGS, START_NS, chats, served, slowdown_of

pytestmark = pytest.mark.slow


def replica(name, requests, **how):
    rows = served(requests, **how).requests
    ids = pa.array([f"{name}-{number}" for number in range(len(rows))])
    for column, values in (("replica", pa.repeat(name, len(rows))), ("trace_id", ids), ("request_id", ids)):
        rows = with_column(rows, column, values)
    return rows


def watch(live, requests, until):
    """As a server does, with a diagnosis between passes."""
    for second in range(live.second + 60, until + 1, 60):
        live.run(requests, second, step=60)
        live.diagnose()
        live.at(second)
    return live.told()


def fleet(last):
    return pa.concat_tables([*(replica(f"pod-{n}", chats(n, 300, 4), seed=n) for n in range(3)), last])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"slowdown": slowdown_of((0, 9999, 2))}, "slow_steps"),
        ({"settings": SETTINGS._replace(max_num_seqs=2.0)}, "slot_limit"),
    ],
)
def test_a_replica_that_was_always_bad_is_told_with_the_diagnosis(store, inbox, fault, cause):
    requests = fleet(replica("bad", chats(9, 300, 4), **fault))
    assert watch(Live(store, inbox), requests, 240) == [("firing", "bad_replica")]
    [body] = inbox.bodies
    assert (body["labels"], body["cause"]) == ({"replica": "bad"}, cause)
    assert "bad" in body["why"]
    assert "(peers " in body["figures"][0]
    assert "Predicted with" in body["remedy"] or cause == "slow_steps"  # no setting mends those


def test_a_long_healthy_past_neither_hides_a_bad_replica_nor_dilutes_its_figures(store, inbox):
    bad = replica("bad", chats(9, 1700, 4), slowdown=slowdown_of((1500, 9999, 1.4)))
    requests = pa.concat_tables([*(replica(f"pod-{n}", chats(n, 1700, 4), seed=n) for n in range(2)), bad])
    live = Live(store, inbox, defaults=False, rules=[{"name": "bad_replica", "window_s": 120}])
    live.run(requests, 1500, step=1500)
    assert watch(live, requests, 1680) == [("firing", "bad_replica")]
    [figure] = [text for text in inbox.bodies[0]["figures"] if "E2E" in text]
    own, peers = (
        float(number) * (1000 if unit == "s" else 1)
        for number, unit in re.findall(r" ([\d.]+) (m?s)", figure)
    )
    assert own / peers == pytest.approx(1.4, rel=0.15)


def test_a_filtered_rule_reads_the_kept_ledger_of_a_large_window(store, inbox, monkeypatch):
    monkeypatch.setattr("taillens.query.dataset.LARGE_ROWS", 1000)
    requests = fleet(replica("bad", chats(9, 300, 4), slowdown=slowdown_of((0, 9999, 2))))
    tenants = pa.array([[("tenant.id", "a")]] * len(requests), requests["attributes"].type)
    rules = [{"name": name, "kind": "bad_replica", "where": {"tenant.id": name}} for name in "ab"]
    live = Live(store, inbox, defaults=False, rules=rules)
    assert watch(live, with_column(requests, "attributes", tenants), 180) == [("firing", "a")]
    assert "b" not in live.evaluator.rule_engine.judged


@pytest.mark.parametrize(
    "last",
    [
        lambda: replica("other", chats(9, 300, 4, prompt=1500)),
        lambda: replica("other", chats(9, 300, 4), slowdown=slowdown_of((130, 150, 2))),
    ],
    ids=["longer prompts", "a short slowdown"],
)
def test_a_healthy_replica_is_not(store, inbox, last):
    live = Live(store, inbox)
    assert watch(live, fleet(last()), 300) == []
    assert {"bad_replica", "stalls"} <= live.evaluator.rule_engine.judged


@pytest.mark.parametrize(("at_s", "told"), [([50], []), ([30, 75, 140, 200], [("firing", "stalls")])])
def test_repeated_stalls_are_told_and_one_is_not(store, inbox, at_s, told):
    stalls = slowdown_of(*((at, at + 1.5, np.inf) for at in at_s))
    assert watch(Live(store, inbox), replica("engine", chats(1, 240, 10), slowdown=stalls), 240) == told
    assert [body["cause"] for body in inbox.bodies] == ["stall"] * len(told)


def test_frequent_short_pauses_are_told(store, inbox):
    starts = np.cumsum(np.random.default_rng(0).uniform(1, 4, 60))
    pauses = slowdown_of(*((at, at + 0.2, np.inf) for at in starts))
    requests = replica("engine", chats(1, 120, 20), slowdown=pauses)
    assert watch(Live(store, inbox), requests, 120) == [("firing", "stalls")]


@pytest.mark.parametrize("restart", [False, True])
def test_an_api_server_that_gets_no_requests_is_not_a_silent_replica(store, inbox, restart):
    requests = replica("engine", chats(1, 960, 10))
    early = requests["arrival_ns"].to_numpy() < START_NS + 420 * SECOND
    numbers = np.random.default_rng(0).integers(1 - early, 3)
    requests = with_column(
        requests, "replica", pa.array([f"vllm/{uuid.UUID(int=n)}" for n in numbers.tolist()])
    )
    requests = with_column(requests, "engine", pa.repeat("vllm", len(requests)))
    live = Live(store, inbox)
    live.run(requests, 480, step=120)
    if restart:
        live.restart()
    live.diagnose()
    assert live.run(requests, 960, step=120) == []
    assert live.at(1100) == [("firing", "silent")]
    assert len(live.service.status().alerts) == 1


def test_a_cap_that_changes_on_a_live_replica_is_the_cause(store, inbox):
    """Real recordings, one after the other under one name."""
    parts, at_ns = [], START_NS
    for number, name in enumerate(["healthy-a"] * 14 + ["slot-limit"] * 4):
        rows = recorded(name)
        rows = with_column(
            rows, "arrival_ns", pc.add(rows["arrival_ns"], at_ns - pc.min(rows["arrival_ns"]).as_py())
        )
        rows = with_column(rows, "span_id", pa.repeat(str(number), len(rows)))
        parts.append(with_column(rows, "replica", pa.repeat("engine", len(rows))))
        at_ns = pc.max(pc.add(rows["arrival_ns"], rows["e2e_ns"])).as_py()
    changed_ns = pc.min(parts[14]["arrival_ns"]).as_py() - START_NS
    live, requests = Live(store, inbox), pa.concat_tables(parts)
    live.run(requests, changed_ns // SECOND, step=changed_ns // SECOND)
    assert live.run(requests, (at_ns - START_NS) // SECOND) == [("firing", "regression")]
    assert inbox.bodies[0]["cause"] == "slot_limit"

    store.mark("live", "cap", BEGIN_NS + changed_ns)
    store.close()
    command = [*TAILLENS, "compare", "--marker", "cap", "--data-dir", store.folder, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    assert (found["verdict"], found["cause"], found["origin"]) == ("regression", "slot_limit", "engine")
