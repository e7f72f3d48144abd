"""Linear layers, gated MLPs and RMS norms that save fewer activations for the backward pass than autograd's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from grpo_ext.kernels.cast_weights import can_accumulate_in_place
from grpo_ext.kernels.patching import is_unpatched_module, patch_forwards

_WEIGHT_TILE_SIZE = 2**20  # entries of a weight
# In every packed architecture, these norms read or feed linear layers, and so may return the compute dtype.
# Those of Gemma 3 and Qwen3.5 have another formula, and are skipped because they have no `variance_epsilon`.
_NORM_LAYER_NAMES = ("input_layernorm", "post_attention_layernorm", "operator_norm", "ffn_norm")


def patch_memory_efficient_layers(model: Any, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Return a context in which the packed `model` uses this module's layers, with matmuls in `dtype`.

    Run backward passes inside the context too, because activation checkpointing recomputes the layers.
    """
    forwards: dict[nn.Module, Callable] = {}
    module: Any
    for name, module in model.named_modules():
        if is_unpatched_module(module, nn.Linear):
            forwards[module] = partial(_forward_linear, module, dtype)
        elif name.endswith(_NORM_LAYER_NAMES) and hasattr(module, "variance_epsilon") and "forward" not in vars(module):
            forwards[module] = partial(_forward_rms_norm, module, dtype)
        elif name.endswith(".mlp") and _is_swiglu(module):
            forwards[module] = partial(_forward_swiglu, module)
    return patch_forwards(forwards | make_embedding_forward(model))


def make_embedding_forward(model: Any) -> dict[nn.Module, Callable]:
    """Give a tied embedding a sparse gradient, which is added to the head's dense one without a second full table."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and head.weight is embedding.weight and is_unpatched_module(embedding, nn.Embedding):
        return {embedding: partial(_forward_sparse_embedding, embedding)}
    return {}


def _forward_sparse_embedding(layer: Any, ids: Tensor) -> Tensor:
    return nn.functional.embedding(ids, layer.weight, layer.padding_idx, sparse=True)


def _is_swiglu(mlp: Any) -> bool:
    return (
        isinstance(getattr(mlp, "act_fn", None), nn.SiLU | SiLUActivation)
        and is_unpatched_module(mlp.down_proj, nn.Linear)
        and mlp.down_proj.bias is None
        and "forward" not in vars(mlp)
    )


def _forward_swiglu(mlp: Any, x: Tensor) -> Tensor:
    return _SwiGLU.apply(mlp.gate_proj(x), mlp.up_proj(x), mlp.down_proj.weight)


def _forward_linear(layer: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    return _Linear.apply(x.to(dtype).flatten(0, -2), layer.weight, layer.bias).unflatten(0, x.shape[:-1])


def _forward_rms_norm(norm: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    return _RMSNorm.apply(x, norm.weight, norm.variance_epsilon, dtype)


def _compute_weight_gradient(weight: Tensor, gradient: Tensor, x: Tensor) -> Tensor | None:
    """Return the gradient of `weight`, or add it to `weight.grad` one tile at a time and return None.

    Accumulating in place avoids autograd's two full-size temporaries, but gradient hooks need the returned tensor.
    """
    if weight.grad is None or not can_accumulate_in_place(weight):
        return gradient.T @ x
    rows_per_tile = max(_WEIGHT_TILE_SIZE // weight.size(1), 1)
    for accumulated_tile, gradient_tile in zip(
        weight.grad.split(rows_per_tile), gradient.T.split(rows_per_tile), strict=True
    ):
        accumulated_tile.add_(gradient_tile @ x)
    return None


class _Linear(torch.autograd.Function):
    """A linear layer that saves no cast weight, unlike autocast. Recasting is cheap and warms the CPU cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return nn.functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_gradient = ctx.saved_tensors, ctx.needs_input_grad
        return (
            gradient @ weight.to(gradient.dtype) if needs_gradient[0] else None,
            _compute_weight_gradient(weight, gradient, x) if needs_gradient[1] else None,
            gradient.sum(dim=0) if needs_gradient[2] else None,
        )


class _SwiGLU(torch.autograd.Function):
    """Computes (silu(gate) · up) @ weightᵀ, and saves only `gate` and `up` of its four intermediate-size tensors."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return nn.functional.linear(nn.functional.silu(gate).mul_(up), weight.to(gate.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        activation, d_weight = nn.functional.silu(gate), None
        if ctx.needs_input_grad[2]:
            d_weight = _compute_weight_gradient(weight, gradient.flatten(0, -2), (activation * up).flatten(0, -2))
        d_product = gradient @ weight.to(gradient.dtype)
        d_up = activation.mul_(d_product)
        return torch.ops.aten.silu_backward(d_product.mul_(up), gate), d_up, d_weight


class _RMSNorm(torch.autograd.Function):
    """An RMS norm that casts its output once for all consumers, and saves one copy of its input instead of two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        x = x.float()
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(epsilon).rsqrt_()
        normed = x * scale
        ctx.save_for_backward(normed.to(dtype, copy=True) if any(ctx.needs_input_grad) else None, scale, weight)
        return normed.mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        normed, scale, weight = ctx.saved_tensors
        normed, weight, gradient = normed.float(), weight.float(), gradient.to(torch.float32, copy=True)
        products = gradient * normed
        projection = (products @ weight)[..., None] / normed.size(-1)
        x_gradient = gradient.mul_(weight).addcmul_(normed, projection, value=-1).mul_(scale)
        return x_gradient, products.flatten(0, -2).sum(dim=0) if ctx.needs_input_grad[1] else None, None, None
