"""The defaults that make a model's thinking mode and its token limit suit each other.

A reasoning block takes thousands of tokens, and a completion that is truncated inside one has no answer.
"""

import re
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from grpo_ext.models.tokenization import get_tokenizer, render_prompts
from grpo_ext.rewards.arguments import ends_with_think_tag

THINKING_SWITCH = "enable_thinking"  # the chat template variable of Qwen3, Qwen3.5, SmolLM3, Gemma 4 and others
MIN_THINKING_TOKENS = 2048
DEFAULT_THINKING_TOKENS = 4096
CLOSED_BLOCK_NOTE = (
    "The prompt or a reward asks for a <think> block, but thinking mode is off, so the model writes none. Set "
    f"chat_template_kwargs.{THINKING_SWITCH} to true, or use a prompt and rewards without these tags."
)
_LAYOUT_REWARDS = {"format", "tag_count", "format_reward", "tag_count_reward", "think_format_reward"}


@dataclass
class ThinkingSettings:
    chat_template_kwargs: dict[str, Any] | None
    max_completion_length: int
    notes: list[str] = field(default_factory=list, compare=False)


def asks_for_thinking(prompts: Any, reward_names: Any = ()) -> bool:
    """Return whether the text of `prompts`, or one of `reward_names`, expects a reasoning block."""
    return bool(re.search(r"<think>|(?<![\w/])/think\b", str(prompts))) or not _LAYOUT_REWARDS.isdisjoint(reward_names)


def choose_thinking_settings(
    processing_class: Any,
    given: ThinkingSettings,
    is_default_length: bool,
    needs_thinking: bool,
    context_length: int | None,
) -> ThinkingSettings:
    """Return `given`, with the thinking mode and the limit chosen where the user has set neither.

    Thinking mode is on if the task `needs_thinking`, or if it is the template's default and the limit has room for it.
    """
    tokenizer, options = get_tokenizer(processing_class), dict(given.chat_template_kwargs or {})
    if "think" not in str(tokenizer.chat_template):
        return given

    def render_prompt(**changes: bool) -> str:
        args: Any = SimpleNamespace(chat_template_kwargs=options | changes)
        return render_prompts(tokenizer, args, [[{"role": "user", "content": "1"}]], tokenize=False)[0]

    disabled_prompt, limit, notes = render_prompt(**{THINKING_SWITCH: False}), given.max_completion_length, []
    has_switch = render_prompt(**{THINKING_SWITCH: True}) != disabled_prompt
    is_thinking = render_prompt() != disabled_prompt or ends_with_think_tag(disabled_prompt)
    should_think = needs_thinking or (is_thinking and limit >= MIN_THINKING_TOKENS)
    if has_switch and THINKING_SWITCH not in options and should_think != is_thinking:
        options[THINKING_SWITCH] = is_thinking = should_think
        notes.append(
            "Thinking mode is on, because the prompt or a reward asks for a <think> block."
            if should_think
            else f"Thinking mode is off, because max_completion_length={limit} would truncate the reasoning. "
            f"A limit of {MIN_THINKING_TOKENS} or more leaves it on."
        )
    if is_thinking and limit < MIN_THINKING_TOKENS and is_default_length:
        limit = max(min(DEFAULT_THINKING_TOKENS, (context_length or 2 * DEFAULT_THINKING_TOKENS) // 2), limit)
        notes.append(f"The model thinks before it answers, so max_completion_length defaults to {limit}.")
    elif is_thinking and limit < MIN_THINKING_TOKENS:
        notes.append(
            f"The model thinks before it answers, so max_completion_length={limit} may truncate most completions, "
            f"which then count as wrong. Leave it unset for {DEFAULT_THINKING_TOKENS} tokens."
        )
    elif has_switch and needs_thinking and not is_thinking:
        notes.append(CLOSED_BLOCK_NOTE)
    return ThinkingSettings(options or given.chat_template_kwargs, limit, notes)
