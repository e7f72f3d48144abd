"""Parameters whose values stay on disk until a sharding engine reads this process's shard of them."""

import math
import mmap
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


class DeferredParameter(nn.Parameter):
    """A parameter with a shape and a dtype, but no memory. `read` returns its value, possibly in another dtype.

    Every element is one shared NaN, so that using it by mistake gives NaN, and writing to it raises an error.
    """

    read: Callable[[], Tensor]

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeferredParameter":
        return defer_parameter(self, self.read)

    def materialize(self) -> None:
        """Turn this object into an ordinary parameter that holds its full value."""
        # A mapping is returned to the OS when the value has been sharded, whereas the heap would keep a hole.
        data = torch.frombuffer(mmap.mmap(-1, self.nbytes), dtype=self.dtype).view(self.shape)
        self.data = data.copy_(vars(self).pop("read")())
        self.__class__ = nn.Parameter  # type: ignore[assignment]


def defer_parameter(like: Tensor, read: Callable[[], Tensor]) -> DeferredParameter:
    data = torch.full((), math.nan, dtype=like.dtype).expand(like.shape)
    parameter = DeferredParameter(data, like.requires_grad)
    parameter.read = read
    return parameter


def read_weight(tensor: Tensor) -> Tensor:
    """Return the value of `tensor`, which may be deferred."""
    return tensor.read().to(tensor.dtype) if isinstance(tensor, DeferredParameter) else tensor.detach()


def materialize_parameters(model: nn.Module) -> None:
    for parameter in model.parameters():
        if isinstance(parameter, DeferredParameter):
            parameter.materialize()


def copy_weight(target: Tensor, source: Tensor) -> None:
    """Give `target` the value of `source`. Either may be deferred, and a deferred `target` stays so."""
    if target.shape != source.shape:
        raise RuntimeError(f"A saved weight has the shape {list(source.shape)}, not {list(target.shape)}.")
    if isinstance(target, DeferredParameter):
        target.read = source.read if isinstance(source, DeferredParameter) else source.detach
    else:
        target.detach().copy_(read_weight(source))


def copy_weights(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Do what `model.load_state_dict` does, where the tensors on both sides may be deferred."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        copy_weight(tensor, state_dict[name])


def replace_parameters(model: nn.Module, convert: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Replace each parameter of `model` with the result of `convert`. Tied parameters stay tied."""
    replacements = {parameter: convert(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replacements[parameter])
