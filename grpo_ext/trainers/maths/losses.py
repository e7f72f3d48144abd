"""Token losses, and the weights that turn them into one number: loss = Σ weight · token loss."""

import numpy as np
import torch
from torch import Tensor

LOSS_TYPES = ("grpo", "dr_grpo", "dapo", "bnpo", "luspo")


def compute_token_weights(mask: Tensor, loss_type: str, max_completion_length: int) -> Tensor:
    """Return each token's weight in one optimizer step, from the `mask` of its rows on all ranks: (B, T) -> (B, T).

    Because the weights are fixed here, splitting rows between ranks or micro-batches, or skipping them, keeps the loss.
    """
    weights = mask.double()
    if loss_type in ("grpo", "sapo"):  # mean over each row's tokens, then over rows
        return weights / (weights.sum(dim=1, keepdim=True).clamp(min=1) * len(mask))
    if loss_type == "dr_grpo":  # a constant
        return weights / (len(mask) * max_completion_length)
    if loss_type == "luspo":  # sum over each row's tokens, then mean over rows
        return weights / len(mask)
    return weights / weights.sum().clamp(min=1)  # "dapo", "bnpo" and "cispo": mean over all tokens


def compute_clipped_loss(
    logps: Tensor,
    old_logps: Tensor,
    advantages: Tensor,
    epsilon_low: float,
    epsilon_high: float,
    delta: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return −min(ρA, clip(ρ, 1 − ε_low, 1 + ε_high)·A) for each token, and whether clipping zeroes its gradient.

    `delta` caps the first ρ, which otherwise has no bound where A < 0 (INTELLECT-2, arXiv 2505.07291).
    """
    ratio = (logps - old_logps).exp()
    unclipped, clipped = ratio * advantages, ratio.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages
    is_clipped = clipped < unclipped
    if delta is not None:
        unclipped, is_clipped = ratio.clamp(max=delta) * advantages, is_clipped | ((ratio > delta) & (advantages != 0))
    return -torch.minimum(unclipped, clipped), is_clipped


def compute_policy_gradient_loss(logps: Tensor, advantages: Tensor) -> Tensor:
    """Return −A·log π for each token."""
    return -advantages * logps


def compute_cispo_loss(logps: Tensor, old_logps: Tensor, advantages: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """Return −stopgrad(min(ρ, cap))·A·log π for each token, and whether `cap` lowers its weight."""
    ratio = (logps.detach() - old_logps).exp()
    return ratio.clamp(max=cap) * compute_policy_gradient_loss(logps, advantages), (ratio > cap) & (advantages != 0)


def compute_sapo_loss(
    logps: Tensor, old_logps: Tensor, advantages: Tensor, temperature_pos: float, temperature_neg: float
) -> tuple[Tensor, Tensor]:
    """Return −sigmoid(τ·(ρ − 1))·(4/τ)·A for each token, with τ chosen by the sign of A. No token is clipped."""
    temperatures = torch.where(advantages > 0, temperature_pos, temperature_neg)
    gates = torch.sigmoid(temperatures * ((logps - old_logps).exp() - 1)) * 4 / temperatures
    return -gates * advantages, torch.zeros_like(logps, dtype=torch.bool)


def select_high_entropy_tokens(entropy: Tensor, mask: Tensor, fraction: float) -> Tensor:
    """Return the `fraction` of `mask`'s tokens that have the highest `entropy` (arXiv 2506.01939): (B, T) -> (B, T)."""
    if not mask.any():
        return mask
    threshold = np.quantile(entropy[mask].numpy(), 1 - fraction)  # `torch.quantile` takes at most 2²⁴ values
    return mask & (entropy >= float(threshold))


def compute_row_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` over each row's `mask`: (B, T) -> (B, 1)."""
    return (values * mask).sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)


def compute_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Return ½·max((V − ret)², (clip(V, V_old ± c) − ret)²) for each token."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def compute_kl_penalty(logps: Tensor, ref_logps: Tensor) -> Tensor:
    """Return the k3 estimate of KL(π ‖ π_ref) for each token: e^d − d − 1, with d = log π_ref − log π."""
    difference = ref_logps - logps
    return difference.expm1() - difference


def compute_sampler_correction(
    old_logps: Tensor, sampler_logps: Tensor, low: float | None, high: float | None
) -> Tensor:
    """Return π_old / π_sampler for each token, clamped to [`low`, `high`].

    The sampler computes the same policy as the trainer, but with different rounding.
    """
    return (old_logps - sampler_logps).exp().clamp(low, high)
