"""Models cloned from the policy: a trainable copy, a frozen copy and a critic.

A copy has its own trainable parameters and shares the frozen ones, so under LoRA the base weights exist once. It
has no towers.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer.utils import add_fused_lm_head

from grpo_ext.config.step_config import StepConfig
from grpo_ext.models.composite import find_towers
from grpo_ext.models.preparation import disable_dropout, unwrap_model


def clone_policy(policy: nn.Module, args: StepConfig) -> PreTrainedModel:
    """Return a copy of `policy` that computes log-probs in exactly the same way."""
    model = _clone_model(unwrap_model(policy))
    add_fused_lm_head(model, temperature=args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
    return model


def clone_frozen_policy(policy: nn.Module, args: StepConfig) -> PreTrainedModel:
    return clone_policy(policy, args).requires_grad_(False).eval()


class Critic(nn.Module):
    """A copy of the policy's backbone with a scalar value head.

    The head is initialized to zero, because whitening would scale a random head's output to unit-variance advantages.
    """

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        model: Any = unwrap_model(policy)
        self.backbone = _clone_model(model.base_model)
        self.head = nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, **inputs: Any) -> Tensor:
        """Return the value of each position in fp32: (batch, tokens)."""
        hidden = self.backbone(**inputs, use_cache=False).last_hidden_state
        with torch.autocast(hidden.device.type, enabled=False):
            return self.head(hidden.float()).squeeze(2)


def clone_without_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of `model` with empty parameters, which the caller fills."""
    empty_parameters = {
        id(parameter): nn.Parameter(parameter.new_empty(0), requires_grad=False) for parameter in model.parameters()
    }
    return _clone_model(model, empty_parameters)


def _clone_model(model: PreTrainedModel, substitutes: dict[int, Any] | None = None) -> PreTrainedModel:
    # TRL and accelerate replace `forward` with closures that would keep using the original's weights.
    patched_names = ("forward", "_original_forward")
    shared_objects = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    shared_objects += [
        vars(module)[name] for module in model.modules() for name in patched_names if name in vars(module)
    ]
    memo = {id(value): value for value in shared_objects}
    memo |= {id(tower): nn.Module() for tower in find_towers(model).values()}
    copy = deepcopy(model, memo=memo | (substitutes or {}))
    for module in copy.modules():
        for name in patched_names:
            vars(module).pop(name, None)
    disable_dropout(copy)
    return copy
