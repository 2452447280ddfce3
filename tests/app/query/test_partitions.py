"""A large window's ledger, in partitions that are kept, against the same rows diagnosed at once."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from taillens.api import comparing, diagnosing
from taillens.api.view import DiagnosisView
from taillens.query import dataset as datasets
from taillens.query import partitions
from taillens.query.loading import load_stored
from taillens.query.source import InMemory
from taillens_data.archive import moves
from taillens_data.joins import assemble
from taillens_data.query import LATEST, Table
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis import diagnose as diagnosis
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.slo import Metric, parse_slo
from taillens_diagnosis.ledger.causes import FAULTS
from taillens_diagnosis.table.partition import Builder
from tests.app.query import runs
from tests.app.query.runs import changed, exact, percentiles, plain
from tests.data.upkeep import add_live
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import (
    START_NS,
    chats,
    documents,
    requests_table,
    served,
    slowdown_of,
    together,
)

pytestmark = pytest.mark.usefixtures("partitioned")

SECOND = 10**9
FIRST_CUT = 120 - START_NS // SECOND % 120  # seconds into a simulated run; the partitions take two minutes
CUTS = [FIRST_CUT + 120 * number for number in range(-1, 4) if FIRST_CUT + 120 * number < 400]
TOLERANCE = 0.05  # of the tail's mean, for each cause; docs/scale.md states it


def at(seconds):
    return None if seconds is None else START_NS + seconds * SECOND


@pytest.fixture
def built(monkeypatch):
    """Gives the starts of the partitions that were made since it was last called."""
    seen, build = [], Builder.build

    def recording(self, *wanted):
        seen.extend([(self.interval.since_ns - START_NS) // SECOND] if self.interval.since_ns else [])
        return build(self, *wanted)

    def since_last_time():
        found, seen[:] = sorted(seen), []
        return found

    monkeypatch.setattr(Builder, "build", recording)
    return since_last_time


def options_of(since=None, until=None, now=1000, **asked):
    window = replace(asked.pop("window", Window()), since_ns=at(since), until_ns=at(until))
    return AnalysisOptions(window=window, now_ns=at(now), any_metric=True, **asked)


def analyze(store, since=-1, until=None, *, as_of_ns=None, **asked):
    options = options_of(since, until, **asked)
    return diagnosis.diagnose(load_stored(store, "live", options.window, None, as_of_ns).dataset, options)


def at_once(store, since=-1, until=None, **asked):
    options = options_of(since, until, **asked)
    return diagnose(assemble(store.read("live", options.window)), options)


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


def assert_agree(found, whole):
    assert percentiles(found) == percentiles(whole)
    assert sum(found.tail.causes_ms.values()) == pytest.approx(found.tail.mean_ms)
    assert found.tail.causes_ms == pytest.approx(whole.tail.causes_ms, abs=TOLERANCE * whole.tail.mean_ms)
    assert fault_of(found) == fault_of(whole)
    assert {(e.cause, e.replicas) for e in found.incidents} == {
        (e.cause, e.replicas) for e in whole.incidents
    }
    assert {(e.value, e.requests) for e in found.tenants} == {(e.value, e.requests) for e in whole.tenants}


@pytest.mark.slow
def test_a_partition_is_made_once_for_every_range_filter_and_question(store, built):
    add_live(store, Rows.concat([Rows(unfitted("a")), Rows(unfitted("b"))]))
    analyze(store)
    assert built() == CUTS
    asked = {"since": 33, "until": 321, "percentile": 90, "slo": parse_slo("odd.e2e=0.5s,by=tenant")}
    found = analyze(store, **asked)
    odd = analyze(store, window=Window(replica="b", where=(("tenant", "odd"),)))
    first, second = (load_stored(store, "live", Window(at(s), at(s + 200))) for s in (0, 200))
    comparing.compare(first, second)
    listed = pa.concat_tables(diagnosing.request_tables(first, diagnosing.options_for(first)))
    assert (odd.requests.completed, len(listed), built()) == (200, 400, [])
    assert listed["arrival_ns"].to_pylist() == sorted(listed["arrival_ns"].to_pylist())
    whole = at_once(store, **asked)
    assert_agree(found, whole)
    assert (found.goodput, found.tenants) == (whole.goodput, whole.tenants)


@pytest.mark.parametrize("large_rows", [0, 10**6])
def test_a_filter_by_one_of_two_tenant_keys_selects_by_that_key(store, large_rows, monkeypatch):
    monkeypatch.setattr(datasets, "LARGE_ROWS", large_rows)
    both = [[("tenant.id", "shop"), ("tenant", "odd" if n % 3 else "even")] for n in range(30)]
    add_live(store, Rows(changed(unfitted("a", 30), attributes=both)))
    found = analyze(store, window=Window(where=(("tenant", "even"),)))
    assert (found.requests.completed, sum(each.requests for each in found.replicas)) == (10, 10)


@pytest.mark.slow
def test_a_stated_setting_or_other_code_gets_its_own_ledger_but_the_archive_does_not(
    store, built, monkeypatch
):
    add_live(store, Rows(unfitted("a", 30)))
    analyze(store)
    made = built()
    moves.move(store.database, "archive", store.runs()[0], Table.REQUESTS, LATEST)
    analyze(store)
    assert built() == []
    for change in (
        lambda: store.state_conditions("live", {"max_num_seqs": "8"}),
        lambda: monkeypatch.setattr(partitions, "code_hash", lambda: "next"),
    ):
        change()
        analyze(store)
        assert built() == made != []


@pytest.mark.slow
def test_late_rows_redo_only_the_partitions_near_them(store, built):
    a, late = unfitted("a"), CUTS[1] - 10
    add_live(store, Rows.concat([Rows(a[:late]), Rows(a[late + 1 :]), Rows(unfitted("b"))]))
    analyze(store)
    before_ns = store.runs()[0].updated_ns
    scrape = runs.engine("b", 1).samples.filter(pc.field("time_ns") == at(390))
    for rows, redone in ((Rows(a[late : late + 1]), CUTS[:2]), (Rows(samples=scrape), CUTS[-2:])):
        built()
        add_live(store, rows)
        assert analyze(store).requests.completed == 800
        assert built() == redone
    assert (analyze(store, as_of_ns=before_ns).requests.completed, built()) == (799, [])  # a paused view


@pytest.mark.parametrize("name", ["ledger.parquet", "context.parquet", "fits.msgpack"])
def test_damaged_files_are_made_again(store, name):
    add_live(store, Rows(unfitted("a", 30)))
    whole = analyze(store)
    for path in store.folder.glob(f"derived/*/*/{name}"):
        path.write_bytes(path.read_bytes()[:-9])
    assert analyze(store) == whole


def test_a_store_with_no_room_for_its_ledger_gives_the_same_answer(store, monkeypatch):
    add_live(store, Rows(unfitted("a", 30)))
    with monkeypatch.context() as patch:
        patch.setattr("taillens_data.store.derived.MIN_FREE_BYTES", 2**60)
        found = analyze(store)
    assert not list(store.folder.glob("derived/*/*"))
    assert found == analyze(store)


def faulty(fault):
    """It lies across the border of two partitions."""
    traffic, border = chats(1, 400, rate=8), CUTS[2]
    if fault is Cause.MIXED_BATCH:
        traffic = together(traffic, documents(np.arange(border - 30, border + 40, 7)))
    slowdown = {
        Cause.STALL: [(border - 2, border + 2, np.inf)],
        Cause.SLOW_STEPS: [(border - 5, border + 125, 1.8)],
    }
    return served(traffic, slowdown=slowdown_of(*slowdown.get(fault, [])))


@pytest.mark.parametrize("fault", [None, Cause.MIXED_BATCH, Cause.STALL, Cause.SLOW_STEPS])
@pytest.mark.slow
def test_the_causes_agree_with_one_fit_when_a_fault_crosses_partitions(store, fault, monkeypatch):
    monkeypatch.setattr("taillens.query.source.MARGIN_NS", 5 * SECOND)  # so that one is slow throughout
    add_live(store, faulty(fault))
    metric = Metric.E2E if fault is Cause.SLOW_STEPS else Metric.TTFT
    found = analyze(store, since=20, metric=metric)
    assert_agree(found, at_once(store, since=20, metric=metric))
    assert fault_of(found) == (fault and (fault, ()))
    assert "other replicas" not in found.finding.text
    long_stalls = [e for model in found.replicas for e in model.stalls if e.end_ns - e.start_ns > SECOND]
    assert len(long_stalls) == (fault is Cause.STALL)
    predicted = [each.cause for each in found.remedies if each.gain and each.cause in FAULTS]
    assert predicted[:1] == [fault] * bool(fault)


@pytest.mark.slow
def test_a_partition_that_was_slow_before_any_quick_one_was_seen_is_redone(store, built, monkeypatch):
    monkeypatch.setattr("taillens.query.source.MARGIN_NS", 5 * SECOND)
    rows = served(chats(1, 400, rate=8), slowdown=slowdown_of((-1, CUTS[1] + 8, 1.8)))
    add_live(store, Rows(rows.requests.filter(pc.field("arrival_ns") < at(CUTS[1]))))
    assert not analyze(store).finding.fault
    add_live(store, rows)
    [incident] = analyze(store).incidents
    assert incident.cause is Cause.SLOW_STEPS
    assert (incident.start_ns, incident.end_ns) == pytest.approx(
        (at(0), at(CUTS[1] + 8)), abs=10 * SECOND, rel=0
    )
    built()
    analyze(store)
    assert built() == []


@pytest.mark.parametrize("large_rows", [0, 10**6])
@pytest.mark.slow
def test_a_window_inside_a_lasting_slowdown_is_held_against_the_past_until_it_is_accepted(
    store, large_rows, monkeypatch
):
    monkeypatch.setattr(datasets, "LARGE_ROWS", large_rows)
    pods = [
        served(
            together(chats(seed, 150, rate=4), chats(seed + 2, 400, rate=4, start_s=1500)),
            seed=seed,
            replica=f"vllm/{seed}",
            slowdown=slowdown_of((1400, 2000, 1.8)),
        )
        for seed in (1, 2)
    ]
    add_live(store, Rows.concat(pods))
    found = analyze(store, since=1700, until=1800, now=3000)
    assert fault_of(found) == (Cause.SLOW_STEPS, ())
    assert [each.slower for model in found.replicas for each in model.slow_steps][:1] == [
        pytest.approx(1.8, rel=0.1)
    ]
    options = options_of(1700, 1800, now=3000)
    view = DiagnosisView(load_stored(store, "live", options.window), options)
    assert view.ledger("vllm/1", at(1750)).attribution.replays.peers.slower == pytest.approx(1.8, rel=0.1)
    store.mark("live", "accepted", at(1550))
    assert not analyze(store, since=1700, until=1800, now=3000).finding.fault


@pytest.mark.slow
def test_a_busier_window_is_not_taken_for_a_slower_one(store, monkeypatch):
    monkeypatch.setattr(datasets, "LARGE_ROWS", 10**6)
    add_live(store, served(together(chats(1, 300, rate=1), chats(2, 120, rate=45, start_s=1500))))
    fitted, earlier = [], datasets.earlier_speeds
    monkeypatch.setattr(
        datasets, "earlier_speeds", lambda *given: fitted.append(earlier(*given)) or fitted[-1]
    )
    found = analyze(store, since=1570, until=1600, now=3000)
    assert (len(fitted[0]), found.finding.fault) == (1, False)


def test_a_quiet_replica_is_fitted_together_with_its_earlier_requests(store, monkeypatch):
    monkeypatch.setattr("taillens.query.source.MARGIN_NS", 5 * SECOND)
    quiet = served(chats(1, 400, rate=0.12), replica="vllm/quiet")
    add_live(store, Rows.concat([quiet, Rows(unfitted("other/busy"))]))
    [last] = analyze(store, since=CUTS[-2], until=CUTS[-1], window=Window(replica="vllm/quiet")).replicas
    assert last.requests < 20
    assert last.fit_error is not None


def test_a_restart_with_other_settings_does_not_restate_those_of_the_time_before(store):
    before = served(together(chats(1, 30, rate=8), documents([9, 14, 19, 24])))
    add_live(store, replace(before, conditions={"max_num_batched_tokens": "8192", "policy": "chunked"}))
    after = served(chats(2, 5, start_s=200))
    add_live(store, replace(after, conditions={"max_num_batched_tokens": "256", "policy": "chunked"}))
    found = analyze(store, until=60)
    assert found.conditions == {"max_num_batched_tokens": "varies", "policy": "chunked"}
    assert found.finding.cause is Cause.MIXED_BATCH
    assert found.replicas[0].settings["max_num_batched_tokens"] == "8192"


@pytest.mark.parametrize("run", [runs.halves, runs.plug_in, runs.behind_gateway])
@pytest.mark.slow
def test_joined_runs_agree_too_and_give_what_their_file_gives(store, run):
    add_live(store, run())
    found, options = analyze(store, 33, 321), options_of(33, 321)
    assert_agree(found, at_once(store, 33, 321))
    of_file = diagnosis.diagnose(datasets.dataset_of(InMemory(run()), options.window), options)
    assert exact(found) == plain(of_file)


def test_a_gateways_late_span_reaches_the_table_of_tenants(store):
    rows = runs.behind_gateway().requests
    rows = changed(rows.filter(pc.field("replica") == "vllm/pod-1"), prompt_tokens=None)
    add_live(store, Rows(rows.filter(pc.field("part") == "whole")))
    assert analyze(store).tenants == ()
    add_live(store, Rows(rows))
    assert [each.value for each in analyze(store).tenants] == ["shop"]
