"""The engine of a model that every process holds in full: in a single process, or under DDP."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from grpo_ext.config.step_config import StepConfig

_HYPERPARAMETERS = ("lr", "initial_lr", "weight_decay", "betas", "eps")
_LOSS_SCALER_KEY = "loss_scaler"  # in the optimizer's state dict
_MIN_LOSS_SCALE = 2**-10  # below it, an overflow is left for `optimizer_step` to report


class ModelEngine:
    """A trained `model` with its optimizer. An update is `backward` for each micro-batch, then `optimizer_step`.

    Every process makes every call. `name` is None for the policy. `emit_event` gets the names of the Trainer's callback
    events around each optimizer step.
    """

    module: Any  # `model` in its distributed wrapper; training passes call this
    optimizer: Any

    def __init__(
        self,
        model: nn.Module,
        make_optimizer: Callable[[], Optimizer],
        max_grad_norm: float,
        accelerator: Accelerator,
        args: StepConfig,
        name: str | None = None,
        emit_event: Callable[[str], None] = lambda event: None,
    ) -> None:
        self.name, self._emit_event = name, emit_event
        self.step_count = 0  # optimizer steps in this process
        self.model, self.max_grad_norm, self.accelerator, self.args = model, max_grad_norm, accelerator, args
        self.loss_scaler = torch.amp.GradScaler(accelerator.device.type, enabled=args.fp16)
        self._prepare_model_and_optimizer(make_optimizer)

    def _prepare_model_and_optimizer(self, make_optimizer: Callable[[], Optimizer]) -> None:
        self.module, self.optimizer = self.accelerator.prepare_model(self.model), make_optimizer()

    def allocate_optimizer_state(self) -> None:
        """Preallocate AdamW's state on a CPU. Allocating it after the first backward pass would fragment the heap."""
        if not (self.args.use_cpu and self.args.distributed == "none" and type(self.optimizer) is AdamW):
            return
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad and not group["amsgrad"] and parameter not in self.optimizer.state:
                    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                    self.optimizer.state[parameter] = {"step": torch.tensor(0.0)} | moments

    @classmethod
    def prepare_frozen_model(cls, model: nn.Module, accelerator: Accelerator, args: StepConfig) -> None:
        """Move the frozen `model` to its device. With `args.offload` it stays in host memory until it is used."""
        model.to("cpu" if args.offload else accelerator.device)

    @classmethod
    def get_execution_context(cls, accelerator: Accelerator) -> AbstractContextManager[Any]:
        """Return the context in which any model of this mode runs, trainable or frozen."""
        return nullcontext()

    def accumulate_gradients(self, is_last: bool) -> AbstractContextManager[Any]:
        """Return the context for one micro-batch's forward and backward pass. Gradients are synced if `is_last`."""
        is_ddp = isinstance(self.module, nn.parallel.DistributedDataParallel)
        return self.module.no_sync() if is_ddp and not is_last else nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Backpropagate `loss`. The gradients are averaged across processes."""
        self.loss_scaler.scale(loss).backward()

    def unscale_gradients(self) -> bool:
        """Undo fp16's loss scale. If the gradients overflowed, clear them, lower the scale and return False.

        The caller then repeats its passes. Skipping the update, as the Trainer does, would waste the rollout.
        """
        scale = self.loss_scaler.get_scale()
        self.loss_scaler.unscale_(self.optimizer)
        self.loss_scaler.update()
        if should_repeat := _MIN_LOSS_SCALE <= self.loss_scaler.get_scale() < scale:
            self.model.zero_grad()
        return not should_repeat

    def optimizer_step(self, loss: float) -> float:
        """Clip and apply the accumulated gradient, and return its norm before clipping.

        Raise `FloatingPointError`, with no update, if `loss` or the norm is not finite.
        """
        if not (math.isfinite(loss) and math.isfinite(norm := self._clip_gradients())):
            setting = "learning_rate" if self.name is None else f"{self.name}_learning_rate"
            raise FloatingPointError(
                f"The {self.name or 'policy'}'s {'gradient' if math.isfinite(loss) else 'loss'} is not finite, so the "
                f"update was not applied. Check for extreme rewards, or lower {setting}."
                + (" Some models' activations overflow in fp16, and need bf16 or fp32." if self.args.fp16 else "")
            )
        self.step_count += 1
        self._emit_event("on_pre_optimizer_step")
        self.optimizer.step()
        self._emit_event("on_optimizer_step")
        self.model.zero_grad()
        return norm

    def _clip_gradients(self) -> float:
        """Return the gradient's norm before clipping."""
        return nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm or math.inf).item()

    def has_optimizer_state(self) -> bool:
        return bool(self.optimizer.state)

    def get_optimizer_state(self) -> dict[str, Any]:
        """Return the state dict in the format of an unsharded optimizer. Only the main process gets its tensors."""
        scaler_state = {_LOSS_SCALER_KEY: self.loss_scaler.state_dict()} if self.args.fp16 else {}
        return self.optimizer.state_dict() | scaler_state

    def load_optimizer_state(self, state_dict: dict[str, Any], keeps_settings: bool = False) -> None:
        """Load `state_dict`, which has the format of `get_optimizer_state` in any mode.

        With `keeps_settings`, the optimizer keeps its own learning rate and other hyperparameters.
        """
        if keeps_settings:
            pairs = zip(state_dict["param_groups"], self.optimizer.param_groups, strict=True)
            groups = [saved | {key: own[key] for key in _HYPERPARAMETERS if key in own} for saved, own in pairs]
            state_dict = state_dict | {"param_groups": groups}
        if sum(len(group["params"]) for group in state_dict["param_groups"]) > len(self._get_optimizer_parameters()):
            state_dict = _remove_untrained_parameters(state_dict, self.optimizer)
        self._set_optimizer_state(state_dict)

    def _set_optimizer_state(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        if _LOSS_SCALER_KEY in state_dict:
            self.loss_scaler.load_state_dict(state_dict[_LOSS_SCALER_KEY])

    def _get_optimizer_parameters(self) -> list[nn.Parameter]:
        """Return the parameters in the order of their indices in the optimizer's state dict."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


def _remove_untrained_parameters(state_dict: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Return `state_dict` without the parameters that never had a gradient, such as towers that were not frozen."""

    def is_trained(index: int) -> bool:
        entry = state_dict["state"].get(index, {})
        return any(isinstance(value, Tensor) and value.dim() and value.any() for value in entry.values())

    groups = state_dict["param_groups"]
    if not state_dict["state"]:  # as with SGD
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        kept = [group["params"][:size] for group, size in zip(groups, sizes, strict=True)]
    else:
        kept = [list(filter(is_trained, group["params"])) for group in groups]
    new_indices = {old: new for new, old in enumerate(index for indices in kept for index in indices)}
    return {
        "state": {new: state_dict["state"][old] for old, new in new_indices.items() if old in state_dict["state"]},
        "param_groups": [
            group | {"params": [new_indices[index] for index in indices]}
            for group, indices in zip(groups, kept, strict=True)
        ],
    }
