"""The step that every algorithm shares, and the hooks with which an algorithm changes it.

    prompts -> sample -> rewards -> select groups -> advantages -> packed updates -> metrics
                 ^______________________| refill

Every rank holds the full rollout and makes the same plan. Only sampling, scoring and forward passes are divided.
"""

import logging
import math
import time
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from grpo_ext.checkpoint.branch import check_epochs_remain
from grpo_ext.data.mixture import DatasetOrMixture, count_rows
from grpo_ext.models.deferred import materialize_parameters
from grpo_ext.models.preparation import release_optimizer_overrides, use_reference_model
from grpo_ext.report.card import render_model_card
from grpo_ext.rewards.identity import identify_trainer
from grpo_ext.rollout.dynamic_sampling import DynamicSamplingResult, Refill
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.runs import disk
from grpo_ext.serving.push import push_finished_run
from grpo_ext.trainers.arguments import check_dataset
from grpo_ext.trainers.assembly import TrainerAssembly
from grpo_ext.trainers.maths.advantages import compute_scaled_advantages, sum_normalized_scores
from grpo_ext.trainers.maths.losses import compute_clipped_loss
from grpo_ext.trainers.scheduler import SettingScheduler
from grpo_ext.training.completion_table import build_completion_table
from grpo_ext.training.health import check_fixed_settings, check_learning_signal, count_steps_without_signal
from grpo_ext.training.metrics import (
    compute_exploration_metrics,
    compute_outcome_metrics,
    count_trained_groups,
    drop_nan_metrics,
)
from grpo_ext.training.micro_batch_plan import MiniBatches
from grpo_ext.training.policy_updater import PolicyUpdater, broadcast_advantages
from grpo_ext.training.self_test import check_packed_pass, check_sampler_gap, check_weight_sync
from grpo_ext.validation import InputError

logger = logging.getLogger(__name__)


class StepTrainer(TrainerAssembly):
    """Takes the arguments of `trl.GRPOTrainer`, with `args` of this trainer's `config_class`."""

    # The hooks that an algorithm overrides. assembly.py has those that run in the constructor, such as `set_up`.

    def refill(self) -> Refill | None:
        """Return the rule for which groups to keep, or None to keep the first round."""
        return None

    def advantages(self, rollout: Rollout) -> Tensor:
        """Return the advantage of each row, (B,), or of each token, (B, T)."""
        return compute_scaled_advantages(
            rollout.rewards, rollout.num_generations, self.args.scale_rewards, rollout.is_trained
        )

    def token_loss(self, logps: Tensor, old_logps: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's loss and whether it was clipped: (rows, T) each. `loss_type` chooses the denominator.

        The loss must have no gradient where the advantage is zero, because such rows are skipped.
        """
        return compute_clipped_loss(logps, old_logps, advantages, self.epsilon_low, self.epsilon_high, self.args.delta)

    def updates_policy(self) -> bool:
        """Return False to leave the policy and its optimizer unchanged in this step."""
        return True

    # The step

    @cached_property
    def setting_scheduler(self) -> SettingScheduler:
        return SettingScheduler(self)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        args, start_time = self.args, time.perf_counter()
        if self.step_metrics:  # checked when the next step begins, so that a run's last step cannot fail it
            check_learning_signal(self.counters, args.max_steps_without_signal, self.step_metrics)
        check_fixed_settings(args, self.fixed_settings)
        model.train()
        with self.setting_scheduler.apply_values(self.state.global_step + 1) as self.step_metrics:
            result = self.collect_rollout(self.refill())
            try:
                self.update_models(result)
            except FloatingPointError as error:
                error.add_note(f"This happened in step {self.state.global_step + 1}.")
                raise

        step_time, metrics = time.perf_counter() - start_time, drop_nan_metrics(self.step_metrics)
        metrics["total_generated_tokens"] = self.counters.generated_tokens
        metrics["update_time"] = step_time - metrics["rollout_time"] - metrics["reward_time"]
        metrics["step_time"] = step_time
        self.queue_for_log(metrics)
        self.run_logger.set_step_result(metrics, result.groups)
        if self.is_out_of_data():  # as the Trainer does at `max_steps`
            self.control.should_training_stop = True
            self.control.should_evaluate |= args.eval_strategy == "steps"
            self.control.should_save |= args.save_strategy == "steps"
        return torch.tensor(metrics.get("loss", 0.0), device=args.device)

    def is_out_of_data(self) -> bool:
        has_tokens_left = self.counters.get_remaining_tokens(self.args.max_generated_tokens) > 0
        return not has_tokens_left or self.rollout_worker.prompt_queue.is_empty(self.train_dataset)

    def collect_rollout(self, rule: Refill | None) -> DynamicSamplingResult:
        """Sample and score groups until `rule` is met, and add their metrics to `step_metrics`."""

        def show_round(index: int) -> None:
            self.run_logger.show_phase(f"sampling, round {index + 1}" if index else "sampling")

        self.refresh_reward_manager()
        result, metrics = self.rollout_worker.collect_rollout(self.train_dataset, rule, self.state, show_round)
        self.step_metrics |= compute_outcome_metrics(result.sampled, self.reward_func_names)
        self.step_metrics |= compute_exploration_metrics(result.sampled) | count_trained_groups(result) | metrics
        if not self.args.learns_from_rewards:  # equal rewards then do not mean that a group has no signal
            del self.step_metrics["frac_reward_zero_std"]
        return result

    def update_models(self, result: DynamicSamplingResult, force_policy_update: bool = False) -> None:
        """Train the second models and the policy on the groups of `result`, and add the metrics to `step_metrics`."""
        args, runner, metrics = self.args, self.micro_batch_runner, self.step_metrics
        self.run_logger.show_phase("updating")
        runner.memory_manager.update_plan(result.groups, self.models.list_engines())
        if self.needs_self_test:
            check_packed_pass(runner, result.groups)
            self.needs_self_test = False
        if args.use_vllm:
            metrics["sampling/gap_after_sync"] = check_weight_sync(runner, result.sampled)

        rollout = Rollout(result.groups, result.trained_groups, args.mask_truncated_completions)
        if args.multi_objective_aggregation == "normalize_then_sum":
            rollout.rewards = sum_normalized_scores(rollout.scores, self.reward_manager.weights, args.num_generations)
        self.score_with_reference(rollout)
        advantages = broadcast_advantages(self.advantages(rollout), rollout)
        self.run_logger.set_rollout(result, rollout, advantages)
        count_steps_without_signal(self.counters, rollout, advantages, args.learns_from_rewards)
        if args.log_completions:
            self.queue_completions(build_completion_table(result.groups, rollout, advantages))
        if force_policy_update or self.updates_policy():
            router_loss_coef = self.router_aux_loss_coef if self.aux_loss_enabled else None
            updater = PolicyUpdater(self.models.get_policy_engine(), runner, self.token_loss, router_loss_coef)
            check_metrics = partial(check_sampler_gap, runner) if self.checks_sampler_gap else None
            metrics |= updater.update_policy(rollout, advantages, check_metrics)
        for second_model in self.second_models:
            metrics |= second_model.metrics
            second_model.metrics.clear()

    def collect_held_out(self, dataset: DatasetOrMixture) -> tuple[list[RolloutGroup], dict[str, float]]:
        """Return a scored group of one completion for each problem of `dataset`, and further metrics."""
        self.refresh_reward_manager()
        return self.rollout_worker.collect_greedy(dataset, self.state)

    def score_with_reference(self, rollout: Rollout) -> None:
        args, runner = self.args, self.micro_batch_runner
        if args.max_beta == 0 and self.ref_model is None:
            return
        batches = MiniBatches(rollout, rollout.loss_mask, args)
        with use_reference_model(self.model, self.ref_model, args) as ref_model:
            rollout.ref_logps = runner.score_tokens(ref_model, batches)
        if args.kl_in_reward:
            rollout.old_logps = runner.score_tokens(self.model, batches)
            rollout.kl_penalty = args.beta * (rollout.old_logps - rollout.ref_logps)

    # The Trainer's public methods

    def get_train_dataloader(self) -> DataLoader:
        """Return one empty batch for each step. The rollout worker reads the prompts, since their number varies."""
        round_count = math.floor if self.args.dataloader_drop_last else math.ceil
        empty_batches: Any = [{}] * max(round_count(count_rows(self.train_dataset) / self.args.prompts_per_step), 1)
        return DataLoader(empty_batches, generator=torch.Generator())  # otherwise each epoch draws from the global RNG

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """Train, and write a run directory to `output_dir` that ends with the trained model in `model/`.

        If `output_dir` holds this same run, unfinished, training resumes from its newest checkpoint.
        """
        args = self.args
        if self.models.policy_engine is not None and args.distributed != "none":
            raise InputError(f"With distributed={args.distributed} a trainer trains once; make a new one.")
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        with self.checkpoint_callback.manage_run(resume, self.build_identity) as resume_state:
            checkpoint: Path | None = resume_state.checkpoint
            if checkpoint is not None:
                self.checkpoint_manager.check_reference_weights(checkpoint)
                if resume_state.parent and args.max_steps <= 0:
                    check_epochs_remain(resume_state.parent, args.num_train_epochs, len(self.get_train_dataloader()))
                if self.run_logger.run_directory.read_metrics():  # it has its baseline
                    args.eval_on_start = resume_state.has_pending_evaluation and self.eval_dataset is not None
            self.eval_dataset = self.held_out_filter.filter_dataset(self.eval_dataset, self.train_dataset, checkpoint)
            if self.is_world_process_zero():
                resolved = {"packed": self.packed, "processes": args.world_size} | self.build_identity()
                resolved |= {"trainer_code": code} if (code := identify_trainer(type(self))) else {}
                resolved |= {"parent": resume_state.parent} if resume_state.parent else {}
                self.run_logger.set_run(resolved, self.list_scorers(), checkpoint, resume_state.changes)
            self.accelerator.wait_for_everyone()  # every rank reads the directory before the main one writes to it
            self.step_metrics = {}
            output = super().train(checkpoint and str(checkpoint), **kwargs)
        if self.is_world_process_zero() and self.rollout_worker.prompt_queue.is_empty(self.train_dataset):
            logger.warning(
                f"The run ended at step {self.state.global_step}, because every training prompt has reached "
                f"retire_pass_rate={args.retire_pass_rate}. To train for longer, use more or harder problems."
            )
        if args.push_to_hub:
            self.push_to_hub()
        return output

    def evaluate(
        self, eval_dataset: DatasetOrMixture | None = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score one greedy completion of each held-out problem with the training rewards."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        check_dataset("eval_dataset", dataset, self.reward_funcs, self.extra_reward_arguments)
        self.run_logger.show_phase("evaluating")
        if self.models.policy_engine is None:  # no engine has read its shards yet
            for model in self.models.list_models():
                materialize_parameters(model)
        groups, metrics = self.collect_held_out(dataset)
        metrics = compute_outcome_metrics(groups, self.reward_func_names) | metrics | {"problems": len(groups)}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        self.run_logger.write_evaluation(self.state.global_step, metrics, groups)
        self.model.eval()  # TRL's `log` distinguishes evaluation metrics from training metrics by the model's mode
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def push_to_hub(self, commit_message: str | None = None, blocking: bool = True, **card: Any) -> str | None:
        """Push the run's model files and card as `export` does, privately unless `hub_private_repo` is False.

        The Trainer's method would upload the entire run directory, with its prompts and reference answers.
        """
        if unsupported := (card.keys() - {"dataset_name", "tags"}) | (set() if blocking else {"blocking=False"}):
            raise InputError(f"push_to_hub takes no {min(unsupported)}; set hub_model_id and hub_private_repo in args.")
        return push_finished_run(self.args, commit_message, **card) if self.is_world_process_zero() else None

    def create_model_card(self, model_name: Any = None, dataset_name: Any = None, tags: Any = None) -> None:
        """Write the run's own model card. TRL's calls every algorithm GRPO, and has no settings or scores."""
        run_directory, step = self.run_logger.run_directory, self.state.global_step
        if not step:
            super().create_model_card(model_name, dataset_name, tags)
        elif self.is_world_process_zero():
            note = f"The data is {dataset_name}." if dataset_name else ""
            tags = {tags} if isinstance(tags, str) else set(tags or ())
            card = render_model_card(run_directory, step, self.args.hub_model_id or model_name, note, tags - {"grpo"})
            disk.write_text(run_directory.card_path, card)

    def close(self) -> None:
        """Shut vLLM down, so that another trainer in this process can start its own, or free the CUDA graphs."""
        self.rollout_worker.sampler.close()
        release_optimizer_overrides(self.models.list_models())
