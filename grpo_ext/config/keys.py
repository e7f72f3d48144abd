"""Checks of the command-line keys that set a trainer's config fields, without the slow import of PyTorch."""

from collections.abc import Collection

from grpo_ext.config.fields import FIELDS, REMOVED_FIELDS, get_field_names, get_field_spec
from grpo_ext.config.groups import list_config_groups
from grpo_ext.config.schema import LoraAdapterConfig, TrainConfig, is_text_setting, iter_setting_names
from grpo_ext.validation import InputError, check_choice, make_unknown_name_error, validate_value


def is_text_key(key: str) -> bool:
    """Return whether the command-line `key` sets a string, in a command's settings or in a trainer's config."""
    is_field = key.partition(".")[0] in ("algo", "trainer", "for_algo")
    return is_text_setting(key) or (is_field and get_field_spec(key.rpartition(".")[2]).is_text)


def get_supported_fields(algo: str) -> tuple[str, ...]:
    """Return the names of the supported fields of `algo`; for a user's algorithm, only the shared ones."""
    return get_field_names(lambda spec: spec.is_supported and (not spec.algorithms or algo in spec.algorithms))


def check_known_fields(settings: TrainConfig) -> None:
    """Check the keys and values in `settings` that have a row in `FIELDS`. `build_trainer_config` checks the others.

    Every section of `for_algo` is checked, so that a sweep fails at its first job.
    """
    selected_algo, built_in_algos = settings.algo.name, list_config_groups()["algo"]
    sections = []
    if selected_algo in built_in_algos and settings.algo.trainer_class is None:
        sections.append(("algo", settings.algo.model_extra or {}, selected_algo))
        sections.append(("trainer", settings.trainer, selected_algo))
    for algo, section in settings.for_algo.items():
        check_choice("built-in algorithm under for_algo", algo, built_in_algos)
        sections.append((f"for_algo.{algo}", section, algo))
    for prefix, section, algo in sections:
        for name, value in section.items():
            key, spec = f"{prefix}.{name}", get_field_spec(name)
            if not is_settable_with_prefix(name) or (spec.algorithms and algo not in spec.algorithms):
                raise make_unknown_key_error(key, algo, get_supported_fields(algo))
            if spec.bounds is not None and value is not None:
                validate_value(key, value, spec.bounds)


def is_settable_with_prefix(name: str) -> bool:
    """Return whether the field `name` may be set as `algo.<name>` or `trainer.<name>`."""
    spec = get_field_spec(name)
    return spec.cli_key is None and not spec.is_batch_size


def make_unknown_key_error(key: str, algo: str, supported_fields: Collection[str]) -> InputError:
    """Return the error for a `key` that cannot be set with `algo`, which names the key to set instead."""
    name = key.rpartition(".")[2]
    spec = get_field_spec(name)
    if spec.is_batch_size:
        return InputError(f"{key} is not a command-line setting: {spec.hint}.")
    if not spec.is_supported and key in (name, f"algo.{name}", f"trainer.{name}"):
        return InputError(f"{key} is not supported by this training step: {spec.hint}.")
    if name in REMOVED_FIELDS and key in (f"algo.{name}", f"trainer.{name}"):
        return InputError(f"{key} has been removed from TRL and transformers: {REMOVED_FIELDS[name]}.")
    if spec.cli_key is not None:
        return InputError(f"{key} is not a command-line setting; set {spec.cli_key}.")
    if key == f"peft.{name}" and name in LoraAdapterConfig.model_fields:
        return InputError(f"{key} is a setting of peft=lora, not of peft=none.")
    if spec.algorithms and name not in supported_fields:
        return InputError(f"{key} is a setting of algo={' and algo='.join(spec.algorithms)}, not of algo={algo}.")
    candidates = [field for field in supported_fields if is_settable_with_prefix(field)]
    if key.startswith("for_algo."):
        return make_unknown_name_error("setting", key, [f"for_algo.{algo}.{field}" for field in candidates])
    field_keys = [f"{FIELDS[field].cli_prefix if field in FIELDS else 'algo'}.{field}" for field in candidates]
    return make_unknown_name_error("setting", key, [*iter_setting_names(), *field_keys])
