"""Checks and in-place adjustments of a model that training needs in addition to TRL's set-up."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from accelerate.utils import extract_model_from_parallel, is_peft_model
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from trl.trainer.utils import disable_dropout_in_model, get_config_model_id, use_adapter

from grpo_ext.models.chat_template import ensure_chat_template
from grpo_ext.models.composite import is_composite
from grpo_ext.models.metadata import load_tokenizer
from grpo_ext.validation import InputError

if TYPE_CHECKING:
    from grpo_ext.config.step_config import StepConfig


def unwrap_model(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside `model`'s wrappers, such as PEFT's and DDP's. It keeps its adapters."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def get_compute_dtype(accelerator: Accelerator) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, torch.float32)


@contextmanager
def use_reference_model(policy: Any, ref_model: nn.Module | None, args: "StepConfig") -> Iterator[nn.Module]:
    """Yield the reference model on its device: `ref_model`, or else the PEFT `policy` without its trained adapter."""
    if ref_model is not None and args.offload and args.distributed == "none":
        yield ref_model.to(args.device)  # it uses the memory that the gradients need later in the step
        ref_model.cpu()
    elif ref_model is not None:
        yield ref_model
    else:  # "ref" is TRL's frozen copy of the initial adapter
        with use_adapter(policy, "ref" if "ref" in policy.peft_config else None):
            yield policy


def check_model_init_kwargs(init_kwargs: dict[str, Any], peft_config: Any, share_prompts: bool) -> None:
    if peft_config is not None and getattr(peft_config, "is_prompt_learning", False):
        raise InputError(f"{type(peft_config).__name__} adds tokens to the prompt, which is not supported; use LoRA.")
    if getattr(peft_config, "alora_invocation_tokens", None):
        raise InputError("alora_invocation_tokens is not supported, since rows are packed; use LoRA without it.")
    for key in ("dtype", "torch_dtype"):
        if peft_config is None and init_kwargs.get(key, "float32") not in ("float32", torch.float32):
            raise InputError(
                f"model_init_kwargs.{key}={init_kwargs[key]} would round most updates away. Leave it unset: weights "
                "stay in fp32, and the bf16 and fp16 settings choose the compute precision."
            )
    if share_prompts and init_kwargs.get("attn_implementation", "sdpa") != "sdpa":
        raise InputError(
            f"model_init_kwargs.attn_implementation={init_kwargs['attn_implementation']} would not be used, since "
            "shared prompts run on PyTorch's own attention. Leave it unset, or set share_prompts to false."
        )


def check_model(model: Any, needs_reference: bool) -> None:
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1:
        raise InputError(f"The model's parameters are on the devices {sorted(devices)}; load it without a device_map.")
    if needs_reference and not is_peft_model(model) and not model.name_or_path:
        raise InputError(
            "The KL term needs a reference model, which TRL loads from the policy's directory or Hub id, and this "
            "model has neither. Save it with save_pretrained and pass that directory, or set beta=0."
        )


def check_lm_head(config: PreTrainedConfig, is_cast_to_fp32: bool) -> None:
    if config.model_type == "gemma3" and (cap := config.text_config.final_logit_softcapping):
        raise InputError(
            f"The model has final_logit_softcapping={cap}, which TRL applies but Gemma 3's composite class ignores, so "
            "it would train and generate with different logits. Set it to null in the model's config.json."
        )
    if is_cast_to_fp32 and is_composite(config) and getattr(config, "tie_word_embeddings", False):
        raise InputError(
            "cast_lm_head_to_fp32=true is not supported by TRL for a composite model with tied embeddings. "
            "Set it to false."
        )


def prepare_processing_class(
    model: Any, config: PreTrainedConfig, processing_class: Any, args: "StepConfig", is_chat: bool
) -> Any:
    """Return the `processing_class` argument to give TRL, with a chat template if `is_chat`.

    By default it is the model's tokenizer. For a composite model TRL would load a processor, which needs torchvision.
    """
    if processing_class is None:
        name = model if isinstance(model, str) else get_config_model_id(config)
        revision = (args.model_init_kwargs or {}).get("revision")
        options = {"revision": revision, "trust_remote_code": args.trust_remote_code}
        processing_class = load_tokenizer(name, config, truncation_side="left", padding_side="left", **options)
    if is_chat:
        ensure_chat_template(processing_class)
    return processing_class


def remove_autocast_wrapper(model: nn.Module) -> None:
    """Remove accelerate's wrapper of `model.forward`, which copies all logits to fp32. Each pass enables autocast.

    accelerate's function for removing the wrapper would also remove TRL's fused head.
    """
    if original := vars(model).pop("_original_forward", None):
        vars(model)["forward"] = original


def release_from_accelerate(model: nn.Module) -> None:
    """Undo an earlier trainer's preparation of `model`, which would otherwise keep that trainer's precision."""
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    vars(model).pop("_is_accelerate_prepared", None)


def upcast_trainable_weights(model: nn.Module) -> None:
    """Cast `model`'s trainable 16-bit weights to fp32, because an update of 1e-6 is below their rounding error."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()


def release_optimizer_overrides(models: Iterable[nn.Module]) -> None:
    """Unregister `models` from bitsandbytes' global manager, where the Trainer's overrides would keep them alive."""
    if bitsandbytes := sys.modules.get("bitsandbytes"):
        manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
        modules = {module for model in models for module in model.modules()}
        for module, name, _ in manager.module_weight_config_triple:
            if module in modules:
                manager.pid2config.pop(id(getattr(module, name)), None)
        manager.module_weight_config_triple = [
            override for override in manager.module_weight_config_triple if override[0] not in modules
        ]


def disable_cpu_weight_repacking(model: nn.Module) -> None:
    """Stop `model`'s 4-bit layers from repacking their weights.

    On some CPUs they do so in eval mode, irreversibly, into a layout that has no backward pass.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def disable_dropout(model: nn.Module) -> None:
    """Disable all dropout in `model`. TRL's function handles only `nn.Dropout`, but attention stores a float rate."""
    disable_dropout_in_model(model)
    for module in model.modules():
        if isinstance(getattr(module, "attention_dropout", None), float):
            vars(module)["attention_dropout"] = 0.0
