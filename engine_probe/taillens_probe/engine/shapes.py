"""The dimensions of a Llama, and the named ones that run with random weights."""

from dataclasses import dataclass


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


SHAPES = {
    "micro": Shape(layers=2, hidden=64, intermediate=128, heads=4, kv_heads=2, head_size=16, vocab=256),
    "tiny": Shape(layers=3, hidden=192, intermediate=512, heads=3, kv_heads=1, head_size=64, vocab=1024),
    "135m": Shape(30, 576, 1536, heads=9, kv_heads=3, head_size=64, vocab=49_152, tied=True),
    "1b": Shape(16, 2048, 8192, heads=32, kv_heads=8, head_size=64, vocab=128_256, tied=True),
    "8b": Shape(32, 4096, 14_336, heads=32, kv_heads=8, head_size=128, vocab=128_256),
}
