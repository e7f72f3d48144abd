"""Forward and backward passes over a rollout, in the same micro-batches for the policy and every copy of it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Literal

import torch
from accelerate import Accelerator
from accelerate.utils import release_memory
from torch import Tensor, nn

from grpo_ext import hardware
from grpo_ext.config.step_config import StepConfig
from grpo_ext.distributed import ModelEngine, get_engine_class
from grpo_ext.kernels.architecture import get_static_rope_length, list_recurrent_layers
from grpo_ext.kernels.attention import supports_packing, use_attention_backend
from grpo_ext.kernels.cast_weights import CastWeights
from grpo_ext.kernels.cpu.training_layers import patch_memory_efficient_layers
from grpo_ext.kernels.varlen_attention import supports_varlen_attention
from grpo_ext.models.preparation import get_compute_dtype, unwrap_model
from grpo_ext.training.layers import LayerRunner, get_trainable_names
from grpo_ext.training.memory_manager import MemoryManager
from grpo_ext.training.memory_plan import MAX_LOGITS
from grpo_ext.training.micro_batch_plan import MiniBatches, plan_micro_batches
from grpo_ext.training.routing import RouterStatistics
from grpo_ext.training.token_forward import TokenForward, TokenOutputs

MAX_CPU_LOGITS = 2**30  # 2 GB in bf16, and more than a CPU's default micro-batch has with any vocabulary


class MicroBatchRunner:
    """Runs `policy`, its reference model and any second model. Every rank must make the same calls."""

    def __init__(
        self,
        policy: nn.Module,
        args: StepConfig,
        accelerator: Accelerator,
        memory_manager: MemoryManager,
        compiles_layers: bool = False,
    ) -> None:
        self.policy, self.args, self.accelerator, self.memory_manager = policy, args, accelerator, memory_manager
        self.compiles_layers, self.dtype = compiles_layers, get_compute_dtype(accelerator)
        self._config = unwrap_model(policy).config
        self.packed = args.share_prompts and supports_packing(self._config)
        self.router_statistics = RouterStatistics(accelerator)  # of the policy's updates

    def move_to_device(self, values: Tensor) -> Tensor:
        return values.float().to(self.accelerator.device)

    @torch.no_grad()
    def score_tokens(
        self,
        model: nn.Module,
        batches: MiniBatches,
        first_index: int = 0,
        allow_packing: bool = True,
        output: Literal["values", "entropy"] = "values",
    ) -> Tensor:
        """Return `model`'s log-probs, or a critic's values, from mini-batch `first_index` on: (B, T) on the CPU.

        Entries that were not computed are 0. The micro-batches are those of the updates, so that rounding alone changes
        no ratio, KL term or process reward.
        """
        forward = self._build_forward(self.packed and allow_packing)
        if output == "entropy":  # only the fused head computes it
            forward = replace(forward, plain_head_tokens=0)
        scores = self.move_to_device(torch.zeros(batches.rollout.loss_mask.shape))

        def score_micro_batches() -> None:
            for index in range(first_index, len(batches.rows)):
                for rows in self._plan_micro_batches(batches, index, forward.packed):
                    with self.accelerator.autocast():
                        scores[rows] = getattr(forward(model, batches.rollout, rows), output)

        self._run_with_retries(model, forward, score_micro_batches)
        return self.accelerator.reduce(scores, "sum").cpu().double()

    def accumulate_gradients(
        self,
        engine: ModelEngine,
        batches: MiniBatches,
        index: int,
        compute_loss: Callable[[TokenOutputs, list[int]], Tensor],
        has_router_loss: bool = False,
    ) -> float:
        """Backpropagate `compute_loss(outputs, rows)` for each micro-batch of mini-batch `index`, and return the sum.

        After an out-of-memory error or an fp16 overflow it starts again, so `compute_loss` may get a row twice.
        """
        accelerator, forward = self.accelerator, self._build_forward(self.packed)
        statistics = RouterStatistics(accelerator)
        total_loss = torch.zeros((), device=accelerator.device)

        def backpropagate() -> None:
            plan = self._plan_micro_batches(batches, index, forward.packed)
            total_loss.zero_()
            statistics.clear()
            for position, rows in enumerate(plan):
                with engine.accumulate_gradients(is_last=position == len(plan) - 1):
                    with accelerator.autocast():
                        outputs = forward(engine.module, batches.rollout, rows, has_router_loss)
                    loss = compute_loss(outputs, rows)
                    statistics.add(outputs.expert_counts, outputs.router_loss, len(rows))
                    del outputs  # otherwise it would live through the next micro-batch
                    engine.backward(loss * accelerator.num_processes)
                total_loss.add_(loss.detach())

        while True:
            self._run_with_retries(engine.model, forward, backpropagate, on_retry=engine.model.zero_grad)
            loss = accelerator.reduce(total_loss, "sum").item()
            if not math.isfinite(loss) or engine.unscale_gradients():
                if engine.model is self.policy:
                    self.router_statistics.extend(statistics)
                return loss

    def _build_forward(self, packed: bool) -> TokenForward:
        args, device = self.args, self.accelerator.device
        max_logits = MAX_LOGITS if hardware.has_cuda_kernels(device) else MAX_CPU_LOGITS
        # TRL's fused head computes the logits twice, so it is used only for settings and sizes that need it.
        needs_fused_head = args.entropy_coef != 0 or args.cast_lm_head_to_fp32
        plain_head_tokens = 0 if needs_fused_head else max_logits // self._config.get_text_config().vocab_size
        varlen = packed and supports_varlen_attention(self._config, self.dtype, device)
        return TokenForward(
            packed, varlen, device, args.temperature, plain_head_tokens, bool(list_recurrent_layers(self._config))
        )

    def _plan_micro_batches(self, batches: MiniBatches, index: int, packed: bool) -> list[list[int]]:
        token_budget, world_size = self.memory_manager.plan.token_budget, self.accelerator.num_processes
        plans = plan_micro_batches(
            batches.rollout, batches.rows[index], token_budget, world_size, packed, get_static_rope_length(self._config)
        )
        return plans[self.accelerator.process_index]

    def _run_with_retries(
        self,
        model: nn.Module,
        forward: TokenForward,
        run_passes: Callable[[], None],
        on_retry: Callable[[], None] | None = None,
    ) -> None:
        """Call `run_passes` until it fits in memory. A distributed pass cannot be abandoned between collectives."""
        can_retry = self.accelerator.num_processes == 1 and self.args.distributed == "none"
        while True:
            try:
                with self._patch_model(model, forward):
                    return run_passes()
            except torch.OutOfMemoryError:
                if not (can_retry and self.memory_manager.reduce_plan()):
                    raise
            if on_retry is not None:
                on_retry()
            release_memory()  # outside the `except` block, whose traceback references the activations

    @contextmanager
    def _patch_model(self, model: nn.Module, forward: TokenForward) -> Iterator[None]:
        """Switch `model` to the attention and layer implementations that `forward` needs on this device."""
        with ExitStack() as stack, get_engine_class(self.args.distributed).get_execution_context(self.accelerator):
            if forward.packed:
                stack.enter_context(use_attention_backend(unwrap_model(model)))
                if forward.varlen or not self.args.use_cpu:
                    stack.enter_context(self._build_layer_runner(model, forward.varlen).patch(unwrap_model(model)))
                elif self.args.uses_memory_efficient_layers:
                    stack.enter_context(patch_memory_efficient_layers(unwrap_model(model), self.dtype))
            yield

    def _build_layer_runner(self, model: nn.Module, varlen: bool) -> LayerRunner:
        weights = None
        if varlen and self.args.distributed == "none":
            weights = (self.memory_manager.cast_weights if model is self.policy else None) or CastWeights(self.dtype)
            weights.refresh()
        return LayerRunner(weights, self.compiles_layers, self.memory_manager.plan, get_trainable_names(self.policy))
