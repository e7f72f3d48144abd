"""Applying the memory plan to a run's models. `check` shares the functions that give the plan its inputs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from accelerate.utils import gather_object, is_peft_model
from torch import nn
from transformers import PreTrainedConfig

from grpo_ext import hardware
from grpo_ext.config.step_config import StepConfig
from grpo_ext.distributed import ModelEngine
from grpo_ext.kernels.architecture import supports_compilation
from grpo_ext.kernels.attention import supports_packing
from grpo_ext.models.memory import count_cast_bytes, count_optimizer_bytes, count_trainable_bytes
from grpo_ext.models.preparation import unwrap_model
from grpo_ext.rollout import LocalSampler, Sampler
from grpo_ext.rollout.groups import RolloutGroup
from grpo_ext.training.memory_plan import ActivationCost, MemoryPlan, MemoryPlanner


class MemoryManager:
    """Plans each step's memory, and frees `sampler`'s copy of the weights if the plan needs its memory."""

    def __init__(
        self, policy: nn.Module, args: StepConfig, compiles_layers: bool = False, sampler: Sampler | None = None
    ) -> None:
        config = unwrap_model(policy).config
        self._policy, self._args, self._sampler = policy, args, sampler
        self._casts_weights = bool(args.bf16) and args.share_prompts and supports_packing(config)
        self._planner = make_memory_planner(config, args, compiles_layers, is_peft_model(policy))
        # The policy's weights in the compute dtype, if the sampler keeps them between rollouts for its CUDA graphs.
        self.cast_weights = sampler.cast_weights if type(sampler) is LocalSampler and sampler.has_graphs else None

    @property
    def plan(self) -> MemoryPlan:
        return self._planner.plan

    def update_plan(self, groups: Sequence[RolloutGroup], engines: Sequence[ModelEngine]) -> None:
        """Choose the plan for an update on `groups`. The first of `engines` is the policy's."""
        args, free_bytes, copy_bytes = self._args, math.inf, 0
        if args.device.type == "cuda":
            sampler_keeps_copy = self.cast_weights is not None
            cast_bytes = count_cast_bytes(self._policy) if self._casts_weights else 0
            free_bytes = hardware.get_free_memory(args.device) + (cast_bytes if sampler_keeps_copy else 0)
            free_bytes = min(gather_object([free_bytes - count_pending_bytes(engines, args)]))
            copy_bytes = count_weight_copies(args, sampler_keeps_copy) * cast_bytes
        prompt_lengths = [len(group.prompt_ids) for group in groups]
        rows = [(len(group.prompt_ids), len(ids)) for group in groups for ids, _ in group.build_sequences()]
        row_lengths = [prompt_length + length for prompt_length, length in rows]
        token_count = sum(prompt_lengths) + sum(length for _, length in rows)
        self._planner.cost = replace(self._planner.cost, keys_per_token=sum(row_lengths) / token_count)
        preferred_budget = args.get_default_token_budget(max(prompt_lengths))
        self._planner.update_plan(preferred_budget, max(row_lengths), free_bytes, copy_bytes)
        self._apply_plan()

    def reduce_plan(self) -> bool:
        """Use less memory after an out-of-memory error. Return False if no smaller plan exists."""
        is_reduced = self._planner.reduce_plan()
        self._apply_plan()
        return is_reduced

    def _apply_plan(self) -> None:
        if self._sampler is not None and self.cast_weights is not None and not self.plan.keeps_weight_copy:
            self._sampler.close()


def make_memory_planner(
    config: PreTrainedConfig, args: StepConfig, compiles_layers: bool, has_adapter: bool
) -> MemoryPlanner:
    """Return the planner for a model of `config`. The cost of a padded model is unknown, so it is checkpointed."""
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    is_compiled = compiles_layers and supports_compilation(config) and bool(args.bf16) and args.distributed == "none"
    checkpointing = args.checkpointing
    if checkpointing is None and not (args.share_prompts and supports_packing(config)):
        checkpointing = True
    cost = ActivationCost.from_config(config.get_text_config(), dtype, is_compiled, has_adapter)
    return MemoryPlanner(cost, args.token_budget, checkpointing)


def count_pending_bytes(engines: Sequence[ModelEngine], args: StepConfig) -> float:
    """Return the bytes of gradients and optimizer state that an update will allocate. `engines[0]` is the policy's."""
    state_bytes = sum(
        count_optimizer_bytes(engine.model, args.optim) for engine in engines if not engine.has_optimizer_state()
    )
    shard_count = 1 if args.distributed == "none" else args.world_size
    return (count_trainable_bytes(engines[0].model) + state_bytes) / shard_count


def count_weight_copies(args: StepConfig, sampler_keeps_copy: bool) -> int:
    """Return how many bf16 copies of a packed model's weights exist during an update whose plan keeps them."""
    if not args.bf16 or args.distributed != "none":
        return int(bool(args.bf16) and sampler_keeps_copy)
    return 2 if sampler_keeps_copy and args.second_models else 1
