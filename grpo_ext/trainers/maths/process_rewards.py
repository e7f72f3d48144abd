"""PRIME's implicit process rewards, from q = log π_φ − log π_ref for each token. Results are 0 outside `mask`."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from grpo_ext.trainers.maths.losses import compute_row_mean
from grpo_ext.trainers.maths.returns import discounted_returns


def compute_prm_loss(logps: Tensor, ref_logps: Tensor, mask: Tensor, labels: Tensor, beta: float) -> Tensor:
    """Return BCE(sigmoid(β·Σ_t q_t), y) for each row: (B, T) each and (B,) -> (B,)."""
    scores = beta * ((logps - ref_logps) * mask).sum(dim=1)
    return binary_cross_entropy_with_logits(scores, labels, reduction="none")


def compute_process_rewards(log_ratios: Tensor, mask: Tensor) -> Tensor:
    """Return p = q / (the largest |Σ_{s≥t} q_s| of any row and token + 1e-6)."""
    return log_ratios * mask / (discounted_returns(log_ratios, mask, gamma=1).abs().max() + 1e-6)


def compute_process_advantages(rewards: Tensor, mask: Tensor, num_generations: int) -> Tensor:
    """Return (G·p_it − Σ_j p̄_j) / (G − 1), where p̄_j is row j's mean. G excludes rows with no token in `mask`."""
    total = compute_row_mean(rewards, mask).view(-1, num_generations, 1).sum(dim=1, keepdim=True)
    rewards, mask = (tensor.view(-1, num_generations, mask.size(1)) for tensor in (rewards, mask))  # (P, G, T)
    group_size = mask.any(dim=2, keepdim=True).sum(dim=1, keepdim=True)
    return torch.where(mask & (group_size > 1), (group_size * rewards - total) / (group_size - 1), 0.0).flatten(0, 1)


def compute_ranking_accuracy(scores: Tensor, labels: Tensor, num_generations: int) -> float:
    """Return the fraction of (correct, incorrect) pairs within a group in which the correct row scores higher.

    A tie counts as one half. The result is NaN if there is no such pair.
    """
    scores, labels = scores.view(-1, num_generations, 1), labels.view(-1, num_generations, 1)
    margins = (scores - scores.mT)[labels > labels.mT]
    return (margins.sign().mean().item() + 1) / 2
