"""Sampling of the next token from logits."""

import math

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from grpo_ext import hardware
from grpo_ext.config.fields import get_sampling_field_names
from grpo_ext.rollout.interface import Sampling

_CDF_BLOCK_SIZE = 128
_FILTER_BATCH_SIZE = 64  # rows per call, because a filter sorts in fp32, and a CUDA graph keeps its temporary memory


class TokenSampler:
    """Samples by inverting the cumulative distribution, with random numbers drawn up front for each row.

    A row's tokens then do not depend on the rest of its batch, or on the number of processes.
    """

    def __init__(self, sampling: Sampling) -> None:
        self.temperature = float(sampling.temperature)
        # Part of the cache key of a CUDA graph, which captures these values.
        self.settings = tuple(getattr(sampling, name) for name in get_sampling_field_names())
        self.filters = LogitsProcessorList()
        if sampling.top_k:
            self.filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self.filters.append(TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self.filters.append(MinPLogitsWarper(sampling.min_p))

    def __call__(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's token and log-prob, given `logits`, (rows, vocabulary), and `uniforms` in (0, 1]."""
        if hardware.has_cuda_kernels(logits.device):
            return self._sample_on_cuda(logits.contiguous(), uniforms.contiguous())
        logits = logits.float()
        if self.temperature not in (0, 1):
            logits = logits / self.temperature
        probabilities = logits.softmax(dim=1)
        if self.temperature == 0:
            tokens = logits.max(dim=1, keepdim=True).indices
        else:
            filtered = self.filters(None, logits).softmax(dim=1) if self.filters else probabilities
            tokens = invert_cdf(filtered, uniforms[:, None])
        return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()

    def _sample_on_cuda(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        from grpo_ext.kernels.cuda.logits import compute_block_lse, draw_tokens, gather_logps

        def draw_filtered(logits: Tensor, uniforms: Tensor) -> Tensor:
            filtered = self.filters(None, logits.float() / temperature)
            return draw_tokens(filtered, compute_block_lse(filtered, 1.0), uniforms, 1.0)

        temperature = self.temperature or 1.0
        block_lse = compute_block_lse(logits, temperature)
        if self.temperature == 0:
            tokens = logits.argmax(dim=1)
        elif self.filters:
            batches = logits.split(_FILTER_BATCH_SIZE), uniforms.split(_FILTER_BATCH_SIZE)
            tokens = torch.cat(list(map(draw_filtered, *batches)))
        else:
            tokens = draw_tokens(logits, block_lse, uniforms, temperature)
        return tokens, gather_logps(logits, block_lse.logsumexp(dim=1), tokens, temperature)


def invert_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return the entry of `weights` that each of `uniforms` selects: (rows, n), (rows, 1) -> (rows, 1).

    A cumulative sum over all entries is slow, so this selects a block first and then an entry of that block.
    """
    blocks = weights.unflatten(1, (-1, math.gcd(weights.size(1), _CDF_BLOCK_SIZE)))
    block, fraction = _search_cdf(blocks.sum(dim=2), uniforms)
    block_weights = blocks.gather(1, block[:, :, None].expand(-1, -1, blocks.size(2)))[:, 0]
    return block * blocks.size(2) + _search_cdf(block_weights, fraction)[0]


def _search_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry of `weights` that each of `uniforms` falls in, and its fractional offset there, in (0, 1]."""
    edges = torch.nn.functional.pad(weights.cumsum(dim=1), (1, 0))
    targets = uniforms * edges[:, -1:]
    # NaN weights search past the end; the caller sees their log-prob.
    ends = torch.searchsorted(edges, targets).clamp_(1, weights.size(1))
    lower_edges = edges.gather(1, ends - 1)
    return ends - 1, (targets - lower_edges) / (edges.gather(1, ends) - lower_edges)


def draw_uniforms(seed: int, sampling: Sampling) -> Tensor:
    """Return one prompt's random numbers, (G, max_tokens), in (0, 1]: 0 could select a token of probability 0."""
    generator = torch.Generator().manual_seed(seed)
    return 1 - torch.rand(sampling.num_generations, sampling.max_tokens, generator=generator)
