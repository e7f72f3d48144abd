"""The engine for DeepSpeed ZeRO. Stage 2 shards the gradients and optimizer state; stage 3 also shards the weights."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import deepspeed
import torch
from accelerate import Accelerator
from accelerate.utils import patch_environment
from deepspeed.runtime.torch_autocast import PARAM_COMM_DTYPE_ATTR_NAME
from deepspeed.utils import (
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
    safe_set_local_optimizer_state,
)
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import GenerationMixin

from grpo_ext.config.step_config import StepConfig
from grpo_ext.distributed.engine import ModelEngine
from grpo_ext.distributed.weights import find_matmul_weights, move_to_main_process_cpu
from grpo_ext.models.deferred import DeferredParameter, replace_parameters
from grpo_ext.processes import ensure_process_group


class DeepSpeedEngine(ModelEngine):
    """DeepSpeed clips and steps in one call, with a separate inner optimizer.

    `optimizer` never receives a gradient. It holds the hyperparameters, such as the scheduled learning rate.
    """

    def _prepare_model_and_optimizer(self, make_optimizer: Callable[[], Optimizer]) -> None:
        _unshare_frozen_parameters(self.model)
        self.optimizer = make_optimizer()
        self._group_indices = [index for index, group in enumerate(self.optimizer.param_groups) if group["params"]]
        groups = [self.optimizer.param_groups[index] for index in self._group_indices]  # DeepSpeed rejects empty groups
        self._inner_optimizer = type(self.optimizer)([group | {"params": list(group["params"])} for group in groups])
        self.module = _initialize_deepspeed(
            self.model, self.accelerator, self.args, self._inner_optimizer, self.max_grad_norm
        )

    @classmethod
    def prepare_frozen_model(cls, model: nn.Module, accelerator: Accelerator, args: StepConfig) -> None:
        if args.distributed == "zero3":
            _unshare_frozen_parameters(model)
            _initialize_deepspeed(model, accelerator, args)  # registers the hooks that gather the model's weights
        else:
            model.to(accelerator.device)

    @classmethod
    def get_execution_context(cls, accelerator: Accelerator) -> AbstractContextManager[Any]:
        """Return a context that sets `LOCAL_RANK`, which stage 3's forward hooks read and only a launcher sets."""
        return patch_environment(LOCAL_RANK=accelerator.local_process_index)

    def accumulate_gradients(self, is_last: bool) -> AbstractContextManager[Any]:
        self.module.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.module.backward(loss)

    def _clip_gradients(self) -> float:
        """Clip and apply the gradient in one DeepSpeed call, and return its norm. A non-finite gradient is skipped."""
        for index, group in zip(self._group_indices, self._inner_optimizer.param_groups, strict=True):
            group["lr"] = self.optimizer.param_groups[index]["lr"]
        self.module.step()
        self.model.zero_grad()
        return math.inf if self.module.optimizer.overflow else float(self.module.get_global_grad_norm())

    def has_optimizer_state(self) -> bool:
        return bool(self._inner_optimizer.state)

    def get_optimizer_state(self) -> dict[str, Any]:
        def gather_state(parameter: nn.Parameter, key: str, value: Tensor) -> Tensor:
            return move_to_main_process_cpu(
                safe_get_full_optimizer_state(parameter, key) if value.dim() else value.clone()
            )

        self._link_state()
        # Every shard's state has the same keys and the same step count.
        entry = self._inner_optimizer.state.get(self._get_fp32_shards()[0], {})
        state = {
            index: {key: gather_state(parameter, key, value) for key, value in entry.items()}
            for index, parameter in enumerate(self._get_optimizer_parameters())
            if entry
        }
        return self.optimizer.state_dict() | {"state": state}

    def _set_optimizer_state(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict | {"state": {}})
        if not state_dict["state"]:
            return
        # DeepSpeed's setters only overwrite existing state, and PyTorch creates none before the first step.
        for shard in self._get_fp32_shards():
            self._inner_optimizer.state[shard] = {
                key: torch.zeros_like(shard) if value.dim() else value.to(shard.device, copy=True)
                for key, value in next(iter(state_dict["state"].values())).items()
            }
        self._link_state()
        parameters = self._get_optimizer_parameters()
        for index, entry in state_dict["state"].items():
            for key, value in entry.items():
                if value.dim():
                    self._set_state(parameters[index], key, value)

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        if self.args.distributed == "zero2":
            safe_set_full_optimizer_state(parameter, value, key)
        else:  # stage 3 pads a tensor to equal shards, but its setter for full tensors omits that padding
            process_count = self.accelerator.num_processes
            shards = nn.functional.pad(value.flatten(), (0, -value.numel() % process_count)).view(process_count, -1)
            safe_set_local_optimizer_state(parameter, shards[self.accelerator.process_index], key)

    def _link_state(self) -> None:
        """Map each weight to its optimizer state again. Stage 2 does so once, when only the first group has state."""
        if self.args.distributed == "zero2":
            self.module.optimizer._hp_optimizer_states_linked = False
            self.module.optimizer._lazy_init_hp_params_optimizer_state()

    def _get_fp32_shards(self) -> list[Tensor]:
        optimizer = self.module.optimizer
        is_stage_2 = self.args.distributed == "zero2"
        return optimizer.single_partition_of_fp32_groups if is_stage_2 else optimizer.fp32_partitioned_groups_flat


def _initialize_deepspeed(
    model: nn.Module,
    accelerator: Accelerator,
    args: StepConfig,
    optimizer: Optimizer | None = None,
    max_grad_norm: float = 0,
) -> Any:
    zero_config: dict[str, Any] = {"stage": int(args.distributed[-1]), "reduce_bucket_size": 50_000_000}
    offload_config = {"device": "cpu", "pin_memory": not args.use_cpu}
    if args.offload and optimizer is not None:
        zero_config["offload_optimizer"] = offload_config
    if zero_config["stage"] == 3:
        max_width = max(parameter.size(-1) for parameter in model.parameters())
        zero_config["stage3_param_persistence_threshold"] = 4 * max_width
        if args.offload:
            zero_config["offload_param"] = offload_config
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": max_grad_norm,
        "zero_optimization": zero_config,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # PyTorch's fused AdamW needs no compiler
    }
    if args.bf16:
        config["torch_autocast"] = {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": []}
    ensure_process_group()
    with patch_environment(LOCAL_RANK=accelerator.local_process_index):
        deepspeed.init_distributed()
        if zero_config["stage"] == 3:
            _shard_weights(model, accelerator.device, config)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if zero_config["stage"] == 3 and args.bf16:
        _gather_in_bf16(engine)
    return engine


def _gather_in_bf16(engine: Any) -> None:
    """Make stage 3 gather the matmul weights in bf16. `lower_precision_safe_modules` would also round gradients."""
    for weight in find_matmul_weights(engine.module):
        vars(weight)[PARAM_COMM_DTYPE_ATTR_NAME] = torch.bfloat16
    engine.optimizer.get_param_comm_dtype = lambda parameter: torch.float32


def _shard_weights(model: nn.Module, device: torch.device, config: dict[str, Any]) -> None:
    """Shard `model`'s weights one at a time. `deepspeed.initialize` would first move the full model to `device`."""
    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    for parameter in sorted(model.parameters(), key=lambda parameter: -parameter.numel()):  # while memory is still free
        if isinstance(parameter, DeferredParameter):
            parameter.materialize()
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=config)
    deepspeed.zero.Init(module=model, config_dict_or_path=config)
    for language_model in (module for module in model.modules() if isinstance(module, GenerationMixin)):
        for parameter in language_model.get_output_embeddings().parameters():  # the fused head reads them directly
            deepspeed.zero.register_external_parameter(model, parameter)


def _unshare_frozen_parameters(model: nn.Module) -> None:
    """Replace `model`'s frozen parameters with new objects: clones share them, and stage 3 empties them in place."""

    def copy_frozen_parameter(parameter: nn.Parameter) -> nn.Parameter:
        if parameter.requires_grad:
            return parameter
        return deepcopy(parameter) if isinstance(parameter, DeferredParameter) else nn.Parameter(parameter.data, False)

    replace_parameters(model, copy_frozen_parameter)
