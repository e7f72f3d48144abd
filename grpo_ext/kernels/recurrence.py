"""Routes the convolutions and delta rules of stock recurrent layers to the model's `recurrence` keyword argument.

No mask can separate the sequences of a packed row in these layers. A backend instead starts each sequence from the
state in which its prefix ended.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor
from transformers.activations import ACT2FN

from grpo_ext.kernels.architecture import list_recurrent_layers
from grpo_ext.kernels.patching import patch_forwards
from grpo_ext.patches import wrap_modeling_functions


class RecurrenceBackend(Protocol):
    """The tokens are those of a packed row, or one for each row of a decode step."""

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """Apply the causal depthwise convolution `weight`, (channels, width): (tokens, channels) -> the same."""

    def apply_delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor
    ) -> Tensor:
        """Compute the function of `kernels/delta_rule.py`: (tokens, heads, ...) each -> (tokens, heads, dim)."""


@contextmanager
def use_recurrence_backend(decoder: Any) -> Iterator[None]:
    """Make the recurrent layers of `decoder`, if it has any, require a `RecurrenceBackend` inside this context."""
    layers = [decoder.layers[index] for index in list_recurrent_layers(decoder.config)]
    mixers = [layer.linear_attn if hasattr(layer, "linear_attn") else layer.conv for layer in layers]
    with ExitStack() as stack:
        if mixers:
            wrappers: dict[str, Any] = {
                "causal_conv1d_fn": _dispatch_convolution,
                "torch_chunk_gated_delta_rule": _dispatch_scan,
            }
            stack.enter_context(wrap_modeling_functions(sys.modules[type(mixers[0]).__module__], wrappers))
            stack.enter_context(patch_forwards({mixer: partial(_run_mixer, mixer) for mixer in mixers}))
        yield


def _run_mixer(mixer: Any, *args: Any, recurrence: RecurrenceBackend, **kwargs: Any) -> Tensor:
    """Run the `forward` of `mixer`'s class, because a Hub kernel on the instance would ignore `recurrence`."""
    return type(mixer).forward(mixer, *args, recurrence=(recurrence, mixer.layer_idx), **kwargs)


def _dispatch_convolution(
    original: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, **kwargs: Any
) -> Tensor:
    """`x` is (batch, channels, tokens). A call with no backend comes from another model of the same class."""
    if "recurrence" not in kwargs:
        return original(x, weight, bias, **kwargs)
    backend, layer = kwargs["recurrence"]
    output = backend.convolve(layer, x.mT.flatten(0, 1), weight)
    if bias is not None:
        output = output + bias
    if activation := kwargs.get("activation"):
        output = ACT2FN[activation](output)
    return output.to(x.dtype).unflatten(0, (len(x), -1)).mT


def _dispatch_scan(original: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> Any:
    if "recurrence" not in kwargs:
        return original(query, key, value, **kwargs)
    backend, layer = kwargs["recurrence"]
    inputs = (tensor.flatten(0, 1) for tensor in (query, key, value, kwargs["g"], kwargs["beta"]))
    return backend.apply_delta_rule(layer, *inputs).to(value.dtype).view_as(value), None
