import pytest

from tests.collectors.builders import MS, export, only, read, requests, timings, vllm_span


def halves(decode_start, prefill_id="r", **decode):
    first = vllm_span(prefill_id, key="p", trace="t", prefill=90, decode=0, output=1, extra={"tenant": "a"})
    second = vllm_span("r", decode_start, **{"trace": "t", "extra": {"tenant": "a"}, **decode})
    return export(first, resource={"service.name": "p"}), export(second, resource={"service.name": "d"})


@pytest.mark.parametrize("link", [{"prefill_id": "other"}, {"trace": "other"}])
def test_halves_are_one_request_whose_transfer_is_the_decoders_queue(link):
    request = only(read(*halves(400, **link)))
    assert (timings(request), request["transfer_ns"]) == ((900, 450, 8, 130, 450), 8 * MS)
    assert request["attributes"] == {"tenant": "a", "prefill_replica": "p"}


def test_skew_is_flagged_and_never_subtracted():
    rows = read(*halves(-60))
    assert (timings(only(rows))[:2], only(rows)["transfer_ns"]) == ((600, 150), 8 * MS)
    assert "clocks disagree" in rows.warnings[0]


def test_halves_that_run_at_once_overlap_and_only_the_wait_after_the_prefill_is_transfer():
    rows = read(*halves(1, queue=120))
    assert (timings(only(rows))[:2], only(rows)["transfer_ns"], rows.warnings) == (
        (613, 163),
        23 * MS,
        (),
    )


def test_another_prompt_in_the_same_trace_is_another_request():
    assert len(requests(read(*halves(400, "other", prompt=7)))) == 2
