"""Predicts more slots for a real llama-server, and replays the run on them: python -m benchmarks.bench_loop

It needs `llama-server` on the PATH, and takes about two and a half minutes.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import taillens
from tests.app.bench.llama_server import serving, write_model

LOAD = "--scenario", "long-outputs", "--speed", "0.25", "--duration", "60"


def bench(model, flags, out, *load):
    with serving("llama-server", model, out.with_suffix(".log"), *flags.split()) as url:
        subprocess.run([sys.executable, "-m", "taillens", "bench", url, *load, "--out", out], check=True)


def main():
    if shutil.which("llama-server") is None:
        sys.exit("llama-server is not on the PATH; conda-forge has it, as llama.cpp.")
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before"), Path(folder, "after")
        model = write_model(Path(folder, "random.gguf"), layers=2)
        bench(model, "--parallel 1", before, *LOAD)
        print(taillens.diagnose(before).finding.text)
        prediction = taillens.whatif(before, {"max_num_seqs": 4})
        bench(model, "--parallel 4 --kv-unified", after, "--replay", before)
        rerun = taillens.diagnose(after).metrics
        print("| P99, ms | One slot | Predicted for four | Rerun | Error |\n|---|--:|--:|--:|--:|")
        for metric in ("ttft", "tpot", "e2e"):
            old, guess, new = (
                getattr(each, f"{metric}_ms") for each in (prediction.observed, prediction.predicted, rerun)
            )
            predicted = f"{guess.p99:,.0f} ({guess.p99_low:,.0f} to {guess.p99_high:,.0f})"
            error = guess.p99 / new.p99 - 1
            print(f"| {metric.upper()} | {old.p99:,.0f} | {predicted} | {new.p99:,.0f} | {error:+.0%} |")
        subprocess.run([sys.executable, "-m", "taillens", "compare", before, after], check=False)


if __name__ == "__main__":
    main()
