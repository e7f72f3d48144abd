"""The one caller of reward functions, for training, `check` and `evaluate`."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerState
from trl.data_utils import apply_chat_template, is_conversational

from grpo_ext.envs.episode import Episode
from grpo_ext.rewards.arguments import NO_SOURCE, SOURCE_COLUMN, is_correct_score
from grpo_ext.rewards.calls import wrap_reward_function
from grpo_ext.rewards.limits import CallLimits
from grpo_ext.rewards.sources import applies_to_source, find_correctness_indices

_UNPASSED_COLUMNS = ("prompt", "completion", "completion_ids")  # as in TRL


@dataclass(frozen=True)
class RewardOutputs:
    scores: Tensor  # (rows, functions) in float64; NaN where a function returned None
    extras: dict[str, list[Any]]  # the columns that the functions passed to `log_extra`
    metrics: dict[str, list[float]]  # the values that the functions passed to `log_metric`


class RewardManager:
    """Calls `functions` with TRL's arguments, under `limits`, and combines their scores by `weights`.

    `accuracy_index` is the index of the function that scores correctness, if there is one. A row that it does not score
    gets its correctness from another function of `find_correctness_indices`.
    """

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        names: Sequence[str],
        weights: Tensor | None = None,
        accuracy_index: int | None = None,
        limits: CallLimits | None = None,
    ) -> None:
        self.functions, self.names, self.limits = functions, names, limits
        self.correctness_indices = find_correctness_indices(names, accuracy_index)
        self.weights = torch.ones(len(functions)) if weights is None else weights

    def score_completions(
        self,
        examples: list[dict[str, Any]],
        texts: list[str],
        completion_ids: list[list[int]],
        state: TrainerState,
        episodes: list[Episode] | None = None,
    ) -> RewardOutputs:
        """Call each function on the rows of its sources. `examples`, `texts` and `completion_ids` have one entry a row.

        The sources of a mixture have different columns, so each has its own calls. With `episodes`, the
        `completion_ids` are the model's tokens.
        """
        rows_by_source, metrics = defaultdict[str, list[int]](list), defaultdict[str, list[float]](list)
        for row, example in enumerate(examples):
            rows_by_source[example.get(SOURCE_COLUMN, NO_SOURCE)].append(row)
        extras_by_source = {source: defaultdict[str, list[Any]](list) for source in rows_by_source}
        results: dict[tuple[str, int], Any] = {}
        for source, rows in rows_by_source.items():
            arguments = _build_arguments(
                [examples[row] for row in rows], [texts[row] for row in rows], [completion_ids[row] for row in rows]
            )
            arguments |= {
                "trainer_state": state,
                "log_extra": lambda column, values, extras=extras_by_source[source]: extras[column].extend(values),
                "log_metric": lambda name, value: metrics[name].append(value),
            }
            results |= self._call_source_functions(
                source, arguments, [episodes[row] for row in rows] if episodes else []
            )

        scores = torch.full((len(examples), len(self.functions)), torch.nan, dtype=torch.float64)
        for (source, index), result in zip(results, _await_results(list(results.values())), strict=True):
            values = [torch.nan if score is None else score for score in result]
            scores[rows_by_source[source], index] = torch.tensor(values, dtype=torch.float64)
        extras = defaultdict[str, list[Any]](lambda: [None] * len(examples))
        for source, rows in rows_by_source.items():
            for column, values in extras_by_source[source].items():
                for row, value in zip(rows, values, strict=False):
                    extras[column][row] = value
        return RewardOutputs(scores, dict(extras), dict(metrics))

    def _call_source_functions(
        self, source: str, arguments: dict[str, Any], episodes: list[Episode]
    ) -> dict[tuple[str, int], Any]:
        """Return the scores, or the coroutine, of each function that applies to `source`, by source and index."""
        model_outputs = {}  # what the libraries' functions get instead of the full episodes
        if episodes:
            model_outputs["completion_ids"] = arguments["completion_ids"]
            if episodes[0].last_turn_text is not None:
                last_turns = [episode.last_turn_text or "" for episode in episodes]
                model_outputs["completions"] = _format_completions(arguments["prompts"][0], last_turns)
            arguments = arguments | _build_episode_arguments(episodes)
        results: dict[tuple[str, int], Any] = {}
        for index, (function, name) in enumerate(zip(self.functions, self.names, strict=True)):
            if applies_to_source(function, source):
                is_model = isinstance(function, RewardModelScorer)
                call = function if is_model else wrap_reward_function(function, name, self.limits)
                results[source, index] = call(**arguments | (model_outputs if _is_library_function(function) else {}))
        return results

    def get_weight(self, name: str) -> float:
        """Return the weight of the function `name`, or 0 if there is none."""
        return float(self.weights[self.names.index(name)]) if name in self.names else 0.0

    def sum_scores(self, scores: Tensor) -> Tensor:
        """Return each row's weighted sum, or NaN if no function scored the row: (rows, functions) -> (rows,)."""
        return torch.where(scores.isnan().all(dim=1), torch.nan, (scores * self.weights).nansum(dim=1))

    def get_correctness(self, scores: Tensor) -> Tensor:
        """Return 1 for a correct row, 0 for an incorrect one, and NaN if unknown: (rows, functions) -> (rows,)."""
        accuracy = scores.new_full((len(scores),), torch.nan)
        for index in self.correctness_indices:
            accuracy = torch.where(accuracy.isnan(), scores[:, index], accuracy)
        return torch.where(accuracy.isnan(), accuracy, is_correct_score(accuracy))


@dataclass(frozen=True)
class RewardModelScorer:
    """A sequence classifier as a reward function. It scores the prompt and completion, and has no timeout."""

    model: nn.Module
    tokenizer: PreTrainedTokenizerBase
    chat_template_kwargs: dict[str, Any]
    device: torch.device

    def __call__(self, prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        if is_conversational({"prompt": prompts[0]}):
            options = self.chat_template_kwargs
            texts = [
                apply_chat_template({"messages": messages}, self.tokenizer, **options)["text"] for messages in texts
            ]
        inputs = self.tokenizer(
            text=texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
        )
        with torch.inference_mode():
            scores = self.model(**inputs.to(self.device)).logits[:, 0]
        return scores.tolist()


def _build_arguments(
    examples: list[dict[str, Any]], texts: list[str], completion_ids: list[list[int]]
) -> dict[str, Any]:
    """Return TRL's arguments of a reward function as copies, since the function may modify them."""
    examples = deepcopy(examples)
    columns = {name: [row[name] for row in examples] for name in examples[0] if name not in _UNPASSED_COLUMNS}
    return dict(
        **columns,
        prompts=[example["prompt"] for example in examples],
        completions=_format_completions(examples[0]["prompt"], texts),
        completion_ids=[list(ids) for ids in completion_ids],
    )


def _format_completions(prompt: Any, texts: list[str]) -> list[Any]:
    """Return `texts` as chat messages if `prompt` is a conversation."""
    is_chat = is_conversational({"prompt": prompt})
    return [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]


def _build_episode_arguments(episodes: list[Episode]) -> dict[str, Any]:
    """Return the arguments that differ for `episodes`. As in TRL, a completion includes the environment's replies."""
    arguments = {name: [episode.columns[name] for episode in episodes] for name in episodes[0].columns}
    if episodes[0].messages:
        arguments["completions"] = [deepcopy(episode.messages) for episode in episodes]
    return arguments | {
        "prompts": [deepcopy(episode.prompt) for episode in episodes],
        "completion_ids": [list(episode.token_ids) for episode in episodes],
        "completion_mask": [list(episode.mask) for episode in episodes],
        "environments": [episode.environment for episode in episodes],
        "episodes": episodes,
    }


def _is_library_function(function: Any) -> bool:
    """Return whether `function` is ours or TRL's. They score only what the model wrote."""
    module = getattr(inspect.unwrap(function), "__module__", None) or ""
    return module.startswith(("grpo_ext.rewards.", "trl.rewards."))


def _await_results(results: list[Any]) -> list[Any]:
    """Run the coroutines among `results` concurrently, and return `results` with their values in their place."""
    coroutines = {index: result for index, result in enumerate(results) if isinstance(result, Coroutine)}
    if not coroutines:
        return results

    async def gather_values() -> list[Any]:
        return await asyncio.gather(*coroutines.values())

    with ThreadPoolExecutor(1) as executor:  # in a notebook, this thread already runs an event loop
        values = dict(zip(coroutines, executor.submit(asyncio.run, gather_values()).result(), strict=True))
    return [values.get(index, result) for index, result in enumerate(results)]
