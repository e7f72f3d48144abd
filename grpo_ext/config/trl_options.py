"""The conversion of the TRL options that have another form here: the batch fields and `generation_kwargs`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpo_ext.config.fields import get_field_names
from grpo_ext.validation import Count, InputError, StopStrings, validate_value

if TYPE_CHECKING:
    from grpo_ext.config.step_config import StepConfig

BATCH_FIELDS = get_field_names(lambda spec: spec.is_batch_size)
STOP_STRING_KEYS = ("stop_strings", "stop")  # of `generation_kwargs`: transformers' name, and vLLM's
# The fields that count optimizer steps in TRL, and rollouts here.
_STEP_COUNT_FIELDS = (
    *("max_steps", "warmup_steps", "logging_steps", "eval_steps", "eval_delay", "save_steps"),
    "ref_model_sync_steps",
)
_STEP_COUNT_SCHEDULER_KEYS = ("num_decay_steps", "num_stable_steps", "timescale")  # of `lr_scheduler_kwargs`


class UnsetBatchSize(int):
    """The value of a batch field that is not set or is already converted, so that a copy does not convert it again."""


# The Trainer's data loader only counts steps: it yields one placeholder batch for each.
UNSET_BATCH_SIZE = UnsetBatchSize(1)


@dataclass(frozen=True)
class TRLBatchSizes:
    """TRL's batch fields, with its defaults."""

    process_count: int
    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None

    @property
    def update_rows(self) -> int:
        return self.per_device_train_batch_size * self.process_count * self.gradient_accumulation_steps

    @property
    def rollout_rows(self) -> int:
        batch_count = self.steps_per_generation or self.gradient_accumulation_steps
        return self.generation_batch_size or self.per_device_train_batch_size * self.process_count * batch_count


def take_batch_fields(config: "StepConfig") -> dict[str, int]:
    """Return the batch fields that `config` sets, and unset them."""
    values = {name: getattr(config, name) for name in BATCH_FIELDS}
    config.__dict__.update(dict.fromkeys(BATCH_FIELDS, UNSET_BATCH_SIZE))
    return {
        name: validate_value(name, value, Count)
        for name, value in values.items()
        if not isinstance(value, UnsetBatchSize | None)
    }


def apply_batch_fields(config: "StepConfig", batch_fields: dict[str, int]) -> str:
    """Give `config` the rollouts, updates and step counts that TRL has with `batch_fields`, and describe the change."""
    if batch_fields.keys() >= {"generation_batch_size", "steps_per_generation"}:
        raise InputError("generation_batch_size and steps_per_generation both set the rollout's size; remove one.")
    sizes, group_size = TRLBatchSizes(config.world_size, **batch_fields), config.num_generations
    subject = f"{_format_settings(batch_fields)} on {config.world_size} process{'es' if config.world_size > 1 else ''}"
    update_count = max(round(sizes.rollout_rows / sizes.update_rows), 1)
    prompt_count = max(round(update_count * sizes.update_rows / group_size), 1)
    converted = {"prompts_per_step": prompt_count, "updates_per_step": update_count}
    if sizes.rollout_rows % sizes.update_rows or sizes.rollout_rows % group_size:
        raise InputError(
            f"{subject} gives rollouts of {sizes.rollout_rows} rows and updates of {sizes.update_rows}, but a rollout "
            f"must be a whole number of updates, and of groups of num_generations={group_size}. The nearest sizes are "
            f"{_format_settings(converted)}; set those instead."
        )
    for name, value in converted.items():
        if value != getattr(config, name) and name in config.explicit_names:
            raise InputError(
                f"{subject} means {name}={value}, which contradicts {name}={getattr(config, name)}. Remove TRL's batch "
                f"fields, or remove {name}."
            )
        if value != getattr(config, name) and config.unused.get(name):
            raise InputError(
                f"{subject} means {name}={value}, but {config.unused[name]}. Set prompts_per_step={prompt_count} "
                "instead."
            )
    config.__dict__.update(converted, dataloader_drop_last=True)  # TRL's epoch has no incomplete rollout
    description = f"{subject} means {_format_settings(converted)}."
    if step_counts := _convert_step_counts(config):
        description += (
            f" A step here is a rollout with all its {config.optimizer_steps_per_step} optimizer steps, so the step "
            f"counts, rounded up, are {_format_settings(step_counts)}."
        )
    if config.optimizer_steps_per_step > 1 and (config.warmup_steps or "constant" not in config.lr_scheduler_type):
        description += " Unlike TRL's, the learning rate changes only between rollouts"
        description += ", so the warm-up makes it 0 in all updates of the first." if config.warmup_steps else "."
    return description


def _convert_step_counts(config: "StepConfig") -> dict[str, int]:
    """Convert the counts of optimizer steps in `config` to counts of rollouts, and return those that the user set."""
    if (divisor := config.optimizer_steps_per_step) == 1:
        return {}
    changes = {}
    for name in _STEP_COUNT_FIELDS:
        is_algorithm_default = name == "warmup_steps" and name not in config.explicit_names
        counts_epochs = name == "eval_delay" and config.eval_strategy == "epoch"
        # A value below 1 is a fraction of the run.
        if (getattr(config, name) or 0) >= 1 and not (is_algorithm_default or counts_epochs):
            changes[name] = math.ceil(getattr(config, name) / divisor)
    options: Any = config.lr_scheduler_kwargs or {}
    counts = {key: math.ceil(options[key] / divisor) for key in _STEP_COUNT_SCHEDULER_KEYS if options.get(key)}
    config.__dict__.update(changes)
    if counts:
        config.lr_scheduler_kwargs = options | counts
    return {name: value for name, value in changes.items() if name in config.explicit_names} | counts


def check_converted_fields(config: "StepConfig") -> None:
    """Reject an option that was assigned to `config` after its constructor, which alone converts it."""
    names = [name for name in BATCH_FIELDS if not isinstance(getattr(config, name), UnsetBatchSize | None)]
    if names := names + (["generation_kwargs"] if config.generation_kwargs else []):
        raise InputError(
            f"args.{names[0]} was assigned after the config was made, and only its constructor converts it. "
            f"Pass {names[0]} to {type(config).__name__}(...) instead."
        )


def apply_generation_kwargs(config: "StepConfig") -> None:
    """Move the stop strings in `config.generation_kwargs`, which are its only supported keys, to `stop_strings`."""
    options = validate_value("generation_kwargs", config.generation_kwargs, dict[str, Any] | None) or {}
    strings = list(config.stop_strings or ())
    for key, value in options.items():
        strings += validate_value(f"generation_kwargs.{key}", value, StopStrings | None) or ()
    config.generation_kwargs, config.stop_strings = None, list(dict.fromkeys(strings)) or None


def _format_settings(settings: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
