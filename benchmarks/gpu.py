"""Runs every GPU path and prints its figures, or says what this machine lacks.

    python -m benchmarks.gpu [--model 135m] [--seconds 10] [--device cuda]

The parts are NVML, CUDA events, the torch engine on CUDA, and the plug-in in a serving vLLM. Weights are
random, and nothing is downloaded. Exits 0 if all passed, 1 if one failed, and 3 if one could not run.
"""

import argparse
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import numpy as np

import taillens
from benchmarks import emulated_vllm
from taillens_probe import Probe
from taillens_probe.gpu import GpuSampler
from tests.app.servers import Server, wait_for

MIB = 2**20
VLLM_START_S = 600
WORDS = 1000
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": WORDS,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}


class MissingError(Exception):
    """What this machine lacks for one part."""


def cuda(device: str):
    if find_spec("torch") is None:
        raise MissingError('torch is not installed: pip install ".[engine]".')
    import torch

    if not torch.cuda.is_available():
        raise MissingError(f"torch {torch.__version__} finds no CUDA device.")
    torch.cuda.set_device(torch.device(device).index or 0)
    return torch


def readings(sampler: GpuSampler, name: str) -> float:
    return sum(each.value for each in sampler.read() if each.name == name)


def nvml(asked: argparse.Namespace, folder: Path) -> Iterator[str]:
    sampler = GpuSampler()
    if sampler.unavailable:
        raise MissingError(sampler.unavailable)
    yield f"{sampler.hardware}"
    started = time.perf_counter()
    last = [sampler.read() for _ in range(100)][-1]
    yield f"one sample takes {(time.perf_counter() - started) * 10:.2f} ms"
    yield from (f"GPU {each.series}: {each.name} = {each.value:,.10g}" for each in last)
    assert 0 <= readings(sampler, "gpu_memory_used_bytes") < readings(sampler, "gpu_memory_capacity_bytes")
    with Server(folder / "data", "--gpu") as server:
        wait_for(lambda: taillens.runs(server.data_dir)["samples"].sum() > 0)
    yield "`taillens serve --gpu` stored samples"


def memory(asked: argparse.Namespace, folder: Path) -> Iterator[str]:
    torch = cuda(asked.device)
    torch.ones(1, device="cuda")
    sampler = GpuSampler(owner=os.getpid())
    before = readings(sampler, "gpu_memory_used_bytes")
    torch.zeros(512 * MIB, dtype=torch.uint8, device="cuda")  # freed at once, and kept by the allocator
    peak, used = (readings(sampler, f"gpu_{name}_bytes") for name in ("allocator_peak", "memory_used"))
    yield f"a spike of 512 MiB: allocator peak {peak / MIB:,.0f} MiB, NVML {(used - before) / MIB:+,.0f} MiB"
    assert peak >= 512 * MIB
    assert used - before >= 500 * MIB


def events(asked: argparse.Namespace, folder: Path) -> Iterator[str]:
    torch = cuda(asked.device)
    matrix, host_ms = torch.ones(8192, 8192, dtype=torch.float16, device="cuda"), []
    with Probe(file=folder / "probe.jsonl", cuda_events=True) as probe:
        probe.arrive("a", 1)
        for _ in range(30):
            step = probe.begin_step({"a": 0})
            time.sleep(0.02)  # the host's work, which the events must leave out
            started = time.perf_counter()
            with probe.on_gpu(step):
                for _ in range(5):
                    matrix @ matrix
            torch.cuda.synchronize()
            host_ms.append((time.perf_counter() - started) * 1000)
            probe.end_step(step, {"a": 1})
        probe.finish("a")
    gpu_ms = taillens.load(folder / "probe.jsonl").rows.steps["gpu_ns"].to_numpy() / 1e6
    yield f"median step: {np.median(gpu_ms):.2f} ms by events, {np.median(host_ms):.2f} ms by the clock"
    assert 0.8 < np.median(gpu_ms) / np.median(host_ms) < 1.05


def engine(asked: argparse.Namespace, folder: Path) -> Iterator[str]:
    if asked.device != "cpu":
        cuda(asked.device)
    load = ["--scenario", "mixed", "--duration", str(asked.seconds), "--model", asked.model]
    command = [sys.executable, "-m", "taillens", "lab", *load, "--device", asked.device, "--out", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    trace = taillens.load(folder)
    yield from described(trace)
    if asked.device != "cpu":
        steps = trace.rows.steps.select(["start_ns", "end_ns", "gpu_ns"]).to_pandas()
        share = steps["gpu_ns"] / (steps["end_ns"] - steps["start_ns"])
        yield f"the events cover {share.median():.0%} of the median step"
        assert share.notna().all()
        assert 0 < share.median() <= 1


def plug_in(asked: argparse.Namespace, folder: Path) -> Iterator[str]:
    if find_spec("vllm") is None:
        raise MissingError("vLLM is not installed in this environment.")
    if asked.device == "cpu":
        yield "the GPU is emulated"
    else:
        cuda(asked.device)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Server(folder / "data", "--scrape", f"http://127.0.0.1:{port}/metrics") as server:
        with (
            serving_vllm(folder, port, server.grpc_url, asked.device == "cpu") as client,
            ThreadPoolExecutor(8) as senders,
        ):

            def complete(number: int) -> None:
                stop = {"stop": ["w"]} if number % 2 else {}
                body = {"model": "random", "prompt": [number] * 200, "max_tokens": 50, "ignore_eos": True}
                client.post("/v1/completions", json=body | stop).raise_for_status()

            list(senders.map(complete, range(200)))
            body = {"model": "random", "prompt": [1], "max_tokens": 4000, "ignore_eos": True, "stream": True}
            with client.stream("POST", "/v1/completions", json=body) as answer:
                next(answer.iter_lines())  # and hang up
            time.sleep(8)  # vLLM exports its spans every 5 s
        trace = taillens.load(data_dir=server.data_dir)
        yield from described(trace)
        counts = taillens.diagnose(trace).requests
    assert (counts.completed, counts.failed) == (200, 1), "100 ended at a stop string, and one client hung up"


def described(trace: taillens.Trace) -> Iterator[str]:
    found = taillens.diagnose(trace)
    counts, ttft, tpot = found.requests, found.metrics.ttft_ms, found.metrics.tpot_ms
    yield f"{counts.completed} completed, {counts.failed} failed, {trace.rows.steps.num_rows:,} steps"
    yield f"TTFT {ttft.p50:.1f} ms (P99 {ttft.p99:.1f}), TPOT {tpot.p50:.2f} ms (P99 {tpot.p99:.2f})"
    yield found.finding.text
    assert found.finding.evidence == "recorded"


def write_model(folder: Path) -> None:
    """A small Llama's settings, and a tokenizer whose every word begins with "w"."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(LLAMA))


@contextmanager
def serving_vllm(folder: Path, port: int, endpoint: str, emulated: bool) -> Iterator[httpx.Client]:
    write_model(folder / "model")
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder / "model")),
        *("--served-model-name", "random", "--load-format", "dummy"),
        *("--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes", str(256 * MIB)),  # fits beside others
        *("--host", "127.0.0.1", "--port", str(port), "--otlp-traces-endpoint", endpoint),
        *("--scheduler-cls", "taillens_probe.vllm.Scheduler"),
    ]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if emulated:
        offline["PYTHONPATH"] = os.pathsep.join([*map(str, emulated_vllm.install(folder)), *sys.path])
    log = folder / "vllm.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=offline, start_new_session=True) as vllm,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + VLLM_START_S
            while not is_ready(client):
                assert vllm.poll() is None, f"vLLM ended:\n{log.read_text()[-3000:]}"
                assert time.monotonic() < deadline, f"vLLM did not start:\n{log.read_text()[-3000:]}"
                time.sleep(1)
            yield client
        finally:
            vllm.terminate()
            with suppress(subprocess.TimeoutExpired):
                vllm.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(vllm.pid, signal.SIGKILL)  # its workers, if any are left


def is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


PARTS = {
    "NVML": nvml,
    "Memory watermarks": memory,
    "CUDA events": events,
    "The torch engine": engine,
    "The plug-in in a serving vLLM": plug_in,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="135m", help="of the torch engine")
    parser.add_argument("--seconds", type=float, default=10, help="of the torch engine's load")
    parser.add_argument(
        "--device", default="cuda", help="cuda or cuda:N; cpu runs the torch engine, and emulates vLLM's GPU"
    )
    asked, results = parser.parse_args(), set()
    logging.getLogger("taillens_probe").setLevel(logging.ERROR)
    for name, part in PARTS.items():
        print(name, flush=True)
        try:
            with tempfile.TemporaryDirectory() as folder:
                for line in part(asked, Path(folder)):
                    print(f"  {line}", flush=True)
            result, detail = "passed", ""
        except MissingError as missing:
            result, detail = "NOT RUN", f": {missing}"
        except Exception:
            result, detail = "FAILED", f"\n{traceback.format_exc()}"
        print(f"  {result}{detail}", flush=True)
        results.add(result)
    sys.exit(1 if "FAILED" in results else 3 if "NOT RUN" in results else 0)


if __name__ == "__main__":
    main()
