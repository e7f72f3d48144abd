"""The task runner, which samples completions from one model for one task, scores them and stores the result."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from grpo_ext import __version__
from grpo_ext.config.fields import get_sampling_field_names
from grpo_ext.data.dataset import get_examples
from grpo_ext.data.prompts import add_think_prefilled_column
from grpo_ext.envs.episode import Episode
from grpo_ext.evals.held_out import compute_problems_digest
from grpo_ext.evals.lighteval_adapter import LightevalModelAdapter, run_pipeline
from grpo_ext.evals.scores import ScoredCompletion, compute_problem_scores, digest_completions
from grpo_ext.evaluation.config import SAMPLING_OVERRIDE_KEYS, EvalConfig
from grpo_ext.evaluation.decontamination import find_training_questions
from grpo_ext.evaluation.model import EvaluatedModel
from grpo_ext.evaluation.scoring import has_answer_extraction, score_completions
from grpo_ext.evaluation.tasks import EvalTask
from grpo_ext.inference.model_source import ModelSource
from grpo_ext.launch.datasets import filter_overlong_prompts
from grpo_ext.models.chat_template import decode_completions
from grpo_ext.report.statistics import Interval, compute_mean_interval
from grpo_ext.rewards.limits import CallLimits
from grpo_ext.rollout import Sampler, Sampling, generate_prompt_seeds
from grpo_ext.rollout.stop_strings import make_stop_string_matcher
from grpo_ext.runs.directory import FORMAT_VERSION, compute_json_digest, replace_non_finite_values
from grpo_ext.runs.evaluations import read_problems, write_evaluation
from grpo_ext.validation import InputError

_ROWS_PER_BATCH = {"local": 512, "vllm": 8192}  # the progress bar is updated after each batch


class TaskRunner:
    reuses_completions = True

    def __init__(
        self, source: ModelSource, model: EvaluatedModel, task: EvalTask, settings: EvalConfig, trained_ids: np.ndarray
    ) -> None:
        """Prepare the prompts of `task`, without the questions among `trained_ids`. No weights are loaded."""
        self.model_source, self.model, self.task, self.settings = source, model, task, settings
        self.notes: list[str] = []
        dataset, task_config = task.dataset, task.task_config
        if task.lighteval_task is None or settings.max_completion_length or task_config.data.max_prompt_length:
            dataset = filter_overlong_prompts(
                {"test": dataset}, task_config, model.context_length, model.tokenize_prompts, self.notes
            )["test"]
        candidates = get_examples(dataset, range(len(dataset)))
        self.problems_digest = compute_problems_digest(candidates)  # before the exclusions, which differ between runs
        self.excluded_indices = find_training_questions(task, dataset, trained_ids)
        if self.excluded_indices:
            counts = f"{len(self.excluded_indices):,} of the {len(dataset):,} questions"
            self.notes.append(f"{counts} of {task.name} are excluded, since the run trained on them.")
        seeds = generate_prompt_seeds(settings.seed, len(dataset))
        indices = np.delete(np.arange(len(dataset)), self.excluded_indices).tolist()
        self.rows, self.seeds = [candidates[i] for i in indices], [seeds[i] for i in indices]
        self.prompt_ids = model.tokenize_prompts([example["prompt"] for example in self.rows])
        self.examples = add_think_prefilled_column(self.rows, model.tokenizer, self.prompt_ids)
        sampling_args = model.args.model_dump(include=set(get_sampling_field_names()))
        sampling_args["stop_matcher"] = make_stop_string_matcher(model.args.stop_strings, model.tokenizer)
        self.sampling = Sampling(self._get_num_generations(), self._get_max_tokens(), model.stop_ids, **sampling_args)
        self.max_sequence_length = max(map(len, self.prompt_ids)) + self.sampling.max_tokens
        self.directory_name = self._make_directory_name()

    def describe_environment(self) -> dict[str, Any]:
        """Return the identity and the limits of the task's environment, if it has one."""
        return {}

    def _describe_overrides(self) -> dict[str, Any]:
        """Return the command's settings that replace the run's. A model card shows them, so they include no path."""
        settings, environment = self.settings, self.task.environment
        overrides = settings.get_overrides("prompt", "max_completion_length", "stop_strings", *SAMPLING_OVERRIDE_KEYS)
        if settings.env is not None:
            overrides["env"] = environment.pool.describe() if environment else "none"
            limits = settings.env.model_dump(include={"max_turns", "max_tokens", "timeout"}, exclude_none=True)
            overrides |= {f"env.{key}": value for key, value in limits.items()}
        return overrides

    def _make_directory_name(self) -> str:
        """Return the task's name with a digest of every input that the completions depend on."""
        task, settings = self.task, self.settings
        generation = self.sampling.to_dict(), settings.greedy, settings.seed, settings.vllm, *self.excluded_indices
        inputs: list[Any] = [self.model.identity, self.prompt_ids, generation, task.name, task.scorer_name]
        if environment := self.describe_environment():
            inputs += [environment, self.rows]
        digest = compute_json_digest(inputs)
        prefix = re.sub(r"\W+", "-", task.name.partition(" (")[0], flags=re.ASCII)[:40]
        return f"{prefix}-{digest}"

    def _get_num_generations(self) -> int:
        settings = self.settings
        num_generations = self.task.num_generations if settings.num_generations is None else settings.num_generations
        if not num_generations:
            overrides = [f"{key}={value}" for key, value in settings.get_overrides(*SAMPLING_OVERRIDE_KEYS).items()]
            if not settings.greedy:
                overrides.append("greedy=false")
            if overrides:
                raise InputError(
                    f"{overrides[0]} requires sampled completions, but num_generations is 0 for {self.task.name}; "
                    "set num_generations to 1 or more."
                )
        return num_generations

    def _get_max_tokens(self) -> int:
        """Return the completion length limit. lighteval's limit often exceeds the context length, so it is capped."""
        if self.task.lighteval_task is None or self.settings.max_completion_length:
            return self.task.task_config.max_completion_length
        remaining_context = (self.model.context_length or math.inf) - max(map(len, self.prompt_ids))
        if not 0 < (limit := min(self.task.lighteval_task.max_tokens or math.inf, remaining_context)) < math.inf:
            raise InputError(
                f"No completion length for {self.task.name} can be derived from the model's context length "
                f"({self.model.context_length or 'unknown'}); set max_completion_length."
            )
        return int(limit)

    def run_task(
        self, get_sampler: Callable[[], Sampler], directory: Path, stored_directory: Path | None
    ) -> dict[str, Any]:
        """Score the model, write the evaluation to `directory`, and return its result.

        Completions in `stored_directory` are reused. Scores are always recomputed, since a scorer's code can change.
        """
        task, has_greedy = self.task, self.settings.greedy
        adapter = LightevalModelAdapter(
            self.model_source.label, lambda: self._get_completions(get_sampler, stored_directory)
        )

        @cache
        def get_scores() -> list[dict[str, float]]:
            groups = adapter.completion_groups
            if task.environment is None:  # episodes are scored as they end
                self.score_groups(self.examples, groups)
            return [compute_problem_scores(group, has_greedy, task.is_accuracy) for group in groups]

        scores = run_pipeline(adapter, self.examples, self._select_metrics(), get_scores)
        result = self.build_result(scores, adapter.completion_groups)
        records = (
            {key: example.get(key) for key in ("data_row", "prompt", "answer")}
            | {name: values[index] for name, values in result["scores"].items()}
            | {"completions": [vars(completion) for completion in group]}
            for index, (example, group) in enumerate(zip(self.examples, adapter.completion_groups, strict=True))
        )
        write_evaluation(directory, result, records)
        return result

    def _select_metrics(self) -> list[str]:
        has_samples = self.sampling.num_generations > 0
        is_measured = {
            "greedy": self.settings.greedy,
            "avg": has_samples,
            "pass": has_samples and self.task.is_accuracy,
            "maj": has_samples and has_answer_extraction(self.task),
        }
        return [name for name in is_measured if is_measured[name]]

    def _get_completions(
        self, get_sampler: Callable[[], Sampler], stored_directory: Path | None
    ) -> list[list[ScoredCompletion]]:
        if stored_directory is None:
            return self._sample_completions(get_sampler())
        return [
            self._decode_group([(completion["ids"], completion["truncated"]) for completion in problem["completions"]])
            for problem in read_problems(stored_directory)
        ]

    def _decode_group(self, rows: list[tuple[list[int], bool]]) -> list[ScoredCompletion]:
        texts = decode_completions(self.model.tokenizer, [ids for ids, _ in rows], self.model.next_turn_token_id)
        return [ScoredCompletion(ids, truncated, text) for (ids, truncated), text in zip(rows, texts, strict=True)]

    def sample_batch(self, sampler: Sampler, indices: list[int], sampling: Sampling) -> list[list[ScoredCompletion]]:
        groups = sampler.sample([self.prompt_ids[i] for i in indices], [self.seeds[i] for i in indices], sampling)
        return [self._decode_group([(row.ids, row.truncated) for row in group]) for group in groups]

    def score_groups(
        self,
        examples: list[dict[str, Any]],
        groups: list[list[ScoredCompletion]],
        episodes: list[Episode] | None = None,
    ) -> None:
        limits = CallLimits(self.model.args.reward_timeout, self.model.args.reward_retries)
        score_completions(
            self.task, examples, groups, self.model.is_chat, self.model_source.step or 0, limits, episodes
        )

    def _sample_completions(self, sampler: Sampler) -> list[list[ScoredCompletion]]:
        """Return the completions of each prompt. A greedy completion is first in its group."""
        prompts, groups = self.prompt_ids, [list[Any]() for _ in self.prompt_ids]
        passes = []
        if self.settings.greedy:
            passes.append(replace(self.sampling, num_generations=1, temperature=0.0))
        if self.sampling.num_generations:
            passes.append(self.sampling)
        longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        total = len(prompts) * sum(sampling.num_generations for sampling in passes)
        label = f"{self.model_source.label}, {self.task.name}"
        with tqdm(total=total, desc=label, unit=" completions", leave=False, disable=None) as progress_bar:
            for sampling in passes:
                batch_size = max(_ROWS_PER_BATCH[self.model.rollout_backend] // sampling.num_generations, 1)
                for start in range(0, len(prompts), batch_size):
                    batch = longest_first[start : start + batch_size]
                    for index, group in zip(batch, self.sample_batch(sampler, batch, sampling), strict=True):
                        groups[index] += group
                    progress_bar.update(len(batch) * sampling.num_generations)
        return groups

    def build_result(self, scores: dict[str, list[float]], groups: list[list[ScoredCompletion]]) -> dict[str, Any]:
        task, settings = self.task, self.settings
        completions = [completion for group in groups for completion in group]
        scored = {name: [score for score in values if not math.isnan(score)] for name, values in scores.items()}
        intervals = {
            name: compute_mean_interval(np.array([values]), task.is_accuracy) if values else Interval(*[math.nan] * 3)
            for name, values in scored.items()
        }
        return {
            "format_version": FORMAT_VERSION,
            "grpo_ext": __version__,
            "time": datetime.now(UTC).isoformat(),
            "name": task.name,
            "model": self.model_source.label,
            "step": self.model_source.step,
            "judge": task.scorer_name,
            "judge_code": task.scorer_identity,
            "is_accuracy": task.is_accuracy,
            "problems": len(self.examples),
            "scored": {name: len(values) for name, values in scored.items()},
            "metrics": {name: replace_non_finite_values(interval._asdict()) for name, interval in intervals.items()},
            "truncated": fmean(completion.truncated for completion in completions),
            "mean_length": fmean(len(completion.ids) for completion in completions),
            **self.sampling.to_dict(),
            "seed": settings.seed,
            "rollout": self.model.rollout_backend,
            "system_prompt": task.task_config.prompt.system,
            "given": self._describe_overrides(),
            "problems_digest": self.problems_digest,
            "excluded": self.excluded_indices,
            "scores": {name: [None if math.isnan(score) else score for score in scores[name]] for name in scores},
            "completion_digests": [
                digest_completions(prompt_ids, [completion.ids for completion in group])
                for prompt_ids, group in zip(self.prompt_ids, groups, strict=True)
            ],
        }
