"""Applying the `schedule` setting to a trainer, for one step at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from grpo_ext.config.schedule import get_field_points, get_weight_points, interpolate_points
from grpo_ext.patches import override_fused_head_temperature
from grpo_ext.rewards.sources import remove_source_suffix
from grpo_ext.rollout import LocalSampler
from grpo_ext.trainers.assembly import TrainerAssembly


class SettingScheduler:
    """A step runs as if its scheduled values were configured. Evaluations and saved files see the configured ones."""

    def __init__(self, trainer: TrainerAssembly) -> None:
        self._trainer, self._last_temperature = trainer, trainer.args.temperature

    @contextmanager
    def apply_values(self, step: int) -> Iterator[dict[str, float]]:
        """Set the values of `step` inside the block, and yield them as metrics."""
        with ExitStack() as stack:
            yield self._apply_fields(stack, step) | self._apply_weights(stack, step)

    def _apply_fields(self, stack: ExitStack, step: int) -> dict[str, float]:
        trainer, args = self._trainer, self._trainer.args
        worker, points = trainer.rollout_worker, get_field_points(args)
        values = interpolate_points(points, step)
        for name, value in values.items():
            _override_attribute(stack, args, name, round(value) if name == "max_completion_length" else value)
        if values.keys() & {"epsilon", "epsilon_high"}:
            epsilon_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
            _override_attribute(stack, trainer, "epsilon_low", args.epsilon)
            _override_attribute(stack, trainer, "epsilon_high", epsilon_high)
        if values.keys() & {"temperature", "max_completion_length"}:
            sampling = replace(worker.sampling, temperature=args.temperature, max_tokens=args.max_completion_length)
            _override_attribute(stack, worker, "sampling", sampling)
        if "max_completion_length" in values:
            _override_attribute(stack, worker, "reward_columns", {"scheduled_token_limit": args.max_completion_length})
        if "temperature" in values:
            stack.enter_context(override_fused_head_temperature(trainer.models.list_models(), args.temperature))
            if args.temperature != self._last_temperature and isinstance(worker.sampler, LocalSampler):
                worker.sampler.close()  # a CUDA graph captures its temperature, so the earlier ones would accumulate
            self._last_temperature = args.temperature
        return {f"schedule/{name}": getattr(trainer if name == "epsilon_high" else args, name) for name in points}

    def _apply_weights(self, stack: ExitStack, step: int) -> dict[str, float]:
        trainer, metrics = self._trainer, dict[str, float]()
        if not (points := get_weight_points(trainer.args)):
            return {}
        values, weights = interpolate_points(points, step), trainer.reward_weights.clone()
        for index, name in enumerate(trainer.reward_func_names):
            if keys := [key for key in (name, remove_source_suffix(name)) if key in points]:
                weight = next((values[key] for key in keys if key in values), weights[index].item())
                weights[index] = metrics[f"schedule/reward_weights/{name}"] = weight
        _override_attribute(stack, trainer, "reward_weights", weights)
        return metrics


def _override_attribute(stack: ExitStack, target: Any, name: str, value: Any) -> None:
    stack.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)
