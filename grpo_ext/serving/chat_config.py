"""The chat page's settings for a saved model. Unlike `app`, this module does not import gradio, which is slow."""

from typing import Any

from grpo_ext.config.fields import get_sampling_field_names
from grpo_ext.inference.model_source import ModelSource
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.runs.config import get_algorithm_name

TRAINED_LABEL, UNTRAINED_LABEL = "Trained", "Untrained"


def build_chat_fields(source: ModelSource, policy: PretrainedPolicy, name: str) -> dict[str, Any]:
    """Return the fields of an `app.ChatConfig` that prompts and samples as the run of `source` did."""
    prompt_settings = source.get_prompt_settings()
    return {
        "title": f"{name}: {get_algorithm_name(source.config)}, step {source.step:,}" if source.run else name,
        "system": prompt_settings["prompt"]["system"],
        "is_chat": policy.is_chat,
        "template_options": policy.args.chat_template_kwargs or {},
        "stop_ids": policy.stop_ids,
        "stop_strings": policy.args.stop_strings,
        "max_tokens": prompt_settings["max_completion_length"],
        "context": policy.context_length,
        "filters": policy.args.model_dump(include=set(get_sampling_field_names()) - {"temperature"}),
    }
