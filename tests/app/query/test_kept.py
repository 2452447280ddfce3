"""A window that is merged from kept stretches, against the same window diagnosed afresh."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pyarrow.compute as pc
import pytest

from taillens.query import first_pass, kept, pipeline, planning, second_pass
from taillens.query.loading import load_stored
from taillens_data.store.derived import Derived
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric, parse_slo
from tests.app.query import runs
from tests.app.query.runs import changed, percentiles
from tests.data.upkeep import add_live
from tests.diagnosis.simulated import (
    START_NS,
    chats,
    documents,
    requests_table,
    served,
    slowdown_of,
    together,
)

pytestmark = pytest.mark.usefixtures("streamed")

SECOND = 10**9
TOLERANCE = 0.05  # of the tail's mean, for each cause; docs/scale.md states it


def at(seconds):
    return None if seconds is None else START_NS + seconds * SECOND


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    """They close every 100 s from the start of the simulated runs."""
    monkeypatch.setattr(planning, "GRID_NS", 100 * SECOND)
    monkeypatch.setattr(planning, "MIN_KEPT", 20)


@pytest.fixture
def diagnosed(monkeypatch):
    """Gives the shards that were diagnosed since it was last called: the replica, from and to."""
    seen, record_shard = [], second_pass.record_shard

    def recording(rows, options, scope, stretch, peers):
        edges = (each and (each - START_NS) // SECOND for each in (stretch.since_ns, stretch.until_ns))
        seen.append((rows.requests["replica"][0].as_py(), *edges))
        return record_shard(rows, options, scope, stretch, peers)

    def since_last_time():
        found, seen[:] = sorted(seen, key=repr), []
        return found

    monkeypatch.setattr(second_pass, "record_shard", recording)
    return since_last_time


def analyze(store, since=0, until=None, now=1000, *, afresh=False, watch=None, as_of_ns=None, **asked):
    window = replace(asked.pop("window", Window()), since_ns=at(since), until_ns=at(until))
    options = AnalysisOptions(window=window, now_ns=at(now), any_metric=True, **asked)
    dataset = load_stored(store, "live", window, None, as_of_ns).dataset
    return pipeline.analyze(dataset, options, afresh=afresh, watch=watch).diagnosis


def keep_stretches(store, until=400, length=100):
    """Each is diagnosed as it closes, with those before it in the window, as a server does."""
    for end in range(length, until + 1, length):
        analyze(store, until=end)


def files(store):
    return Derived(store.folder, store.runs()[0])


def unfitted(replica, count=400):
    """A request a second, without token counts, so that nothing is fitted."""
    number = np.arange(count)
    tenants = [[("tenant", "even" if n % 2 else "odd")] for n in range(count)]
    e2e = (number * 37 % 101 + 1) * 10**7
    return requests_table(
        count, replica, arrival_ns=START_NS + number * SECOND, e2e_ns=e2e, attributes=tenants
    )


def fault_of(found):
    return (found.finding.cause, found.finding.replicas) if found.finding.fault else None


def assert_agree(merged, fresh):
    assert percentiles(merged) == percentiles(fresh)
    assert sum(merged.tail.causes_ms.values()) == pytest.approx(merged.tail.mean_ms)
    assert merged.tail.causes_ms == pytest.approx(fresh.tail.causes_ms, abs=TOLERANCE * fresh.tail.mean_ms)
    assert fault_of(merged) == fault_of(fresh)
    assert {(e.cause, e.replicas) for e in merged.incidents} == {
        (e.cause, e.replicas) for e in fresh.incidents
    }
    assert [(e.value, e.requests) for e in merged.tenants] == [(e.value, e.requests) for e in fresh.tenants]


def test_a_stretch_is_diagnosed_once_for_every_range_and_question(store, diagnosed):
    add_live(store, Rows.concat([Rows(unfitted("a")), Rows(unfitted("b"))]))
    analyze(store, now=290)
    assert diagnosed() == [("a", None, None), ("b", None, None)]
    analyze(store, now=460)
    assert diagnosed() == [("a", 200, None), ("b", 200, None)]  # only the first 200 s had closed
    asked = {"since": 33, "until": 321, "percentile": 90, "slo": parse_slo("odd.e2e=0.5s,by=tenant")}
    merged = analyze(store, **asked)
    analyze(store, window=Window(replica="b"))
    assert diagnosed() == []
    fresh = analyze(store, afresh=True, **asked)
    assert_agree(merged, fresh)
    assert (merged.goodput, merged.tenants) == (fresh.goodput, fresh.tenants)


@pytest.mark.slow
def test_a_filter_or_a_stated_setting_or_other_code_gets_its_own_diagnosis(store, diagnosed, monkeypatch):
    add_live(store, Rows(unfitted("a")))
    analyze(store)
    diagnosed()
    odd = analyze(store, window=Window(where=(("tenant", "odd"),)))
    assert (odd.requests.completed, len(diagnosed())) == (200, 1)
    assert (analyze(store).requests.completed, diagnosed()) == (400, [])
    for change in (
        lambda: store.state_conditions("live", {"max_num_seqs": "8"}),
        lambda: monkeypatch.setattr(kept, "code_hash", lambda: "next"),
    ):
        change()
        analyze(store)
        assert len(diagnosed()) == 1


@pytest.mark.slow
def test_late_rows_redo_only_their_stretch(store, diagnosed):
    a = unfitted("a")
    add_live(store, Rows.concat([Rows(a[:5]), Rows(a[6:150]), Rows(a[151:]), Rows(unfitted("b"))]))
    keep_stretches(store)
    before_ns = store.runs()[0].updated_ns
    scrape = runs.engine("b", 1).samples.filter(pc.field("time_ns") == at(250))
    for late, redone in (
        (Rows(a[150:151]), ("a", 100, 200)),
        (Rows(samples=scrape), ("b", 200, 300)),
    ):
        diagnosed()
        add_live(store, late)
        analyze(store, window=Window(replica="a"))
        analyze(store)
        assert diagnosed() == [redone]
    assert analyze(store, as_of_ns=before_ns).requests.completed == 798  # a paused view
    add_live(store, Rows(a[5:6]))
    diagnosed()
    assert analyze(store, since=3).requests.completed == 794  # in a stretch that the window cuts
    assert diagnosed() == [("a", None, 100)]


def test_an_open_stretch_serves_only_the_snapshot_that_it_was_made_of(store, diagnosed):
    a = unfitted("a")
    add_live(store, Rows(a[:350]))
    analyze(store, now=350, watch=Mock())
    then_ns = store.runs()[0].updated_ns
    add_live(store, Rows(a[350:355]))
    diagnosed()
    assert (analyze(store, now=355, as_of_ns=then_ns).requests.completed, diagnosed()) == (350, [])
    assert (analyze(store, now=355).requests.completed, diagnosed()) == (355, [("a", 200, None)])
    kept.remove_open(files(store), then_ns + 1)
    assert len(files(store).names()) == 1


@pytest.mark.slow
def test_damaged_files_are_made_again(store):
    add_live(store, Rows(unfitted("a")))
    keep_stretches(store)
    whole = analyze(store)
    for place, name in zip((60, -1, -300, 1000), files(store).names(), strict=True):
        data = bytearray((path := files(store).folder / name).read_bytes())
        data[place] ^= 1
        path.write_bytes(data)
    assert_agree(analyze(store), whole)


def faulty(fault):
    traffic = chats(1, 400, rate=8)
    if fault is Cause.MIXED_BATCH:
        traffic = together(traffic, documents(np.arange(170, 240, 7)))
    slowdown = {Cause.STALL: [(198, 202, np.inf)], Cause.SLOW_STEPS: [(195, 305, 1.8)]}.get(fault, [])
    return served(traffic, slowdown=slowdown_of(*slowdown))


@pytest.mark.parametrize("fault", [None, Cause.MIXED_BATCH, Cause.STALL, Cause.SLOW_STEPS])
@pytest.mark.slow
def test_the_causes_agree_with_a_fresh_diagnosis_when_a_fault_crosses_stretches(store, fault, monkeypatch):
    monkeypatch.setattr("taillens_diagnosis.measure.shards.FEWEST_FITTED", 200)
    monkeypatch.setattr(
        "taillens_diagnosis.measure.shards.MARGIN_NS", 5 * SECOND
    )  # so one is slow throughout
    add_live(store, faulty(fault))
    keep_stretches(store)
    metric = Metric.E2E if fault is Cause.SLOW_STEPS else Metric.TTFT
    merged, fresh = (analyze(store, since=20, metric=metric, afresh=each) for each in (False, True))
    assert_agree(merged, fresh)
    assert fault_of(merged) == (fault and (fault, ()))
    assert "other replicas" not in merged.finding.text
    assert [each.cause for each in merged.remedies if each.gain][:1] == [fault] * bool(fault)


@pytest.mark.slow
def test_a_stretch_that_was_slow_before_any_quick_one_was_seen_is_redone(store, diagnosed, monkeypatch):
    monkeypatch.setattr("taillens_diagnosis.measure.shards.FEWEST_FITTED", 200)
    monkeypatch.setattr("taillens_diagnosis.measure.shards.MARGIN_NS", 5 * SECOND)
    rows = served(chats(1, 400, rate=8), slowdown=slowdown_of((-1, 108, 1.8)))
    add_live(store, Rows(rows.requests.filter(pc.field("arrival_ns") < at(100))))
    assert not analyze(store, until=100).finding.fault
    add_live(store, rows)
    keep_stretches(store)
    assert analyze(store).finding.cause is Cause.SLOW_STEPS
    diagnosed()
    analyze(store)
    assert diagnosed() == []


def test_a_restart_with_other_settings_does_not_restate_those_of_the_time_before(store):
    before = served(together(chats(1, 30, rate=8), documents([9, 14, 19, 24])))
    add_live(store, replace(before, conditions={"max_num_batched_tokens": "8192", "policy": "chunked"}))
    after = served(chats(2, 5, start_s=200))
    add_live(store, replace(after, conditions={"max_num_batched_tokens": "256", "policy": "chunked"}))
    found = analyze(store, until=60)
    assert found.conditions == {"max_num_batched_tokens": "varies", "policy": "chunked"}
    assert found.finding.cause is Cause.MIXED_BATCH
    assert found.replicas[0].settings["max_num_batched_tokens"] == "8192"


def test_a_shard_that_was_slow_throughout_is_found_at_the_first_look(store, monkeypatch):
    monkeypatch.setattr("taillens_diagnosis.measure.shards.MOST_REQUESTS", 900)
    monkeypatch.setattr("taillens_diagnosis.measure.shards.MARGIN_NS", 5 * SECOND)
    add_live(store, served(chats(1, 400, rate=8), slowdown=slowdown_of((-1, 108, 1.8))))
    [incident] = analyze(store).incidents
    assert incident.cause is Cause.SLOW_STEPS
    assert (incident.start_ns, incident.end_ns) == pytest.approx((at(0), at(108)), abs=10 * SECOND, rel=0)


@pytest.mark.parametrize("run", [runs.halves, runs.plug_in, runs.behind_gateway])
@pytest.mark.slow
def test_joined_runs_agree_too_and_their_gaps_stay_exact(store, run, diagnosed):
    add_live(store, run())
    keep_stretches(store, length=200)
    diagnosed()
    merged = analyze(store, 33, 321)
    assert diagnosed() == []
    assert_agree(merged, analyze(store, 33, 321, afresh=True))


@pytest.mark.slow
def test_rows_are_joined_once_but_at_the_edges_and_where_a_late_one_came(store, monkeypatch):
    rows, joined, join = runs.behind_gateway().requests, [], first_pass._joined
    monkeypatch.setattr(first_pass, "_joined", lambda *given: joined.append(given[1]) or join(*given))
    late = (
        (pc.field("part") == "gateway")
        & (pc.field("arrival_ns") > at(200))
        & (pc.field("arrival_ns") < at(205))
    )

    def calls():
        joined.clear()
        found, _ = pipeline.summary(load_stored(store, "live", Window(0)).dataset, AnalysisOptions())
        return found.gateway.calls, len(joined)

    add_live(store, Rows(rows.filter(~late)))
    before, slices = calls()
    assert (slices, calls()) == (7, (before, 2))
    add_live(store, Rows(rows))
    # The slice of a minute that they are in, and its neighbours, whose margins hold them.
    assert calls() == (before + len(rows.filter(late)), 2 + 3)


def test_a_gateways_late_span_reaches_the_table_of_tenants(store):
    rows = runs.behind_gateway().requests
    rows = changed(rows.filter(pc.field("replica") == "vllm/pod-1"), prompt_tokens=None)
    add_live(store, Rows(rows.filter(pc.field("part") == "whole")))
    assert analyze(store).tenants == ()
    add_live(store, Rows(rows))
    assert [each.value for each in analyze(store).tenants] == ["shop"]
