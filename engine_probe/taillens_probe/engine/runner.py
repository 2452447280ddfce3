"""Runs a batch through the model, and samples."""

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from taillens_probe.engine.attention import Layout
from taillens_probe.engine.blocks import blocks_for
from taillens_probe.engine.sequence import Batch, Sequence
from taillens_probe.engine.settings import BLOCK_SIZE, Settings, SetupError
from taillens_probe.engine.weights import PRECISIONS, Model
from taillens_probe.probe import Probe
from taillens_probe.version import __version__

# Not cuDNN's, which compiles a kernel for each new length: that would look like a stall.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ModelRunner:
    def __init__(self, model: Model, settings: Settings) -> None:
        shape = model.network.shape
        self.max_length = shape.max_length
        self.vocab_size = shape.vocab
        self._model = model
        blocks = settings.kv_cache_tokens // BLOCK_SIZE
        size = (shape.layers, 2, blocks, shape.kv_heads, BLOCK_SIZE, shape.head_size)
        try:
            self._cache = torch.zeros(size, dtype=PRECISIONS[model.precision], device=model.device)
        except RuntimeError:
            raise SetupError(f"The KV cache does not fit on {model.device}: lower kv_cache_tokens.") from None
        self._warm_up(min(128, blocks * BLOCK_SIZE))

    def select_device(self) -> None:
        if self._model.device.type == "cuda":
            torch.cuda.set_device(self._model.device)

    def run(self, batch: Batch, on_gpu: AbstractContextManager[None]) -> list[int]:
        try:
            return self._run(batch, on_gpu)
        except torch.OutOfMemoryError:
            tokens = sum(chunk.count for chunk in batch.chunks)
            raise SetupError(
                f"A step of {tokens:,} tokens does not fit on {self._model.device}: "
                "lower max_num_batched_tokens or kv_cache_tokens."
            ) from None

    @torch.inference_mode()
    def _run(self, batch: Batch, on_gpu: AbstractContextManager[None]) -> list[int]:
        layout = Layout(batch, self._model.device)
        with sdpa_kernel(_ATTENTION), on_gpu:
            logits = self._model.network(layout, self._cache).float()
        sampled = [chunk.sequence for chunk in batch.chunks if chunk.samples]
        chosen = logits.argmax(-1)
        for row, sequence in enumerate(sampled):
            if sequence.temperature:
                chosen[row] = _draw(logits[row], sequence)
        tokens: list[int] = chosen.tolist()
        return tokens

    def _warm_up(self, length: int) -> None:
        """The first calls load kernels and grow the allocator, which must not count against a request."""
        sequence = Sequence("warm-up", [0] * length, 1)
        sequence.blocks = list(range(blocks_for(length)))
        for count in (length // 2, length // 2 - 1, 1):
            batch = Batch()
            batch.add(sequence, count)
            self.run(batch, nullcontext())
            sequence.computed += count


def _draw(logits: torch.Tensor, sequence: Sequence) -> torch.Tensor:
    """Seeded by position, so that the draw does not depend on who shares the batch."""
    generator = torch.Generator(logits.device).manual_seed(hash((sequence.seed, len(sequence.tokens))))
    probabilities = ((logits - logits.max()) / max(sequence.temperature, 1e-6)).softmax(-1)
    return torch.multinomial(probabilities, 1, generator=generator)[0]


def open_probe(model: Model, settings: Settings, conditions: dict[str, str], **outputs: Any) -> Probe:
    on_gpu = model.device.type == "cuda"
    threads = torch.get_num_threads()
    cpu = f"{platform.machine()} CPU, {threads} thread{'s' if threads > 1 else ''}"
    described = {
        "hardware": f"1 x {torch.cuda.get_device_name(model.device)}" if on_gpu else cpu,
        "precision": model.precision,
        "engine_version": __version__,
    }
    return Probe(
        reset_peak=True,  # nothing else in this engine reads it
        model=model.name,
        engine="taillens",
        conditions=settings.conditions() | described | conditions,
        cuda_events=on_gpu,
        **outputs,
    )
