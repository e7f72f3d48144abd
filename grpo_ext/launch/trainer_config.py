"""The conversion of a job's command-line settings to its trainer's config."""

import re
from typing import Any

import torch

from grpo_ext import hardware
from grpo_ext.config.defaults import BACKENDS_WITH_GROUPS
from grpo_ext.config.fields import FIELDS
from grpo_ext.config.keys import is_settable_with_prefix, make_unknown_key_error
from grpo_ext.config.mixture import list_reward_weights
from grpo_ext.config.scaling_checks import check_merged_adapter
from grpo_ext.config.schema import LoraAdapterConfig, TrainConfig
from grpo_ext.config.step_config import StepConfig
from grpo_ext.config.unsupported import is_unsupported
from grpo_ext.launch.algorithm import find_trainer
from grpo_ext.trainers import TRAINERS
from grpo_ext.validation import InputError, unescape_newlines, validate_value

# The fields that `TrainConfig` holds under the same name, except for those whose key is a config group.
_TOP_LEVEL_FIELDS = {name for name, spec in FIELDS.items() if spec.cli_key == name} - {"distributed", "logger"}
# An error message names a field as its first word or that of a list item, or as `name=value`.
_FIELD_MENTION_PATTERN = re.compile(r"(?:^|(?<=\n- ))\w+|(?<![\w.])\w+(?==)")


def build_trainer_config(settings: TrainConfig) -> StepConfig:
    config_class = find_trainer(settings.algo).config_class
    values, cli_keys = _collect_field_overrides(settings, config_class)
    values |= _get_scaling_fields(settings, values) | _get_tracking_fields(settings, values)
    for kind, interval in (("eval", settings.eval_every), ("save", settings.save_every)):
        values[f"{kind}_strategy"] = "steps" if interval else "no"
        if interval:
            values[f"{kind}_steps"] = interval
    values |= {
        "max_steps": settings.steps,
        "reward_weights": list_reward_weights(settings),
        **settings.env.get_trainer_fields(),
        "source_weights": {name: source.weight for name, source in (settings.data.sources or {}).items()} or None,
        # A null learning_rate selects the algorithm's default.
        **settings.model_dump(include=_TOP_LEVEL_FIELDS, exclude_none=True),
    }
    try:
        args = config_class(**values)
    except ValueError as error:  # including the errors of TRL and transformers
        cli_keys["logger_group"] = "logger.group"
        message = _FIELD_MENTION_PATTERN.sub(lambda match: cli_keys.get(match[0], match[0]), str(error))
        raise InputError(message) from error
    args.is_from_command_line = True
    args.stop_strings = args.stop_strings and list(map(unescape_newlines, args.stop_strings))
    check_merged_adapter(args, isinstance(settings.peft, LoraAdapterConfig) and args.vllm_mode == "colocate")
    return args


def _collect_field_overrides(
    settings: TrainConfig, config_class: type[StepConfig]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the value and the command-line key of each field that a section of `settings` sets.

    `algo` and `trainer` take precedence over `for_algo`, which takes precedence over `model.to_fit`.
    """
    algo = settings.algo.name
    algo_fields = _validate_fields("algo", settings.algo.model_extra or {}, algo, config_class)
    trainer_fields = _validate_fields("trainer", settings.trainer, algo, config_class)
    for name in trainer_fields:
        if name in algo_fields:
            raise InputError(f"algo.{name} and trainer.{name} are the same setting; set one of them.")
    sections = {"algo": algo_fields, "trainer": trainer_fields}
    for section_algo, section in settings.for_algo.items():
        prefix = f"for_algo.{section_algo}"
        fields = _validate_fields(prefix, section, section_algo, TRAINERS[section_algo].config_class)
        if section_algo == algo:
            sections[prefix] = fields
    if settings.peft.name == settings.distributed.name == "none":
        sections["model.to_fit"] = _validate_fields("model.to_fit", settings.model.to_fit or {}, algo, config_class)
    values, cli_keys = {}, {}
    for prefix, fields in reversed(sections.items()):
        for name, value in fields.items():
            values[name], cli_keys[name] = value, f"{prefix}.{name}"
    return values, cli_keys


def _validate_fields(prefix: str, section: dict[str, Any], algo: str, config_class: type[StepConfig]) -> dict[str, Any]:
    """Return the values of `section` converted to the field types of `config_class`."""
    field_types, values = config_class.get_field_types(), {}
    for name, value in section.items():
        key = f"{prefix}.{name}"
        if name not in field_types or not is_settable_with_prefix(name):
            raise make_unknown_key_error(key, algo, [field for field in field_types if not is_unsupported(field)])
        values[name] = value if is_unsupported(name) else validate_value(key, value, field_types[name])
    return values


def _get_scaling_fields(settings: TrainConfig, values: dict[str, Any]) -> dict[str, Any]:
    is_on_gpu = torch.cuda.is_available() and not values.get("use_cpu")
    has_adapter = isinstance(settings.peft, LoraAdapterConfig)
    rollout = settings.rollout.name
    if rollout == "auto":
        # A colocated engine can only take an adapter merged into its weights, where rounding removes most of it.
        rollout = "vllm" if is_on_gpu and hardware.has_cuda_and_vllm() and not has_adapter else "local"
    fields = {
        "distributed": settings.distributed.name,
        "use_vllm": rollout != "local",
        "vllm_mode": "server" if rollout == "vllm_server" else "colocate",
    }
    allows_bf16 = values.get("bf16") is not False and not values.get("fp16")
    has_bf16 = is_on_gpu and allows_bf16 and hardware.has_native_bf16(use_cpu=False)
    if has_bf16 and has_adapter and settings.distributed.name == "none":
        # The base weights are frozen, so bf16 rounding loses no update.
        fields["model_init_kwargs"] = {"dtype": "bfloat16"} | (values.get("model_init_kwargs") or {})
    return fields


def _get_tracking_fields(settings: TrainConfig, values: dict[str, Any]) -> dict[str, Any]:
    logger, has_groups = settings.logger, settings.logger.name in BACKENDS_WITH_GROUPS
    fields = {"logger": logger.name, "logger_group": logger.group or (settings.sweep_name if has_groups else None)}
    if logger.project is not None and not has_groups:
        raise InputError(
            f"logger.project has no effect with logger={logger.name}; choose {' or '.join(BACKENDS_WITH_GROUPS)}."
        )
    if logger.project is not None and "project" in values:
        raise InputError("logger.project and trainer.project are the same setting; set one of them.")
    return fields | logger.model_dump(include={"project"}, exclude_none=True)
