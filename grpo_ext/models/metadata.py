"""Model metadata that is available before any weights load: the config, tokenizer, shapes and PEFT settings."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedConfig

from grpo_ext.config.schema import LoraAdapterConfig
from grpo_ext.config.step_config import StepConfig
from grpo_ext.models.composite import freeze_towers, is_composite
from grpo_ext.models.files import ADAPTER_CONFIG_FILE, find_model_file
from grpo_ext.models.loading import choose_architecture
from grpo_ext.models.tokenization import ChatTemplateArgs, check_token_ids, render_prompts
from grpo_ext.validation import InputError, check_choice


class ModelLoadingArgs(ChatTemplateArgs, Protocol):
    """The settings that `StepConfig` and `InferenceArgs` provide for loading a model."""

    bf16: bool
    trust_remote_code: bool
    model_init_kwargs: dict[str, Any] | None


def load_config_and_tokenizer(name: str, args: ModelLoadingArgs) -> tuple[PreTrainedConfig, Any]:
    """Load the config and the tokenizer of the model `name`, without reading its weights."""
    if Path(name, ADAPTER_CONFIG_FILE).exists() and not Path(name, "config.json").exists():
        raise InputError(
            f"{name} is an adapter, where a full model is needed. Merge it with "
            f"`python -m grpo_ext.export run={name}`, and use the exported directory."
        )
    revision = (args.model_init_kwargs or {}).get("revision")
    options = {"revision": revision, "trust_remote_code": args.trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(name, **options)
        tokenizer = load_tokenizer(name, config, **options)
    except (OSError, ValueError) as error:
        reason = _describe_load_error(name, revision, error)
        raise InputError(f"model.name={name} cannot be loaded: {reason}") from error
    if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in ("*.safetensors", "*.bin")):
        raise InputError(f"model.name={name} has no weights; save the model there with save_pretrained.")
    if tokenizer.chat_template is not None:  # the template's tokens are in every prompt
        prompt_ids = render_prompts(tokenizer, args, [[{"role": "user", "content": "1"}]])
        check_token_ids(prompt_ids, tokenizer, config.get_text_config().vocab_size)
    return config, tokenizer


def load_tokenizer(name: str, config: PreTrainedConfig, **options: Any) -> Any:
    """Load the tokenizer of the model `name`. Some composite checkpoints give only their processor a chat template."""
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    needs_template = tokenizer.chat_template is None and is_composite(config)
    if needs_template and (path := find_model_file(name, "chat_template.json", options.get("revision"))):
        tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
    return tokenizer


def get_context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _describe_load_error(name: str, revision: str | None, error: Exception) -> str:
    """Return the reason and the remedy for `error`, which was raised while loading `name`.

    The cause is inspected because transformers wraps the Hub's errors in long messages, and unexpected errors in a
    generic one.
    """
    cause = error.__cause__ or error.__context__
    if isinstance(cause, GatedRepoError):
        return (
            f"it is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login` or set "
            "HF_TOKEN."
        )
    if isinstance(cause, RepositoryNotFoundError | HFValidationError):
        return "there is no such directory, and no such model on the Hub. Check the name, or log in if it is private."
    if isinstance(cause, RevisionNotFoundError):
        return f"it has no branch, tag or commit {revision!r} on the Hub. Check trainer.model_init_kwargs.revision."
    if isinstance(cause, LocalEntryNotFoundError):
        return (
            "there is no such directory, it is not in the cache, and the Hub cannot be reached or denies access. "
            "Check the name and the network connection."
        )
    detail = "" if cause is None or str(cause) in str(error) else f"\nCaused by {type(cause).__name__}: {cause}"
    return f"{error}{detail}\nSet model.name to a model directory or a Hub id."


def build_nf4_config(args: ModelLoadingArgs) -> BitsAndBytesConfig:
    """Return the 4-bit quantization config of QLoRA (arXiv 2305.14314)."""
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16 if args.bf16 else torch.float32,
    )


def build_meta_model(config: PreTrainedConfig, args: ModelLoadingArgs) -> Any:
    """Build the model of `config` on the meta device, so that it has shapes but no weights. Its towers are frozen."""
    config, architecture = deepcopy(config), choose_architecture(config)
    with torch.device("meta"):
        if is_composite(config) and architecture not in (None, AutoModelForCausalLM):
            model = architecture(config)
        else:
            model = AutoModelForCausalLM.from_config(config.get_text_config(), trust_remote_code=args.trust_remote_code)
    freeze_towers(model)
    return model


def build_lora_config(settings: LoraAdapterConfig, config: PreTrainedConfig, args: StepConfig) -> LoraConfig:
    """Return the PEFT config for `settings`, after checking each target module against a model on the meta device.

    PEFT itself ignores a misspelled target as long as another target matches.
    """
    if args.cast_lm_head_to_fp32 and getattr(config.get_text_config(), "tie_word_embeddings", False):
        raise InputError(
            "cast_lm_head_to_fp32=true is not supported by TRL for an adapter on a model with tied embeddings. "
            "Set it to false."
        )
    targets = settings.target_modules
    if targets != "all-linear":
        targets = [targets] if isinstance(targets, str) else targets
        backbone = build_meta_model(config, args).get_decoder()
        layers = {name.split(".")[-2] for name, weight in backbone.named_parameters() if weight.dim() == 2}
        for target in targets or [""]:
            check_choice("layer in peft.target_modules", target, layers)
    return LoraConfig(task_type="CAUSAL_LM", r=settings.r, lora_alpha=settings.lora_alpha, target_modules=targets)
