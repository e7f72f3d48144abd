"""Decoder layers under `torch.compile`. All layers of one kind share a graph, for any number of tokens."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from grpo_ext.kernels.architecture import get_decoder

_RECOMPILE_LIMIT = 64  # each layer type, adapter state and pass needs a graph; beyond this limit they run eagerly


def get_decoder_layers(model: nn.Module) -> list[Any]:
    return list(get_decoder(model).layers)


def call_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run the `forward` of `layer`'s class, whatever has replaced it on the instance."""
    return type(layer).forward(layer, *args, **kwargs)


def call_compiled_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # PEFT adds keyword arguments that are None, which would cause a recompilation.
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    # Duck shaping would assume that sizes which are equal in the first call, such as rows and head size, stay equal.
    with (
        torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, specialize_float=True),
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return _compile_layer_call()(layer, *args, **kwargs)


@cache
def _compile_layer_call() -> Callable[..., Any]:
    return torch.compile(call_layer, dynamic=True)
