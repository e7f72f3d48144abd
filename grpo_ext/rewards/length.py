"""Rewards that depend on both a completion's length in tokens and its correctness."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from grpo_ext.rewards.accuracy import accuracy_reward


def compute_kimi_length_rewards(lengths: Sequence[int], correct: Sequence[bool]) -> list[float]:
    """Return the length rewards of one group: λ for a `correct` completion, and min(0, λ) for any other.

    λ = 0.5 − (n − min n) / (max n − min n), for n in `lengths`. If all lengths are equal, every reward is 0.
    """
    min_length, length_range = min(lengths), max(lengths) - min(lengths)
    scores = [0.5 - (length - min_length) / length_range if length_range else 0.0 for length in lengths]
    return [score if is_correct else min(0.0, score) for score, is_correct in zip(scores, correct, strict=True)]


def interpolate_cosine(progress: float, start_value: float, end_value: float) -> float:
    """Interpolate along a half cosine, from `start_value` at `progress` 0 to `end_value` at 1 and above."""
    return end_value + (start_value - end_value) * (1 + math.cos(min(progress, 1) * math.pi)) / 2


def length_reward(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    completion_ids: Sequence[Any],
    answer: Sequence[Any],
    **kwargs: Any,
) -> list[float | None]:
    """Return the length reward of Kimi k1.5 (arXiv 2501.12599, section 2.3.3) for each of `completions`.

    Consecutive completions with the same prompt form a group.
    """
    correct = _check_correctness(completions, answer, prompts=prompts, **kwargs)
    rewards: list[float | None] = []
    for _, group in groupby(range(len(prompts)), key=lambda row: prompts[row]):
        rows = list(group)
        rewards += compute_kimi_length_rewards(
            [len(completion_ids[row]) for row in rows], [bool(correct[row]) for row in rows]
        )
    return [None if is_correct is None else reward for reward, is_correct in zip(rewards, correct, strict=True)]


def get_cosine_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., list[float | None]]:
    """Return the reward of `trl.rewards.get_cosine_scaled_reward` (arXiv 2502.03373), using this package's verifier.

    A correct answer gets a higher reward the shorter it is, and a wrong answer gets a smaller penalty the longer it is.
    A scheduled token limit below `max_len` replaces it.
    """
    # The scorer's identity includes the names of the closure variables, `ends` and `max_len`, so do not rename them.
    ends = {True: (max_value_correct, min_value_correct), False: (min_value_wrong, max_value_wrong)}

    def cosine_reward(
        completions: Sequence[Any], completion_ids: Sequence[Any], answer: Sequence[Any], **kwargs: Any
    ) -> list[float | None]:
        correct = _check_correctness(completions, answer, **kwargs)
        token_limit = min([max_len, *kwargs.get("scheduled_token_limit", ())])
        return [
            None if is_correct is None else interpolate_cosine(len(ids) / token_limit, *ends[is_correct])
            for ids, is_correct in zip(completion_ids, correct, strict=True)
        ]

    return cosine_reward


def _check_correctness(completions: Sequence[Any], answer: Sequence[Any], **kwargs: Any) -> list[bool | None]:
    kwargs_without_logging = kwargs | {"log_extra": None}
    rewards = accuracy_reward(completions, answer, **kwargs_without_logging)
    return [None if reward is None else reward == 1 for reward in rewards]
