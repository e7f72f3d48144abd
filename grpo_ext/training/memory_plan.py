"""Selection of the token budget and of activation checkpointing from the free device memory."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from transformers import PreTrainedConfig

from grpo_ext.config.defaults import GPU_TOKEN_BUDGET
from grpo_ext.kernels.architecture import count_active_experts, get_state_shapes, list_recurrent_layers

logger = logging.getLogger(__name__)

MAX_LOGITS = 2**31  # in one micro-batch; with more, the LM head runs in tiles and is recomputed
_FREE_MEMORY_FRACTION = 0.9  # the rest is for fragmentation
_TILED_HEAD_BYTES = 3.2e9
_FP32 = torch.float32.itemsize


@dataclass(frozen=True)
class MemoryPlan:
    token_budget: int
    checkpointed_layers: int  # how many of the first layers are recomputed in the backward pass
    keeps_weight_copy: bool = True  # False frees the bf16 copy for the update, and casts each layer when it runs


@dataclass(frozen=True)
class ActivationCost:
    """The bytes that a micro-batch takes on a GPU, beyond weights, gradients and optimizer state."""

    layer_count: int
    layer_bytes: int  # that a layer saves for each token
    input_bytes: int  # that a checkpointed layer saves for each token
    vocab_size: int
    logit_bytes: int
    fixed_bytes: float  # the LM head's gradient, before it is accumulated
    key_bytes: int = 0  # that attention's backward pass takes for each gathered key
    keys_per_token: float = 1  # each completion gathers its prompt's keys again

    @classmethod
    def from_config(cls, config: PreTrainedConfig, dtype: torch.dtype, is_compiled: bool, has_adapter: bool) -> Self:
        hidden = config.hidden_size
        intermediate = getattr(config, "intermediate_size", None) or 4 * hidden
        # How many tensors of each width a layer saves. An fp32 tensor counts twice.
        hidden_count, intermediate_count = (8, 3) if is_compiled else (9, 4) if has_adapter else (16, 4)
        return cls(
            layer_count=config.num_hidden_layers,
            layer_bytes=(hidden_count * hidden + intermediate_count * intermediate) * dtype.itemsize
            + count_extra_layer_bytes(config, dtype),
            input_bytes=hidden * _FP32,
            vocab_size=config.vocab_size,
            logit_bytes=count_logit_copies(config) * dtype.itemsize,
            key_bytes=8 * hidden,
            fixed_bytes=0 if has_adapter else config.vocab_size * hidden * _FP32,
        )

    def get_bytes(self, token_count: float, checkpointed_layers: int) -> float:
        saved_bytes = (
            self.layer_count - checkpointed_layers
        ) * self.layer_bytes + checkpointed_layers * self.input_bytes
        logit_count = token_count * self.vocab_size
        head_bytes = logit_count * self.logit_bytes if logit_count <= MAX_LOGITS else _TILED_HEAD_BYTES
        # The logits are freed before the first layer's backward pass, which may hold that layer twice over.
        backward_bytes = token_count * (2 * self.layer_bytes + self.keys_per_token * self.key_bytes)
        return self.fixed_bytes + token_count * saved_bytes + max(head_bytes, backward_bytes)


def count_extra_layer_bytes(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """Return how much more than a Llama layer the average layer of the text model `config` saves for each token."""
    hidden, layer_count, entries = config.hidden_size, config.num_hidden_layers, 0.0
    if config.model_type in ("qwen3_5_text", "lfm2"):
        shapes = get_state_shapes(config)
        heads, _, value_dim = shapes.get("delta_rule", (0, 0, 0))
        recurrent_entries = 4 * shapes["convolution"][1] + 12 * heads * value_dim
        entries += recurrent_entries * len(list_recurrent_layers(config)) / layer_count
    if config.model_type == "gemma4_text":  # it has more norms, larger heads, and some MLPs of twice the width
        wide_layers = config.num_kv_shared_layers if config.use_double_wide_mlp else 0
        entries += 24 * hidden + 4 * config.intermediate_size * wide_layers / layer_count
    expert_width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 0
    expert_bytes = count_active_experts(config) * (2 * hidden + 4 * expert_width) * _FP32  # experts are not autocast
    return int(entries * dtype.itemsize + expert_bytes)


def count_logit_copies(config: PreTrainedConfig) -> int:
    """Return how many tensors of logits exist at once, in a model that soft-caps or scales them."""
    return 4 if getattr(config, "final_logit_softcapping", None) else 2 if hasattr(config, "logits_scaling") else 1


class MemoryPlanner:
    """Plans each step's micro-batches. `token_budget` and `checkpointing` are user settings; None means automatic."""

    def __init__(self, cost: ActivationCost, token_budget: int | None, checkpointing: bool | None) -> None:
        self.cost, self._token_budget, self._checkpointing = cost, token_budget, checkpointing
        self._budget_limit, self._may_keep_weight_copy = math.inf, True
        self._longest_row, self._copy_bytes = 1, 0.0
        self.plan = MemoryPlan(token_budget or GPU_TOKEN_BUDGET, cost.layer_count if checkpointing else 0)

    def update_plan(
        self, preferred_budget: int, longest_row: int, free_bytes: float, copy_bytes: float = 0
    ) -> MemoryPlan:
        """Choose the fastest plan that fits `free_bytes`, of which a kept copy of the weights takes `copy_bytes`.

        A row of `longest_row` tokens cannot be split. If no plan fits, the smallest is chosen.
        """
        self._longest_row, self._copy_bytes = longest_row, copy_bytes
        for plan in self._list_plans(preferred_budget):
            usable_bytes = _FREE_MEMORY_FRACTION * (free_bytes - (copy_bytes if plan.keeps_weight_copy else 0))
            if self.cost.get_bytes(max(plan.token_budget, longest_row), plan.checkpointed_layers) <= usable_bytes:
                break
        self.plan = plan
        return plan

    def _list_plans(self, preferred_budget: int) -> Iterator[MemoryPlan]:
        """Yield the plans, fastest first. Checkpointing is slower than halving the budget once, but not twice."""
        budgets = [int(min(self._token_budget or preferred_budget, self._budget_limit))]
        layer_count = self.cost.layer_count
        while self._token_budget is None and budgets[-1] > self._longest_row:
            budgets.append(max(budgets[-1] // 2, self._longest_row))
        checkpointed_counts = (
            range(layer_count + 1) if self._checkpointing is None else [layer_count if self._checkpointing else 0]
        )
        for budget in budgets if self._may_keep_weight_copy else ():
            can_halve = budget == preferred_budget and len(budgets) > 1
            yield from (
                MemoryPlan(budget, count) for count in (checkpointed_counts[:1] if can_halve else checkpointed_counts)
            )
        if self._copy_bytes or not self._may_keep_weight_copy:  # only a checkpointed layer frees its own cast weights
            yield from (MemoryPlan(budget, checkpointed_counts[-1], keeps_weight_copy=False) for budget in budgets)

    def reduce_plan(self) -> bool:
        """Use less memory for the rest of the run, after an out-of-memory error. Returns False if impossible."""
        plan = self.plan
        if plan.token_budget > self._longest_row:
            self._budget_limit = budget = max(plan.token_budget // 2, self._longest_row)
            self.plan = replace(plan, token_budget=budget)
        elif self._checkpointing is None and plan.checkpointed_layers < self.cost.layer_count:
            self.plan, self._checkpointing = replace(plan, checkpointed_layers=self.cost.layer_count), True
        elif plan.keeps_weight_copy and self._copy_bytes:
            self.plan, self._may_keep_weight_copy = replace(plan, keeps_weight_copy=False), False
        else:
            return False
        settings = ", ".join(f"{name}={value}" for name, value in vars(self.plan).items())
        logger.warning("Out of memory; retrying with %s.", settings)
        return True
