"""Requests that lack a rule's label, beside others that have it, are explained and told by themselves."""

import pyarrow as pa
import pytest

from taillens.alerts.status import Explanation
from taillens_data.joins.arrays import with_column
from tests.app.alerts.test_evaluator import Live
from tests.diagnosis.alerts.flow import flow
from tests.diagnosis.simulated import chats, served, slowdown_of


def replica(name, seed, model, tenant, rate=10, **more):
    requests = served(chats(seed, 800, rate), **more).requests
    ids = [f"{name}-{number}" for number in range(len(requests))]
    columns = {"trace_id": ids, "span_id": ids, "request_id": ids}
    same = {"replica": name, "model": model, "attributes": [("tenant", tenant)] if tenant else []}
    for column, values in (columns | {key: [value] * len(ids) for key, value in same.items()}).items():
        requests = with_column(requests, column, pa.array(values, requests[column].type))
    return requests


@pytest.mark.parametrize(("model", "split"), [(None, {}), ("m", {"by": [], "group_by": "tenant"})])
@pytest.mark.slow
def test_the_alert_has_its_own_figures_and_cause(store, inbox, model, split):
    live = Live(store, inbox, defaults=False, rules=[{"name": "regression"} | split])
    own = replica("bare", 1, model, None, rate=5, slowdown=slowdown_of((600, 9999, 2)))
    requests = pa.concat_tables([own, replica("other", 2, "m", "a", rate=20)])
    live.run(requests, 600, step=600)
    live.run(requests, 780, step=90)
    [body] = inbox.bodies
    completed = next(int(text.split()[0].replace(",", "")) for text in body["figures"] if "completed" in text)
    assert (body["cause"], body["labels"]) == ("slow_steps", {})
    assert 200 < completed < 500  # a minute or so of its 5 a second, and none of the other's 20
    assert ("the requests that name no model, of bare" in body["culprits"]) == (model is None)


def test_it_does_not_join_another_models_incident(store, inbox, monkeypatch):
    monkeypatch.setattr("taillens.alerts.evaluator.explain", lambda *_: Explanation())
    live = Live(store, inbox, defaults=False, rules=[{"name": "regression"}])
    bare = flow(0, 900, lambda at: 1 + 2 * (at > 720), replica="bare", model=None)
    requests = pa.concat_tables([bare, flow(0, 900, lambda at: 1 + 2 * (at > 600))])
    live.run(requests, 600, step=600)
    live.run(requests, 900)
    assert [body["labels"] for body in inbox.bodies] == [{"model": "model"}, {}]
