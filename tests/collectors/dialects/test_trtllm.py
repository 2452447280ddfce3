from tests.collectors.builders import export, only, read, span, timings


def request(queue=0.01, ttft=0.05, e2e=0.5):
    latencies = {
        "time_in_queue": queue,
        "time_to_first_token": ttft,
        "e2e": e2e,
        "kv_cache_transfer_time": 0.0,
    }
    attributes = {f"gen_ai.latency.{name}": value for name, value in latencies.items()}
    attributes |= {"gen_ai.request.id": 7, "gen_ai.response.finish_reasons": '["length"]'}
    return only(read(export(span("llm_request", 0, 501, attributes))))


def test_phases_are_differences():
    row = request()
    assert timings(row) == (500, 50, 10, 40, 450)
    assert (row["engine"], row["request_id"], row["finish_reason"]) == ("trtllm", "7", "length")
    assert row["transfer_ns"] is None


def test_minus_one_is_missing_not_impossible():
    row = request(queue=-1)
    assert (timings(row), row["discarded"]) == ((500, 50, None, None, 450), [])
