"""One small rollout and update of a job, to show its rewards and to time it. Nothing is saved."""

import math
import time
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any

from grpo_ext.config.step_config import StepConfig
from grpo_ext.launch.job import TrainingJob
from grpo_ext.launch.preflight.episodes import TimedSampler
from grpo_ext.rollout.dynamic_sampling import Refill
from grpo_ext.rollout.groups import RolloutGroup
from grpo_ext.trainers import StepTrainer

_MAX_PROMPTS_PER_ROUND = 8
_MAX_GROUPS = 64  # rounds continue until a group has signal, up to this many groups


@dataclass
class DryRunResult:
    groups: list[RolloutGroup]
    metrics: dict[str, float]  # with the keys of a step in metrics.jsonl
    refill_rule: Refill | None  # the algorithm's own
    prompts_per_round: int
    compares_within_groups: bool  # whether the algorithm learns only from differences within a group
    learns_from_rewards: bool = True
    wait_seconds: float = 0.0  # the part of `rollout_time` in which episodes only waited for the environment

    def can_learn(self) -> bool:
        """Return whether any group would give the policy a gradient, or shows that later groups will."""
        rule = self.refill_rule
        if not self.learns_from_rewards:
            return True
        if rule is not None and not rule.trains_on_rejected:  # a format reward alone does not pass its filter
            return any(rule.keeps(group) or 0 < group.correct.nanmean() < 1 for group in self.groups)
        if self.compares_within_groups:
            return any(group.has_signal() for group in self.groups)
        return len({reward for group in self.groups for reward in group.rewards.tolist() if not math.isnan(reward)}) > 1

    def estimate_round_count(self) -> int:
        """Return how many rounds a step would sample at the start of training."""
        rule = self.refill_rule
        if rule is None:
            return 1
        kept_fraction = sum(map(rule.keeps, self.groups)) / len(self.groups)
        return max(min(math.ceil(rule.share / max(kept_fraction, 1e-9)), rule.max_rounds), 1)

    def estimate_durations(
        self, args: StepConfig, problem_count: int, overlaps_waits: bool = False
    ) -> tuple[float, float]:
        """Return the seconds of a step of the size in `args`, and of an evaluation of `problem_count` problems.

        With `overlaps_waits`, a rollout of any size waits for the environment as long as one round of the dry run did.
        """
        wait_seconds = self.wait_seconds if overlaps_waits else 0.0
        round_wait = wait_seconds * self.prompts_per_round / len(self.groups)
        group_seconds = (self.metrics["rollout_time"] + self.metrics["reward_time"] - wait_seconds) / len(self.groups)
        update_seconds = self.metrics["update_time"] / self.prompts_per_round
        round_seconds = args.prompts_per_step * group_seconds + round_wait
        step_seconds = round_seconds * self.estimate_round_count() + args.prompts_per_step * update_seconds
        return step_seconds, problem_count * group_seconds / args.num_generations + round_wait


def execute_dry_run(job: TrainingJob) -> DryRunResult:
    """Run the rollout worker and the updaters of `job`'s trainer once, without its training loop."""
    prompt_count = min(job.args.prompts_per_step, _MAX_PROMPTS_PER_ROUND)
    with TemporaryDirectory() as output_directory, ExitStack() as stack:
        trainer = replace(job, args=_build_dry_run_args(job.args, prompt_count, output_directory)).make_trainer()
        _begin_first_step(trainer, job.args.max_steps)
        stack.enter_context(trainer.setting_scheduler.apply_values(step=1))
        dry_run = DryRunResult(
            [],
            trainer.step_metrics,
            trainer.refill(),
            prompt_count,
            job.args.compares_within_groups,
            job.args.learns_from_rewards,
        )

        def record_group(group: RolloutGroup) -> bool:
            dry_run.groups.append(group)
            return dry_run.can_learn()

        max_rounds = math.ceil(_MAX_GROUPS / prompt_count)
        trainer.rollout_worker.sampler = sampler = TimedSampler(trainer.rollout_worker.sampler)
        result = trainer.collect_rollout(Refill(record_group, 1 / prompt_count, max_rounds, trains_on_rejected=True))
        if job.environment:
            dry_run.wait_seconds = dry_run.metrics["rollout_time"] - sampler.decode_seconds
        start_time = time.perf_counter()
        trainer.update_models(result, force_policy_update=True)
        dry_run.metrics["update_time"] = time.perf_counter() - start_time
        trainer.close()
    return dry_run


def _begin_first_step(trainer: StepTrainer, max_steps: int) -> None:
    """Do what the training loop does before its first step, without the callbacks that write a run directory."""
    trainer.checkpoint_callback.saving_enabled, trainer.state.max_steps = False, max_steps
    trainer.remove_callback(trainer.run_logger)
    trainer.remove_callback(trainer.checkpoint_callback)
    if trainer.args.checkpointing:
        trainer.enable_checkpointing()
    trainer.prepare_models(checkpoint=None)
    trainer.callback_handler.optimizer = trainer.optimizer
    trainer.callback_handler.lr_scheduler = trainer.create_scheduler(max_steps)
    trainer.models.get_policy_engine().module.train()
    for event in ("on_train_begin", "on_epoch_begin", "on_step_begin"):  # for the callbacks that an algorithm adds
        trainer.emit_event(event)


def _build_dry_run_args(args: StepConfig, prompt_count: int, output_directory: str) -> StepConfig:
    """Return a copy of `args` for a step of `prompt_count` prompts that contacts no tracker or Hub.

    No row is skipped, so the update takes as long as it will when every group has signal.
    """
    dry_run_args: Any = copy(args)
    vars(dry_run_args).update(
        output_dir=output_directory,
        max_steps=1,  # too short to compile layers
        max_generated_tokens=None,
        prompts_per_step=prompt_count,
        updates_per_step=math.ceil(args.updates_per_step * prompt_count / args.prompts_per_step),
        skip_zero_advantage=False,
        report_to=[],
        push_to_hub=False,
    )
    return dry_run_args
