"""The engine for PyTorch's FSDP2, which shards the weights, gradients and optimizer state of each layer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.optim import Optimizer
from transformers import GenerationMixin
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_ext.config.step_config import StepConfig
from grpo_ext.distributed.engine import ModelEngine
from grpo_ext.distributed.weights import find_matmul_weights, gather_full_tensor, move_to_main_process_cpu
from grpo_ext.models.composite import find_towers
from grpo_ext.models.deferred import DeferredParameter, replace_parameters
from grpo_ext.models.preparation import get_compute_dtype
from grpo_ext.processes import ensure_process_group


class FSDPEngine(ModelEngine):
    def _prepare_model_and_optimizer(self, make_optimizer: Callable[[], Optimizer]) -> None:
        # Sharding replaces the parameters, so it must precede the optimizer.
        self.prepare_frozen_model(self.model, self.accelerator, self.args)
        self.module, self.optimizer = self.model, make_optimizer()

    @classmethod
    def prepare_frozen_model(cls, model: nn.Module, accelerator: Accelerator, args: StepConfig) -> None:
        """Shard `model` layer by layer.

        The embeddings and the LM head stay in the root's group: they may be tied, and the fused head reads its weight.
        Each tower is a group of its own, which no pass gathers.
        """
        ensure_process_group()
        mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        towers = [
            tower
            for module in model.modules()
            if isinstance(module, GenerationMixin)
            for tower in find_towers(module).values()
        ]
        readers = {
            name: weight.read for name, weight in model.named_parameters() if isinstance(weight, DeferredParameter)
        }
        replace_parameters(model, _move_deferred_to_meta)
        layer_policy = _build_layer_policy(model, get_compute_dtype(accelerator))
        for layer in reversed(layers):
            fully_shard(layer, mesh=mesh, reshard_after_forward=True, mp_policy=layer_policy)
        for module in [*towers, model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        if readers:
            _read_shards(model, readers, accelerator)

    def get_optimizer_state(self) -> dict[str, Any]:
        state_dict = self.optimizer.state_dict()
        state = {
            index: {key: move_to_main_process_cpu(gather_full_tensor(value)) for key, value in entry.items()}
            for index, entry in state_dict["state"].items()
        }
        return state_dict | {"state": state}

    def _set_optimizer_state(self, state_dict: dict[str, Any]) -> None:
        def shard_tensor(value: Tensor, parameter: Any) -> Tensor:
            if value.dim() > 0:  # the step count is a scalar, and is not sharded
                value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
            return value.clone()

        parameters = self._get_optimizer_parameters()
        state = {
            index: {key: shard_tensor(value, parameters[index]) for key, value in entry.items()}
            for index, entry in state_dict["state"].items()
        }
        self.optimizer.load_state_dict(state_dict | {"state": state})


def _build_layer_policy(model: nn.Module, dtype: torch.dtype) -> MixedPrecisionPolicy:
    """Return the policy that gathers the matmul weights of a layer of `model` in `dtype`."""
    if dtype == torch.float32:
        return MixedPrecisionPolicy()
    matmul_weights, options = find_matmul_weights(model), dict[str, Any]()
    if hasattr(MixedPrecisionPolicy, "param_dtype_override_fn"):  # an older PyTorch also rounds the norms' weights
        options["param_dtype_override_fn"] = lambda weight: None if weight in matmul_weights else weight.dtype
    return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False, **options)


def _move_deferred_to_meta(parameter: nn.Parameter) -> nn.Parameter:
    if not isinstance(parameter, DeferredParameter):
        return parameter
    return nn.Parameter(parameter.new_empty(parameter.shape, device="meta"), parameter.requires_grad)


@torch.no_grad()
def _read_shards(model: nn.Module, readers: dict[str, Callable[[], Tensor]], accelerator: Accelerator) -> None:
    """Allocate `model`'s shards that are on the meta device, and copy this process's rows from `readers`."""
    # `to_empty` would also discard the adapters and the buffers.
    model._apply(lambda tensor: torch.empty_like(tensor, device=accelerator.device) if tensor.is_meta else tensor)
    parameters: dict[str, Any] = dict(model.named_parameters())
    for name in sorted(readers, key=lambda name: -parameters[name].numel()):  # the largest while memory is still free
        shard = parameters[name].to_local()
        start = accelerator.process_index * math.ceil(len(parameters[name]) / accelerator.num_processes)
        shard.copy_(readers[name]()[start : start + len(shard)])
