"""REINFORCE++ (arXiv 2501.03262): PPO without a critic.

    r_t  = R·[t is the last token] − β·(log π_old − log π_ref)
    A_t  = whiten(Σ_{s≥t} γ^(s−t)·r_s)      over the full rollout
    loss = mean over all tokens of  −min(ρA, clip(ρ, 1 ± 0.2)·A)

Departure: β = 0, as for PPO.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.rollout.groups import Rollout
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.maths.returns import discounted_returns, token_rewards, whiten
from grpo_ext.validation import Share


@dataclass
class ReinforcePPConfig(StepConfig):
    loss_type: str = "dapo"
    scale_rewards: str = "none"
    updates_per_step: int = 4
    gamma: float = 1.0

    kl_in_reward: ClassVar = True
    compares_within_groups: ClassVar = False
    unused: ClassVar = {"scale_rewards": "REINFORCE++ whitens its advantages over the full rollout"}
    bounds: ClassVar = {"gamma": Share}


class ReinforcePPTrainer(StepTrainer):
    config_class = ReinforcePPConfig

    def advantages(self, rollout: Rollout) -> Tensor:
        mask = rollout.scored_mask
        rewards = token_rewards(rollout.rewards, rollout.kl_penalty, mask)
        return whiten(discounted_returns(rewards, mask, self.args.gamma), mask)
