"""RLOO (Back to Basics, arXiv 2402.14740).

    R_i −= β·Σ_t (log π_old − log π_ref)
    A_i  = R_i − the mean of the group's other rewards
    loss = Σ −A_i·log π / (rows · max_completion_length)

With one update per rollout, the step's clipped loss has exactly that gradient.
Departures: β = 0, as rewards are verified, not learned; the paper divides by rows alone, which only scales the loss.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.rollout.groups import Rollout
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.maths.advantages import leave_one_out


@dataclass
class RLOOConfig(StepConfig):
    loss_type: str = "dr_grpo"
    scale_rewards: str = "none"

    kl_in_reward: ClassVar = True
    unused: ClassVar = {"scale_rewards": "RLOO does not divide by the group's standard deviation"}


class RLOOTrainer(StepTrainer):
    config_class = RLOOConfig

    def advantages(self, rollout: Rollout) -> Tensor:
        return leave_one_out(rollout.rewards - rollout.kl_penalty.sum(dim=1), rollout.num_generations)
