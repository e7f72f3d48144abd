"""Rewards for the layout that `prompt=think` asks for: `<think>…</think> <answer>…</answer>`.

TRL's format reward has no answer tags, and gives 0 to every completion when the chat template prefills `<think>`.
"""

import re
from collections.abc import Sequence
from typing import Any

from grpo_ext.rewards.arguments import get_message_text, get_think_prefilled_flags

FORMAT_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_TAG_PATTERN = re.compile(f"({'|'.join(FORMAT_TAGS)})")


def format_reward(completions: Sequence[Any], **kwargs: Any) -> list[float]:
    """Return 1 for each of `completions` that is exactly one reasoning block and one non-empty answer, else 0.

    The reasoning block may have any number of lines.
    """
    rewards = []
    for text in _prepend_think_prefill(completions, kwargs):
        parts = [part.strip() for part in _TAG_PATTERN.split(text)]
        is_in_order = tuple(parts[1::2]) == FORMAT_TAGS
        rewards.append(float(is_in_order and not any(parts[::4]) and bool(parts[6])))
    return rewards


def tag_count_reward(completions: Sequence[Any], **kwargs: Any) -> list[float]:
    """Return, for each of `completions`, 0.25 per tag of `FORMAT_TAGS` that appears exactly once."""
    return [
        sum(text.count(tag) == 1 for tag in FORMAT_TAGS) / len(FORMAT_TAGS)
        for text in _prepend_think_prefill(completions, kwargs)
    ]


def _prepend_think_prefill(completions: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
    flags = get_think_prefilled_flags(len(completions), kwargs)
    return [
        ("<think>" if is_prefilled else "") + get_message_text(completion)
        for completion, is_prefilled in zip(completions, flags, strict=True)
    ]
