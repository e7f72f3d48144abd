"""The options that a config class does not accept, which are all reported in one error."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any

import trl
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.training_args import OptimizerNames

from grpo_ext.config.fields import REMOVED_FIELDS, get_field_spec, is_supported_field
from grpo_ext.config.trl_options import STOP_STRING_KEYS
from grpo_ext.validation import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from grpo_ext.config.step_config import StepConfig

_LIBRARY_FIELDS = frozenset(field.name for field in fields(trl.GRPOConfig))
# Values that are equivalent to the defaults, which `dataclasses.replace` and `TrlParser` pass.
_EQUIVALENT_DEFAULTS = {"accelerator_config": AcceleratorConfig(), "include_num_input_tokens_seen": False}
# An algorithm that lists a value of this dict in `unused` has no use for its key either.
_DEPENDENT_FIELDS = {
    "delta": "epsilon",
    "multi_objective_aggregation": "scale_rewards",
    "use_bias_correction_kl": "beta",
}
_NO_EVAL_LOSS_HINT = "no evaluation loss is computed"
# The libraries' values that are unsupported, each with its remedy. A config class may have some of the loss types.
UNSUPPORTED_VALUES: dict[str, dict[str, str]] = {
    "loss_type": {
        "cispo": "use algo=cispo or CISPOTrainer",
        "sapo": "use algo=sapo or SAPOTrainer",
        "vespo": "use trl.GRPOTrainer, or write its token_loss as docs/own-algorithm.md shows",
    },
    "lr_scheduler_type": dict.fromkeys(("reduce_lr_on_plateau", "greedy"), f"{_NO_EVAL_LOSS_HINT}; choose another"),
    "metric_for_best_model": dict.fromkeys(("loss", "eval_loss"), f"{_NO_EVAL_LOSS_HINT}; choose accuracy or reward"),
    "optim": {
        member.value: "it needs the Trainer's own backward pass; choose another"
        for member in OptimizerNames
        if any(kind in member.value for kind in ("lomo", "layerwise", "schedule_free"))
    },
}


def is_unsupported(name: str) -> bool:
    """Return whether `name` is a field of TRL or transformers that must keep its default."""
    return name in _LIBRARY_FIELDS and not is_supported_field(name)


def get_defaults(config_class: type) -> dict[str, Any]:
    """Return the default value of each field of the dataclass `config_class`."""
    return {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(config_class)
    }


def check_supported(
    config_class: "type[StepConfig]", base_class: "type[StepConfig]", settings: Mapping[str, Any]
) -> None:
    """Raise one `InputError` for all the `settings` that `config_class` does not know, support or use.

    An unsupported field must keep its default in `base_class`, even if `config_class` has another default.
    """
    defaults = get_defaults(config_class)
    values = defaults | dict(settings)
    errors = [
        *(_describe_unknown_name(name, config_class) for name in settings if name not in defaults),
        *_describe_unused_fields(config_class, values),
        *(
            f"{subject} is not supported by this training step: {hint}."
            for subject, hint in _find_unsupported_options(config_class, base_class, values)
        ),
    ]
    if len(errors) > 1:
        raise InputError("\n- ".join([f"{len(errors)} settings cannot be used:", *errors]))
    if errors:
        raise InputError(errors[0])


def _describe_unknown_name(name: str, config_class: "type[StepConfig]") -> str:
    if name in REMOVED_FIELDS:
        return f"{name} has been removed from TRL and transformers: {REMOVED_FIELDS[name]}."
    if algorithms := get_field_spec(name).algorithms:
        return f"{name} is a setting of algo={' and algo='.join(algorithms)}, not of {config_class.__name__}."
    return str(make_unknown_name_error(f"{config_class.__name__} setting", name, get_defaults(config_class)))


def _describe_unused_fields(config_class: "type[StepConfig]", values: Mapping[str, Any]) -> Iterator[str]:
    reasons = config_class.get_unused_fields(values["loss_type"])
    reasons = {name: reasons[base] for name, base in _DEPENDENT_FIELDS.items() if base in reasons} | reasons
    if config_class.kl_in_reward:
        reasons["use_bias_correction_kl"] = "this algorithm's KL penalty is in the reward, and not in the loss"
    for name, reason in reasons.items():
        if values[name] != getattr(config_class, name):
            yield f"{name}={values[name]} is invalid: {reason}. Leave it unset."


def _find_unsupported_options(
    config_class: "type[StepConfig]", base_class: "type[StepConfig]", values: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yield each unsupported field, value or key of `generation_kwargs` in `values`, with its remedy."""
    for name, default in get_defaults(base_class).items():
        if is_unsupported(name) and values[name] not in (default, _EQUIVALENT_DEFAULTS.get(name, default)):
            yield name, get_field_spec(name).hint
    for name, hints in UNSUPPORTED_VALUES.items():
        for value, hint in hints.items():
            if values[name] == value and not (name == "loss_type" and value in config_class.loss_types):
                yield f"{name}={value}", hint
    for key in values["generation_kwargs"] if isinstance(values["generation_kwargs"], Mapping) else ():
        if key not in STOP_STRING_KEYS:
            yield f"generation_kwargs.{key}", "the sampler has temperature, top_p, top_k, min_p and stop_strings"
