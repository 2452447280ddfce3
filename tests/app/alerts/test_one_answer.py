"""A file, the store, the JSON API and an alert agree about one simulated fleet."""

import json
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from taillens.serve import http_routes
from taillens_collectors.receivers.exports import Intake, Receipt
from taillens_data.joins.arrays import with_column
from tests.app.alerts.test_evaluator import BEGIN_NS, SECOND, Live
from tests.app.alerts.test_fleets import replica
from tests.app.dashboard.pages import Site
from tests.app.servers import TAILLENS
from tests.diagnosis.simulated import START_NS, chats, slowdown_of


def arriving(since_s, until_s):
    arrival = pc.field("arrival_ns")
    return (arrival >= START_NS + since_s * SECOND) & (arrival < START_NS + until_s * SECOND)


def in_another_process(*source):
    done = subprocess.run([*TAILLENS, "diagnose", *source, "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_finding_and_the_incidents_are_the_same_with_late_spans_and_pod_churn(store, inbox, tmp_path):
    """One pod stalls once, and another is replaced by one that is twice as slow."""
    requests = pa.concat_tables(
        [
            replica("steady", chats(0, 300, 4)),
            replica("stalls", chats(1, 300, 4), slowdown=slowdown_of((100, 104, np.inf))),
            replica("old", chats(2, 120, 4)),
            replica("new", chats(3, 300, 4), slowdown=slowdown_of((0, 9999, 2))).filter(arriving(130, 300)),
        ]
    )
    late = (pc.field("replica") == "stalls") & arriving(90, 150)
    live = Live(store, inbox, defaults=False, rules=[{"name": "bad_replica"}])
    live.run(requests.filter(~late), 240, step=240)
    live.diagnose()
    live.send(requests.filter(late))
    assert live.run(requests.filter(~late), 370, step=130) == []
    live.diagnose()
    assert live.at(370) == [("firing", "bad_replica")]

    intake = Intake(lambda _: Receipt(), on_refused=print, max_export_bytes=2**20, max_buffered_bytes=2**21)
    shared, own = http_routes(Site(store).services, intake)
    with TestClient(Starlette(routes=[*shared, *own])) as client:
        answer = client.get("/api/v1/diagnose").json()
    assert (answer["finding"]["cause"], answer["finding"]["replicas"]) == ("stall", ["stalls"])
    incidents = {(each["cause"], *each["replicas"]): each["text"] for each in answer["incidents"]}
    assert incidents.keys() == {("slow_steps", "new"), ("stall", "stalls")}

    [alert], rule_engine = inbox.bodies, live.evaluator.rule_engine
    assert (alert["labels"], alert["why"]) == ({"replica": "new"}, incidents["slow_steps", "new"])
    [firing] = rule_engine.alerts.values()
    seen = rule_engine.rounds.fault(firing).diagnosis
    assert seen.finding.text == answer["finding"]["text"]
    assert [each.text for each in seen.incidents] == list(incidents.values())

    store.close()
    file, arrival = tmp_path / "requests.parquet", pc.add(requests["arrival_ns"], BEGIN_NS - START_NS)
    pq.write_table(with_column(requests, "arrival_ns", arrival), file)
    for other in (in_another_process(file), in_another_process("--data-dir", store.folder)):
        assert (other["finding"], other["incidents"]) == (answer["finding"], answer["incidents"])
