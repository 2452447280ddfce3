"""Batching policies side by side on the lab's `mixed` scenario: python -m benchmarks.batching_policies

Each row is three real runs of the engine on the same requests. Latency is from one at their planned
times. Peak throughput is from the first 4 s of them arriving at once, without the documents and with.
"""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import typer

from taillens_probe.engine.core import Engine
from taillens_probe.engine.runner import ModelRunner, open_probe
from taillens_probe.engine.weights import load_model
from taillens_probe.lab.driver import drive, output_tokens_per_s, percentile, stats_by_route
from taillens_probe.lab.scenarios import SCENARIOS

ROWS = {
    "no batching": "policy=continuous max_num_seqs=1",
    "static, wait 1 s": "policy=static max_wait_ms=1000",
    "static, wait 20 ms": "policy=static",
    "static, separate queues": "policy=static separate_queues=true",
    "bucketed": "policy=bucketed",
    "continuous": "policy=continuous",
    "chunked, 256": "policy=chunked",
    "chunked, 64": "policy=chunked max_num_batched_tokens=64",
    "chunked, 64, separate queues": "policy=chunked max_num_batched_tokens=64 separate_queues=true",
}
HEADERS = [
    "Policy",
    "Peak output tokens/s, chats",
    "With documents",
    "Chat TTFT P50",
    "Chat TTFT P99",
    "Chat E2E P95",
    "Chat E2E P99",
    "Chat worst gap",
    "Document TTFT P50",
    "Share of a core",
]
FLOOD_S = 4


def run(model, settings, planned, seed):
    runner = ModelRunner(model, settings)
    with (
        tempfile.TemporaryDirectory() as folder,
        open_probe(model, settings, {}, file=Path(folder) / "probe.jsonl") as probe,
    ):
        return drive(Engine(runner, settings, probe), planned, seed)


def main(model: str = "tiny", duration: float = 24, speed: float = 2, seed: int = 0):
    logging.getLogger("taillens_probe").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    loaded, scenario = load_model(model), SCENARIOS["mixed"]
    timed = [replace(request, at_s=request.at_s / speed) for request in scenario.plan(seed, duration * speed)]
    flood = [replace(request, at_s=0) for request in scenario.plan(seed, FLOOD_S * speed)]
    chats = [request for request in flood if request.route == "chat"]
    print(f"{len(timed)} requests a row; times are in ms.\n")
    print("| " + " | ".join(HEADERS) + " |\n|---|" + "--:|" * (len(HEADERS) - 1))
    for name, assignments in ROWS.items():
        settings = scenario.settings.changed(assignments.split())
        *peaks, paced = runs = [run(loaded, settings, planned, seed) for planned in (chats, flood, timed)]
        routes = stats_by_route(paced.answers)
        chat = routes["chat"]
        values = [
            *(output_tokens_per_s(peak.answers) for peak in peaks),
            *(percentile(chat.ttft_ms, level) for level in (50, 99)),
            *(percentile(chat.e2e_ms, level) for level in (95, 99)),
            max(chat.gaps_ms),
            percentile(routes["document"].ttft_ms, 50),
        ]
        cells = [
            name,
            *(f"{value:,.0f}" for value in values),
            f"{min(each.core_share for each in runs):.0%}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    typer.run(main)
