"""Checks of config values that the libraries would ignore silently, or reject only after loading a model."""

from dataclasses import MISSING, fields
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from transformers import IntervalStrategy, SchedulerType, Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_utils import SaveStrategy
from transformers.training_args import OptimizerNames, trainer_log_levels

from grpo_ext.config.defaults import BACKENDS_WITH_GROUPS, TRACKER_NAMES
from grpo_ext.config.unsupported import UNSUPPORTED_VALUES
from grpo_ext.validation import InputError, check_choice, make_hub_token_error

if TYPE_CHECKING:
    from grpo_ext.config.step_config import StepConfig

_CHOICES = {
    "scale_rewards": ("group", "batch", "none"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    **{
        name: [member.value for member in members if member.value not in UNSUPPORTED_VALUES[name]]
        for name, members in (("lr_scheduler_type", SchedulerType), ("optim", OptimizerNames))
    },
    "save_strategy": [member.value for member in SaveStrategy],
    **{name: [member.value for member in IntervalStrategy] for name in ("eval_strategy", "logging_strategy")},
    **{name: list(trainer_log_levels) for name in ("log_level", "log_level_replica")},
}


def check_field_definitions(config: "StepConfig") -> None:
    """Reject a class attribute of `config` that is meant as a field's default, but that dataclasses ignore."""
    for field in fields(config):
        if field.default is not MISSING and getattr(type(config), field.name) != field.default:
            raise InputError(
                f"{type(config).__name__} sets {field.name} in a way that Python's dataclasses ignore. "
                f"Put @dataclass above the class, and give {field.name} a type annotation."
            )


def check_no_hub_token(config: "StepConfig") -> None:
    if config.hub_token is not None or "token" in (config.model_init_kwargs or {}):
        raise make_hub_token_error()


def check_values(config: "StepConfig") -> None:
    check_choice("loss_type", config.loss_type, config.loss_types)
    for name, choices in _CHOICES.items():
        check_choice(name, getattr(config, name), choices)
    if config.metric_for_best_model is not None:
        check_choice(
            "metric_for_best_model", config.metric_for_best_model.removeprefix("eval_"), ("accuracy", "reward")
        )
    if config.num_generations == 1 and config.compares_within_groups:
        raise InputError(
            "num_generations=1 is invalid: group-relative advantages need 2 or more completions per prompt. "
            "Raise it, or use PPO or REINFORCE++."
        )
    is_scaling_disabled = "scale_rewards" in config.explicit_names and config.scale_rewards == "none"
    if config.multi_objective_aggregation == "normalize_then_sum" and is_scaling_disabled:
        raise InputError(
            "scale_rewards=none has no effect with multi_objective_aggregation=normalize_then_sum, "
            "which always divides by the batch's standard deviation; leave it unset."
        )
    if config.fp16 and config.bf16:
        raise InputError("fp16=true and bf16=true both choose the compute precision; set one of them.")
    if config.max_steps == 0:
        raise InputError("max_steps=0 trains nothing; use 1 or more, or -1 to follow num_train_epochs.")
    if config.sync_ref_model and config.max_beta == 0:
        raise InputError("sync_ref_model needs a reference model; set beta above 0.")
    if config.lr_scheduler_kwargs and config.lr_scheduler_type in ("constant", "constant_with_warmup", "linear"):
        raise InputError("lr_scheduler_kwargs has no effect on a constant or linear schedule; set lr_scheduler_type.")
    if config.optim_args and config.optim in ("adamw_torch", "adamw_torch_fused"):
        raise InputError("optim_args has no effect on PyTorch's AdamW; set adam_beta1, adam_beta2 or adam_epsilon.")


def check_update_count(config: "StepConfig") -> None:
    if config.updates_per_step > (row_count := config.prompts_per_step * config.num_generations):
        raise InputError(
            f"updates_per_step={config.updates_per_step} is more than the rollout's {row_count} rows; "
            "lower it or raise prompts_per_step."
        )


def check_trackers(config: "StepConfig") -> None:
    logger = config.logger
    check_choice("logger", logger, ["none", *TRACKER_NAMES])
    if logger != "none" and find_spec(logger) is None:
        raise InputError(f"logger={logger} needs that library: pip install {logger}.")
    if logger in config.report_to:
        raise InputError(f"logger={logger} and report_to={logger} would log every metric twice; unset report_to.")
    if config.logger_group is not None and logger not in BACKENDS_WITH_GROUPS:
        raise InputError(
            f"logger_group has no effect with logger={logger}; choose {' or '.join(BACKENDS_WITH_GROUPS)}."
        )
    unused_fields = ["trackio_static_space_id"]
    if logger != "trackio":
        unused_fields += ["trackio_space_id", "trackio_bucket_id"]
    if logger not in BACKENDS_WITH_GROUPS:
        unused_fields += ["project", "run_name"]
    for name in unused_fields:
        if logger != "none" and not config.report_to and getattr(config, name) != getattr(type(config), name):
            raise InputError(f"{name} has no effect with logger={logger}; unset it.")
    for name in config.report_to:
        check_choice("report_to", name, INTEGRATION_TO_CALLBACK)
        if name not in get_available_reporting_integrations():
            raise InputError(f"report_to={name} needs that library; install it.")


def check_libraries(config: "StepConfig") -> None:
    """Check that transformers can build the optimizer and the schedule, which it otherwise first does in `train`."""
    try:
        Trainer.get_optimizer_cls_and_kwargs(config)
    except (ImportError, ValueError) as error:
        raise InputError(f"optim={config.optim.value} cannot be used: {error}") from error
    try:
        dummy_optimizer = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate or 1.0)
        get_scheduler(config.lr_scheduler_type, dummy_optimizer, 0, 2**31, config.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        schedule_name = SchedulerType(config.lr_scheduler_type).value
        raise InputError(f"lr_scheduler_kwargs is invalid for lr_scheduler_type={schedule_name}: {error}") from error
