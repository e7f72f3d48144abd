"""The model from which a run starts: a full model, a LoRA adapter, or the weights of another run."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from grpo_ext.config.step_config import StepConfig
from grpo_ext.inference.model_source import ModelSource, find_model_sources, has_model_files
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.models.deferred_loading import find_deferral_obstacle, load_deferred_model, log_full_load
from grpo_ext.models.files import find_adapter_directory
from grpo_ext.models.identity import identify_adapter, identify_model
from grpo_ext.models.loading import load_model, load_model_with_adapter
from grpo_ext.models.metadata import load_config_and_tokenizer
from grpo_ext.models.preparation import unwrap_model
from grpo_ext.runs.directory import RunDirectory, find_runs
from grpo_ext.runs.integrity import find_corruption
from grpo_ext.validation import InputError

_MERGE_OBSTACLE = "the adapter has to be merged; export it first to avoid that"
# The fields of a `LoraConfig` that do not describe what a trained adapter computes.
_METADATA_FIELDS = ("task_type", "base_model_name_or_path", "revision", "inference_mode", "peft_version")


def resolve_run_weights(name: str) -> str:
    """Return the directory of the newest weights if `name` is a run directory, and otherwise `name`."""
    path = Path(name).expanduser()
    if not path.is_dir() or not (RunDirectory(path).has_run() if has_model_files(path) else find_runs(path)):
        return name
    source, *other_sources = find_model_sources(name)
    if other_sources:
        raise InputError(
            f"model.name={name} contains {len(other_sources) + 1} runs; select one, such as model.name={source.label}."
        )
    # `save_model` writes weights to a run's root, and they are out of date once the run continues.
    if has_model_files(path) and identify_model(str(path), None) == identify_model(source.require_weights(), None):
        return name
    if corruption := find_corruption(Path(source.require_weights()), weights_only=True):
        raise InputError(f"{corruption}. Restore it, or set model.name to another checkpoint.")
    return source.require_weights()


class InitialModel:
    """The weights that the directory or Hub id `name` holds. No weights are loaded here.

    An adapter is trained further if the run trains an adapter, and is otherwise merged into its base model. Either
    way, the policy and the reference model start as the base model with the adapter.
    """

    def __init__(self, name: str, args: StepConfig) -> None:
        self.name, self._args = name, args
        self.base_name, self.revision = name, (args.model_init_kwargs or {}).get("revision")
        self.adapter: PretrainedPolicy | None = None
        if find_adapter_directory(name, self.revision):
            options = {"trust_remote_code": args.trust_remote_code, "model_init_kwargs": {"revision": self.revision}}
            source = ModelSource(name, name, None, None, {"resolved": {"args": options}}, is_trusted=True)
            self.adapter = PretrainedPolicy(source)
            self.base_name, self.revision = self.adapter.base_model_path, self.adapter.revision
            if (kind := (self.adapter.adapter_config or {}).get("peft_type")) != "LORA":
                raise InputError(f"model.name={name} is a {kind} adapter; use a LoRA adapter or a full model.")

    @cached_property
    def config_and_tokenizer(self) -> tuple[PreTrainedConfig, Any]:
        if self.adapter:
            return self.adapter.config, self.adapter.tokenizer
        return load_config_and_tokenizer(self.name, self._args)

    def load_config(self) -> PreTrainedConfig:
        """Return the base model's config, for a program whose model may have no tokenizer of its own."""
        options = {"revision": self.revision, "trust_remote_code": self._args.trust_remote_code}
        return AutoConfig.from_pretrained(self.base_name, **options)

    def identify_adapter(self) -> dict[str, str] | None:
        return identify_adapter(self.name, self.adapter.weights_path) if self.adapter else None

    def resolve_peft_config(self, peft_config: Any, is_quantized: bool, explicit: dict[str, Any] | None = None) -> Any:
        """Return the config of the adapter to train: the saved adapter's, or else `peft_config`.

        Raise `InputError` if the saved adapter differs from a setting that is `explicit`, or not PEFT's default.
        """
        if self.adapter is None or peft_config is None:
            return peft_config
        saved_config, defaults = LoraConfig.from_pretrained(self.adapter.weights_path), LoraConfig()
        remedy = f"train a new adapter on the merged model from `python -m grpo_ext.export run={self.name}`"
        values = {name: value for name, value in vars(peft_config).items() if value != getattr(defaults, name, None)}
        for name, given_value in (values | (explicit or {})).items():
            value, saved_value = _normalize(given_value), _normalize(getattr(saved_config, name, None))
            if name not in _METADATA_FIELDS and value not in (saved_value, "all-linear"):
                raise InputError(
                    f"model.name={self.name} is an adapter with {name}={saved_value}, which cannot be trained further "
                    f"with {name}={value}. Leave {name} unset, or {remedy}."
                )
        if self.adapter.is_quantized and not (is_quantized or hasattr(self.adapter.config, "quantization_config")):
            raise InputError(
                f"model.name={self.name} is an adapter for quantized base weights. Set peft=qlora (in Python, "
                f"quantization_config), or {remedy}."
            )
        saved_config.inference_mode = False
        return saved_config

    def describe_adapter_use(self, peft_config: Any) -> str:
        if peft_config is None:
            return (
                f"{self.name} is merged into {self.base_name}, and all weights are trained. To train only the adapter, "
                "set peft=lora (in Python, peft_config=LoraConfig())."
            )
        return f"The adapter {self.name} is trained further, with its own rank of {peft_config.r} and target modules."

    def is_deferrable(self, config: PreTrainedConfig, peft_config: Any) -> bool:
        """Return whether a sharded run can load only its shards, as far as `config` and the settings show."""
        is_merged = self.adapter is not None and peft_config is None
        return not (is_merged or find_deferral_obstacle(config, self._args.model_init_kwargs or {}, peft_config))

    def make_loader(self, peft_config: Any, is_sharded: bool) -> Callable[..., Any]:
        """Return the function that loads the policy and the reference model, given `name` and loading options."""
        load_base = partial(load_deferred_model, peft_config=peft_config) if is_sharded else load_model
        if (adapter := self.adapter) is None:
            return load_base

        def load_adapted_model(name: str, **options: Any) -> Any:
            options["revision"] = self.revision

            def load_architecture(architecture: Any) -> PreTrainedModel:
                return load_base(self.base_name, architecture, **options)

            if peft_config is None:
                if is_sharded:
                    log_full_load(name, _MERGE_OBSTACLE)
                model = adapter.load_merged_model(**options).requires_grad_(True)
            else:
                model = load_model_with_adapter(load_architecture, adapter.weights_path, is_trainable=True)
                model.active_peft_config.base_model_name_or_path = self.base_name
            # The config names what the run started from. vLLM loads the model's `name_or_path`, which is the base.
            unwrap_model(model).config.name_or_path = name
            return model

        return load_adapted_model


def _normalize(value: Any) -> Any:
    """Return a collection of module names as a sorted list of their last components, which PEFT may have shortened."""
    return sorted({str(name).rpartition(".")[2] for name in value}) if isinstance(value, set | list) else value
