"""Training's defaults for thinking mode, for a model that has no training settings of its own."""

import logging
from dataclasses import replace

from grpo_ext.inference.model_source import ModelSource
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.models.thinking import ThinkingSettings, asks_for_thinking, choose_thinking_settings

logger = logging.getLogger(__name__)


def add_thinking_defaults(source: ModelSource, max_tokens: int | None = None, prompt: object = None) -> ModelSource:
    """Return `source` with the mode and the limit of a run, given a command's `max_tokens` and `prompt`."""
    if source.weights is None or source.trained_weights or source.has_training_settings():
        return source
    policy = PretrainedPolicy(source)
    given = ThinkingSettings(policy.args.chat_template_kwargs, max_tokens or source.config["max_completion_length"])
    needs_thinking = asks_for_thinking(prompt)
    chosen = choose_thinking_settings(policy.tokenizer, given, not max_tokens, needs_thinking, policy.context_length)
    for note in chosen.notes:
        logger.info("note: %s", note)
    if chosen == given:
        return source
    args = source.args | {"chat_template_kwargs": chosen.chat_template_kwargs}
    resolved = source.config.get("resolved", {}) | {"args": args}
    changes = {"resolved": resolved, "max_completion_length": chosen.max_completion_length}
    return replace(source, config=source.config | changes)
