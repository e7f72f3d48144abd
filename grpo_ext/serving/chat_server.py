"""The server of the `chat` command, which listens only on the loopback interface."""

import logging
import socket
from contextlib import closing, suppress

from transformers.utils.logging import disable_progress_bar

from grpo_ext.config.schema import EnvConfig
from grpo_ext.inference.model_source import ModelSource
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.inference.run_environment import require_environment_trust, resolve_environment
from grpo_ext.inference.thinking import add_thinking_defaults
from grpo_ext.rollout.environment_loader import LoadedEnvironment, load_environment
from grpo_ext.serving.app import GRADIO_LAUNCH_OPTIONS, ChatConfig, build_chat_page, stream_assistant_message
from grpo_ext.serving.chat_config import TRAINED_LABEL, UNTRAINED_LABEL, build_chat_fields
from grpo_ext.serving.config import ChatSettings
from grpo_ext.serving.tool_chat import ToolChat
from grpo_ext.validation import InputError

logger = logging.getLogger(__name__)

_LOOPBACK_ADDRESS = "127.0.0.1"


def serve_chat(settings: ChatSettings, source: ModelSource) -> None:
    """Serve the chat page for `source`, and block until the process is interrupted."""
    try:
        socket.create_server((_LOOPBACK_ADDRESS, settings.port or 0)).close()
    except OSError as error:
        raise InputError(f"port={settings.port} cannot be used: {error.strerror}. Choose another port.") from None
    source = add_thinking_defaults(source)
    environment = resolve_environment(source, settings.env)
    tools = _load_tools(source, environment, settings.env)
    trained_policy = PretrainedPolicy(source, environment)
    tool_chat = ToolChat(tools, trained_policy) if tools else None
    policies = {TRAINED_LABEL: trained_policy}
    if settings.baseline and (untrained_source := source.get_untrained_source()):
        try:
            policies[UNTRAINED_LABEL] = PretrainedPolicy(untrained_source)
        except InputError as error:
            error.add_note("This error is from the run's untrained model; set baseline=false to skip it.")
            raise
    elif settings.baseline:
        logger.info("note: %s is not in its run's directory, so its untrained model is unknown.", source.label)
    if not source.has_training_settings():
        logger.info("note: %s has no recorded system prompt, so the page uses training's default.", source.label)
    disable_progress_bar()
    models = {label: policy.load_for_inference() for label, policy in policies.items()}
    chat_config = ChatConfig(**build_chat_fields(source, trained_policy, source.label))
    if tools:
        chat_config.title += f", with the tools {tools.pool.describe()}"
    if note := _describe_omitted_code(source, environment):
        logger.info("note: %s", note)
        chat_config.title += f". {note}"
    stream_message = tool_chat.stream_message if tool_chat else stream_assistant_message
    blocks = build_chat_page(models, trained_policy.tokenizer, chat_config, stream_message)
    _, url, _ = blocks.launch(
        server_name=_LOOPBACK_ADDRESS,
        server_port=settings.port,
        prevent_thread_lock=True,
        quiet=True,
        **GRADIO_LAUNCH_OPTIONS,
    )
    print(f"chat: {url}\nPress Ctrl-C to stop the server.", flush=True)
    if tool_chat is None:
        blocks.block_thread()
        return
    with closing(blocks), suppress(KeyboardInterrupt):
        while True:
            tool_chat.serve_request()


def _load_tools(source: ModelSource, environment: EnvConfig, overrides: EnvConfig | None) -> LoadedEnvironment | None:
    if overrides and (overrides.factory or overrides.args):
        raise InputError("env.factory and env.args have no effect in a chat, which runs only env.tools; remove them.")
    tools = EnvConfig(tools=environment.tools)
    require_environment_trust(source, tools, overrides)
    return load_environment(tools)


def _describe_omitted_code(source: ModelSource, environment: EnvConfig) -> str | None:
    if environment.factory:
        name = environment.factory.rpartition(":")[2]
        return f"The run's environment {name} needs a data row, so this chat runs without it and its own tools."
    if not environment.tools and (names := source.describe_environment()):
        return f"This chat runs without {names}, with which the model was trained."
    return None
