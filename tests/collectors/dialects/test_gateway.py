import gzip
import json
from itertools import permutations

import pytest

from taillens_collectors import open_traces
from taillens_collectors.files import read_uploads
from taillens_data.errors import InputError
from taillens_data.tables import MAX_TOKENS_KEYS
from tests.collectors.builders import (
    DATA,
    SECRET,
    LiveStore,
    export,
    hex_id,
    lines,
    ns,
    only,
    read,
    requests,
    span,
    vllm_span,
)

CHAT = "POST /v1/chat/completions"


def from_gateway(*spans):
    return export(*spans, resource={"service.name": "gateway"})


def call(attributes=None, start=-30, end=510, *, id="call", trace="r", **fields):
    return from_gateway(span(CHAT, start, end, attributes, id=id, trace=trace, kind=2, **fields))


def served(id="r", parent="call", **more):
    return export(vllm_span(id, **more) | {"parentSpanId": hex_id(parent)})


def sent(*exports):
    store = LiveStore()
    for each in exports:
        store.send(each)
    return store.rows()


def in_every_order(*exports):
    for order in permutations(exports):
        yield from (read(*order), sent(*order), sent(*order, *order))


@pytest.mark.slow
def test_its_own_attributes_win_and_then_the_nearest_ancestors():
    outer = {"tenant.id": "a", "priority": 1, "class": "outer", "prompt": SECRET, "client.address": "x"}
    hop = from_gateway(span("POST", -5, 505, {"priority": 2}, trace="r", parent="routing", kind=3))
    routing = from_gateway(span("routing", -9, 506, trace="r", parent="call"))
    engine = served(parent="POST", extra={"class": "own"})
    for rows in in_every_order(call(outer), routing, hop, engine):
        assert only(rows)["attributes"] == {"class": "own", "priority": "2", "tenant.id": "a"}
        assert rows.skipped == 0
        assert all("values under 'prompt' were not kept" in warning for warning in rows.warnings)


def test_nothing_else_of_the_request_changes():
    assert only(read(served(), call({"tenant.id": "a"}))) | {"attributes": {}} == only(read(served()))


def test_requests_of_one_trace_inherit_from_their_own_ancestors_alone():
    turns = [call({"turn": name}, id=f"call {name}", parent="agent") for name in "ab"]
    engine = [served(name, f"call {name}", start=start, trace="r") for start, name in enumerate("ab")]
    rows = read(*engine, *turns, from_gateway(span("agent", -50, 600, {"session.id": "s"}, trace="r")))
    assert [row["attributes"] for row in requests(rows)] == [{"turn": n, "session.id": "s"} for n in "ab"]


def test_the_outermost_server_span_is_the_clients_side():
    ingress = call({"http.response.status_code": 499}, -80, 520, id="ingress")
    for rows in in_every_order(ingress, call(parent="ingress"), served()):
        (found,) = rows.gateway_calls.to_pylist()
        assert (found["request_id"], found["start_ns"], found["end_ns"]) == ("r", ns(-80), ns(520))
        assert (found["outcome"], only(rows)["outcome"]) == ("cancelled", "completed")


@pytest.mark.slow
def test_a_failure_that_no_engine_reported_counts_once_and_is_no_request():
    refused = {"http.response.status_code": 429, "tenant.id": "b"}
    ingress, inner = (
        call(refused, 0, 9, id="ingress", trace="x"),
        call(refused, 1, 8, trace="x", parent="ingress"),
    )
    other = from_gateway(span("GET /login", 0, 1, {"http.response.status_code": 500}, kind=2))
    for rows in in_every_order(ingress, inner, other, export(vllm_span())):
        (found,) = rows.gateway_calls.to_pylist(maps_as_pydicts="strict")
        assert (found["request_id"], found["outcome"], found["start_ns"]) == (None, "refused", ns(0))
        assert (found["attributes"], only(rows)["request_id"]) == ({"tenant.id": "b"}, "r")


def test_a_gateway_that_writes_genai_attributes_is_not_an_engine():
    chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.output_tokens": 10}
    for rows in in_every_order(call(chat), call(chat, trace="answered elsewhere"), served()):
        sides = [(row["replica"], row["boundary"]) for row in requests(rows)]
        assert sides == [("gateway", "client"), ("gateway", "client"), ("vllm", "server")]


def test_sglangs_tree_inherits_too():
    exports = [
        json.loads(line) for line in gzip.decompress((DATA / "sglang.jsonl.gz").read_bytes()).splitlines()
    ]
    spans = [s for e in exports for r in e["resourceSpans"] for c in r["scopeSpans"] for s in c["spans"]]
    parents = []
    for root in (each for each in spans if "Req " in each["name"]):
        root["parentSpanId"] = hex_id("call")
        parents.append(span(CHAT, 0, 1, {"tenant.id": "a"}, id="call", kind=2) | {"traceId": root["traceId"]})
    engine, gateway = lines(*exports), from_gateway(*parents)
    alone = read(engine)
    for rows in (
        read(gateway, engine),
        read(engine, gateway),
        sent(*exports, gateway),
        sent(gateway, *exports),
    ):
        assert [row["attributes"]["tenant.id"] for row in requests(rows)] == ["a"] * alone.requests.num_rows
    assert read(gateway, engine).warnings == tuple(w.replace("file:", "file1:") for w in alone.warnings)


def test_traces_that_were_assembled_early_still_meet_their_other_file(monkeypatch):
    monkeypatch.setattr(open_traces, "IDLE_SPANS", 1)
    gateway = lines(*(call({"tenant.id": name}, trace=name) for name in "abc"))
    engine = lines(*(served(name, start=start) for start, name in enumerate("abc")))
    for rows in (read(gateway, engine), read(engine, gateway)):
        assert [row["attributes"]["tenant.id"] for row in requests(rows)] == list("abc")
        assert rows.warnings == ()


def test_a_gateways_file_holds_no_request_of_its_own():
    files = read_uploads([("gateway", lines(call())), ("spans", lines(served()))]).files
    assert [file.requests for file in files] == [0, 1]
    with pytest.raises(InputError, match="no inference request"):
        read(call({"http.response.status_code": 500}))
    assert "no inference request" in read(call(trace="another"), served()).warnings[0]


def test_parents_that_form_a_loop_end():
    rows = read(call({"tenant.id": "a"}, parent="other"), call(id="other", parent="call"), served())
    assert only(rows)["attributes"] == {"tenant.id": "a"}


def test_every_engine_keeps_max_tokens():
    limit = {MAX_TOKENS_KEYS[0]: 64}
    trtllm = span("llm_request", 0, 9, limit | {"gen_ai.request.id": 7, "gen_ai.latency.e2e": 0.009})
    sglang = span(" Req 1", 0, 9, limit | {"rid": "1"})
    found = [only(read(export(each))) for each in (vllm_span(extra=limit), trtllm, sglang)]
    assert {row["engine"]: row["attributes"][MAX_TOKENS_KEYS[0]] for row in found} == dict.fromkeys(
        ("vllm", "trtllm", "sglang"), "64"
    )
