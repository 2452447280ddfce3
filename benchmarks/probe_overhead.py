"""What the probe costs at batch 64 and 5 ms steps: python -m benchmarks.probe_overhead

The steps are simulated: the loop sleeps, as an engine's thread does while it waits for the GPU.
With a CUDA device, the events are real. Targets: under 1% of the step on the engine's thread, and
under 5% of one core in all. A real `taillens serve` receives, or pulls, the records.
"""

import itertools
import logging
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table

from taillens_probe import Probe
from tests.app.servers import Server

STEP_S = 0.005


@dataclass(frozen=True)
class Cost:
    in_probe_s: list[float]  # for each step, on the engine's thread
    core_share: float


class NoProbe:
    def ignore(self, *args, **kwargs):
        pass

    arrive = cache_hit = begin_step = end_step = finish = ignore


def measure(probe, seconds, batch, output_tokens):
    rng, names, clock = random.Random(0), itertools.count(), time.perf_counter
    remaining, in_probe_s = {}, []
    started, cpu_started = clock(), time.process_time()
    while clock() < started + seconds:
        new = [f"request-{next(names)}" for _ in range(batch - len(remaining))]
        remaining |= {name: rng.randint(1, 2 * output_tokens) for name in new}
        prefill = dict.fromkeys(remaining, 0) | dict.fromkeys(new, 200)
        before = clock()
        for name in new:
            probe.arrive(name, 200, queue_class="realtime")
            probe.cache_hit(name, 0)
        step = probe.begin_step(prefill, waiting=0, kv_usage=0.5)
        spent = clock() - before

        time.sleep(STEP_S)
        produced = dict.fromkeys(remaining, 1)
        done = [name for name, count in remaining.items() if count == 1]
        remaining = {name: count - 1 for name, count in remaining.items() if count > 1}
        before = clock()
        probe.end_step(step, produced)
        for name in done:
            probe.finish(name, reason="length")
        in_probe_s.append(spent + clock() - before)
    return Cost(in_probe_s, (time.process_time() - cpu_started) / (clock() - started))


def has_cuda():
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available() and bool(torch.ones(1, device="cuda"))


def costs(folder, **load):
    cuda = has_cuda()
    yield "none", measure(NoProbe(), **load)
    with Probe(file=folder / "probe.jsonl.gz", cuda_events=cuda) as probe:
        yield "file", measure(probe, **load)
    assert not probe.dropped
    with Server(folder / "pushed") as server:
        for name, endpoint in {"push, gRPC": server.grpc_url, "push, HTTP": server.traces_url}.items():
            with Probe(endpoint=endpoint, cuda_events=cuda) as probe:
                yield name, measure(probe, **load)
            assert not probe.dropped
    with (
        Probe(port=0, cuda_events=cuda) as probe,
        Server(folder / "pulled", "--scrape", f"http://127.0.0.1:{probe.port}"),
    ):
        yield "pull", measure(probe, **load)
        probe.close()
    assert not probe.dropped


def main(seconds: float = 10, batch: int = 64, output_tokens: int = 200):
    logging.getLogger("taillens_probe").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        found = dict(costs(Path(folder), seconds=seconds, batch=batch, output_tokens=output_tokens))
    baseline = found.pop("none")
    table = Table("Output", "Engine's thread", "Of the step", "P99", "Of one core, in all", box=None)
    met = True
    for name, cost in found.items():
        mean_s = statistics.mean(cost.in_probe_s)
        p99_s = statistics.quantiles(cost.in_probe_s, n=100)[-1]
        core = cost.core_share - baseline.core_share
        table.add_row(
            name, f"{mean_s * 1e6:.0f} µs", f"{mean_s / STEP_S:.2%}", f"{p99_s * 1e6:.0f} µs", f"{core:.1%}"
        )
        met &= mean_s / STEP_S < 0.01 and core < 0.05
    Console().print(table)
    print("CUDA events were recorded." if has_cuda() else "No GPU: CUDA events and NVML are not included.")
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    typer.run(main)
