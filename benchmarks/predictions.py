"""Predictions against real reruns: python -m benchmarks.predictions [--lab]

By default, those of vLLM on an H200. With --lab, our own engine is run now under each policy, which takes
about seven minutes and needs a quiet core.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

import taillens
from benchmarks.diagnosis import RECORDINGS

METRICS = ("ttft_ms", "tpot_ms", "e2e_ms")
BUDGET, CAP = "max_num_batched_tokens", "long_prefill_token_threshold"
H200 = [
    ("mixed-8192", "mixed-2048", {BUDGET: 2048}),
    ("mixed-8192", "mixed-512", {BUDGET: 512}),
    ("mixed-8192", "mixed-capped", {BUDGET: 2048, CAP: 1024}),
    ("mixed-512", "mixed-8192", {BUDGET: 8192}),
    ("mixed-8192", "healthy-a", {"isolate_prompts_over": 6000}),
    ("healthy-a", "slot-limit", {"max_num_seqs": 13}),
    ("slot-limit", "healthy-a", {"max_num_seqs": 256}),
    ("engine-stall", "healthy-a", {"stalls": False}),
    ("shared-gpu", "healthy-a", {"slow_steps": False}),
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
LAB_SLO = "ttft=100ms,tpot=20ms"


def lone_step_ns(run):
    """The mean time of the same small piece of work, which shows how fast the machine was."""
    steps = taillens.load(run).steps
    lone = steps[steps.prefill_tokens.map(lambda tokens: list(tokens) == [0])]
    return (lone.end_ns - lone.start_ns).mean()


def table(cases, drift=False):
    """A case with several sources shows each one's error."""
    header = ["From", "Change", "P99 TTFT", "P99 TPOT", "P99 E2E", *["The machine's drift"] * drift]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    errors, held = [], []

    def cell(said, p99):
        errors.append(said.p99 / p99 - 1)
        held.append(said.p99_low <= p99 <= said.p99_high)
        return f"{errors[-1]:+.0%}{'' if held[-1] else ' (outside)'}"

    for name, sources, rerun, changes in cases:
        predicted = [taillens.whatif(source, changes).predicted for source in sources]
        real = taillens.diagnose(rerun).metrics
        cells = [
            ", ".join(cell(getattr(each, key), getattr(real, key).p99) for each in predicted)
            for key in METRICS
        ]
        if drift:
            cells.append(
                ", ".join(f"{lone_step_ns(each) / lone_step_ns(rerun) - 1:+.0%}" for each in sources)
            )
        change = ", ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
        print(f"| {name} | `{change}` | {' | '.join(cells)} |", flush=True)
    median = statistics.median(map(abs, errors))
    print(f"\nMedian error {median:.1%}; {sum(held)} of {len(held)} intervals hold.\n")


def h200():
    table((source, [RECORDINGS[source]], RECORDINGS[rerun], changes) for source, rerun, changes in H200)
    for budget in (8192, 2048, 512):
        gap = taillens.whatif(RECORDINGS["mixed-8192"], {BUDGET: budget}).predicted.worst_gap_ms
        print(f"Longest gap with a budget of {budget}: {gap.max:.0f} ms")


def own_engine(folder):
    def run(changes, speed=1.0):
        out = Path(tempfile.mkdtemp(dir=folder))
        settings = [f"--set={key}={str(value).lower()}" for key, value in changes.items()]
        command = [sys.executable, "-m", "taillens", "lab", "--scenario=mixed", *settings, f"--out={out}"]
        subprocess.run([*command, f"--speed={speed}"], check=True, capture_output=True)
        return out

    bases = [run({}), run({})]
    cases = [("chunked", bases[:1], bases[1], {})]
    for changes in LAB:
        static = changes.get("policy") in ("static", "bucketed")
        cases.append(("chunked", bases, run(changes), LAB_WAIT | changes if static else changes))
    table(cases, drift=True)

    static = cases[1][2]
    tuned = taillens.tune(static, slo=LAB_SLO)
    settings, capacity = {"policy": "static", **tuned.best.changes}, tuned.best.capacity_per_s
    reruns = [run(settings, speed / tuned.offered_per_s) for speed in (tuned.offered_per_s, capacity)]
    usual, fastest = (taillens.diagnose(each, slo=LAB_SLO).goodput.attainment for each in reruns)
    print(f"{tuned.text}\nIn a rerun, {usual:.0%} met it; in one at that capacity, {fastest:.0%}.\n")
    table([("static", [static], reruns[0], tuned.best.changes)], drift=True)


def main(lab: bool = False):
    with tempfile.TemporaryDirectory() as folder:
        own_engine(folder) if lab else h200()


if __name__ == "__main__":
    typer.run(main)
