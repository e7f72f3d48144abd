"""GSPO (Group Sequence Policy Optimization, arXiv 2507.18071).

    A_i  = (R_i − μ) / (σ + 1e-4)
    s_i  = exp(mean over tokens of log ρ)
    loss = mean over rows of  −min(s·A, clip(s, 1 − 0.0003, 1 + 0.0004)·A)

with 4 updates per rollout and no KL.
"""

from dataclasses import dataclass

from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.maths.losses import compute_row_mean


@dataclass
class GSPOConfig(StepConfig):
    loss_type: str = "grpo"
    epsilon: float = 3e-4
    epsilon_high: float | None = 4e-4
    updates_per_step: int = 4


class GSPOTrainer(StepTrainer):
    config_class = GSPOConfig

    def token_loss(self, logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return super().token_loss(compute_row_mean(logps, mask), compute_row_mean(old_logps, mask), advantages, mask)
