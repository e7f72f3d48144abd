"""GRPO (DeepSeekMath, arXiv 2402.03300).

    A_i  = (R_i − μ) / (σ + 1e-4)
    loss = mean over rows of the mean over tokens of  −min(ρA, clip(ρ, 1 ± 0.2)·A) + β·k3

with β = 0.04 and one update per rollout. Departure: rewards come from reward functions, not a learned model.
As in TRL, a `loss_type` of "cispo" or "sapo" replaces the clipped loss with that algorithm's.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from grpo_ext.config.schedule import list_field_values
from grpo_ext.config.step_config import StepConfig
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.cispo import CISPOConfig
from grpo_ext.trainers.maths.losses import LOSS_TYPES, compute_cispo_loss, compute_sapo_loss
from grpo_ext.validation import validate_value

_SAPO_FIELDS = ("sapo_temperature_pos", "sapo_temperature_neg")
_CLIP_FIELDS_REPLACED_BY = {"cispo": ("epsilon",), "sapo": ("epsilon", "epsilon_high")}


@dataclass
class GRPOConfig(StepConfig):
    loss_type: str = "grpo"
    beta: float = 0.04

    loss_types: ClassVar = (*LOSS_TYPES, "cispo", "sapo")

    @classmethod
    def get_unused_fields(cls, loss_type: str) -> dict[str, str]:
        reason = f"loss_type={loss_type} replaces the clip"
        reasons = super().get_unused_fields(loss_type) | dict.fromkeys(
            _CLIP_FIELDS_REPLACED_BY.get(loss_type, ()), reason
        )
        return {name: reason for name, reason in reasons.items() if loss_type != "sapo" or name not in _SAPO_FIELDS}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_type == "cispo":
            for cap in list_field_values(self, "epsilon_high"):
                validate_value("epsilon_high", cap, CISPOConfig.bounds["epsilon_high"])


class GRPOTrainer(StepTrainer):
    """The default hooks of `StepTrainer` implement GRPO."""

    config_class = GRPOConfig

    def token_loss(self, logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        args = self.args
        if args.loss_type == "cispo":
            return compute_cispo_loss(logps, old_logps, advantages, cap=self.epsilon_high)
        if args.loss_type == "sapo":
            return compute_sapo_loss(logps, old_logps, advantages, args.sapo_temperature_pos, args.sapo_temperature_neg)
        return super().token_loss(logps, old_logps, advantages, mask)
