"""Llama. The modules have Hugging Face's names, so that its weights load as they are."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from taillens_probe.engine.attention import Layout, attend

Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's scaling of the low frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    max_length: int = 131_072
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    tied: bool = False


# These run with random weights.
SHAPES = {
    "micro": Shape(layers=2, hidden=64, intermediate=128, heads=4, kv_heads=2, head_size=16, vocab=256),
    "tiny": Shape(layers=3, hidden=192, intermediate=512, heads=3, kv_heads=1, head_size=64, vocab=1024),
    "135m": Shape(30, 576, 1536, heads=9, kv_heads=3, head_size=64, vocab=49_152, tied=True),
    "1b": Shape(16, 2048, 8192, heads=32, kv_heads=8, head_size=64, vocab=128_256, tied=True),
    "8b": Shape(32, 4096, 14_336, heads=32, kv_heads=8, head_size=128, vocab=128_256),
}


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.q_proj = nn.Linear(shape.hidden, shape.heads * shape.head_size, bias=False)
        self.k_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_size, bias=False)
        self.v_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_size, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_size, shape.hidden, bias=False)

    def forward(self, hidden: Tensor, rotation: Rotation, cache: Tensor, layout: Layout) -> Tensor:
        query, key, value = (
            project(hidden).view(len(hidden), -1, self.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = attend(_rotate(query, rotation), _rotate(key, rotation), value, cache, layout)
        output: Tensor = self.o_proj(attended.flatten(1))
        return output


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.up_proj = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.down_proj = nn.Linear(shape.intermediate, shape.hidden, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(silu(self.gate_proj(hidden), inplace=True).mul_(self.up_proj(hidden)))
        return output


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.mlp = FeedForward(shape)

    def forward(self, hidden: Tensor, rotation: Rotation, cache: Tensor, layout: Layout) -> Tensor:
        hidden += self.self_attn(self.input_layernorm(hidden), rotation, cache, layout)
        hidden += self.mlp(self.post_attention_layernorm(hidden))
        return hidden


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, shape.norm_eps)
        self.lm_head = None if shape.tied else nn.Linear(shape.hidden, shape.vocab, bias=False)
        self._frequencies = _frequencies(shape)

    def forward(self, layout: Layout, cache: Tensor) -> Tensor:
        """The logits of the rows that sample a token."""
        hidden = self.embed_tokens(layout.tokens)
        self._frequencies = self._frequencies.to(hidden.device)
        angles = (layout.positions[:, None, None] * self._frequencies).repeat(1, 1, 2)
        rotation = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            hidden = layer(hidden, rotation, layer_cache, layout)
        return linear(self.norm(hidden[layout.sampled_rows]), (self.lm_head or self.embed_tokens).weight)


def _frequencies(shape: Shape) -> Tensor:
    exponents = torch.arange(0, shape.head_size, 2, dtype=torch.float32, device="cpu") / shape.head_size
    frequencies: Tensor = 1.0 / shape.rope_theta**exponents
    if scaling := shape.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    return frequencies


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * rotation[0] + torch.cat((-second, first), dim=-1) * rotation[1]
