"""On the output of SGLang's own tracing code: see data/make_sglang.py."""

import gzip
import json
import random

import pytest

from tests.collectors.builders import (
    DATA,
    MS,
    LiveStore,
    export,
    lines,
    ns,
    only,
    read,
    requests,
    span,
    timings,
)

RECORDED = gzip.decompress((DATA / "sglang.jsonl.gz").read_bytes())
EXPORTS = [json.loads(line) for line in RECORDED.splitlines()]


def steps(rows):
    return [
        (
            (step["start_ns"] - ns(1000)) // MS,
            (step["end_ns"] - ns(1000)) // MS,
            sorted(zip(step["request_ids"], step["prefill_tokens"], step["output_tokens"], strict=True)),
        )
        for step in rows.steps.to_pylist()
    ]


def test_requests_take_their_phases_from_one_rank():
    chat, document, aborted = requests(read(RECORDED))
    assert (timings(chat), chat["preemptions"], chat["cached_tokens"]) == ((252, 31, 5, 20, 220), 0, 16)
    assert (timings(document), document["preemptions"]) == ((442, 221, 10, 205, 220), 1)
    assert (aborted["outcome"], aborted["failures_visible"]) == ("cancelled", True)


def test_batch_ids_become_steps():
    assert steps(read(RECORDED)) == [
        (10, 30, [("chat", 84, 1)]),
        (25, 130, [("document", None, 0)]),
        (31, 230, [("document", None, 1)]),
        (131, 240, [("chat", 0, 1), ("document", 0, 1)]),
        (242, 250, [("chat", 0, 1)]),
        (251, 450, [("document", None, 1)]),
    ]


@pytest.mark.parametrize("roots_at", [0, 3, len(EXPORTS)])
def test_live_exports_give_what_the_file_gives_wherever_the_roots_fall(roots_at):
    spans = [one for sent in EXPORTS for one in sent["resourceSpans"][0]["scopeSpans"][0]["spans"]]
    roots = [one for one in spans if " Req " in one["name"]]
    rest = [one for one in spans if one not in roots]
    batches = [rest[start : start + 8] for start in range(0, len(rest), 8)]
    batches.insert(roots_at, roots)
    store = LiveStore()
    for batch in batches + random.Random(roots_at).sample(batches, 4):  # some are sent twice
        store.send(export(*batch, resource={"service.name": "sglang"}))
    assert requests(store.rows()) == requests(read(RECORDED))
    assert steps(store.rows()) == steps(read(RECORDED))


def test_used_spans_stop_pending():
    store = LiveStore()
    for sent in EXPORTS[:-1]:
        store.send(sent)
    assert store.pending.num_rows > 0
    assert store.send(EXPORTS[-1]).pending.num_rows == 0


def test_a_trace_may_be_spread_over_files():
    assert requests(read(lines(EXPORTS[-1]), lines(*EXPORTS[:-1]))) == requests(read(RECORDED))


def tree(root_attributes, role="", id="r", stages=(), end=1000, **ranks):
    root = span(f"{role} Req {id}", 0, end, {"rid": id, **root_attributes}, id=id + role, trace=id)
    thread = span(
        "Scheduler", 5, end, {"thread_label": "Scheduler", **ranks}, id="t" + role, trace=id, parent=id + role
    )
    below = [span(*stage, id=f"{stage}{role}", trace=id, parent="t" + role) for stage in stages]
    return [root, thread, *below]


def usage(output, ttft):
    return {
        "gen_ai.usage.prompt_tokens": 10,
        "gen_ai.usage.completion_tokens": output,
        "gen_ai.latency.time_to_first_token": ttft,
    }


def test_a_first_token_held_back_for_fifty_is_taken_from_the_stages():
    stages = [("prefill_waiting", 5, 10), ("prefill_forward", 10, 20), ("decode_forward", 20, 1000)]
    assert timings(only(read(export(*tree(usage(99, 0.51), stages=stages))))) == (1000, 20, 5, 10, 980)


def test_a_data_parallel_rank_without_a_tensor_rank_zero_still_has_phases():
    stages = [("prefill_waiting", 5, 10), ("prefill_forward", 10, 20), ("decode_forward", 20, 1000)]
    spans = tree(usage(99, 0.02), stages=stages, tp_rank=3, dp_rank=3)
    request = only(read(export(*spans, resource={"service.name": "sglang"})))
    assert (timings(request), request["replica"]) == ((1000, 20, 5, 10, 980), "sglang/dp3")


def test_old_versions_have_no_attributes_and_no_decode_forward():
    stages = [("prefill_forward", 10, 20), ("decode_loop", 20, 30), ("decode_loop", 30, 45)]
    request = only(read(export(*tree({}, stages=stages, end=50))))
    assert (timings(request), request["outcome"]) == ((50, 20, None, 10, 25), "completed")


@pytest.mark.parametrize(
    ("attributes", "outcome"),
    [
        ({"reason": "The request queue is full."}, "refused"),
        ({"type": "abort", "status_code": 503}, "refused"),
        ({"reason": "Prefill transfer failed for request rank=0"}, "failed"),
        ({"reason": "have unclosed span, auto closed"}, "cancelled"),
    ],
)
def test_the_schedulers_span_tells_a_refusal_from_a_hang_up(attributes, outcome):
    root, thread = tree({"gen_ai.latency.e2e": 0.004}, **attributes)
    thread["status"] = {"code": 2}
    assert only(read(export(root, thread)))["outcome"] == outcome
    for order in ((root, thread), (thread, root)):
        store = LiveStore()
        for each in order:
            store.send(export(each))
        assert only(store.rows())["outcome"] == outcome


def test_its_request_log_tells_them_apart_by_the_status():
    line = {"e2e_latency": 1, "num_retractions": 0}
    log = lines(
        *(
            {**line, "id": str(status), "finish_reason": {"type": "abort", "status_code": status}}
            for status in (503, 500, None)
        )
    )
    outcomes = {each["request_id"]: each["outcome"] for each in requests(read(log))}
    assert outcomes == {"503": "refused", "500": "failed", "None": "cancelled"}


def test_health_checks_and_warm_ups_are_skipped():
    check = tree({**usage(1, 0.1), "gen_ai.request.id": "HEALTH_CHECK_1"}, id="1")
    rows = read(export(*check, *tree(usage(0, 0.1), id="2"), *tree(usage(5, 0.1))))
    assert (only(rows)["request_id"], rows.skipped) == ("r", 2)


def test_disaggregated_halves_are_paired_by_room():
    room = {"bootstrap_room": "0x1f"}
    stages = [("prefill_waiting", 5, 25), ("prefill_forward", 25, 100)]
    prefill = export(
        *tree(usage(1, 0.1) | room, "prefill", stages=stages, end=300), resource={"service.name": "p"}
    )
    decoding = usage(8, 0.3) | room | {"gen_ai.latency.time_in_model_decode": 0.7}
    decode = export(
        *tree(decoding, "decode", stages=[("decode_forward", 300, 1000)]), resource={"service.name": "d"}
    )
    request = only(read(prefill, decode))
    assert (timings(request), request["transfer_ns"]) == ((1000, 300, 20, 75, 700), 200 * MS)
    assert (request["replica"], request["attributes"]["prefill_replica"]) == ("d", "p")
    alone = read(prefill)
    assert (alone.requests.num_rows, alone.skipped) == (0, 1)
    assert "no decode half" in alone.warnings[0]
