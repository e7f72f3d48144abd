"""Tiled bf16 attention on a CPU, within one block of a packed row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_QUERY_TILE_SIZE = 256  # each tile skips the keys after it, and its scores stay in the CPU cache
_TILE_ALIGNMENT = 32  # of a tile's sides, since oneDNN compiles a kernel for each new shape


def should_use_tiled_attention(query: Tensor, dropout: float) -> bool:
    """Return True for bf16 on a CPU, where matmuls use bf16 instructions and PyTorch's fused kernel gains nothing."""
    return query.is_cpu and query.dtype == torch.bfloat16 and not dropout


def compute_tiled_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float) -> Tensor:
    """Compute attention: (1, heads, tokens, dim) each -> (1, tokens, heads, dim).

    The queries are at the last positions of `key`, and `mask` must hide every later key from each query.
    """
    if query.size(2) <= _QUERY_TILE_SIZE:
        return _TiledAttention.apply(query, key, value, mask, scaling)
    outputs, end = [], key.size(2) - query.size(2)
    for q, tile_mask in zip(query.split(_QUERY_TILE_SIZE, dim=2), mask.split(_QUERY_TILE_SIZE, dim=2), strict=True):
        end += q.size(2)
        outputs.append(_TiledAttention.apply(q, key[:, :, :end], value[:, :, :end], tile_mask[..., :end], scaling))
    return torch.cat(outputs, dim=1)


class _TiledAttention(torch.autograd.Function):
    """Attention over one tile of queries. The backward pass recomputes the probabilities instead of saving them."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float) -> Tensor:
        (_, heads, token_count, dim), (q, k, v) = query.shape, _pad_and_group_heads(query, key, value)
        probabilities, max_scores = _compute_probabilities(q, k, mask, scaling)
        ctx.save_for_backward(query, key, value, mask, max_scores)
        ctx.scaling = scaling
        return torch.bmm(probabilities, v).view(1, heads, -1, dim)[:, :, :token_count].transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, max_scores = ctx.saved_tensors
        (_, heads, token_count, dim), key_count = query.shape, key.size(2)
        q, k, v, d_output = _pad_and_group_heads(query, key, value, gradient.transpose(1, 2))
        probabilities, _ = _compute_probabilities(q, k, mask, ctx.scaling, max_scores)
        d_scores = torch.ops.aten._softmax_backward_data(torch.bmm(d_output, v.mT), probabilities, 2, q.dtype)
        d_query = torch.bmm(d_scores, k).mul_(ctx.scaling).view(1, heads, -1, dim)[:, :, :token_count]
        d_key, d_value = torch.bmm(d_scores.mT, q).mul_(ctx.scaling), torch.bmm(probabilities.mT, d_output)
        return d_query, d_key[None, :, :key_count], d_value[None, :, :key_count], None, None


def _pad_and_group_heads(*states: Tensor) -> list[Tensor]:
    """Pad each of `states` and reshape it to (KV heads, tokens, dim). `states[1]` must be the keys.

    Query heads that share a KV head are stacked along the token axis.
    """
    _, key_heads, _, dim = states[1].shape
    padded = [
        pad(tensor, (0, 0, 0, padding)) if (padding := -tensor.size(2) % _TILE_ALIGNMENT) else tensor
        for tensor in states
    ]
    return [tensor.contiguous().view(key_heads, -1, dim) for tensor in padded]


def _compute_probabilities(
    query: Tensor, key: Tensor, mask: Tensor, scaling: float, max_scores: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the attention probabilities and each query's maximum score, which is computed if `max_scores` is None.

    Scores can be in the hundreds, where bf16 is too coarse for a softmax. A matmul accumulates in fp32, so subtracting
    the maximum inside it brings the significant scores near zero before they are rounded.
    """
    mask = pad(mask[0, 0], (0, key.size(1) - mask.size(3)), value=-torch.inf)
    mask = pad(mask, (0, 0, 0, -len(mask) % _TILE_ALIGNMENT))
    if max_scores is None:
        rounded_scores = torch.bmm(query, key.mT).view(-1, *mask.shape)
        max_scores = torch.add(mask, rounded_scores, alpha=scaling, out=rounded_scores).amax(dim=2, keepdim=True)
    offsets = (mask - max_scores).view(len(key), -1, key.size(1))
    return offsets.baddbmm_(query, key.mT, alpha=scaling).softmax(dim=2), max_scores
