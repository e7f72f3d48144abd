"""Token log-probs in fp32, computed without an fp32 copy of the logits."""

from typing import Any

import torch
from torch import Tensor

from grpo_ext import hardware

_CPU_TILE_SIZE = 2**19  # logits per tile, few enough to stay in the CPU cache
_DEVICE_TILE_SIZE = 2**26  # logits per tile, many so that few kernels are launched


def compute_token_logps(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Return the log-probs of `tokens` under `logits / temperature`: (tokens, vocabulary), (tokens,) -> (tokens,).

    The backward pass overwrites `logits` with their gradient.
    """
    if hardware.has_cuda_kernels(logits.device):
        from grpo_ext.kernels.cuda.logits import TokenLogps

        return TokenLogps.apply(logits, tokens, temperature)
    return _TokenLogps.apply(logits, tokens[:, None], temperature)[:, 0]


class _TokenLogps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, tokens)
        ctx.temperature = temperature
        logps = torch.empty_like(tokens, dtype=torch.float32)
        for tile, tile_tokens, tile_logps in _split_into_tiles(logits, tokens, logps):
            torch.gather(_apply_temperature(tile, temperature).log_softmax(dim=1), 1, tile_tokens, out=tile_logps)
        return logps

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, tokens = ctx.saved_tensors
        for tile, tile_tokens, weight in _split_into_tiles(logits.detach(), tokens, gradient / ctx.temperature):
            probabilities = _apply_temperature(tile, ctx.temperature).softmax(dim=1)
            tile.copy_(probabilities.mul_(-weight).scatter_add_(1, tile_tokens, weight))
            del probabilities  # free it before the next tile is allocated
        return logits.detach(), None, None


def _apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _split_into_tiles(logits: Tensor, *others: Tensor) -> Any:
    tile_size = _CPU_TILE_SIZE if logits.is_cpu else _DEVICE_TILE_SIZE
    rows_per_tile = max(tile_size // logits.size(1), torch.get_num_threads())  # softmax parallelizes over rows
    return zip(*(tensor.split(rows_per_tile) for tensor in (logits, *others)), strict=True)
