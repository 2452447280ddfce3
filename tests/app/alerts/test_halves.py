"""Stock vLLM does not mark the halves of a disaggregated request."""

import pyarrow as pa
import pytest

from tests.app.alerts.test_evaluator import Live
from tests.data.rows import request, rows
from tests.diagnosis.simulated import START_NS


@pytest.mark.parametrize("decode_s", [2, 25])
def test_the_rules_count_a_request_once(store, inbox, decode_s):
    """With a long decode, some halves end well before the first pair shows which replica prefills."""

    def half(number, replica, after_s, e2e, output_tokens):
        same = {"request_id": str(number), "engine": "vllm", "model": "m", "prompt_tokens": 100}
        own = {"replica": replica, "output_tokens": output_tokens, "ttft_ns": 10**7}
        arrival_ns = START_NS + round((number + after_s) * 1e9)
        return request(f"{number}-{replica}", e2e=e2e, arrival_ns=arrival_ns, **same, **own)

    prefill, decode = (
        [half(n, *each) for n in range(200)] for each in [("p", 0, 0.1, 1), ("d", 0.2, decode_s, 50)]
    )
    live = Live(store, inbox, defaults=False, rules=[{"name": "regression"}])
    live.run(pa.concat_tables([rows(prefill).requests, rows(decode).requests]), 240, step=10)
    engine = live.evaluator.rule_engine
    [rule] = [each for each in engine.rules if each.name == "regression"]
    [(slots, _)] = engine.history.of(rule, live.now_ns).values()
    assert slots["requests"].sum() == 200
