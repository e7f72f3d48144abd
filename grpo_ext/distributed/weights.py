"""Functions that gather full tensors from their shards. Every process must make the same calls."""

from collections.abc import Callable
from typing import Any, cast

import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_ext.models.deferred import read_weight


@torch.no_grad()
def gather_full_tensor(tensor: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return all of `tensor`. Its shards are cast to `dtype` before they are sent."""
    if isinstance(tensor, DTensor):
        return cast(DTensor, tensor.detach().to(dtype=dtype)).full_tensor()
    if hasattr(tensor, "ds_id"):  # `GatheredParameters` would return a rounded copy that a pass has left in place
        state = PartialState()
        shard = tensor.ds_tensor.to(state.device, dtype)
        shards = shard.new_empty(state.num_processes, len(shard))
        torch.distributed.all_gather(list(shards), shard)
        return shards.flatten()[: tensor.ds_numel].view(tensor.ds_shape)
    return read_weight(tensor).to(dtype=dtype)


def find_matmul_weights(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of `model`'s layers that are used only in matmuls, which run in the compute precision.

    Embeddings, norms and convolutions are excluded, and so is the LM head, which may be tied or computed in fp32.
    """
    return {
        parameter
        for layer in model.modules()
        if isinstance(layer, GradientCheckpointingLayer)
        for module in layer.modules()
        if not isinstance(module, nn.Embedding | nn.Conv1d)
        for parameter in module.parameters(recurse=False)
        if len(getattr(parameter, "ds_shape", parameter.shape)) > 1
    }


def move_to_main_process_cpu(tensor: Tensor) -> Tensor:
    """Return `tensor` in host memory on the main process, and an empty tensor on the others."""
    return tensor.cpu() if PartialState().is_main_process else torch.empty(0)


def gather_full_state_dict(model: nn.Module, predicate: Callable[[str, Tensor], bool]) -> dict[str, Tensor]:
    """Return the full tensors of `model`'s state dict for which `predicate` holds. Tied weights remain one tensor."""
    selected = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if predicate(name, tensor)}
    distinct = {id(tensor): tensor for tensor in selected.values()}
    gathered = {key: move_to_main_process_cpu(gather_full_tensor(tensor)) for key, tensor in distinct.items()}
    return {name: gathered[id(tensor)] for name, tensor in selected.items()}
