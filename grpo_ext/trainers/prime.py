"""PRIME (Process Reinforcement through Implicit Rewards, arXiv 2502.01456).

The policy, a process reward model π_φ and a frozen π_ref start from one checkpoint.
The label y is 1 for a correct answer, else 0.

    keep groups with 0.2 ≤ mean(y) ≤ 0.8, and sample new prompts to replace the rest
    q_t = log π_φ − log π_ref
    π_φ:    mean over rows of  BCE(sigmoid(0.05·Σ_t q_t), y)
    p_t = q_t / (max |Σ_{s≥t} q_s| + 1e-6)                          q from before that update
    A_t = whiten(leave-one-out(R) + Σ_{s≥t} leave-one-out(p)_s)
    policy: mean over all tokens of  −min(ρA, clip(ρ, 1 ± 0.2)·A)

This follows the authors' code, which normalizes p and whitens A where their pseudocode does neither.
Departures: the outcome is the shared reward R, which is y unless rewards are added; the maximum and the token mean are
global, not per rank or micro-batch; the full rollout is scored before π_φ is updated; after `max_rounds` we train
on the accepted groups.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.models.cloning import clone_frozen_policy, clone_policy
from grpo_ext.rollout.dynamic_sampling import Refill
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.trainers.arguments import require_accuracy_index
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.maths.advantages import leave_one_out
from grpo_ext.trainers.maths.process_rewards import (
    compute_prm_loss,
    compute_process_advantages,
    compute_process_rewards,
    compute_ranking_accuracy,
)
from grpo_ext.trainers.maths.returns import discounted_returns, whiten
from grpo_ext.trainers.second_model import SecondModel
from grpo_ext.validation import Count, InputError, NonNegative, Positive, Share


@dataclass
class PRIMEConfig(StepConfig):
    loss_type: str = "dapo"
    scale_rewards: str = "none"
    updates_per_step: int = 4
    learning_rate: float = 5e-7

    prm_beta: float = 0.05
    prm_learning_rate: float | None = None  # by default twice the policy's
    prm_max_grad_norm: float = 10.0
    accuracy_lower: float = 0.2  # bounds of 0 and 1 disable the filter
    accuracy_upper: float = 0.8
    max_rounds: int = 10

    second_models: ClassVar = 1
    needs_reference: ClassVar = True
    unused: ClassVar = {
        "scale_rewards": "PRIME whitens its advantages over the full rollout",
        "sync_ref_model": "PRIME's process rewards are measured against a frozen reference",
    }
    bounds: ClassVar = {
        "prm_beta": Positive,
        "prm_learning_rate": NonNegative | None,
        "prm_max_grad_norm": NonNegative,
        "accuracy_lower": Share,
        "accuracy_upper": Share,
        "max_rounds": Count,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prm_learning_rate is None:
            self.prm_learning_rate = 2 * self.learning_rate
        lower, upper, group_size = self.accuracy_lower, self.accuracy_upper, self.num_generations
        if not any(lower <= correct_count / group_size <= upper for correct_count in range(group_size + 1)):
            raise InputError(
                f"With num_generations={group_size}, no group can have an accuracy between accuracy_lower={lower} and "
                f"accuracy_upper={upper}; widen the range or raise num_generations."
            )


def prime_returns(outcomes: Tensor, process: Tensor, mask: Tensor, num_generations: int) -> Tensor:
    """Return each token's return, (B, T), from the `outcomes`, (B,), and the `process` rewards, (B, T).

    Each has its leave-one-out baseline subtracted, and the process rewards are summed to the end of the row.
    """
    process_returns = discounted_returns(compute_process_advantages(process, mask, num_generations), mask, gamma=1)
    return (leave_one_out(outcomes, num_generations)[:, None] + process_returns) * mask


class PRIMETrainer(StepTrainer):
    config_class = PRIMEConfig

    @classmethod
    def accuracy_index(cls, args: PRIMEConfig, names: list[str]) -> int:
        return require_accuracy_index(args, names, "PRIME learns from correctness labels")

    def set_up(self) -> None:
        args = self.args
        build_model = partial(clone_policy, args=args)
        self.prm = SecondModel(self, "prm", build_model, args.prm_learning_rate, args.prm_max_grad_norm)
        # π_ref is computed as π_φ is, so that q starts at exactly 0: `compute_process_rewards` would amplify noise.
        if self.ref_model is None:
            self.ref_model: Any = clone_frozen_policy(self.model, args)

    def refill(self) -> Refill:
        def is_accepted(group: RolloutGroup) -> bool:
            lower, upper = self.args.accuracy_lower, self.args.accuracy_upper
            if group.correct.isnan().all():  # no accuracy scores, as in a group from another task
                return group.has_signal() or (lower, upper) == (0, 1)
            return lower <= group.correct.nanmean().item() <= upper

        return Refill(is_accepted, share=1.0, max_rounds=self.args.max_rounds, trains_on_rejected=False)

    def advantages(self, rollout: Rollout) -> Tensor:
        mask, group_size, metrics = rollout.scored_mask, rollout.num_generations, self.step_metrics
        assert rollout.ref_logps is not None
        log_ratios = self.prm.score(rollout) - rollout.ref_logps

        labels = torch.where(mask.any(dim=1), rollout.correct, torch.nan)
        loss_function = partial(compute_prm_loss, beta=self.args.prm_beta)
        metrics["prm_loss"] = self.prm.fit(rollout, ~labels.isnan(), loss_function, rollout.ref_logps, mask, labels)
        metrics["prm_accuracy"] = compute_ranking_accuracy(log_ratios.sum(dim=1), labels, group_size)
        metrics["prm_log_ratio"] = log_ratios[mask].abs().mean().item()
        return whiten(prime_returns(rollout.rewards, compute_process_rewards(log_ratios, mask), mask, group_size), mask)
