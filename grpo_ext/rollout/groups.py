"""A scored group of completions, and the rollout of selected groups that a step trains on."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_ext.rewards.arguments import NO_SOURCE, SOURCE_COLUMN
from grpo_ext.rollout.interface import Completion
from grpo_ext.trainers.maths.advantages import has_signal
from grpo_ext.validation import InputError, check_choice


@dataclass
class RolloutGroup:
    """One prompt and its G scored completions."""

    example: dict[str, Any]
    prompt_ids: list[int]  # for episodes with different prompts, the tokens that they all start with
    completions: list[Completion]
    texts: list[str]
    scores: Tensor  # (G, reward functions); NaN where a function returned None
    rewards: Tensor  # (G,), the weighted sum of the scores
    correct: Tensor  # (G,) of 0 or 1; all NaN if no reward function scores correctness
    extras: dict[str, list[Any]]  # the columns that reward functions passed to `log_extra`
    step_reward_weight: float = 0.0  # the weight in `rewards` of the environment's rewards
    reward_names: Sequence[str] = ()  # one for each column of `scores`

    @property
    def source(self) -> str:
        return self.example.get(SOURCE_COLUMN, NO_SOURCE)

    def has_signal(self) -> bool:
        """Return whether the completions' rewards differ."""
        return bool(has_signal(self.rewards, len(self.rewards)))

    def build_sequences(self) -> list[tuple[list[int], list[bool]]]:
        """Return each row's tokens after `prompt_ids`, with a mask of those that the model sampled."""
        sequences = []
        for row in self.completions:
            if row.episode is None:
                sequences.append((row.ids, [True] * len(row.ids)))
            else:
                own_prompt = row.episode.prompt_ids[len(self.prompt_ids) :]
                sequences.append((own_prompt + row.episode.token_ids, [False] * len(own_prompt) + row.episode.mask))
        return sequences

    def count_completion_tokens(self) -> int:
        return sum(len(completion.ids) for completion in self.completions)


def find_shared_prompt(group: Sequence[Completion]) -> list[int]:
    """Return the tokens that the prompts of a `group` of episodes all start with."""
    prompts: Any = [row.episode.prompt_ids for row in group if row.episode]
    if not (shared := os.path.commonprefix(prompts)):  # noqa: RUF071
        raise InputError("The prompts of one group must start with the same token; give them a common prefix.")
    return list(shared)


def decode_group(group: Sequence[Completion], decode: Callable[[list[list[int]]], list[str]]) -> list[str]:
    """Return the text of each completion in `group`, or the transcript of its episode."""
    episodes = [row.episode for row in group if row.episode]
    if episodes and episodes[0].messages:
        return [episode.format_transcript() for episode in episodes]
    return decode([episode.token_ids for episode in episodes] or [row.ids for row in group])


def split_by_source(groups: Sequence[RolloutGroup]) -> dict[str, list[RolloutGroup]]:
    groups_by_source: dict[str, list[RolloutGroup]] = {}
    for group in groups:
        groups_by_source.setdefault(group.source, []).append(group)
    return groups_by_source


class Rollout:
    """The rows of `groups` as CPU tensors. Only the first `trained_groups` groups enter the loss.

    T counts the model's tokens. An environment's tokens are only in `sequences`, so no algorithm has to skip them.
    """

    def __init__(self, groups: Sequence[RolloutGroup], trained_groups: int, mask_truncated: bool) -> None:
        completions = [completion for group in groups for completion in group.completions]
        self.num_generations = len(groups[0].completions)
        self.prompt_ids = [group.prompt_ids for group in groups]  # P lists
        self.completion_ids = [completion.ids for completion in completions]  # B lists
        sequences = [sequence for group in groups for sequence in group.build_sequences()]
        self.sequences = [ids for ids, _ in sequences]  # B lists: all that follows the prompt
        self.sampled_masks = [mask for _, mask in sequences]  # where `sequences` have `completion_ids`
        self.examples = [group.example for group in groups]  # P dataset rows
        self.reward_names = list(groups[0].reward_names)
        self.scores = torch.cat([group.scores for group in groups])  # (B, reward functions), before their weights
        self.rewards = torch.cat([group.rewards for group in groups])  # (B,)
        self.truncated = torch.tensor([completion.truncated for completion in completions])  # (B,)
        self.correct = torch.cat([group.correct for group in groups])  # (B,)
        self.sampler_logps = pad_sequence([torch.tensor(row.logps) for row in completions], batch_first=True)  # (B, T)

        self.is_trained = torch.arange(len(completions)) < trained_groups * self.num_generations  # (B,)
        in_loss = self.is_trained & ~self.truncated if mask_truncated else self.is_trained
        lengths = torch.tensor([len(ids) for ids in self.completion_ids])
        self.loss_mask = torch.arange(self.sampler_logps.size(1)) < (lengths * in_loss)[:, None]  # (B, T)
        self.scored_mask = self.loss_mask & ~self.rewards.isnan()[:, None]  # without the rows that have no reward

        self.step_rewards = torch.zeros(
            self.loss_mask.shape, dtype=torch.float64
        )  # the environment's part of `rewards`
        for row, completion in enumerate(completions):
            for index, reward in ((completion.episode and completion.episode.rewards) or {}).items():
                self.step_rewards[row, index] = reward * groups[row // self.num_generations].step_reward_weight
        self.step_rewards.nan_to_num_()

        # (B, T) each. The step sets the first if there is a reference model, and the others if `kl_in_reward` is set.
        self.ref_logps: Tensor | None = None
        self.old_logps: Tensor | None = None
        self.kl_penalty = torch.zeros(self.loss_mask.shape, dtype=torch.float64)

    def get_scores(self, reward_name: str) -> Tensor:
        """Return the unweighted scores of the function `reward_name`, (B,), with NaN where it returned None."""
        check_choice("reward function", reward_name, self.reward_names)
        return self.scores[:, self.reward_names.index(reward_name)]

    def get_column(self, name: str) -> list[Any]:
        """Return the dataset column `name` as B values, with None for the rows of a source that lacks it."""
        return [example.get(name) for example in self.examples for _ in range(self.num_generations)]

    def get_prompt_ids(self, row: int) -> list[int]:
        return self.prompt_ids[row // self.num_generations]

    def group_rows_by_prompt(self, rows: Sequence[int]) -> list[list[int]]:
        """Split `rows` into consecutive sequences that have the same prompt."""
        return [list(members) for _, members in groupby(rows, key=lambda row: row // self.num_generations)]
