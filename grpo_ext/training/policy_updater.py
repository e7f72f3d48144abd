"""The policy's updates on one rollout: fix the loss weights, skip rows with no gradient, and step the optimizer."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from grpo_ext.distributed import ModelEngine
from grpo_ext.rollout.groups import Rollout
from grpo_ext.trainers.maths.losses import compute_kl_penalty, compute_sampler_correction, select_high_entropy_tokens
from grpo_ext.training.micro_batch_plan import MiniBatches
from grpo_ext.training.micro_batch_runner import MicroBatchRunner
from grpo_ext.training.token_forward import TokenOutputs
from grpo_ext.validation import InputError

# (logps, old_logps, advantages, mask) -> (each token's loss, whether it was clipped)
TokenLoss = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

_TOKEN_STATISTICS = ("count", "clipped", "kl", "sampler_gap")


def broadcast_advantages(advantages: Tensor, rollout: Rollout) -> Tensor:
    """Return `advantages` for each token, with 0 for rows that have no reward: (B,) or (B, T) -> (B, T)."""
    row_count, token_count = rollout.loss_mask.shape
    shape = tuple(advantages.shape) if isinstance(advantages, Tensor) else type(advantages).__name__
    if shape not in ((row_count,), (row_count, 1), (row_count, token_count)):
        raise InputError(
            f"advantages() returned {shape}; it must be a tensor of shape ({row_count},), one for each row, "
            f"or ({row_count}, {token_count}), one for each token."
        )
    return torch.where(rollout.scored_mask, advantages.cpu().reshape(row_count, -1), 0)


class PolicyUpdater:
    """Minimizes `token_loss` with `engine`. `router_loss_coef` is None for a model with no MoE router loss."""

    def __init__(
        self,
        engine: ModelEngine,
        runner: MicroBatchRunner,
        token_loss: TokenLoss,
        router_loss_coef: float | None = None,
    ) -> None:
        self._engine, self._runner = engine, runner
        self._token_loss, self._router_loss_coef = token_loss, router_loss_coef

    def update_policy(
        self, rollout: Rollout, advantages: Tensor, check_metrics: Callable[[dict[str, float]], None] | None = None
    ) -> dict[str, float]:
        """Make every optimizer step on `rollout` with its (B, T) `advantages`, and return their metrics.

        `check_metrics` runs before the last optimizer step. If it raises in the only update, no weight has changed.
        """
        engine, runner, args = self._engine, self._runner, self._runner.args
        has_router_loss = self._router_loss_coef is not None
        can_skip = args.skip_zero_advantage and not (args.beta != 0 or args.entropy_coef != 0 or has_router_loss)
        batches = MiniBatches(rollout, advantages != 0 if can_skip else rollout.loss_mask, args)
        objective = _PolicyObjective(runner, batches, advantages, self._token_loss, self._router_loss_coef or 0.0)
        learning_rate, losses, norms = float(engine.optimizer.param_groups[0]["lr"]), [], []
        for update_index, batch_index in enumerate(batches.update_order):
            if args.top_entropy_quantile < 1:
                objective.select_tokens(runner, batch_index)
            compute_loss = partial(objective.compute_loss, update_index=update_index)
            losses.append(runner.accumulate_gradients(engine, batches, batch_index, compute_loss, has_router_loss))
            if check_metrics and len(losses) == len(batches.update_order) and math.isfinite(losses[-1]):
                check_metrics(objective.compute_metrics())
            norms.append(engine.optimizer_step(losses[-1]))
        return {
            "loss": torch.tensor(losses).mean().item(),
            **objective.compute_metrics(),
            **runner.router_statistics.pop_metrics(),
            "grad_norm": sum(norms) / len(norms),
            "grad_clipped": sum(0 < args.max_grad_norm < norm for norm in norms) / len(norms),
            "learning_rate": learning_rate,
        } | ({"loss_scale": engine.loss_scaler.get_scale()} if args.fp16 else {})


class _PolicyObjective:
    """The policy's loss on one rollout. Its tensors are (B, T) and on the device."""

    def __init__(
        self,
        runner: MicroBatchRunner,
        batches: MiniBatches,
        advantages: Tensor,
        token_loss: TokenLoss,
        router_loss_coef: float,
    ) -> None:
        self._args, self._accelerator, self._batches = runner.args, runner.accelerator, batches
        self._token_loss, self._router_loss_coef = token_loss, router_loss_coef
        rollout, mask, to_device = batches.rollout, batches.rollout.loss_mask, runner.move_to_device
        old_logps = rollout.old_logps
        if old_logps is None:  # the first update runs on the sampling policy, so its forward pass gives its own rows'
            old_logps = runner.score_tokens(runner.policy, batches, first_index=1)
        self._mask = mask.to(runner.accelerator.device)
        self._advantages, self._old_logps = to_device(advantages), to_device(old_logps)
        self._sampler_logps = to_device(rollout.sampler_logps)
        self._ref_logps = None if rollout.ref_logps is None else to_device(rollout.ref_logps)
        self._loss_weights = to_device(batches.compute_loss_weights(mask, runner.args.loss_type))
        self._token_mean_weights = to_device(batches.compute_loss_weights(mask, "dapo"))
        self._is_selected: Tensor | None = None  # by `top_entropy_quantile`, for the current update
        # Each row's sums are assigned, not accumulated, so that a retried update counts nothing twice.
        self._statistics = to_device(torch.zeros(len(batches.update_order), len(mask), len(_TOKEN_STATISTICS)))

    def select_tokens(self, runner: MicroBatchRunner, batch_index: int) -> None:
        """Restrict the next update to the tokens of mini-batch `batch_index` where the policy's entropy is highest.

        The threshold is that of the full mini-batch, skipped rows included, so it takes a forward pass of its own.
        """
        rollout = self._batches.rollout
        batches = MiniBatches(rollout, rollout.loss_mask, self._args)
        mask, rows = torch.zeros_like(rollout.loss_mask), batches.rows[batch_index]
        mask[rows] = rollout.loss_mask[rows]
        entropy = runner.score_tokens(runner.policy, MiniBatches(rollout, mask, self._args), output="entropy")
        is_selected = select_high_entropy_tokens(entropy, mask, self._args.top_entropy_quantile)
        self._is_selected = runner.move_to_device(is_selected)
        self._token_mean_weights = runner.move_to_device(batches.compute_loss_weights(is_selected, "dapo"))

    def compute_loss(self, outputs: TokenOutputs, rows: list[int], update_index: int) -> Tensor:
        """Return the contribution of the micro-batch `rows` to the loss of update `update_index`."""
        args, logps, mask = self._args, outputs.values, self._mask[rows]
        if update_index == 0:
            self._old_logps[rows] = logps.detach()
        old_logps, sampler_logps = self._old_logps[rows], self._sampler_logps[rows]
        result = self._token_loss(logps, old_logps, self._advantages[rows], mask)
        if not isinstance(result, tuple):
            raise InputError("token_loss() must return two tensors: each token's loss, and whether it was clipped.")
        losses, clipped = result
        if self._is_selected is not None:
            losses = losses * self._is_selected[rows]
        if args.vllm_importance_sampling_correction:
            bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
            losses = losses * compute_sampler_correction(old_logps, sampler_logps, *bounds)
        kl = torch.zeros_like(logps) if self._ref_logps is None else compute_kl_penalty(logps, self._ref_logps[rows])
        if args.use_bias_correction_kl:  # DeepSeek-V3.2, arXiv 2512.02556
            kl = kl * (logps - old_logps).exp()
        if args.beta != 0 and not args.kl_in_reward:
            losses = losses + args.beta * kl
        loss = (self._loss_weights[rows] * losses).sum()
        if outputs.entropy is not None and args.entropy_coef != 0:
            loss = loss - args.entropy_coef * (self._token_mean_weights[rows] * outputs.entropy).sum()
        if outputs.router_loss is not None:
            update_row_count = len(self._batches.rows[self._batches.update_order[update_index]])
            loss = loss + self._router_loss_coef * outputs.router_loss * len(rows) / max(update_row_count, 1)
        with torch.no_grad():
            sampler_gap = (old_logps - sampler_logps).abs()
            sums = [(values * mask).sum(dim=1) for values in (1.0, clipped, kl, sampler_gap)]
            self._statistics[update_index, rows] = torch.stack(sums, dim=1).float()
        return loss

    def compute_metrics(self) -> dict[str, float]:
        sums = self._accelerator.reduce(self._statistics.sum(dim=(0, 1)), "sum")
        totals = dict(zip(_TOKEN_STATISTICS, sums.tolist(), strict=True))
        metrics = {
            "skipped_rows": 1 - sum(map(len, self._batches.rows)) / len(self._mask),
            # A skipped token has no advantage, so it counts as not clipped.
            "clip_ratio/region_mean": totals["clipped"] / max(self._mask.sum().item() * self._args.num_iterations, 1),
        }
        if totals["count"]:
            metrics["sampling/sampling_logp_difference/mean"] = totals["sampler_gap"] / totals["count"]
            if self._ref_logps is not None:
                metrics["kl"] = totals["kl"] / totals["count"]
        return metrics
