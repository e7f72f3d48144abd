"""The trainers that `benchmark.py` compares: ours, and TRL's with each of its settings that affect speed."""

import argparse
import random
import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
import trl
from benchmark_workloads import MAX_RANDOM_PROMPT_LENGTH, Workload

from grpo_ext import hardware

# TRL's settings for the same loss and optimizer.
_EQUIVALENT_LOSS_SETTINGS = {
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.0, "adam_beta2": 0.95},
    "grpo": {"loss_type": "grpo", "scale_rewards": "group", "beta": 0.04},
}
_TRL_NAME_PATTERN = re.compile(
    r"(generate|static|compiled|continuous|vllm)(\+liger)?(\+checkpointing)?(?::([1-9]\d*))?"
)
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class GRPOExtVariant:
    name: str
    algo: str

    def get_settings(self, workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
        settings: dict[str, Any] = {"prompts_per_step": workload.prompt_count}
        settings |= {"learning_rate": 0.0} if options.algos else {"updates_per_step": 1}
        if workload.is_for_gpu and torch.cuda.is_available():
            settings["compile_layers"] = True  # as a run of hundreds of steps would choose
        return settings | options.our_settings


@dataclass(frozen=True)
class TRLVariant:
    generation: str
    micro_batch_size: int
    liger: bool = False
    checkpointing: bool = False

    @property
    def name(self) -> str:
        suffixes = "+liger" if self.liger else ""
        if self.checkpointing:
            suffixes += "+checkpointing"
        return f"TRL {self.generation}{suffixes}:{self.micro_batch_size}"

    @property
    def is_baseline(self) -> bool:
        """Whether this variant can be the baseline. vLLM and the `disable_compile` override are reported separately."""
        return self.generation not in ("vllm", "compiled")

    def get_settings(self, workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
        max_length = MAX_RANDOM_PROMPT_LENGTH + workload.max_tokens
        settings: dict[str, Any] = {
            "per_device_train_batch_size": self.micro_batch_size,
            "gradient_accumulation_steps": workload.row_count // self.micro_batch_size,
            "activation_checkpointing": self.checkpointing,
            "use_liger_kernel": self.liger,
        }
        if torch.cuda.is_available():
            settings["pad_to_multiple_of"] = None  # it only limits the shapes that cuDNN attention sees
        if self.generation == "vllm":
            settings |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True}
            settings["vllm_max_model_length"] = max_length if workload.is_for_gpu else None
        elif self.generation == "continuous":
            settings["use_transformers_continuous_batching"] = True
        else:
            if self.generation != "generate":
                settings["cache_implementation"] = "static"
                settings["generation_kwargs"] = {"max_cache_len": max_length} if workload.is_for_gpu else None
            if workload.trl_generation_rows:  # Liger's rotary embedding keeps the keys, and so the cache, in bf16
                row_count = min(workload.trl_generation_rows * (2 if self.liger else 1), workload.row_count)
                settings["steps_per_generation"] = max(row_count // self.micro_batch_size, 1)
        return settings | _EQUIVALENT_LOSS_SETTINGS[workload.algo] | options.trl_settings


TrainerVariant = GRPOExtVariant | TRLVariant


def select_variants(workload: Workload, options: argparse.Namespace) -> list[TrainerVariant]:
    """Expand the names in `options.contenders`. Raise `ValueError` for an unknown name or an invalid size."""
    if options.algos:
        return [GRPOExtVariant(algo, algo) for algo in options.algos]
    variants: list[TrainerVariant] = []
    for name in options.contenders:
        if name == "ours":
            variants.append(GRPOExtVariant("grpo_ext", workload.algo))
        elif name == "trl":
            for trl_name in _list_trl_names(workload):
                variants += _parse_name(trl_name, workload, options)
        else:
            variants += _parse_name(name, workload, options)
    if workload.round_count > 1:
        variants = [variant for variant in variants if isinstance(variant, GRPOExtVariant)]
    return list(dict.fromkeys(variants))


def get_fallback(variant: TrainerVariant) -> TrainerVariant | None:
    """Return what to try after `variant` runs out of memory. Checkpointing is otherwise only slower."""
    if isinstance(variant, TRLVariant) and not variant.checkpointing:
        return replace(variant, checkpointing=True)
    return None


def _list_trl_names(workload: Workload) -> list[str]:
    if not (workload.is_for_gpu and hardware.has_accelerator()):
        return ["generate"]
    suffix = "+liger" if find_spec("liger_kernel") else ""
    methods = ["generate", "static", "continuous", *(["vllm"] if find_spec("vllm") else [])]
    return ["generate", *(method + suffix for method in methods)]


def _parse_name(name: str, workload: Workload, options: argparse.Namespace) -> list[TRLVariant]:
    if not (match := _TRL_NAME_PATTERN.fullmatch(name)):
        raise ValueError(f"--contenders takes ours, trl or METHOD[+liger][+checkpointing][:SIZE], not {name!r}")
    generation, liger, checkpointing, size_text = match.groups()
    sizes = [int(size_text)] if size_text else options.trl_sizes or workload.trl_micro_batch_sizes
    if any(size < 1 or workload.row_count % size for size in sizes):
        raise ValueError(f"each micro-batch size of {list(sizes)} must divide the {workload.row_count} rows of a step")
    return [TRLVariant(generation, size, bool(liger), bool(checkpointing)) for size in sizes]


class ShortWarmUpTrainer(trl.GRPOTrainer):
    """TRL's trainer, with a cheap first step for a model with random weights.

    The first step decodes a few tokens and extends the completions with random ones. Its update therefore has the
    shapes and the peak memory of a timed one: it compiles the same kernels, and runs out of memory if that one would.
    """

    _optimizer_placeholder: list[torch.Tensor] | None = None

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        is_warm_up = self.state.global_step == 0
        max_tokens = self.max_completion_length
        self.generation_config.max_new_tokens = min(_WARM_UP_TOKENS, max_tokens) if is_warm_up else max_tokens
        if self.use_transformers_continuous_batching:  # it sizes its cache from the memory that is not reserved
            torch.cuda.empty_cache()
        completion_ids, *others = super()._generate_single_turn(prompt_ids, *args, **kwargs)
        if len(completion_ids) != len(prompt_ids) or not all(completion_ids):  # `generate_batch` only logs its errors
            raise RuntimeError(f"TRL generated {sum(map(bool, completion_ids))} of {len(prompt_ids)} completions.")
        if is_warm_up:
            rng = random.Random(0)
            lengths = [min(1 + int(rng.expovariate(2 / max_tokens)), max_tokens) for _ in prompt_ids]
            completion_ids = [rng.choices(range(1000), k=length) for length in lengths]
            if self._optimizer_placeholder is None:  # for AdamW's moments, which the first optimizer step allocates
                self._optimizer_placeholder = [torch.empty_like(weight) for weight in [*self.model.parameters()] * 2]
        return completion_ids, *others

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients:
            self._optimizer_placeholder = None
        return loss


def build_trl_trainer(variant: TRLVariant, workload: Workload, model: Any, settings: Any, **arguments: Any) -> Any:
    # cuDNN attention builds a graph for each new shape, and every decoded token makes one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if variant.generation == "continuous" and settings["bf16"]:
        # With bf16=True TRL casts the policy too, but accelerate's autocast wrapper then fails on the paged cache.
        settings = settings | {"bf16": False}
        if workload.has_random_weights:
            model.to(torch.bfloat16)
        else:
            settings["model_init_kwargs"] = {"dtype": "bfloat16"}
    uses_vllm = variant.generation == "vllm"
    if uses_vllm and workload.has_random_weights:  # the engine loads the model from its path
        model.name_or_path = model.config.name_or_path = f"{settings['output_dir']}/random_model"
        model.save_pretrained(model.name_or_path)
        arguments["processing_class"].save_pretrained(model.name_or_path)
    trainer_class = ShortWarmUpTrainer if workload.is_for_gpu and not uses_vllm else trl.GRPOTrainer
    trainer = trainer_class(model, args=trl.GRPOConfig(**settings), **arguments)
    if variant.generation == "compiled":
        trainer.generation_config.disable_compile = False
    return trainer


def describe_trl_trainer(variant: TRLVariant, trainer: Any) -> list[str]:
    """Return notes on how the trained `trainer` differed from ours. Raise if Liger was requested and not applied."""
    if variant.liger and not any("Liger" in module._get_name() for module in trainer.model.modules()):
        raise RuntimeError("use_liger_kernel=True patched no module.")
    args, notes = trainer.args, []
    if trainer.model.dtype != torch.float32:
        notes.append(f"the policy is cast to {trainer.model.dtype}, with no fp32 master weights")
    if args.steps_per_generation < args.gradient_accumulation_steps:
        notes.append(f"generates {args.generation_batch_size} rows at a time")
    if variant.generation == "compiled":
        notes.append("overrides the disable_compile=True that TRL hard-codes")
    return notes
