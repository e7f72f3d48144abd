"""The built-in algorithms by name, and the classes that `grpo_ext.trainers` exports."""

from grpo_ext.config.step_config import StepConfig
from grpo_ext.models.cloning import Critic, clone_policy
from grpo_ext.rollout.dynamic_sampling import Refill
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.cispo import CISPOConfig, CISPOTrainer
from grpo_ext.trainers.dapo import DAPOConfig, DAPOTrainer
from grpo_ext.trainers.distill import DistillConfig, DistillTrainer
from grpo_ext.trainers.dr_grpo import DrGRPOConfig, DrGRPOTrainer
from grpo_ext.trainers.gpg import GPGConfig, GPGTrainer
from grpo_ext.trainers.grpo import GRPOConfig, GRPOTrainer
from grpo_ext.trainers.gspo import GSPOConfig, GSPOTrainer
from grpo_ext.trainers.ppo import PPOConfig, PPOTrainer
from grpo_ext.trainers.prime import PRIMEConfig, PRIMETrainer
from grpo_ext.trainers.reinforce_pp import ReinforcePPConfig, ReinforcePPTrainer
from grpo_ext.trainers.rloo import RLOOConfig, RLOOTrainer
from grpo_ext.trainers.sapo import SAPOConfig, SAPOTrainer
from grpo_ext.trainers.second_model import SecondModel

TRAINERS: dict[str, type[StepTrainer]] = {
    "grpo": GRPOTrainer,
    "dr_grpo": DrGRPOTrainer,
    "dapo": DAPOTrainer,
    "gpg": GPGTrainer,
    "ppo": PPOTrainer,
    "prime": PRIMETrainer,
    "rloo": RLOOTrainer,
    "reinforce_pp": ReinforcePPTrainer,
    "gspo": GSPOTrainer,
    "cispo": CISPOTrainer,
    "sapo": SAPOTrainer,
    "distill": DistillTrainer,
}

__all__ = [
    "TRAINERS",
    "CISPOConfig",
    "CISPOTrainer",
    "Critic",
    "DAPOConfig",
    "DAPOTrainer",
    "DistillConfig",
    "DistillTrainer",
    "DrGRPOConfig",
    "DrGRPOTrainer",
    "GPGConfig",
    "GPGTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "GSPOConfig",
    "GSPOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "PRIMEConfig",
    "PRIMETrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "Refill",
    "ReinforcePPConfig",
    "ReinforcePPTrainer",
    "Rollout",
    "RolloutGroup",
    "SAPOConfig",
    "SAPOTrainer",
    "SecondModel",
    "StepConfig",
    "StepTrainer",
    "clone_policy",
]
