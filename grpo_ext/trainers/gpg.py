"""GPG (Group Policy Gradient, arXiv 2504.02546).

    A_i  = (R_i − μ) / F_norm            F_norm = 1, or σ + 1e-4 with scale_rewards="group"
    loss = α · mean over all tokens of  −A_i · log π

There is no ratio, clip or KL. α = groups / valid groups compensates for groups of equal rewards, whose tokens stay in
the denominator. While the fraction of valid groups is below `valid_threshold`, new prompts are sampled.

Departures from the authors' code: α, the token mean and the pool of valid groups are global, not per micro-batch or
rank; with no valid group α = 1, not infinite; after `max_rounds` we train on the groups we have instead of failing.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.rollout.dynamic_sampling import Refill
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.maths.advantages import gpg_alpha
from grpo_ext.trainers.maths.losses import compute_policy_gradient_loss
from grpo_ext.validation import Count, Share


@dataclass
class GPGConfig(StepConfig):
    loss_type: str = "dapo"
    scale_rewards: str = "none"
    warmup_steps: float = 0.03  # a value below 1 is a fraction of all steps

    valid_threshold: float = 0.6  # 0 disables resampling
    max_rounds: int = 20

    unused: ClassVar = {
        **dict.fromkeys(
            ("updates_per_step", "num_iterations", "epsilon", "epsilon_high"),
            "GPG has no ratio to clip, and so makes one update per rollout",
        ),
        "multi_objective_aggregation": "GPG finds its valid groups from the sum of the rewards",
    }
    bounds: ClassVar = {"valid_threshold": Share, "max_rounds": Count}


class GPGTrainer(StepTrainer):
    config_class = GPGConfig

    def refill(self) -> Refill:
        return Refill(RolloutGroup.has_signal, self.args.valid_threshold, self.args.max_rounds, trains_on_rejected=True)

    def advantages(self, rollout: Rollout) -> Tensor:
        alpha = self.step_metrics["alpha"] = gpg_alpha(rollout.rewards, self.args.num_generations)
        return alpha * super().advantages(rollout)

    def token_loss(self, logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return compute_policy_gradient_loss(logps, advantages), torch.zeros_like(logps, dtype=torch.bool)
