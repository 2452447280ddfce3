"""Predictions from scrapes alone, against reruns: python -m benchmarks.scrape_predictions FIRST_SEED STOP

The runs are random draws of the tests' plain simulator, which shares no code with the model.
"""

import statistics
from dataclasses import replace

import typer

from taillens_data.errors import TaillensError
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.diagnose import baseline
from taillens_diagnosis.table.dataset import Dataset
from taillens_diagnosis.whatif.predict import predict
from tests.diagnosis.plain import draws, scrapes

BUSIER = 1.4
CHANGES = {
    "none": {"rate_scale": BUSIER},
    "documents": {"max_num_batched_tokens": 512},
    "cap": {"max_num_seqs": 256},
    "small_kv": {"kv_cache_tokens": 2_000_000},
    "stall": {"stalls": False},
    "slow_stretch": {"slow_steps": False},
}


def rerun(draw: draws.Draw) -> dict[str, float]:
    work, run = draw.workload, draw.twin
    if draw.kind == "none":
        run = work.with_requests(replace(each, arrival=each.arrival / BUSIER) for each in work.requests).run()
    elif draw.kind == "documents":
        run = work.with_settings(budget=512).run()
    return draws.p99s(run.results)


def main(first: int, stop: int) -> None:
    found: dict[str, list[tuple[float, bool]]] = {"vllm": [], "sglang": []}
    refused = dict.fromkeys(found, 0)
    for draw in (draws.draw(seed) for seed in range(first, stop) if draws.kind_of(seed) in CHANGES):
        settings, every_s = draw.workload.engine.settings, min(max(draw.workload.duration // 20_000, 2), 15)
        if (engine := settings.policy) not in found:
            continue
        rows = scrapes.to_rows(scrapes.to_text(draw.workload, engine=engine, every_s=every_s))
        options = AnalysisOptions(settings={"kv_cache_tokens": str(settings.kv_tokens)})
        try:
            predicted = predict(baseline(Dataset(rows), options), CHANGES[draw.kind]).predicted
        except TaillensError as error:
            refused[engine] += 1
            print(f"{draw}: {error}")
            continue
        for metric, real in rerun(draw).items():
            said = getattr(predicted, f"{metric}_ms")
            found[engine].append((said.p99 / real - 1, said.p99_low <= real <= said.p99_high))
        print(draw, *(f"{error:+.0%}{'' if holds else '!'}" for error, holds in found[engine][-3:]))
    for engine, own in found.items():
        errors, holds = zip(*own, strict=True)
        usual, of_ttft = (statistics.median(map(abs, each)) for each in (errors, errors[::3]))
        print(
            f"{engine}: {len(own) // 3} predicted, {refused[engine]} refused; median error {usual:.1%}, "
            f"of TTFT {of_ttft:.1%}, {min(errors):+.0%} to {max(errors):+.0%}; {sum(holds)} hold"
        )


if __name__ == "__main__":
    typer.run(main)
