"""The demo's recordings of real vLLM get the causes that were planted in them."""

import pytest

import taillens
from taillens_data.recordings import FOLDER


@pytest.mark.parametrize(
    ("name", "metric", "cause", "settings"),
    [
        ("healthy-a", "e2e", "long_output", {}),
        ("mixed-8192", "e2e", "mixed_batch", {"max_num_batched_tokens": "8192"}),
        ("slot-limit", "ttft", "slot_limit", {"max_num_seqs": "13"}),
        ("kv-pressure", "ttft", "kv_pressure", {}),
        ("shared-gpu", "tpot", "slow_steps", {}),
        ("engine-stall", "ttft", "stall", {}),
    ],
)
def test_spans_alone_name_the_cause(name, metric, cause, settings):
    result = taillens.diagnose(FOLDER / name / "spans.jsonl.gz", metric=metric)
    assert (result.finding.cause, result.finding.fault) == (cause, name != "healthy-a")
    assert result.tail.causes_ms[cause] > result.tail.mean_ms / 2
    assert settings.items() <= result.replicas[0].settings.items()
    assert bool(result.mixed_batches) == (cause == "mixed_batch")
    best = result.remedies[0].gain
    assert best.after_ms < 0.8 * best.before_ms


def test_moving_the_documents_away_predicts_the_run_without_them():
    real = taillens.diagnose(FOLDER / "healthy-a" / "spans.jsonl.gz").metrics
    predicted = taillens.whatif(FOLDER / "mixed-8192", {"isolate_prompts_over": 6000}).predicted
    for key in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert getattr(predicted, key).count == getattr(real, key).count
        assert getattr(predicted, key).p99 == pytest.approx(getattr(real, key).p99, rel=0.25)
