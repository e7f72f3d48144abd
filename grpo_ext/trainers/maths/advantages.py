"""Group-relative advantages of scalar rewards."""

import torch
from torch import Tensor

STD_EPSILON = 1e-4


def has_signal(rewards: Tensor, num_generations: int) -> Tensor:
    """Flag prompts whose completions scored differently: (B,) -> (P,).

    This compares maximum and minimum, because the computed standard deviation of equal numbers need not be zero.
    """
    groups = rewards.view(-1, num_generations)
    unscored = groups.isnan()
    return groups.masked_fill(unscored, -torch.inf).amax(dim=1) > groups.masked_fill(unscored, torch.inf).amin(dim=1)


def group_advantages(rewards: Tensor, num_generations: int, scale: bool) -> Tensor:
    """Return R − μ, divided by σ + 1e-4 if `scale`, with Bessel's correction: (B,) -> (B,).

    Unscored rows and groups without signal get exactly zero, which lets the update skip them.
    """
    groups = rewards.view(-1, num_generations)
    advantages = groups - groups.nanmean(dim=1, keepdim=True)
    if scale:
        scored_count = (~groups.isnan()).sum(dim=1, keepdim=True)
        std = (advantages.square().nansum(dim=1, keepdim=True) / (scored_count - 1)).sqrt()
        advantages = advantages / (std + STD_EPSILON)
    is_valid = has_signal(rewards, num_generations)[:, None] & ~groups.isnan()
    return torch.where(is_valid, advantages, 0.0).flatten()


def compute_scaled_advantages(rewards: Tensor, num_generations: int, scale_rewards: str, is_trained: Tensor) -> Tensor:
    """Return R − μ, divided by σ + 1e-4 of the "group" or the "batch" unless `scale_rewards` is "none": (B,) -> (B,).

    The batch is the scored rows of `is_trained`, which leaves out the groups that only pad a rollout.
    """
    advantages = group_advantages(rewards, num_generations, scale=scale_rewards == "group")
    batch_rewards = rewards[is_trained & ~rewards.isnan()]
    if scale_rewards == "batch" and len(batch_rewards) > 1:
        return advantages / (batch_rewards.std() + STD_EPSILON)
    return advantages


def sum_normalized_scores(scores: Tensor, weights: Tensor, num_generations: int) -> Tensor:
    """Return the weighted sum of each function's group-normalized `scores` (GDPO, arXiv 2601.05242): (B, K) -> (B,).

    A row that no function scored stays NaN.
    """
    normalized = torch.stack([group_advantages(column, num_generations, scale=True) for column in scores.T], dim=1)
    return torch.where(scores.isnan().all(dim=1), torch.nan, (normalized * weights).sum(dim=1))


def leave_one_out(rewards: Tensor, num_generations: int) -> Tensor:
    """Return R minus the mean of the group's other scored rows, which is (R − μ)·G / (G − 1): (B,) -> (B,)."""
    group_size = (~rewards.isnan()).view(-1, num_generations).sum(dim=1).repeat_interleave(num_generations)
    return group_advantages(rewards, num_generations, scale=False) * group_size / (group_size - 1).clamp(min=1)


def gpg_alpha(rewards: Tensor, num_generations: int) -> float:
    """Return GPG's α: the group count over the count of groups with signal, or 1 if none has signal (zero gradient)."""
    valid = has_signal(rewards, num_generations)
    return len(valid) / int(valid.sum()) if valid.any() else 1.0
