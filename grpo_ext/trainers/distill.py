"""On-policy distillation (GKD, arXiv 2306.13649), with the estimator of Thinking Machines' "On-Policy Distillation".

    A_t  = log π_teacher − log π_old         for each token that the student sampled, with no discount or baseline
    loss = mean over all tokens of  −ρ·A

In expectation this is the gradient of KL(π ‖ π_teacher) at each position of the student's own completions. Rewards are
only logged. Departure: GKD sums that KL over the vocabulary, whereas here the sampled token estimates it.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.data.mixture import DatasetOrMixture
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.training.teacher import Teacher, check_teacher, count_teacher_bytes


@dataclass
class DistillConfig(StepConfig):
    loss_type: str = "dapo"
    teacher: str | None = None  # a directory or a Hub id

    learns_from_rewards: ClassVar = False
    compares_within_groups: ClassVar = False
    unused: ClassVar = {
        "beta": "the only KL term is the one to the teacher",
        "scale_rewards": "distillation does not learn from rewards",
        **dict.fromkeys(("epsilon", "epsilon_high"), "distillation does not clip its ratio"),
    }


class DistillTrainer(StepTrainer):
    config_class = DistillConfig

    @classmethod
    def check_tokenizer(cls, args: DistillConfig, tokenizer: Any) -> None:
        check_teacher(args.teacher, tokenizer, args)

    @classmethod
    def count_frozen_bytes(cls, args: DistillConfig) -> float:
        return count_teacher_bytes(str(args.teacher), args)

    def set_up(self) -> None:
        self.teacher = Teacher(self.args.teacher, self.args, self.accelerator)
        self.ref_model: Any = self.teacher.model  # so that it is sharded or offloaded as a reference model is

    def build_identity(self) -> dict[str, Any]:
        return super().build_identity() | {"teacher_weights": self.teacher.identity}

    def score_with_reference(self, rollout: Rollout) -> None:
        rollout.old_logps, rollout.ref_logps = self.teacher.score_rollout(rollout, self.micro_batch_runner)
        rollout.scored_mask = rollout.loss_mask  # a row needs no reward

    def advantages(self, rollout: Rollout) -> Tensor:
        assert rollout.ref_logps is not None and rollout.old_logps is not None
        advantages = rollout.ref_logps - rollout.old_logps
        self.step_metrics["teacher_kl"] = -advantages[rollout.loss_mask].mean().item()
        return advantages

    def token_loss(self, logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return -(logps - old_logps).exp() * advantages, torch.zeros_like(mask)

    def collect_held_out(self, dataset: DatasetOrMixture) -> tuple[list[RolloutGroup], dict[str, float]]:
        """Add the KL on one sampled completion of each problem. With no reward function, its negative is the reward."""
        sampled, metrics = self.rollout_worker.sample_held_out(dataset)
        if engines := self.models.list_engines():
            self.micro_batch_runner.memory_manager.update_plan(sampled, engines)
        rollout = Rollout(sampled, len(sampled), mask_truncated=False)
        logps, teacher_logps = self.teacher.score_rollout(rollout, self.micro_batch_runner)
        row_kls = (logps - teacher_logps).sum(dim=1, keepdim=True)
        kl_metrics = {"teacher_kl": (row_kls.sum() / rollout.loss_mask.sum()).item()}
        if not self.has_rewards:
            return [
                replace(group, rewards=-kl) for group, kl in zip(sampled, row_kls, strict=True)
            ], metrics | kl_metrics
        groups, metrics = super().collect_held_out(dataset)
        return groups, metrics | kl_metrics
