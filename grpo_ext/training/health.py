"""Stopping a run whose rewards give no learning signal, or whose settings were changed while it ran."""

from copy import copy
from typing import Any

from torch import Tensor

from grpo_ext.config.fields import get_fixed_field_names
from grpo_ext.config.step_config import StepConfig
from grpo_ext.rollout.groups import Rollout
from grpo_ext.runs.counters import RunCounters
from grpo_ext.training.metrics import get_no_signal_remedy
from grpo_ext.validation import TrainingStoppedError


class NoLearningSignalError(TrainingStoppedError):
    pass


def get_fixed_settings(args: StepConfig) -> dict[str, Any]:
    """Return the settings that the sampler, TRL's LM head or the reference model copy when the trainer is built."""
    return {name: copy(getattr(args, name)) for name in get_fixed_field_names()} | {"beta != 0": args.beta != 0}


def check_fixed_settings(args: StepConfig, initial_settings: dict[str, Any]) -> None:
    """Reject a change from `initial_settings`, which only a part of the step would follow."""
    for name, value in get_fixed_settings(args).items():
        initial_value = initial_settings[name]
        if value != initial_value and not (name == "beta != 0" and initial_value):
            raise TrainingStoppedError(
                f"args.{name} changed from {initial_value} to {value} after the trainer was made, and the sampler and "
                "the loss would disagree. Set it in the config or its schedule, or branch from a checkpoint."
            )


def count_steps_without_signal(
    counters: RunCounters, rollout: Rollout, advantages: Tensor, needs_rewards: bool
) -> None:
    """Update `counters` for one step. With `needs_rewards` they must vary, since a critic always gives advantages."""
    rewards = rollout.rewards[rollout.scored_mask.any(dim=1)].tolist()
    has_varied_rewards = len({*rewards, counters.last_reward} - {None}) > 1
    has_signal = bool(advantages.any()) and (has_varied_rewards or not needs_rewards)
    counters.steps_without_signal = 0 if has_signal else counters.steps_without_signal + 1
    if rewards and needs_rewards:
        counters.last_reward = rewards[-1]


def check_learning_signal(counters: RunCounters, max_steps: int, last_metrics: dict[str, float]) -> None:
    """Raise `NoLearningSignalError` after `max_steps` consecutive steps without signal. 0 disables the limit."""
    if max_steps and counters.steps_without_signal >= max_steps:
        reward = last_metrics.get("reward")
        summary = "no completion was scored" if reward is None else f"the mean reward is {reward:.3g}"
        raise NoLearningSignalError(
            f"The last {counters.steps_without_signal} steps had nothing to learn from; {summary}. "
            f"{get_no_signal_remedy(last_metrics)} completions.jsonl has samples. To continue regardless, set "
            "max_steps_without_signal to 0."
        )
