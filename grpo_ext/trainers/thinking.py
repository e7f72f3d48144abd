"""Applying the defaults for thinking mode to a trainer's config."""

from typing import Any

from transformers import PreTrainedConfig

from grpo_ext.checkpoint.store import RunStore
from grpo_ext.config.step_config import StepConfig
from grpo_ext.models.metadata import get_context_length
from grpo_ext.models.thinking import ThinkingSettings, choose_thinking_settings
from grpo_ext.processes import run_on_main_process
from grpo_ext.runs.config import get_trainer_args


def apply_thinking_defaults(
    args: StepConfig, tokenizer: Any, config: PreTrainedConfig, is_default_length: bool, needs_thinking: bool
) -> list[str]:
    """Set the thinking mode and the limit in `args` as `choose_thinking_settings` does, and return its notes.

    A run that was started with the unchanged `args` keeps them, so that it can resume.
    """
    given = ThinkingSettings(args.chat_template_kwargs, args.max_completion_length)
    chosen = choose_thinking_settings(tokenizer, given, is_default_length, needs_thinking, get_context_length(config))
    if chosen != given:
        saved = get_trainer_args(run_on_main_process(lambda: RunStore(args).read_resumed_config()))
        if given == ThinkingSettings(saved.get("chat_template_kwargs"), saved.get("max_completion_length", 0)):
            return []
    args.chat_template_kwargs, args.max_completion_length = chosen.chat_template_kwargs, chosen.max_completion_length
    return chosen.notes
