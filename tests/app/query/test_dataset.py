"""A stored window that is streamed gives what its rows give when they are read whole."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from taillens.api import diagnosing
from taillens.api.view import DiagnosisView
from taillens.query import dataset as datasets
from taillens.query.dataset import WindowDataset
from taillens.query.loading import Origin, Trace, load, load_stored
from taillens.query.source import InMemory
from taillens_data.archive import catalog, moves
from taillens_data.errors import NoDataError
from taillens_data.joins import assemble
from taillens_data.query import LATEST, Table
from taillens_data.store import Store, retention
from taillens_data.tables import Rows, Signal
from taillens_data.window import Window
from taillens_diagnosis import diagnose as diagnosis
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.findings import shard
from taillens_diagnosis.measure import shards
from taillens_diagnosis.table.dataset import Dataset
from tests.app.query import runs
from tests.app.query.runs import changed, exact, percentiles, plain
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import START_NS

pytestmark = pytest.mark.usefixtures("streamed")

SLO = "e2e=120ms,chat.ttft=20ms"
ALL = Window()
MIDDLE = Window(START_NS + 90 * 10**9, START_NS + 310 * 10**9)


def stored(store, rows, window=ALL):
    """Half of the requests are in the archive."""
    store.import_rows(replace(rows, requests=rows.requests[::2]), "run")
    for table in Table:
        moves.move(store.database, "archive", store.runs()[0], table, LATEST)
    store.import_rows(Rows(rows.requests[1::2]), "run")
    return load_stored(store, "run", window)


def in_memory(rows, window=ALL):
    return Trace(WindowDataset(InMemory(rows), window, None, None), Origin("", (), None, window))


def unread(trace):
    return "rows" not in vars(trace.dataset)


JOINED = [runs.halves, runs.plug_in, runs.clients, runs.classed_by_gateway]


@pytest.mark.parametrize("run", [runs.stock, runs.untimed, runs.behind_gateway, runs.api_servers, *JOINED])
@pytest.mark.slow
def test_the_diagnosis_is_that_of_the_rows_read_whole(store, run):
    trace = stored(store, run())
    options = diagnosing.options_for(trace, percentile=95, slo=SLO)
    found, whole = diagnosis.diagnose(trace.dataset, options), diagnose(assemble(run()), options)
    assert percentiles(found) == percentiles(whole)
    assert exact(found) == plain(whole)
    assert unread(trace)


@pytest.mark.slow
def test_a_filter_and_an_slo_by_an_inherited_attribute_and_the_gateways_side(store):
    rows = Rows.concat([runs.behind_gateway(), runs.engine("direct", 9)])
    window = replace(MIDDLE, where=(("tenant.id", "shop"),))
    trace = stored(store, rows, window)
    options = diagnosing.options_for(trace, slo="e2e=1ms,shop.e2e=1min", group_by="tenant.id")
    found = diagnosis.diagnose(trace.dataset, options)
    assert unread(trace)
    assert exact(found) == plain(diagnosis.diagnose(datasets.dataset_of(InMemory(rows), window), options))
    calls = [
        row for row in rows.requests.to_pylist() if MIDDLE.since_ns <= row["arrival_ns"] < MIDDLE.until_ns
    ]
    served, refused = (sum(row["replica"].startswith(name) for row in calls) for name in ("vllm", "gateway"))
    assert (found.requests.completed, found.goodput.attainment) == (served / 2, 1)
    assert (found.gateway.calls, found.gateway.failed) == (served / 2 + refused, refused)
    assert found.gateway.held_ms.mean == pytest.approx(1000 - found.metrics.e2e_ms.mean, rel=0.01)
    assert [(each.value, each.failed) for each in found.tenants] == [("shop", refused)]


@pytest.mark.slow
def test_a_shard_has_what_its_requests_inherit_and_the_samples_that_name_its_pod(store):
    trace = stored(store, runs.behind_gateway(), MIDDLE)
    view = DiagnosisView(trace, diagnosing.options_for(trace))
    rows, some = view.ledger("vllm/pod-1", None).rows, view.analysis.selection.traffic.take(np.arange(3))
    named = view.analysis.ledger.with_ids(some).table
    assert named["attributes"].to_pylist() == [[("tenant.id", "shop")]] * 3
    assert rows.requests["attributes"].to_pylist() == [[("tenant.id", "shop")]] * len(rows.requests)
    assert set(rows.samples["series"].to_pylist()) == {"pod=pod-1"}


def test_a_gateways_rows_are_not_counted_as_requests(store):
    rows = runs.behind_gateway()
    requests = len(assemble(rows).requests)
    assert store.import_rows(rows, "run").added.requests == store.runs()[0].requests == requests
    for _ in ("in the store", "in the archive"):
        with store.database.writing() as cursor:
            catalog.recount(cursor, store.runs()[0].run_id)
        assert sum(each.requests for each in store.traffic("run")) == store.runs()[0].requests == requests
        assert {each.replica for each in store.traffic("run")} == {"vllm/pod-1", "vllm/pod-10"}
        moves.move(store.database, "archive", store.runs()[0], Table.REQUESTS, LATEST)
    assert not store.import_rows(rows, "run").added.total


@pytest.mark.parametrize("large_rows", [0, 10**6])
def test_any_process_of_an_engine_selects_all_of_it(store, large_rows, monkeypatch):
    monkeypatch.setattr(datasets, "LARGE_ROWS", large_rows)
    rows, window = runs.api_servers(), Window(replica="vllm/node:102")
    dataset = stored(store, rows, window).dataset
    selected = dataset.select(AnalysisOptions(window=window))
    assert len(selected.traffic) == len(rows.requests) - rows.requests["replica"].to_pylist().count(
        "vllm/node:200"
    )
    found = diagnosis.diagnose(dataset, AnalysisOptions(window=window))
    assert [(each.replica, each.requests) for each in found.replicas] == [
        (window.replica, len(selected.traffic))
    ]
    assert dataset.find("1-0")["replica"].to_pylist() == ["vllm/node:102"]


@pytest.mark.parametrize(
    ("run", "asked"),
    [
        (runs.stock, {"metric": "tpot", "length_class": "short"}),
        (runs.plug_in, {"warmup": "90s"}),
        (runs.clients, {"metric": "ttft", "length_class": "long-prompt"}),
    ],
)
@pytest.mark.slow
def test_the_summary_of_a_window_is_that_of_its_rows_read_whole(store, run, asked, partitioned):
    trace = stored(store, run(), MIDDLE)
    options = diagnosing.options_for(trace, slo=SLO, **asked)
    rows = assemble(store.read("run", MIDDLE))
    whole = diagnosis.summary(Dataset(rows), options)[0]
    found, _ = diagnosis.summary(trace.dataset, options)
    assert percentiles(found) == percentiles(whole)
    assert exact(found) == plain(whole)


@pytest.mark.slow
def test_a_replica_cut_into_intervals_counts_each_request_once(store, monkeypatch):
    rows = runs.engine("a", 1)
    trace, options = stored(store, rows), AnalysisOptions(percentile=95)
    uncut = diagnose(rows, options)
    monkeypatch.setattr(shards, "MOST_REQUESTS", 250)
    found = diagnosis.analyze(trace.dataset, options)
    assert (len(uncut.replicas), len(found.shards)) == (1, 2)
    assert exact(found.diagnosis) == plain(diagnosis.diagnose(in_memory(rows).dataset, options))
    assert percentiles(found.diagnosis) == percentiles(uncut)
    assert found.diagnosis.tail.causes_ms == pytest.approx(
        uncut.tail.causes_ms, abs=0.05 * uncut.tail.mean_ms
    )
    assert sum(found.diagnosis.tail.causes_ms.values()) == pytest.approx(uncut.tail.mean_ms)

    tables = list(diagnosing.request_tables(trace, options))
    assert pa.concat_tables(tables)["request_id"] == rows.requests["request_id"]
    late = DiagnosisView(trace, options).ledger("a", START_NS + 390 * 10**9)
    assert rows.requests["request_id"][-1] in late.traffic.table["request_id"]
    assert len(late.traffic) < len(rows.requests)
    assert unread(trace)


def test_a_trace_stays_as_it_was_loaded_even_after_its_store_is_closed(tmp_path):
    rows = runs.stock()
    with Store(tmp_path) as store:
        store.import_rows(Rows(rows.requests[:500]), "run")
    trace = load(data_dir=tmp_path)
    with Store(tmp_path) as store:
        store.import_rows(rows, "run")
    assert len(trace.dataset.select(AnalysisOptions()).traffic) == len(trace.requests) == 500


def test_requests_that_expire_after_they_were_read_leave_no_wrong_sum(store):
    rows = runs.untimed()
    store.import_rows(Rows(rows.requests[:100]), "run")
    [early] = store.runs()
    store.import_rows(rows, "run")
    trace = load_stored(store, "run", Window())
    trace.dataset.select(AnalysisOptions())
    retention._delete(store.database, early, Table.REQUESTS, early.updated_ns, "a test")
    found = diagnosis.diagnose(trace.dataset, AnalysisOptions())
    assert found.requests.completed == rows.requests.num_rows
    assert sum(found.tail.causes_ms.values()) == pytest.approx(found.tail.mean_ms)


def test_samples_steps_and_single_requests_come_without_reading_the_window(store):
    rows = runs.plug_in()
    trace, whole = stored(store, rows), in_memory(rows)
    for read in (
        lambda each: each.dataset.samples([Signal.KV_USAGE]),
        lambda each: each.dataset.steps(),
        lambda each: each.find("front-9"),
        lambda each: each.find("front-0"),
    ):
        found, expected = (sorted(read(each).to_pylist(), key=repr) for each in (trace, whole))
        assert found == expected != []
    assert trace.find("front-9")["replica"].to_pylist() == ["core"]
    assert trace.find("'; nobody\0").num_rows == 0
    assert unread(trace)


@pytest.mark.parametrize("run", [runs.halves, runs.untimed])
def test_the_slowest_requests_have_their_ids_though_joined_or_untimed(store, run):
    rows = Rows(changed(run().requests, prompt_tokens=None))  # so that nothing is fitted
    found, whole = (
        DiagnosisView(each, AnalysisOptions()).slowest for each in (stored(store, rows), in_memory(rows))
    )
    assert list(found["request_id"]) == list(whole["request_id"]) != []


def test_mistakes_are_named_as_they_are_for_files(store):
    trace = stored(store, runs.stock())
    with pytest.raises(NoDataError, match="No request has the replica 'c'; there is 'a', 'b'"):
        diagnosis.diagnose(trace.dataset, AnalysisOptions(window=Window(replica="c")))
    failed = changed(runs.stock().requests, outcome="failed")
    store.import_rows(Rows(failed), "failed")
    with pytest.raises(NoDataError, match=r"None of the \d+ requests completed"):
        diagnosis.diagnose(load_stored(store, "failed", Window()).dataset, AnalysisOptions())


def test_a_window_in_a_gap_of_an_archived_file_is_empty(store):
    requests = runs.stock().requests.sort_by("arrival_ns")
    trace = stored(store, Rows(pa.concat_tables([requests[:4], requests[-4:]])), MIDDLE)
    assert not trace.dataset.is_large
    with pytest.raises(NoDataError, match="no requests to diagnose"):
        diagnosis.diagnose(trace.dataset, diagnosing.options_for(trace))


@pytest.mark.slow
def test_a_large_analysis_keeps_the_traffic_of_only_the_shards_that_it_replays(monkeypatch):
    monkeypatch.setattr(shards, "MOST_REQUESTS", 100)
    trace = in_memory(runs.stock())
    whole = diagnosis.analyze(trace.dataset, AnalysisOptions(percentile=90))
    monkeypatch.setattr(shard, "MOST_REPLAYED", 1)
    monkeypatch.setattr(shard, "MOST_REQUESTS", 1)
    light = diagnosis.analyze(trace.dataset, AnalysisOptions(percentile=90))
    [kept] = [each.case for each in light.shards if each.case]
    assert len(light.shards) > 2
    assert (
        kept.in_tail
        == next(a.case.in_tail for a, b in zip(whole.shards, light.shards, strict=True) if b.case)
        > 0
    )
    assert light.diagnosis.tail == whole.diagnosis.tail
