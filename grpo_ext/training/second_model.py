"""A model that is trained beside the policy, such as PPO's critic or PRIME's process reward model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from grpo_ext.distributed import ModelEngine, gather_full_state_dict, get_engine_class
from grpo_ext.models.deferred import copy_weight
from grpo_ext.models.memory import count_optimizer_bytes, count_trainable_bytes
from grpo_ext.rollout.groups import Rollout
from grpo_ext.training.micro_batch_plan import MiniBatches
from grpo_ext.training.micro_batch_runner import MicroBatchRunner
from grpo_ext.training.token_forward import TokenOutputs


class SecondModelUpdater:
    """`build(policy)` makes the model when training begins. It has its own optimizer, and `name`.pt in a checkpoint.

    The optimizer is of the policy's type, with a constant `learning_rate` and no weight decay.
    """

    model: nn.Module  # these three exist after `prepare`
    engine: ModelEngine
    optimizer: Optimizer

    def __init__(
        self, name: str, build: Callable[[nn.Module], nn.Module], learning_rate: float, max_grad_norm: float
    ) -> None:
        self.name, self._build, self.learning_rate, self.max_grad_norm = name, build, learning_rate, max_grad_norm
        self.metrics: dict[str, float] = {}  # of the current step's `fit`
        self.is_prepared = False

    def score(self, rollout: Rollout) -> Tensor:
        """Return the model's log-prob or value for each token of `rollout.loss_mask`: (B, T)."""
        batches = MiniBatches(rollout, rollout.loss_mask, self._runner.args)
        return self._runner.score_tokens(self.model.eval(), batches)

    def fit(self, rollout: Rollout, mask: Tensor, loss: Callable[..., Tensor], *inputs: Tensor) -> float:
        """Minimize the mean of `loss(outputs, *inputs)` over `mask`, which selects tokens, (B, T), or rows, (B,).

        It makes one update for each of the policy's mini-batches, and returns their mean loss. If `mask` selects
        nothing, that is NaN.
        """
        runner, batches = self._runner, MiniBatches(rollout, mask, self._runner.args)
        weights = runner.move_to_device(batches.compute_loss_weights(mask, "dapo"))
        inputs = tuple(map(runner.move_to_device, inputs))

        def compute_loss(outputs: TokenOutputs, rows: list[int]) -> Tensor:
            return (weights[rows] * loss(outputs.values, *(tensor[rows] for tensor in inputs))).sum()

        losses, norms = [], []
        self.engine.module.train()
        for index in batches.update_order:
            if batches.rows[index]:
                losses.append(runner.accumulate_gradients(self.engine, batches, index, compute_loss))
                norms.append(self.engine.optimizer_step(losses[-1]))
        self.metrics[f"{self.name}_grad_norm"] = torch.tensor(norms).mean().item()
        return torch.tensor(losses).mean().item()

    def prepare(
        self,
        runner: MicroBatchRunner,
        create_optimizer: Callable[[nn.Module, float], Optimizer],
        state: dict[str, Any] | None,
    ) -> None:
        """Build the model and its engine on the first call, and restore `state` if it is given.

        Call this when the policy has its activation checkpointing, which a copy inherits, and before it is sharded. The
        weights in `state` are loaded before this model is sharded too, so there is no separate `load_state_dict`.
        """
        self._runner, args = runner, runner.args
        if not self.is_prepared:
            self.model = self._build(runner.policy)
            self.state_bytes = count_trainable_bytes(self.model) + count_optimizer_bytes(self.model, args.optim)
        for name, parameter in self.model.named_parameters():
            if state is not None and parameter.requires_grad:
                copy_weight(parameter, state["weights"][name])
        if not self.is_prepared:
            self.engine = get_engine_class(args.distributed)(
                self.model,
                lambda: create_optimizer(self.model, self.learning_rate),
                self.max_grad_norm,
                runner.accelerator,
                args,
                name=self.name,
            )
            self.optimizer, self.is_prepared = self.engine.optimizer, True
        if state is None:
            self.engine.allocate_optimizer_state()
        else:
            self.engine.load_optimizer_state(state["optimizer"], keeps_settings=True)

    def state_dict(self) -> dict[str, Any]:
        weights = gather_full_state_dict(self.model, lambda name, tensor: tensor.requires_grad)
        return {"weights": weights, "optimizer": self.engine.get_optimizer_state()}
