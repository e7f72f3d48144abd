"""From prompts to scored and selected groups. The ranks divide the work, and every rank gets the full result."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import TrainerState

from grpo_ext.config.step_config import StepConfig
from grpo_ext.data.mixture import DatasetOrMixture, get_all_examples
from grpo_ext.data.prompts import add_think_prefilled_column
from grpo_ext.models.prompt_tokenizer import PromptTokenizer
from grpo_ext.rewards.environment import environment_reward
from grpo_ext.rewards.manager import RewardManager, RewardOutputs
from grpo_ext.rollout.dynamic_sampling import DynamicSamplingResult, Refill, select_groups
from grpo_ext.rollout.episodes import EnvironmentRunner, EpisodeRunner, add_environment_seed, remove_environment_seed
from grpo_ext.rollout.groups import RolloutGroup, decode_group, find_shared_prompt
from grpo_ext.rollout.interface import Completion, Sampler, Sampling, generate_prompt_seeds
from grpo_ext.rollout.prefetch import MAX_PREFETCHED_ROWS, RoundPrefetcher, SampledRound
from grpo_ext.rollout.prompt_queue import PromptQueue
from grpo_ext.rollout.self_test import SelfTestError
from grpo_ext.runs.counters import RunCounters
from grpo_ext.signals import SignalHandler
from grpo_ext.validation import DivergenceError, InputError

logger = logging.getLogger(__name__)


class RolloutWorker:
    """Samples with `sampler` and scores with `reward_manager`. It advances the prompt and token `counters`.

    With an `episode_runner`, each completion is a multi-turn episode.
    """

    def __init__(
        self,
        sampler: Sampler,
        sampling: Sampling,
        tokenizer: PromptTokenizer,
        reward_manager: RewardManager,
        args: StepConfig,
        counters: RunCounters,
        signal_handler: SignalHandler,
        episode_runner: EpisodeRunner | None = None,
    ) -> None:
        self.episode_runner = episode_runner
        self.sampler, self.sampling, self.tokenizer, self.reward_manager = sampler, sampling, tokenizer, reward_manager
        self._args, self._counters, self._signal_handler = args, counters, signal_handler
        self.prompt_queue = PromptQueue(args, counters)
        self.reward_columns: dict[str, Any] = {}  # passed to the reward functions as if every example had them
        self._logged_values = defaultdict[str, list[float]](list)  # from `log_metric`, since the last rollout
        self._has_warned_unscored = False

    def collect_rollout(
        self,
        dataset: DatasetOrMixture,
        rule: Refill | None,
        state: TrainerState,
        on_round: Callable[[int], None] = lambda index: None,
    ) -> tuple[DynamicSamplingResult, dict[str, float]]:
        """Sample rounds from the next prompts of `dataset` until `rule` is met, and return them with their metrics."""
        args, counters, metrics = self._args, self._counters, dict[str, float]()

        def sample_rounds(indices: range) -> list[SampledRound]:
            with _measure_time(metrics, "rollout_time"):
                return self._sample_rounds(dataset, indices, state.global_step)

        def consume_round(index: int) -> list[RolloutGroup]:
            on_round(index)
            sampled = prefetcher.get_round(index)
            with _measure_time(metrics, "reward_time"):
                groups = self._score_round(sampled, state)
            self.prompt_queue.skip_examples(dataset, len(groups))
            counters.generated_tokens += sum(group.count_completion_tokens() for group in groups)
            return groups

        prefetches = rule is not None and (not args.use_cpu if args.prefetch_rounds is None else args.prefetch_rounds)
        prefetches = prefetches and self.episode_runner is None  # an episode's calls may have costs and side effects
        max_rows = MAX_PREFETCHED_ROWS * args.world_size if prefetches else 0
        prefetcher = RoundPrefetcher(
            sample_rounds,
            expected_rounds=counters.last_rounds,
            max_batch_rounds=max(max_rows // (args.prompts_per_step * args.num_generations), 1),
            max_rounds=rule.max_rounds if rule else 1,
        )
        self._signal_handler.raise_if_pending()
        with self.sampler.current_weights():
            result = select_groups(consume_round, rule, counters.get_remaining_tokens(args.max_generated_tokens))
        if prefetches:
            counters.last_rounds = result.rounds
            metrics["prefetched_tokens"] = prefetcher.count_unused_tokens()
        metrics |= {"rounds": result.rounds, "hit_round_cap": int(result.hit_limit)}
        # Only after the last round, so that a prefetched round has the prompts that it would have had in turn.
        metrics |= self.prompt_queue.retire_prompts(dataset, result.sampled)
        return result, metrics | self._pop_logged_metrics()

    def collect_greedy(
        self, dataset: DatasetOrMixture, state: TrainerState
    ) -> tuple[list[RolloutGroup], dict[str, float]]:
        """Score one greedy completion of each row of `dataset`, and return the groups with their metrics."""
        greedy, metrics = replace(self.sampling, num_generations=1, temperature=0.0), dict[str, float]()
        with _measure_time(metrics, "runtime"), self.sampler.current_weights():
            groups = self._score_round(self._sample_all_rows(dataset, greedy), state)
        return groups, self._pop_logged_metrics() | metrics

    def sample_held_out(self, dataset: DatasetOrMixture) -> tuple[list[RolloutGroup], dict[str, float]]:
        """Return one unscored completion of each row of `dataset`, sampled with the same seeds in every call."""
        sampling, metrics = replace(self.sampling, num_generations=1), dict[str, float]()
        with _measure_time(metrics, "runtime"), self.sampler.current_weights():
            sampled = self._sample_all_rows(dataset, sampling)
        scores = torch.full((1, len(self.reward_manager.names)), torch.nan, dtype=torch.float64)
        texts = [decode_group(group, self.tokenizer.decode_completions) for group in sampled.completions]
        rows = zip(sampled.examples, sampled.prompt_ids, sampled.completions, texts, strict=True)
        return [RolloutGroup(*row, scores, scores[:, 0], scores[:, 0], {}) for row in rows], metrics

    def _sample_all_rows(self, dataset: DatasetOrMixture, sampling: Sampling) -> SampledRound:
        examples = get_all_examples(dataset)
        if isinstance(self.episode_runner, EnvironmentRunner):
            examples = list(map(add_environment_seed, examples))
        self._signal_handler.raise_if_pending()
        return self._sample(examples, sampling, generate_prompt_seeds([0], len(examples)))

    def _sample_rounds(self, dataset: DatasetOrMixture, indices: range, step: int) -> list[SampledRound]:
        """Sample the rounds with these `indices` from the next prompts, without advancing the prompt counter."""
        args, count = self._args, self._args.prompts_per_step
        examples = self.prompt_queue.peek_examples(dataset, count * len(indices))
        seeds = [seed for index in indices for seed in generate_prompt_seeds((args.seed, step, index), count)]
        batch = self._sample(examples, self.sampling, seeds)
        if len(indices) == 1:  # episodes are never prefetched, so this keeps their `local_indices`
            return [batch]
        parts = [slice(start, start + count) for start in range(0, len(examples), count)]
        return [SampledRound(batch.examples[part], batch.prompt_ids[part], batch.completions[part]) for part in parts]

    def _sample(self, examples: list[dict[str, Any]], sampling: Sampling, seeds: Sequence[int]) -> SampledRound:
        """Sample one group for each of `examples`, with its entry of `seeds`."""
        if self.episode_runner is not None:
            return self._run_episodes(self.episode_runner, examples, sampling, seeds)
        prompt_ids = self.tokenizer.tokenize_prompts([example["prompt"] for example in examples])
        if [] in prompt_ids:
            raise InputError(f"This example has an empty prompt; fix or remove it: {examples[prompt_ids.index([])]}")
        indices, is_first_rank = self._get_shard(len(examples))
        groups: list[Any] = []
        with self._signal_handler.allow_immediate_interrupt(inside_model=not self._args.use_vllm):
            try:
                groups = self.sampler.sample([prompt_ids[i] for i in indices], [seeds[i] for i in indices], sampling)
            except (DivergenceError, SelfTestError) as error:
                groups = [error]  # gathered, so that every process raises it
        return SampledRound(examples, prompt_ids, self._gather_groups(groups if is_first_rank else []))

    def _run_episodes(
        self, runner: EpisodeRunner, examples: list[dict[str, Any]], sampling: Sampling, seeds: Sequence[int]
    ) -> SampledRound:
        indices, is_first_rank = self._get_shard(len(examples))
        indices, local_groups = indices if is_first_rank else [], list[Any]()
        inside_model = isinstance(runner, EnvironmentRunner) and not self._args.use_vllm
        with self._signal_handler.allow_immediate_interrupt(inside_model):
            try:
                shard = [examples[i] for i in indices], [seeds[i] for i in indices]
                local_groups = runner.run_episodes(self.sampler, *shard, sampling)
            except (DivergenceError, InputError) as error:
                local_groups = [error]
        groups = self._gather_groups(local_groups)
        for index, group in zip(indices, local_groups, strict=True):
            groups[index] = group  # the originals, which have their environments
        prompt_ids = [find_shared_prompt(group) for group in groups]
        return SampledRound(list(map(remove_environment_seed, examples)), prompt_ids, groups, indices)

    def _get_shard(self, count: int) -> tuple[list[int], bool]:
        """Return the indices of the groups that this rank's engine samples, and whether it is that engine's first."""
        args, process_count = self._args, self.sampler.process_count
        replica, rank_in_replica = divmod(args.process_index, process_count)
        return np.array_split(np.arange(count), args.world_size // process_count)[replica].tolist(), not rank_in_replica

    def _gather_groups(self, local_groups: list[Any]) -> list[list[Completion]]:
        self._signal_handler.raise_if_pending()
        groups = gather_object(local_groups)
        for group in groups:
            if isinstance(group, Exception):
                raise group
        return list(groups)

    def _score_round(self, sampled: SampledRound, state: TrainerState) -> list[RolloutGroup]:
        completions, manager = sampled.completions, self.reward_manager
        texts = [decode_group(group, self.tokenizer.decode_completions) for group in completions]
        first_prompts = [
            group[0].episode.prompt_ids if group[0].episode else ids
            for group, ids in zip(completions, sampled.prompt_ids, strict=True)
        ]
        examples = add_think_prefilled_column(sampled.examples, self.tokenizer.processing_class, first_prompts)
        examples = [example | self.reward_columns for example in examples]
        # Every rank scores equally many complete groups, as in TRL. The last ranks repeat the first groups as padding.
        rank, shard_size = self._args.process_index, math.ceil(len(examples) / self._args.world_size)
        indices = [index % len(examples) for index in range(rank * shard_size, (rank + 1) * shard_size)]
        if sampled.local_indices is not None:  # an episode is scored where its environment is
            indices = sampled.local_indices
        local_outputs = manager.score_completions(
            [examples[i] | {"completion_truncated": row.truncated} for i in indices for row in completions[i]],
            [text for i in indices for text in texts[i]],
            [row.ids for i in indices for row in completions[i]],
            state,
            [row.episode for i in indices for row in completions[i] if row.episode],
        )
        scores, extras = self._gather_outputs(local_outputs)
        self._signal_handler.raise_if_pending()
        if scores.isinf().any():  # the results of reward functions are validated, so this is a reward model
            raise FloatingPointError("A reward model returned infinity. Load it in float32 or bfloat16.")
        rewards, correct, group_size = manager.sum_scores(scores), manager.get_correctness(scores), len(completions[0])
        if rewards.isnan().any() and rank == 0 and self._args.learns_from_rewards and not self._has_warned_unscored:
            self._has_warned_unscored = True
            logger.warning("Every reward function returned None for some completions, which get no advantage.")
        groups = []
        for index, example in enumerate(sampled.examples):
            rows = slice(index * group_size, (index + 1) * group_size)
            group = RolloutGroup(
                example=example,
                prompt_ids=sampled.prompt_ids[index],
                completions=completions[index],
                texts=texts[index],
                scores=scores[rows],
                rewards=rewards[rows],
                correct=correct[rows],
                extras={name: values[rows] for name, values in extras.items()},
                step_reward_weight=manager.get_weight(environment_reward.__name__),
                reward_names=manager.names,
            )
            groups.append(group)
        return groups

    def _gather_outputs(self, local_outputs: RewardOutputs) -> tuple[torch.Tensor, dict[str, list[Any]]]:
        """Return all ranks' scores and extra columns, and keep the values of their `log_metric` calls."""
        outputs: list[RewardOutputs] = gather_object([local_outputs])
        extras = {
            name: [value for output in outputs for value in output.extras.get(name, [None] * len(output.scores))]
            for name in sorted({name for output in outputs for name in output.extras})
        }
        for output in outputs:
            for name, values in output.metrics.items():
                self._logged_values[name] += values
        scores = torch.cat([output.scores for output in outputs])
        return scores.float().double(), extras  # rounded to fp32 as in TRL, so that the two have the same gradient

    def _pop_logged_metrics(self) -> dict[str, float]:
        means = {f"rewards/{name}": float(sum(values) / len(values)) for name, values in self._logged_values.items()}
        self._logged_values.clear()
        return means


@contextmanager
def _measure_time(metrics: dict[str, float], name: str) -> Iterator[None]:
    """Add the block's seconds to `metrics[name]`. Each timed block ends by reading results, which waits for a GPU."""
    start = time.perf_counter()
    yield
    metrics[name] = metrics.get(name, 0.0) + time.perf_counter() - start
