"""`taillens compare` on the files that `vllm bench serve` writes."""

import json

import pytest

from tests.diagnosis.looped import closed_loop


def write(path, clients, detailed=True, **engine):
    spans = closed_loop(clients, 200, **engine).to_pydict()
    ttfts = [ns / 1e9 for ns in spans["ttft_ns"]]
    tpots = [ns / 1e9 / (n - 1) for ns, n in zip(spans["decode_ns"], spans["output_tokens"], strict=True)]
    starts = [(ns - spans["arrival_ns"][0]) / 1e9 + 5000 for ns in spans["arrival_ns"]]
    duration = starts[-1] - 5000 + spans["e2e_ns"][-1] / 1e9
    result = {"backend": "vllm", "model_id": "model", "max_concurrency": clients, "request_rate": "inf"}
    result |= {"completed": 200, "duration": duration, "request_throughput": 200 / duration}
    result |= {"mean_ttft_ms": 5 * sum(ttfts), "mean_tpot_ms": 5 * sum(tpots)}
    result |= {"total_input_tokens": sum(spans["prompt_tokens"])}
    if detailed:
        result |= {"input_lens": spans["prompt_tokens"], "output_lens": spans["output_tokens"]}
        result |= {"ttfts": ttfts, "start_times": starts, "errors": [""] * 200}
        result["itls"] = [[gap] * (n - 1) for gap, n in zip(tpots, spans["output_tokens"], strict=True)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(result))


@pytest.mark.parametrize("detailed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_folders_of_levels_get_one_verdict_and_a_row_for_each(taillens, tmp_path, detailed):
    for clients in (4, 32):
        write(tmp_path / "before" / f"{clients}.json", clients, detailed)
        write(tmp_path / "after" / f"{clients}.json", clients, detailed, seed=1, cap=8)
    done = taillens("compare", tmp_path / "before", tmp_path / "after")
    said = " ".join(done.out.split())
    assert done.status == 1
    for expected in ("1 worse, 1 unchanged. At 32 users", "4 users 200, 200 No change", "Origin engine"):
        assert expected in said
    assert ("only a summary" in said) != detailed
