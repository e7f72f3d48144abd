"""The settings of a job that depend on its model. They are resolved first, since they identify the run."""

from contextlib import suppress

from peft import LoraConfig

from grpo_ext.config.groups import read_built_in_config
from grpo_ext.config.mixture import split_sources
from grpo_ext.config.schema import LoraAdapterConfig, TrainConfig
from grpo_ext.config.step_config import StepConfig
from grpo_ext.inference.initial_model import InitialModel, resolve_run_weights
from grpo_ext.launch.testbed_model import TESTBED_MODEL_NAME, get_or_train_model
from grpo_ext.models.thinking import asks_for_thinking
from grpo_ext.processes import run_on_main_process
from grpo_ext.trainers.thinking import apply_thinking_defaults
from grpo_ext.validation import InputError


def resolve_initial_model(settings: TrainConfig, args: StepConfig, notes: list[str]) -> InitialModel:
    """Return the model that `settings` names. A run's directory is replaced in `settings` with that of its weights."""
    if settings.model.name == TESTBED_MODEL_NAME:
        settings.model.name = str(run_on_main_process(get_or_train_model))
    name = settings.model.name
    settings.model.name = run_on_main_process(lambda: resolve_run_weights(name))
    if settings.model.name != name:
        notes.append(f"{name} is a run, so training starts from {settings.model.name}.")
    return InitialModel(settings.model.name, args)


def resolve_saved_adapter(settings: TrainConfig, initial_model: InitialModel) -> LoraConfig | None:
    """Return the config of the saved adapter that the job trains further, if any, and copy it to `settings.peft`."""
    if initial_model.adapter is None or not isinstance(peft := settings.peft, LoraAdapterConfig):
        return None
    defaults = read_built_in_config("peft/lora.yaml")
    changes = {key: value for key, value in peft.model_dump(exclude={"name"}).items() if value != defaults[key]}
    if isinstance(changes.get("target_modules"), str):
        changes["target_modules"] = [changes["target_modules"]]
    config = initial_model.resolve_peft_config(LoraConfig(), peft.name == "qlora", changes)
    targets = config.target_modules
    peft.r, peft.lora_alpha = config.r, config.lora_alpha
    peft.target_modules = targets if isinstance(targets, str) else sorted(targets or ())
    return config


def resolve_thinking(settings: TrainConfig, args: StepConfig, initial_model: InitialModel, notes: list[str]) -> None:
    """Apply the defaults for thinking mode to `args` and `settings`."""
    sources = split_sources(settings).values()
    needs_thinking = any(asks_for_thinking(source.prompt.model_dump(), source.reward) for source in sources)
    with suppress(InputError):  # the job reports a model that cannot be loaded after it has checked the data
        config, tokenizer = initial_model.config_and_tokenizer
        notes += apply_thinking_defaults(args, tokenizer, config, settings.has_default_length, needs_thinking)
        settings.max_completion_length = args.max_completion_length
