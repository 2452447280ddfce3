"""Replicas with too few requests for a fit."""

import pyarrow as pa
import pytest

from taillens.api import diagnosing
from taillens.api.view import DiagnosisView
from taillens.query.loading import load_stored
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.fit import model
from tests.diagnosis.simulated import COSTS, chats, served

POOL = "(short-lived replicas of model)"


def pod(number, slower=1):
    requests = chats(number, seconds=2, rate=10, start_s=number / 4).take(slice(5))
    return served(requests, COSTS.scaled(slower), seed=number, replica=f"vllm/short-{number}")


@pytest.fixture(params=["whole", "streamed"])
def trace_of(request, store):
    if request.param == "streamed":
        request.getfixturevalue("streamed")

    def trace(*parts):
        store.import_rows(Rows.concat(parts), "run")
        return load_stored(store, "run", Window())

    return trace


def test_many_share_one_ledger_with_no_fit_and_a_slow_one_is_not_called_healthy(trace_of, monkeypatch):
    monkeypatch.setattr(model, "fit", None)
    trace = trace_of(*map(pod, range(39)), pod(39, slower=8))
    found = diagnosing.diagnose(trace)
    assert [(each.replica, each.requests, each.fit_error) for each in found.replicas] == [(POOL, 200, None)]
    assert (found.finding.cause, found.finding.fault) == ("unexplained", False)
    assert "fewer than 20 requests" in found.finding.record_next
    assert found.tail.causes_ms["unexplained"] / found.tail.mean_ms == pytest.approx(7 / 8, abs=0.03)

    options = diagnosing.options_for(trace)
    ledger = pa.concat_tables(diagnosing.request_tables(trace, options))
    assert (len(ledger), len(ledger["replica"].unique())) == (200, 40)
    one = DiagnosisView(trace, options).ledger("vllm/short-7", None)
    assert (one.name, len(one.traffic)) == ("vllm/short-7", 5)


def test_a_few_keep_their_names_beside_a_replica_that_is_fitted(trace_of):
    found = diagnosing.diagnose(trace_of(served(chats(seconds=8), replica="vllm/old"), pod(1, slower=8)))
    fitted = {each.replica: each.fit_error is not None for each in found.replicas}
    assert fitted == {"vllm/old": True, "vllm/short-1": False}
    assert {row.replica for row in found.fleet.rows} == set(fitted)
    assert found.finding.cause == "unexplained"
