"""SAPO (Soft Adaptive Policy Optimization, arXiv 2511.20347).

    A_i  = (R_i − μ) / (σ + 1e-4)
    f(ρ) = sigmoid(τ·(ρ − 1))·4/τ            τ = 1 where A > 0, else 1.05
    loss = mean over rows of the mean over tokens of  −f(ρ)·A

with 4 updates per rollout and no KL. The gate replaces the clip: a token's gradient decays smoothly as ρ leaves 1.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.maths.losses import LOSS_TYPES, compute_sapo_loss


@dataclass
class SAPOConfig(StepConfig):
    loss_type: str = "grpo"
    updates_per_step: int = 4
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05

    loss_types: ClassVar = (*LOSS_TYPES, "sapo")
    unused: ClassVar = {
        **dict.fromkeys(("epsilon", "epsilon_high"), "SAPO's gate replaces the clip"),
        **dict.fromkeys(("sapo_temperature_pos", "sapo_temperature_neg"), None),
    }


class SAPOTrainer(StepTrainer):
    config_class = SAPOConfig

    def token_loss(self, logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        temperatures = self.args.sapo_temperature_pos, self.args.sapo_temperature_neg
        return compute_sapo_loss(logps, old_logps, advantages, *temperatures)
