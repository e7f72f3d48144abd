"""Copies of fp32 weights in the compute dtype, made once for many passes."""

from typing import Any

import torch
from torch import Tensor


class CastWeights:
    """Cached copies of parameters in `dtype`.

    The copies keep their addresses, so CUDA graphs that read them stay valid across weight updates.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._copies: dict[Tensor, Tensor] = {}  # by parameter; views of `_fused`
        self._fused: dict[tuple[int, ...], Tensor] = {}

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._copies

    def get(self, *parameters: Tensor) -> Tensor:
        """Return the copies of `parameters`, concatenated along dimension 0, as of the last `refresh`."""
        if len(parameters) == 1 and parameters[0].dtype == self.dtype:
            return parameters[0].detach()
        if len(parameters) == 1 and parameters[0] in self:
            return self._copies[parameters[0]].detach()
        key = tuple(map(id, parameters))
        if key not in self._fused:
            copies = [parameter.detach().to(self.dtype) for parameter in parameters]
            self._fused[key] = torch.cat(copies) if len(copies) > 1 else copies[0]
            self._copies |= zip(parameters, self._fused[key].split(list(map(len, parameters))), strict=True)
        return self._fused[key].detach()

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the parameters' current values in place."""
        for parameter, copy in self._copies.items():
            copy.copy_(parameter)

    def release(self) -> None:
        self._copies, self._fused = {}, {}


def can_accumulate_in_place(parameter: Tensor) -> bool:
    """Return whether `parameter.grad` may be updated outside autograd, which bypasses DDP and gradient hooks."""
    has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    return parameter.grad is not None and not has_hooks and not torch.distributed.is_initialized()


class SubstituteWeight(torch.autograd.Function):
    """Returns `copy`, and accumulates its gradient in `parameter`'s dtype."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, copy: Tensor) -> Tensor:
        ctx.parameter = parameter
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        if can_accumulate_in_place(ctx.parameter):
            ctx.parameter.grad.add_(gradient)  # autograd would first make an fp32 copy
            return None, None
        return gradient, None
