"""Dr.GRPO (Understanding R1-Zero-Like Training, arXiv 2503.20783).

    A_i  = R_i − μ
    loss = Σ −min(ρA, clip(ρ, 1 ± 0.2)·A) / (rows · max_completion_length)

GRPO without its two biases, the divisions by σ and by each row's length, and without KL.
Departure: 4 updates per rollout, where the authors' larger rollouts have 8.
"""

from dataclasses import dataclass

from grpo_ext.config.step_config import StepConfig
from grpo_ext.trainers.base import StepTrainer


@dataclass
class DrGRPOConfig(StepConfig):
    loss_type: str = "dr_grpo"
    scale_rewards: str = "none"
    updates_per_step: int = 4
    adam_beta2: float = 0.95


class DrGRPOTrainer(StepTrainer):
    config_class = DrGRPOConfig
