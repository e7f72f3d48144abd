"""DAPO (arXiv 2503.14476).

    R_i += f · overlong(n_i)                                                  soft overlong punishment
    A_i  = (R_i − μ) / (σ + 1e-4)
    loss = mean over all tokens of  −min(ρA, clip(ρ, 1 − 0.2, 1 + 0.28)·A)    token-level loss, clip-higher

Dynamic sampling replaces groups that are all correct or all incorrect. Overlong filtering
(`mask_truncated_completions`) is off, as in the paper's best run.

Departures: f = 0.5, because our rewards are 0/1 where the paper's are ±1; 4 updates per rollout, not 16; a round draws
`prompts_per_step` prompts, not three times that; after `max_rounds` we train on the accepted groups instead of failing.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from trl.rewards import get_soft_overlong_punishment

from grpo_ext.config.step_config import StepConfig
from grpo_ext.rollout.dynamic_sampling import Refill
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.trainers.arguments import require_accuracy_index
from grpo_ext.trainers.base import StepTrainer
from grpo_ext.trainers.maths.advantages import compute_scaled_advantages, has_signal
from grpo_ext.validation import Count, InputError, NonNegative, Share


@dataclass
class DAPOConfig(StepConfig):
    loss_type: str = "dapo"
    epsilon_high: float | None = 0.28
    updates_per_step: int = 4
    warmup_steps: float = 10
    weight_decay: float = 0.1

    dynamic_sampling: bool = True
    max_rounds: int = 10
    overlong_buffer: float = 0.2  # the final fraction of `max_completion_length`, over which the penalty grows to f
    overlong_factor: float = 0.5  # f

    bounds: ClassVar = {
        "max_rounds": Count,
        "overlong_buffer": Share,
        "overlong_factor": NonNegative,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.multi_objective_aggregation == "normalize_then_sum" and self.overlong_factor:
            raise InputError(
                "multi_objective_aggregation=normalize_then_sum would not normalize DAPO's length penalty. Set "
                "overlong_factor=0, and add the penalty as a reward function."
            )


def overlong_penalty(completion_ids: list[list[int]], max_length: int, buffer: int, factor: float) -> Tensor:
    """Return the penalties, (B,): 0 up to `max_length - buffer` tokens, then linear to `-factor` at `max_length`."""
    return factor * torch.tensor(get_soft_overlong_punishment(max_length, buffer)(completion_ids), dtype=torch.float64)


def is_mixed(group: RolloutGroup) -> bool:
    """Return whether `group` has both correct and incorrect completions.

    The total reward is not used, because length and format terms would make an all-incorrect group look useful.
    A group with no accuracy scores, such as one from another task, is mixed if its rewards differ.
    """
    if group.correct.isnan().all():
        return group.has_signal()
    return bool(has_signal(group.correct, len(group.correct)))


class DAPOTrainer(StepTrainer):
    config_class = DAPOConfig

    @classmethod
    def accuracy_index(cls, args: DAPOConfig, names: list[str]) -> int | None:
        if args.dynamic_sampling and len(names) > 1:
            return require_accuracy_index(args, names, "DAPO's dynamic sampling filters on accuracy")
        return super().accuracy_index(args, names)

    def refill(self) -> Refill | None:
        if not self.args.dynamic_sampling:
            return None
        return Refill(keeps=is_mixed, share=1.0, max_rounds=self.args.max_rounds, trains_on_rejected=False)

    def advantages(self, rollout: Rollout) -> Tensor:
        args = self.args
        buffer = round(args.overlong_buffer * args.max_completion_length)
        penalty = overlong_penalty(rollout.completion_ids, args.max_completion_length, buffer, args.overlong_factor)
        self.step_metrics["overlong_penalty"] = penalty.mean().item()
        return compute_scaled_advantages(
            rollout.rewards + penalty, args.num_generations, args.scale_rewards, rollout.is_trained
        )
