"""The model and adapter loader that training, `check`, `evaluate`, `chat` and `export` share."""

import warnings
from collections.abc import Callable
from typing import Any

import transformers
from peft import PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from trl.trainer.utils import create_model_from_path

from grpo_ext.models.composite import exclude_towers, is_composite
from grpo_ext.validation import InputError


class MissingWeightsError(InputError):
    """A checkpoint lacks weights of the model, which would otherwise keep their random or zero initial values."""


def load_model(name: str, architecture: Any = None, **options: Any) -> PreTrainedModel:
    """Load the directory or Hub id `name`, by default as the class that its config names.

    `options` are passed to `from_pretrained`. Weights are fp32 unless `options` includes a `dtype`.
    """
    remote_code = options.get("trust_remote_code", False)
    config = AutoConfig.from_pretrained(name, revision=options.get("revision"), trust_remote_code=remote_code)
    architecture = architecture or choose_architecture(config)
    # TRL gives the reference model the policy's attention, which a tower, such as Gemma 4's for audio, may not support.
    if isinstance(attention := options.get("attn_implementation"), str) and hasattr(config, "text_config"):
        options["attn_implementation"] = {"": attention, "text_config": attention}
    model, report = create_model_from_path(name, architecture, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise MissingWeightsError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}. "
            "Use a complete checkpoint of a text generation model."
        )
    return model


def choose_architecture(config: PreTrainedConfig) -> Any:
    """Return the class that `config` names, or None if that class is in remote code.

    If the config names no class that generates text, the result is `AutoModelForCausalLM`.
    """
    if not (names := config.architectures):
        return AutoModelForCausalLM
    architecture = getattr(transformers, names[0], None)
    return architecture if architecture is None or architecture.can_generate() else AutoModelForCausalLM


def add_adapter(model: PreTrainedModel, peft_config: Any, **options: Any) -> Any:
    """Return `model` with a new adapter on its language model. `options` are passed to `get_peft_model`."""
    return get_peft_model(model, exclude_towers(peft_config, model), **options)


def load_model_with_adapter(
    load_base: Callable[[Any], PreTrainedModel], adapter_directory: str, is_trainable: bool = False
) -> PeftModel:
    """Apply the adapter in `adapter_directory` to `load_base(architecture)`, for the architecture it was trained on.

    A program may have trained only the language model of a composite checkpoint, whose weights then have different
    names.
    """
    model = load_base(None)
    try:
        return _apply_adapter(model, adapter_directory, is_trainable)
    except MissingWeightsError:
        if not is_composite(model.config):
            raise
    del model
    return _apply_adapter(load_base(AutoModelForCausalLM), adapter_directory, is_trainable)


def _apply_adapter(model: PreTrainedModel, directory: str, is_trainable: bool) -> PeftModel:
    mismatch = f"The adapter in {directory} does not match its base model, a {type(model).__name__}"
    remedy = "Check base_model_name_or_path in its adapter_config.json."
    options = {"torch_device": "cpu", "is_trainable": is_trainable}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found missing adapter keys")
            adapted = PeftModel.from_pretrained(model, directory, **options)
    except ValueError as error:  # none of the adapter's target modules exists
        raise MissingWeightsError(f"{mismatch}: {error} {remedy}") from error
    report = adapted.load_adapter(directory, adapted.active_adapter, **options)  # `from_pretrained` drops this report
    if keys := [*report.missing_keys, *report.unexpected_keys]:
        raise MissingWeightsError(f"{mismatch}: {len(keys)} keys differ, such as {keys[0]}. {remedy}")
    return adapted
