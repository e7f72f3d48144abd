"""Execution of a packed model's layers on a GPU, with cast weights, compilation and activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grpo_ext.kernels.cast_weights import CastWeights, SubstituteWeight
from grpo_ext.kernels.compilation import call_compiled_layer, get_decoder_layers
from grpo_ext.kernels.cpu.training_layers import make_embedding_forward
from grpo_ext.kernels.patching import is_unpatched_module, set_attributes
from grpo_ext.training.memory_plan import MemoryPlan


def get_trainable_names(policy: nn.Module) -> frozenset[str]:
    """Return the names, within a decoder layer, of `policy`'s trainable parameters."""
    layers = get_decoder_layers(policy)
    return frozenset(
        name for layer in layers for name, parameter in layer.named_parameters() if parameter.requires_grad
    )


@dataclass(frozen=True)
class LayerRunner:
    weights: CastWeights | None  # None leaves casting to autocast, as sharded weights need
    compile_layers: bool
    plan: MemoryPlan
    trainable_names: frozenset[str]  # of the policy

    def patch(self, model: Any) -> AbstractContextManager[None]:
        """Return a context in which this runner executes `model`'s layers.

        Run backward passes inside the context too, because activation checkpointing recomputes the layers.
        """
        attributes: dict[nn.Module, dict[str, Any]] = {}
        layers = get_decoder_layers(model)
        planned_count = 0 if any(layer.gradient_checkpointing for layer in layers) else self.plan.checkpointed_layers
        for index, layer in enumerate(layers):
            forward = layer.forward if self.weights is None else partial(self._run_layer, layer, layer.forward)
            if layer.gradient_checkpointing:  # the user's setting, with its options
                forward = partial(_run_checkpointed, layer._gradient_checkpointing_func, forward)
            elif index < planned_count:
                forward = partial(_run_checkpointed, partial(checkpoint, use_reentrant=False), forward)
            attributes[layer] = {"forward": forward, "gradient_checkpointing": False}
        if self.weights is not None:
            attributes |= {module: {"forward": forward} for module, forward in make_embedding_forward(model).items()}
            if is_unpatched_module(head := model.get_output_embeddings(), nn.Linear):
                attributes[head] = {"forward": partial(self._run_head, head)}
        return set_attributes(attributes)

    def _run_head(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        weight = SubstituteWeight.apply(head.weight, self._get_copy(head, "weight"))
        return nn.functional.linear(hidden, weight, head.bias)

    def _run_layer(
        self, layer: nn.Module, forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not self.compile_layers or hidden.size(1) == 1:  # one token, as in an empty micro-batch, would recompile
            with self._substitute_weights(layer):
                return forward(hidden, *args, **kwargs)
        # Scoring passes run the training graph too, and discard its saved tensors. An inference graph would round
        # differently, which would change the ratios, the KL term and PRIME's process rewards before any update.
        is_scoring = not torch.is_grad_enabled()
        if is_scoring or not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        with self._substitute_weights(layer), torch.enable_grad(), set_attributes(_get_eval_flags(layer)):
            output = call_compiled_layer(layer, hidden, *args, **kwargs)
        return output.detach() if is_scoring else output

    def _get_copy(self, module: nn.Module, name: str) -> Tensor:
        """Return the parameter `name` of `module` detached, and in the compute dtype if it is a linear weight.

        A model that is only scored casts each weight on use, so that it needs no memory for cached copies.
        """
        assert self.weights is not None
        parameter = getattr(module, name)
        if type(module) is not nn.Linear or name != "weight":
            return parameter.detach()
        if self.plan.keeps_weight_copy and (torch.is_grad_enabled() or parameter in self.weights):
            return self.weights.get(parameter)
        return parameter.detach().to(self.weights.dtype)

    @contextmanager
    def _substitute_weights(self, layer: nn.Module) -> Iterator[None]:
        """Replace `layer`'s parameters with tensors that forward their gradients, except for quantized weights."""
        attributes: dict[nn.Module, dict[str, Any]] = {}
        for prefix, module in layer.named_modules():
            if not (self.compile_layers or type(module) is nn.Linear):
                continue  # it has no cast copy, and PEFT cannot adapt an expert whose weight is a plain tensor
            substitutes = {}
            for name, parameter in module._parameters.items():
                if parameter is None or not (parameter.requires_grad or type(parameter) is nn.Parameter):
                    continue
                copy = self._get_copy(module, name)
                if torch.is_grad_enabled():
                    substitutes[name] = SubstituteWeight.apply(parameter, copy)
                else:
                    substitutes[name] = copy.requires_grad_(f"{prefix}.{name}" in self.trainable_names)
            if substitutes:
                attributes[module] = {"_parameters": module._parameters | substitutes}
        with set_attributes(attributes):
            yield


def _get_eval_flags(layer: Any) -> dict[nn.Module, dict[str, Any]]:
    """Return the attributes that put `layer`'s attention in eval mode, unless it has dropout.

    Without dropout the mode does not affect the output, and a fixed mode needs only one compilation.
    """
    return {} if layer.self_attn.attention_dropout else {layer.self_attn: {"training": False}}


def _run_checkpointed(
    checkpoint_function: Callable[..., Tensor], forward: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint_function(partial(forward, **kwargs), *args)
