"""Predictions against reruns: python -m benchmarks.predictions [--lab]

By default, real ones of vLLM on an H200, and emulated ones. With --lab, our own engine is run now under each
policy, which takes about twenty minutes and needs a quiet core.
"""

import statistics
import subprocess
import sys
import tempfile
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import typer

import taillens
from benchmarks.diagnosis import RECORDINGS

METRICS = ("ttft_ms", "tpot_ms", "e2e_ms")
BUDGET, CAP = "max_num_batched_tokens", "long_prefill_token_threshold"
MIXED = {
    "mixed-8192": {BUDGET: 8192, CAP: 0},
    "mixed-2048": {BUDGET: 2048, CAP: 0},
    "mixed-512": {BUDGET: 512, CAP: 0},
    "mixed-capped": {BUDGET: 2048, CAP: 1024},
}
H200 = [
    *((source, rerun, MIXED[rerun]) for source, rerun in permutations(MIXED, 2)),
    *((source, "healthy-a", {"isolate_prompts_over": 6000}) for source in MIXED),
    ("healthy-a", "slot-limit", {"max_num_seqs": 13}),
    ("slot-limit", "healthy-a", {"max_num_seqs": 256}),
    ("engine-stall", "healthy-a", {"stalls": False}),
    ("shared-gpu", "healthy-a", {"slow_steps": False}),
]
EMULATED_FOLDER = Path(__file__).parent / "recordings" / "emulated"
EMULATED = [
    ("agents-evicted", "agents", {"kv_cache_tokens": 800_000}),
    ("speculative-mixed", "speculative-mixed-small", {BUDGET: 512}),
    ("prefill-first-mixed", "prefill-first-mixed-small", {BUDGET: 512}),
    ("priority", "priority-roomy", {"max_num_seqs": 256}),
    ("flood", "flood-capped", {"max_num_seqs": 16}),
    ("moe", "moe-double", {"rate_scale": 2}),
    ("moe-mixed", "moe-mixed-small", {BUDGET: 512}),
]
LAB = [
    {"policy": "static"},
    {"policy": "static", "max_wait_ms": 200},
    {"policy": "bucketed", "bucket_edges": 256},
    {"policy": "continuous"},
    {BUDGET: 64},
    {"separate_queues": True},
]
LAB_WAIT = {"max_wait_ms": 20}  # the engine's default, which a run under another policy does not record
ROUNDS = 3
LAB_SLO = "ttft=100ms,tpot=20ms"


class Accuracy(NamedTuple):
    median: float  # of the errors' sizes
    of_ttft: float
    ttft_too_low: float  # the share of the cases
    held: float  # the share of the intervals


def table(cases):
    """Of several sources and reruns, the error is between their medians, and ± is half the reruns' range."""
    print("| From | Change | P99 TTFT | P99 TPOT | P99 E2E |\n|---|---|---|---|---|")
    errors, held = [], []

    def cell(estimates, real):
        middle = statistics.median(real)
        errors.append(statistics.median(each.p99 for each in estimates) / middle - 1)
        held.extend(each.p99_low <= p99 <= each.p99_high for each in estimates for p99 in real)
        if len(real) > 1:
            return f"{errors[-1]:+.0%} (±{(max(real) - min(real)) / 2 / middle:.0%})"
        return f"{errors[-1]:+.0%}{'' if held[-1] else ' (outside)'}"

    for name, sources, reruns, changes in cases:
        predicted = [taillens.whatif(source, changes).predicted for source in sources]
        real = [taillens.diagnose(rerun).metrics for rerun in reruns]
        cells = [
            cell([getattr(each, key) for each in predicted], [getattr(each, key).p99 for each in real])
            for key in METRICS
        ]
        change = ", ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
        print(f"| {name} | `{change}` | {' | '.join(cells)} |", flush=True)
    median, ttft = (statistics.median(map(abs, each)) for each in (errors, errors[:: len(METRICS)]))
    too_low = [error < 0 for error in errors[:: len(METRICS)]]
    print(f"\nMedian error {median:.1%}, of TTFT {ttft:.1%}; from {min(errors):+.0%} to {max(errors):+.0%}.")
    print(
        f"TTFT is too low in {sum(too_low)} of {len(too_low)}; {sum(held)} of {len(held)} intervals hold.\n"
    )
    return Accuracy(median, ttft, statistics.mean(too_low), statistics.mean(held))


def h200():
    return table(
        (source, [RECORDINGS[source]], [RECORDINGS[rerun]], changes) for source, rerun, changes in H200
    )


def longest_gaps():
    for budget in (8192, 2048, 512):
        gap = taillens.whatif(RECORDINGS["mixed-8192"], {BUDGET: budget}).predicted.worst_gap_ms
        print(f"Longest gap with a budget of {budget}: {gap.max:.0f} ms")


def emulated():
    print("\nEmulated: no GPU ran.\n")
    table(
        (source, [EMULATED_FOLDER / source], [EMULATED_FOLDER / rerun], changes)
        for source, rerun, changes in EMULATED
    )


def own_engine(folder):
    def run(changes, speed=1.0):
        out = Path(tempfile.mkdtemp(dir=folder))
        settings = [f"--set={key}={str(value).lower()}" for key, value in changes.items()]
        command = [sys.executable, "-m", "taillens", "lab", "--scenario=mixed", *settings, f"--out={out}"]
        subprocess.run([*command, f"--speed={speed}"], check=True, capture_output=True)
        return out

    # In rounds, so that a slow spell of the machine does not fall on one policy alone.
    bases, *reruns = zip(*([run(changes) for changes in [{}, *LAB]] for _ in range(ROUNDS)), strict=True)
    asked = [LAB_WAIT | each if each.get("policy") in ("static", "bucketed") else each for each in LAB]
    cases = [("chunked", bases, runs, changes) for runs, changes in zip(reruns, asked, strict=True)]

    static = reruns[0]
    tuned = taillens.tune(static[0], slo=LAB_SLO)
    settings = {"policy": "static", **tuned.best.changes}
    usual = [run(settings) for _ in range(ROUNDS)]
    fastest = [run(settings, tuned.best.capacity_per_s / tuned.offered_per_s) for _ in range(ROUNDS)]
    table([*cases, ("static", static, usual, tuned.best.changes)])
    print(tuned.text)
    for rate, runs in (("the same rate", usual), ("that capacity", fastest)):
        met = (taillens.diagnose(each, slo=LAB_SLO).goodput.attainment for each in runs)
        print(f"In reruns at {rate}, {', '.join(f'{share:.0%}' for share in met)} met it.")


def main(lab: bool = False):
    if lab:
        with tempfile.TemporaryDirectory() as folder:
            own_engine(folder)
    else:
        h200()
        longest_gaps()
        emulated()


if __name__ == "__main__":
    typer.run(main)
