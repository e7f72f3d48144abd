"""The adapters between this package and lighteval 0.13. Its process-wide patches are in `grpo_ext.patches`.

lighteval's pipeline reseeds the global random number generators, so it must never run in a training process.
"""

import random
from collections.abc import Callable
from importlib import import_module
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

from grpo_ext.evals.scores import ScoredCompletion
from grpo_ext.patches import isolate_lighteval_import, register_lighteval_task
from grpo_ext.rewards.arguments import get_message_text

with isolate_lighteval_import():
    from lighteval.logging.evaluation_tracker import EvaluationTracker
    from lighteval.metrics.metrics_sample import SampleLevelComputation
    from lighteval.metrics.utils.metric_utils import SampleLevelMetric
    from lighteval.models.abstract_model import LightevalModel, ModelConfig
    from lighteval.models.model_output import ModelResponse
    from lighteval.pipeline import ParallelismManager, Pipeline, PipelineParameters
    from lighteval.tasks.lighteval_task import LightevalTaskConfig
    from lighteval.tasks.prompt_manager import PromptManager
    from lighteval.tasks.requests import Doc, SamplingMethod
    from lighteval.utils.utils import remove_reasoning_tags


_TASK_NAME = "grpo_ext"
_PIPELINE_SEED = 1234  # lighteval's pipeline shuffles GPQA's options with this seed


class LightevalModelAdapter(LightevalModel):
    """Supplies completions to the pipeline. lighteval's own backends return cached ones after the weights change."""

    tokenizer, add_special_tokens, max_length = None, False, None  # the prompts are tokenized as in training

    def __init__(self, name: str, get_completions: Callable[[], list[list[ScoredCompletion]]]) -> None:
        self.config, self._get_completions = ModelConfig(model_name=name), get_completions
        self._cache = SimpleNamespace(_init_registry=lambda registry: None)

    def greedy_until(self, docs: list[Doc]) -> list[ModelResponse]:
        self.completion_groups = self._get_completions()
        groups = (self.completion_groups[int(doc.id)] for doc in docs)  # the pipeline shuffles `docs`
        return [ModelResponse(text=[completion.text for completion in group]) for group in groups]

    def loglikelihood(self, docs: list[Doc]) -> list[ModelResponse]:
        raise NotImplementedError("Log-likelihood requests are not supported; every task is scored on generated text.")

    loglikelihood_rolling = loglikelihood


class _BatchedMetric(SampleLevelComputation):
    """Scores all problems in one call, so that the verifier can run its symbolic comparisons in parallel."""

    def __init__(self, name: str, get_scores: Callable[[], list[dict[str, float]]]) -> None:
        self.name, self.get_scores = name, get_scores

    def compute(self, docs: list[Doc], responses: list[ModelResponse]) -> list[float]:
        scores = self.get_scores()
        return [scores[int(doc.id)][self.name] for doc in docs]


def run_pipeline(
    model: LightevalModelAdapter,
    examples: list[dict[str, Any]],
    metrics: list[str],
    get_scores: Callable[[], list[dict[str, float]]],
) -> dict[str, list[float]]:
    """Return each metric's scores, in the order of `examples`. `get_scores` is called after `model` has generated."""
    task = LightevalTaskConfig(
        name=_TASK_NAME,
        prompt_function=lambda row, name: Doc(
            get_message_text(row["prompt"]), [str(row.get("answer"))], 0, task_name=name
        ),
        metrics=[
            SampleLevelMetric(
                name, True, SamplingMethod.GENERATIVE, _BatchedMetric(name, get_scores), np.mean, batched_compute=True
            )
            for name in metrics
        ],
        hf_repo="",
        hf_subset="",
        evaluation_splits=["test"],
    )
    # Keep reasoning tags for the scorer, and disable bootstrapping, since this package computes the intervals.
    parameters = PipelineParameters(ParallelismManager.CUSTOM, remove_reasoning_tags=False, bootstrap_iters=0)
    with register_lighteval_task(task, examples), TemporaryDirectory() as unused_directory:
        pipeline = Pipeline(
            f"{_TASK_NAME}|0", parameters, EvaluationTracker(unused_directory, save_details=False), model=model
        )
        pipeline.evaluate()
    details = sorted(pipeline.get_details()[f"{_TASK_NAME}|0"], key=lambda detail: int(detail.doc.id))
    return {name: [detail.metric[name] for detail in details] for name in metrics}


class LightevalTaskAdapter:
    """Exposes one of lighteval's built-in tasks: its prompts, and its metric as a reward function."""

    def __init__(self, module: str, name: str) -> None:
        [self._task] = (
            task for task in import_module(f"lighteval.tasks.tasks.{module}").TASKS_TABLE if task.name == name
        )
        self._metric = self._task.metrics[0]
        self.max_tokens, self.metric_name = self._task.generation_size, self._metric.metric_name

    def build_examples(self, rows: list[dict[str, Any]], system: str | None) -> list[dict[str, Any]]:
        random.seed(_PIPELINE_SEED)
        docs = [self._task.prompt_function(row, self._task.name) for row in rows]
        build_messages = PromptManager(use_chat_template=True, system_prompt=system).prepare_prompt_api
        return [{"prompt": build_messages(doc), "answer": doc.get_golds()[0], "choices": doc.choices} for doc in docs]

    def compute_rewards(
        self, completions: list[Any], answer: list[str], choices: list[list[str]], **kwargs: Any
    ) -> list[float]:
        """Score each of `completions` separately, because some lighteval metrics return the best score of a list."""
        rewards = []
        for completion, reference, options in zip(completions, answer, choices, strict=True):
            text = get_message_text(completion)
            if isinstance(completion, str):  # lighteval's own backend applies stop sequences only to plain text
                for stop_sequence in self._task.stop_sequence:
                    text = text.partition(stop_sequence)[0]
            response = ModelResponse(text=[remove_reasoning_tags(text, [("<think>", "</think>")])])
            scores = self._metric.compute_sample(
                doc=Doc("", options, options.index(reference)), model_response=response
            )
            rewards.append(float(scores[self.metric_name]))
        return rewards
