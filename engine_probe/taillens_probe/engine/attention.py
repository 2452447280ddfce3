"""Attention over a paged KV cache, for a step whose sequences are laid end to end as rows.

The rows are: one for each single-token chunk, then the longer chunks, then padding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from taillens_probe.engine.blocks import blocks_for
from taillens_probe.engine.sequence import Batch, Chunk
from taillens_probe.engine.settings import BLOCK_SIZE


@dataclass(frozen=True)
class _Prefill:
    rows: slice
    blocks: Tensor
    length: int
    mask: Tensor | None  # None when the chunk starts its sequence, and plain causal attention will do


class Layout:
    """Where each row's token sits in its sequence and in the cache. Built once a step, for all layers."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        singles = [chunk for chunk in batch.chunks if chunk.count == 1]
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        last_row = {}
        self.prefills: list[_Prefill] = []
        for chunk in singles + [chunk for chunk in batch.chunks if chunk.count > 1]:
            if chunk.count > 1:
                rows = slice(len(tokens), len(tokens) + chunk.count)
                self.prefills.append(_Prefill(rows, tensor(_pages(chunk)), chunk.end, _mask(chunk, device)))
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            blocks += [chunk.sequence.blocks[at // BLOCK_SIZE] for at in range(chunk.start, chunk.end)]
            last_row[chunk] = len(tokens) - 1

        self.real_rows = len(tokens)
        self.tokens = tensor(tokens + [0] * batch.padding)
        self.positions = tensor(positions + [0] * batch.padding)
        self.blocks = tensor(blocks)
        self.offsets = self.positions[: self.real_rows] % BLOCK_SIZE
        self.sampled_rows = tensor([last_row[chunk] for chunk in batch.chunks if chunk.samples])

        self.singles = len(singles)
        self.pages = tensor([block for chunk in singles for block in _pages(chunk)])
        self.page_rows = tensor([row for row, chunk in enumerate(singles) for _ in _pages(chunk)])
        filled = tensor([chunk.end - at for chunk in singles for at in range(0, chunk.end, BLOCK_SIZE)])
        self.unfilled = torch.arange(BLOCK_SIZE, device=device) >= filled[:, None, None, None]


def _pages(chunk: Chunk) -> list[int]:
    return chunk.sequence.blocks[: blocks_for(chunk.end)]


def _mask(chunk: Chunk, device: torch.device) -> Tensor | None:
    if not chunk.start:
        return None
    return torch.ones(chunk.count, chunk.end, dtype=torch.bool, device=device).tril(chunk.start)


def attend(query: Tensor, key: Tensor, value: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    """Inputs are (rows, heads, size), and the cache is (2, blocks, KV heads, BLOCK_SIZE, size)."""
    keys, values = cache[0], cache[1]
    keys[layout.blocks, :, layout.offsets] = key[: layout.real_rows]
    values[layout.blocks, :, layout.offsets] = value[: layout.real_rows]
    output = torch.zeros_like(query)
    if layout.singles:
        output[: layout.singles] = _decode(query[: layout.singles], keys, values, layout)
    for prefill in layout.prefills:
        output[prefill.rows] = _prefill(query[prefill.rows], keys, values, prefill)
    return output


def _prefill(query: Tensor, keys: Tensor, values: Tensor, prefill: _Prefill) -> Tensor:
    def gather(pages: Tensor) -> Tensor:
        context = pages[prefill.blocks].transpose(0, 1).flatten(1, 2)[:, : prefill.length]
        return context.repeat_interleave(query.shape[1] // pages.shape[1], dim=0)[None]

    output = scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        gather(keys),
        gather(values),
        prefill.mask,
        is_causal=prefill.mask is None,
    )
    return output[0].transpose(0, 1)


def _decode(query: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> Tensor:
    """Scores each page alone and merges the softmax by row, so that nothing is padded to the longest."""
    rows, _, size = query.shape
    owners = layout.page_rows
    grouped = query.view(rows, keys.shape[1], -1, size) * size**-0.5
    scores = (grouped.index_select(0, owners) @ keys.index_select(0, layout.pages).mT).float()
    scores.masked_fill_(layout.unfilled, -torch.inf)

    page_peaks = scores.amax(-1)
    peaks = page_peaks.new_full(grouped.shape[:3], -torch.inf)
    peaks.scatter_reduce_(0, owners[:, None, None].expand_as(page_peaks), page_peaks, "amax")
    weights = (scores - peaks.index_select(0, owners)[..., None]).exp_()
    totals = torch.zeros_like(peaks).index_add_(0, owners, weights.sum(-1))
    weighted = (weights.to(values.dtype) @ values.index_select(0, layout.pages)).float()
    sums: Tensor = weighted.new_zeros(grouped.shape).index_add_(0, owners, weighted)
    return sums.div_(totals[..., None]).to(query.dtype).view_as(query)
