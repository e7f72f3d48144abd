"""CISPO (MiniMax-M1, arXiv 2506.13585).

    A_i  = (R_i − μ) / (σ + 1e-4)
    loss = mean over all tokens of  −stopgrad(min(ρ, 5))·A·log π

The cap limits a token's weight and never removes its gradient. As in TRL, `epsilon_high` is the cap itself.
Departures: 4 updates per rollout; none of the dynamic sampling or length penalty that the paper takes from DAPO.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.maths.losses import LOSS_TYPES, compute_cispo_loss
from grpo_ext.validation import Positive


@dataclass
class CISPOConfig(StepConfig):
    loss_type: str = "dapo"
    epsilon: float = 1.0  # a lower clip at 0
    epsilon_high: float | None = 5.0
    updates_per_step: int = 4

    loss_types: ClassVar = (*LOSS_TYPES, "cispo")
    unused: ClassVar = {"epsilon": "CISPO has no lower clip, and epsilon_high is its cap"}
    bounds: ClassVar = {"epsilon_high": Annotated[Positive, Field(ge=1)]}


class CISPOTrainer(StepTrainer):
    config_class = CISPOConfig

    def token_loss(self, logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return compute_cispo_loss(logps, old_logps, advantages, cap=self.epsilon_high)
