"""Fused inference copies of the linear layers, made once per training step instead of once per token."""

import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from grpo_ext.kernels.architecture import get_decoder
from grpo_ext.kernels.cast_weights import CastWeights
from grpo_ext.kernels.patching import is_unpatched_module

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_MIN_ONEDNN_WEIGHT_SIZE = 2**17  # for fewer elements, a call's overhead outweighs the blocked layout
# In every packed architecture, the layers of each tuple read the same input, and are called in this order.
_SHARED_INPUT_LAYER_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("w1", "w3"),
    *((name,) for name in ("o_proj", "down_proj", "qkv_proj", "gate_up_proj", "in_proj", "out_proj", "w2")),
)


def make_inference_forwards(model: Any, weights: CastWeights, fuse_layers: bool) -> dict[nn.Module, Callable]:
    """Return forwards that run `model`'s linear layers in `weights.dtype`, as autocast would compute them.

    With `fuse_layers`, layers that read the same input share one matmul, since a call costs as much as a small matmul.
    That is only for a packed model, of which any vision or audio layers are skipped.
    """
    if fuse_layers:
        model = nn.ModuleList([get_decoder(model), model.get_output_embeddings()])
    forwards: dict[nn.Module, Callable] = {}
    fused_modules: set[nn.Module] = set()
    for layers in _find_shared_input_layers(model) if fuse_layers else ():
        if not _should_fuse_layers(layers, weights.dtype):
            continue
        fused_linear = _FusedLinear(layers, weights)
        forwards |= {layer: fused_linear.make_forward(index) for index, layer in enumerate(layers)}
        fused_modules.update(module for layer in layers for module in layer.modules())
    for layer in model.modules():
        if is_unpatched_module(layer, nn.Linear) and layer not in fused_modules:
            forwards[layer] = _make_fused_matmul([layer], weights)
    return forwards


def _should_fuse_layers(layers: Sequence[Any], dtype: torch.dtype) -> bool:
    """Return whether to fuse `layers`, which is always done on a CPU.

    An accelerator fuses only weights that it must copy to `dtype` anyway, and that `CastWeights` can update in place.
    """
    first, has_uniform_bias = layers[0], len({layer.bias is None for layer in layers}) == 1
    is_copied = isinstance(first, nn.Linear) and first.weight.dtype != dtype
    return first.weight.is_cpu or (is_copied and has_uniform_bias and len(layers) > 1)


class _FusedLinear:
    """Computes `layers`, which read the same input, in one matmul.

    A LoRA adapter is not merged into its base weights, because rounding would remove most of its change.
    """

    def __init__(self, layers: Sequence[Any], weights: CastWeights) -> None:
        self._output_sizes = [layer.out_features for layer in layers]
        self._lora_up_matmul = None
        if isinstance(layers[0], nn.Linear):
            self._matmul = _make_fused_matmul(layers, weights)
        else:
            [name] = layers[0].active_adapters
            self._matmul = _make_fused_matmul(
                [layer.base_layer for layer in layers] + [layer.lora_A[name] for layer in layers], weights
            )
            up_weights = [layer.lora_B[name].weight.detach() * layer.scaling[name] for layer in layers]
            self._lora_up_matmul = _make_matmul(torch.block_diag(*up_weights).to(weights.dtype), None)
        self._outputs: list[Tensor] = []

    def make_forward(self, index: int) -> Callable[[Tensor], Tensor]:
        """Return the `forward` of the layer at `index`.

        It is a closure because `torch.compile` guards on a closure's code, but on a `partial`'s or method's identity.
        """
        return lambda x: self._get_output(index, x)

    def _get_output(self, index: int, x: Tensor) -> Tensor:
        if index == 0:
            output = self._matmul(x)
            if self._lora_up_matmul is not None:
                base_width = sum(self._output_sizes)
                output = self._lora_up_matmul(output[..., base_width:]).add_(output[..., :base_width])
            self._outputs = list(output.split_with_sizes(self._output_sizes, dim=-1))
        return self._outputs.pop(0)


def _find_shared_input_layers(model: nn.Module) -> Iterator[list[nn.Module]]:
    for parent in model.modules():
        children = dict(parent.named_children())
        for names in _SHARED_INPUT_LAYER_NAMES:
            layers = [children[name] for name in names if name in children]
            if layers and (
                all(is_unpatched_module(layer, nn.Linear) for layer in layers) or all(map(_has_plain_lora, layers))
            ):
                yield layers


def _has_plain_lora(layer: Any) -> bool:
    return (
        is_unpatched_module(layer, lora.Linear)
        and is_unpatched_module(layer.base_layer, nn.Linear)
        and not (layer.merged or layer.disable_adapters or layer.lora_variant)
        and [name in layer.lora_B and layer.lora_B[name].bias is None for name in layer.active_adapters] == [True]
    )


def _make_fused_matmul(layers: Sequence[Any], weights: CastWeights) -> Callable[[Tensor], Tensor]:
    """Return a function that computes the concatenated outputs of `layers`."""
    if layers[0].weight.is_cpu:  # oneDNN keeps its own copy
        weights = CastWeights(weights.dtype)
    bias = None
    if any(layer.bias is not None for layer in layers):
        biases = [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        bias = weights.get(*biases)
    return _make_matmul(weights.get(*(layer.weight for layer in layers)), bias)


def _make_matmul(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    dtype = weight.dtype
    is_supported = _HAS_ONEDNN and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if is_supported and weight.is_cpu and dtype != torch.float16 and weight.numel() >= _MIN_ONEDNN_WEIGHT_SIZE:
        # oneDNN multiplies from a blocked layout, and converting to it costs as much as a decode step's matmul.
        blocked_weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        linear = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: linear(x.to(dtype), blocked_weight, bias, "none", [], "")
    return lambda x: nn.functional.linear(x.to(dtype), weight, bias)
