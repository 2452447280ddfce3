from itertools import permutations

import pytest

from taillens_data.errors import InputError
from tests.collectors.builders import LiveStore, export, only, read, span, timings

ROOT = span("request", 0, 500, {"gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 4}, kind=1)


def children(names=("queue", "prefill", "decode")):
    edges = ((2, 10), (10, 50), (50, 499))
    return [span(name, *edge, parent="request") for name, edge in zip(names, edges, strict=True)]


@pytest.mark.parametrize(
    "names", [("queue", "prefill", "decode"), ("llm.queued", "Prefill", "engine_decoding")]
)
def test_children_give_the_phases(names):
    request = only(read(export(ROOT, *children(names))))
    assert (timings(request), request["boundary"], request["output_tokens"]) == (
        (500, 50, 8, 40, 449),
        "server",
        4,
    )


@pytest.mark.parametrize("root", [ROOT, span("request", 0, 500, kind=2)])
def test_any_order_of_exports_gives_the_same_row(root):
    first, second, third = children()
    whole = only(read(export(root, first, second, third)))
    for order in permutations([[root], [first, second], [third]]):
        if not root["attributes"] and order.index([root]) < order.index([first, second]):
            continue  # nothing marks such a root as a request's until a prefill is seen
        store = LiveStore()
        for batch in order:
            store.send(export(*batch))
        assert only(store.rows()) == whole


def test_recomputing_after_a_preemption_counts_as_decode():
    again = [("decode", 50, 100), ("queue", 100, 200), ("prefill", 200, 260), ("decode", 260, 499)]
    repeats = [span(*phase, id=str(phase), parent="request") for phase in again]
    assert timings(only(read(export(ROOT, *children()[:2], *repeats)))) == (500, 50, 8, 40, 449)


def test_a_grouping_span_is_not_a_second_request():
    queue, prefill, decode = children()
    group = span("inference", 10, 499, parent="request")
    inside = [{**phase, "parentSpanId": group["spanId"]} for phase in (prefill, decode)]
    assert timings(only(read(export(ROOT, queue, group, *inside)))) == (500, 50, 8, 40, 449)


def test_another_services_queue_is_not_a_request():
    with pytest.raises(InputError, match="no inference request"):
        read(export(span("job", 0, 9), span("queue", 0, 4, parent="job"), span("decode", 4, 9, parent="job")))
