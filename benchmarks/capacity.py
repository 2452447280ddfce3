"""`capacity` from one level, against a measured sweep of a real llama-server: python -m benchmarks.capacity

It needs `llama-server` on the PATH, and takes about two minutes. Other work on the machine spoils it.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import taillens
from benchmarks.bench_loop import bench
from tests.app.bench.llama_server import write_model

LEVELS = 1, 2, 3, 4, 6, 8, 11, 16  # a factor of √2 apart, as predicted levels are
SOURCES = 2, 4, 8  # each predicts the others by itself
LOAD = "--scenario", "healthy", "--length-scale", "2", "--duration", "10"
SERVER = "--parallel 8 --kv-unified"


def main():
    if shutil.which("llama-server") is None:
        sys.exit("llama-server is not on the PATH; conda-forge has it, as llama.cpp.")
    with tempfile.TemporaryDirectory() as folder:
        out, model = Path(folder, "sweep"), write_model(Path(folder, "random.gguf"), layers=2)
        bench(model, SERVER, out, *LOAD, "--concurrency", ",".join(map(str, LEVELS)))
        report(out)


def report(out):
    # A bound that the middle of the sweep just meets, however quick the machine is.
    middle = taillens.diagnose(taillens.load(out, where={"concurrency": 6}))
    slo = f"e2e={middle.metrics.e2e_ms.p95:.0f}ms"
    sweep = taillens.capacity(out, slo=slo)
    print(f"\nSLO: {slo}. {sweep.text}")
    print("| From | Users in the SLO | Requests/s | Error | Knee | Levels' throughput | Levels' P99 E2E |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for users in (None, *SOURCES):
        found = (
            taillens.capacity(taillens.load(out, where={"concurrency": users}), slo=slo) if users else sweep
        )
        real = {each.concurrency: each for each in sweep.levels}
        pairs = [
            (each, real[each.concurrency])
            for each in found.levels
            if not each.measured and each.concurrency in real
        ]
        throughput = [abs(guess.requests_per_s / seen.requests_per_s - 1) for guess, seen in pairs]
        p99 = [abs(guess.p99_ms["e2e_ms"] / seen.p99_ms["e2e_ms"] - 1) for guess, seen in pairs]
        per_s = found.max_requests_per_s or 0
        cells = [
            f"{users} users" if users else "the whole sweep",
            f"{'at least ' * found.at_least}{found.max_concurrency or 0:g}",
            f"{per_s:.1f}",
            f"{per_s / sweep.max_requests_per_s - 1:+.0%}" if users else "",
            str(found.knee.concurrency) if found.knee else "not shown",
            *(f"{median(each):.0%}" if each else "" for each in (throughput, p99)),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
