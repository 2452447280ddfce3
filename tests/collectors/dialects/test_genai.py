from tests.collectors.builders import export, only, read, requests, span, timings, vllm_span

CALL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "m",
    "gen_ai.usage.input_tokens": 100,
    "gen_ai.usage.output_tokens": 10,
    "gen_ai.response.finish_reasons": ["stop"],
}


def test_a_client_span_has_no_phases():
    request = only(
        read(export(span("chat m", 0, 520, CALL | {"gen_ai.response.time_to_first_chunk": 0.07}, kind=3)))
    )
    assert (timings(request), request["boundary"]) == ((520, 70, None, None, None), "client")
    assert (request["model"], request["finish_reason"]) == ("m", "stop")


def test_one_call_traced_by_agent_framework_and_sdk_counts_once():
    spans = [
        span("agent", 0, 900, CALL | {"gen_ai.operation.name": "invoke_agent"}),
        span("call_llm", 1, 600, CALL, parent="agent"),
        span("retry", 2, 590, parent="call_llm"),
        span("openai.chat", 3, 523, CALL, parent="retry", kind=3),
    ]
    assert timings(only(read(export(*spans))))[0] == 520


def test_an_error_status_is_a_failure():
    assert only(read(export(span("chat", 0, 5, CALL, status={"code": 2}))))["outcome"] == "failed"


def test_the_trace_joins_a_client_to_its_server():
    rows = read(export(span("chat", -5, 520, CALL, trace="r", kind=3), vllm_span("r")))
    assert [(row["boundary"], row["request_id"]) for row in requests(rows)] == [
        ("client", "r"),
        ("server", "r"),
    ]
