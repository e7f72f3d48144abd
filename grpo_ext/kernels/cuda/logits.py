"""Triton kernels that sample from logits and compute log-probs in fp32, with no fp32 copy of the logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048  # logits for each program
_LAUNCH_OPTIONS = {"enable_fp_fusion": False}  # Triton 3.9 warns if this is left to its default


@triton.jit
def _load_block(
    logits: tl.tensor, row: tl.tensor, block: tl.tensor, vocab_size: int, temperature: float, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row.to(tl.int64) * vocab_size + columns, mask=columns < vocab_size, other=-float("inf"))
    return values.to(tl.float32) / temperature


@triton.jit
def block_lse_kernel(
    logits: tl.tensor, block_lse: tl.tensor, vocab_size: int, temperature: float, BLOCK: tl.constexpr
) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    scaled = _load_block(logits, row, block, vocab_size, temperature, BLOCK)
    maximum = tl.maximum(tl.max(scaled, 0), -1e30)  # a filter can set an entire block to -inf
    tl.store(block_lse + row * tl.num_programs(1) + block, maximum + tl.log(tl.sum(tl.exp(scaled - maximum), 0)))


@triton.jit
def _invert_cdf(log_weights: tl.tensor, uniform: tl.tensor, SIZE: tl.constexpr) -> Any:
    """Return the entry that `uniform` falls in, which never has weight 0, and how far into it `uniform` falls."""
    weights, entries = tl.exp(log_weights - tl.max(log_weights, 0)), tl.arange(0, SIZE)
    edges = tl.cumsum(weights, 0)
    target = uniform * tl.max(edges, 0)
    first_reached = tl.min(tl.where((edges >= target) & (weights > 0), entries, SIZE), 0)
    entry = tl.minimum(first_reached, tl.max(tl.where(weights > 0, entries, 0), 0))
    return entry, tl.sum(tl.where(entries == entry, 1 - (edges - target) / weights, 0.0), 0)


@triton.jit
def draw_kernel(
    logits: tl.tensor,
    block_lse: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    vocab_size: int,
    temperature: float,
    BLOCK: tl.constexpr,
    PADDED_BLOCK_COUNT: tl.constexpr,
) -> None:
    """One program selects a block of one row's vocabulary, and then a token in that block."""
    row, blocks, block_count = tl.program_id(0), tl.arange(0, PADDED_BLOCK_COUNT), tl.cdiv(vocab_size, BLOCK)
    lse = tl.load(block_lse + row * block_count + blocks, mask=blocks < block_count, other=-float("inf"))
    block, fraction = _invert_cdf(lse, tl.load(uniforms + row), PADDED_BLOCK_COUNT)
    offset, _ = _invert_cdf(_load_block(logits, row, block, vocab_size, temperature, BLOCK), fraction, BLOCK)
    tl.store(tokens + row, block * BLOCK + offset)


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    lse: tl.tensor,
    tokens: tl.tensor,
    logp_gradient: tl.tensor,
    vocab_size: int,
    temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    probabilities = tl.exp(_load_block(logits, row, block, vocab_size, temperature, BLOCK) - tl.load(lse + row))
    is_token = tl.where(columns == tl.load(tokens + row), 1.0, 0.0)
    gradient = (is_token - probabilities) * (tl.load(logp_gradient + row) / temperature)
    tl.store(logits + row.to(tl.int64) * vocab_size + columns, gradient, mask=columns < vocab_size)


def _get_grid(logits: Tensor) -> tuple[int, int]:
    return logits.size(0), (logits.size(1) + _BLOCK - 1) // _BLOCK


def _allocate_block_lse(logits: Tensor, temperature: float) -> Tensor:
    return logits.new_empty(_get_grid(logits), dtype=torch.float32)


@torch.library.custom_op("grpo_ext::compute_block_lse", mutates_args=())
def compute_block_lse(logits: Tensor, temperature: float) -> Tensor:
    """Return the log-sum-exp of each block of contiguous `logits / temperature`: (rows, blocks)."""
    block_lse = _allocate_block_lse(logits, temperature)
    block_lse_kernel[_get_grid(logits)](logits, block_lse, logits.size(1), temperature, _BLOCK, **_LAUNCH_OPTIONS)
    return block_lse


def _allocate_tokens(logits: Tensor, *others: object) -> Tensor:
    return logits.new_empty(logits.size(0), dtype=torch.long)


@torch.library.custom_op("grpo_ext::draw_tokens", mutates_args=())
def draw_tokens(logits: Tensor, block_lse: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """Invert the cumulative distribution of each row of contiguous `logits` at its entry of `uniforms`."""
    tokens, padded_count = _allocate_tokens(logits), triton.next_power_of_2(block_lse.size(1) + 1)
    draw_kernel[len(logits),](
        logits, block_lse, uniforms, tokens, logits.size(1), temperature, _BLOCK, padded_count, **_LAUNCH_OPTIONS
    )
    return tokens


@torch.library.custom_op("grpo_ext::write_logit_gradient", mutates_args=("logits",))
def write_logit_gradient(logits: Tensor, lse: Tensor, tokens: Tensor, gradient: Tensor, temperature: float) -> None:
    """Overwrite contiguous `logits` with their gradient, given the `gradient` of the log-probs of `tokens`."""
    gradient_kernel[_get_grid(logits)](
        logits, lse, tokens, gradient, logits.size(1), temperature, _BLOCK, **_LAUNCH_OPTIONS
    )


compute_block_lse.register_fake(_allocate_block_lse)
draw_tokens.register_fake(_allocate_tokens)


def gather_logps(logits: Tensor, lse: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return logits.gather(1, tokens[:, None])[:, 0].float() / temperature - lse


class TokenLogps(torch.autograd.Function):
    """Computes the log-probs of `tokens`: (tokens, vocabulary), (tokens,) -> (tokens,).

    The backward pass overwrites `logits` with their gradient.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        logits, tokens = logits.contiguous(), tokens.contiguous()
        lse = compute_block_lse(logits, temperature).logsumexp(dim=1)
        ctx.save_for_backward(logits, lse, tokens)
        ctx.temperature = temperature
        return gather_logps(logits, lse, tokens, temperature)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, lse, tokens = ctx.saved_tensors
        write_logit_gradient(logits.detach(), lse, tokens, gradient.contiguous(), ctx.temperature)
        return logits.detach(), None, None
