"""A chat page with a column for each model.

A Space's app.py is a copy of this file, so it must not import grpo_ext. In a Space, `main` reads chat.json.
"""

import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from html import escape
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Any

import gradio as gr
import torch
import transformers
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

Messages = list[dict[str, str]]

# These are explicit, since environment variables could otherwise open a public tunnel or keep a history.
GRADIO_LAUNCH_OPTIONS: dict[str, Any] = {"share": False, "ssr_mode": False, "run_history": False, "mcp_server": False}
GRADIO_LAUNCH_OPTIONS |= {"footer_links": [], "css": ".message-content { white-space: pre-wrap; }"}


@dataclass
class ChatConfig:
    """The prompt and sampling settings of the run. A Space's chat.json stores these fields."""

    title: str
    system: str | None
    is_chat: bool  # False for a run on plain text, whose prompt is the concatenated messages
    template_options: dict[str, Any]
    stop_ids: list[int]
    max_tokens: int
    context: int | None  # the model's context length
    filters: dict[str, Any]  # top_k, top_p and min_p
    stop_strings: list[str] | None = None


def tokenize_messages(tokenizer: Any, chat_config: ChatConfig, messages: Messages) -> list[int]:
    if not chat_config.is_chat:
        return tokenizer("\n\n".join(message["content"] for message in messages))["input_ids"]
    try:
        options = {"add_generation_prompt": True, "return_dict": False} | chat_config.template_options
        return tokenizer.apply_chat_template(messages, **options)
    except TemplateError as error:
        raise gr.Error("The model's chat template rejects this conversation. Try an empty system prompt.") from error


def stream_token_ids(model: Any, prompt_ids: list[int], config: GenerationConfig) -> Iterator[list[int]]:
    """Yield the completion's token IDs after each new token. Closing the iterator stops the generation."""
    completions, is_cancelled = SimpleQueue[list[int] | None](), Event()

    def publish_and_check_stop(ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        completions.put(ids[0, len(prompt_ids) :].tolist())
        return torch.tensor([is_cancelled.is_set()], device=ids.device)

    ids = torch.tensor([prompt_ids], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(
            model.generate, **inputs, generation_config=config, stopping_criteria=[publish_and_check_stop]
        )
        future.add_done_callback(lambda _: completions.put(None))
        try:
            yield from iter(completions.get, None)
        finally:
            is_cancelled.set()
        future.result()


def stream_assistant_message(
    model: Any, tokenizer: Any, chat_config: ChatConfig, messages: Messages, temperature: float, max_tokens: int
) -> Iterator[dict[str, str]]:
    """Yield the assistant's message after each new token. Its `note` is displayed but never sent to `model`."""
    messages = [{key: message[key] for key in ("role", "content")} for message in messages]
    prompt_ids = tokenize_messages(tokenizer, chat_config, messages)
    if chat_config.context and (max_tokens := min(max_tokens, chat_config.context - len(prompt_ids))) < 1:
        raise gr.Error(
            f"The conversation fills the model's context of {chat_config.context:,} tokens. "
            "Shorten the question, or start a new chat."
        )
    stop_ids = chat_config.stop_ids
    options: dict[str, Any] = {"eos_token_id": stop_ids or None, "pad_token_id": next(iter(stop_ids), None)}
    if temperature > 0:
        options |= {"do_sample": True, "temperature": float(temperature), **chat_config.filters}
    config = GenerationConfig(max_new_tokens=max_tokens, use_cache=True, **options)
    for ids in stream_token_ids(model, prompt_ids, config):
        has_stopped = ids[-1] in stop_ids
        text = tokenizer.decode(ids[:-1] if has_stopped else ids, skip_special_tokens=True)
        has_stop_string = any(string in tokenizer.decode(ids) for string in chat_config.stop_strings or ())
        is_truncated = len(ids) == max_tokens and not (has_stopped or has_stop_string)
        note = f"\n[truncated at {max_tokens:,} tokens]" if is_truncated else ""
        yield {"role": "assistant", "content": text, "note": note}
        if has_stop_string:
            return


def build_chat_page(
    models: dict[str, Any], tokenizer: Any, chat_config: ChatConfig, stream_message: Callable = stream_assistant_message
) -> gr.Blocks:
    """Build a page for `models`, keyed by label. Each has its own conversation, and they generate sequentially."""
    for model in models.values():  # training did not use a checkpoint's defaults, such as a repetition penalty
        model.generation_config = GenerationConfig()

    def answer_question(
        question: str, histories: list[Messages], system: str, temperature: float, max_tokens: int
    ) -> Iterator[Any]:
        if not question.strip():
            raise gr.Error("Type a question first.", print_exception=False)
        turn = [{"role": "user", "content": question}, {"role": "assistant", "content": ""}]
        conversations, input_text = [conversation + turn for conversation in histories], ""
        system_messages = [{"role": "system", "content": system}] if system else []
        for model, conversation in zip(models.values(), conversations, strict=True):
            messages = system_messages + conversation[:-1]
            for message in stream_message(model, tokenizer, chat_config, messages, temperature, int(max_tokens)):
                conversation[-1] = message
                yield input_text, conversations, *map(_escape_messages, conversations)
                input_text = gr.skip()  # clear the input only once, since the user may be typing the next question

    with gr.Blocks(title="Chat", analytics_enabled=False, fill_width=True) as blocks:
        conversations = gr.State([[] for _ in models])
        gr.Textbox(chat_config.title, show_label=False, container=False, interactive=False)
        with gr.Row():
            plain_text_options: dict[str, Any] = {
                "render_markdown": False,
                "latex_delimiters": [],
                "buttons": [],
                "feedback_options": None,
            }
            columns = [gr.Chatbot(label=label, height="55vh", **plain_text_options) for label in models]
        question_box = gr.Textbox(
            placeholder="Ask a question", show_label=False, autofocus=True, submit_btn=True, stop_btn=True
        )
        new_chat_button = gr.Button("New chat")
        with gr.Row():
            system = gr.Textbox(chat_config.system or "", label="System prompt", scale=2)
            temperature = gr.Slider(0, 2, 0, step=0.05, label="Temperature (0 is greedy)")
            token_limit = min(max(4 * chat_config.max_tokens, 1024), chat_config.context or 2**20)
            max_tokens = gr.Slider(1, token_limit, min(chat_config.max_tokens, token_limit), step=1, label="Max tokens")
        inputs = [question_box, conversations, system, temperature, max_tokens]
        outputs = [question_box, conversations, *columns]
        submit_event = question_box.submit(
            answer_question, inputs, outputs, trigger_mode="multiple", show_progress="hidden", api_name="answer"
        )
        question_box.stop(None, cancels=[submit_event])
        gr.on(
            [new_chat_button.click, *(column.clear for column in columns)],
            lambda: ([[] for _ in models], *([] for _ in models)),
            outputs=outputs[1:],
            cancels=[submit_event],
            api_name="new_chat",
        )
    return blocks


def _escape_messages(conversation: Messages) -> Messages:
    """Escape `conversation`, since Gradio renders HTML even without Markdown: it would hide <think> and load images."""
    return [
        {
            "role": message["role"],
            "content": escape(message.get("steps", "") + message["content"] + message.get("note", "")),
        }
        for message in conversation
    ]


def main() -> None:
    os.chdir(Path(__file__).parent)
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # as in training, do not download kernels from the Hub
    settings = json.loads(Path("chat.json").read_bytes())
    sources = settings.pop("models")  # label -> (Hub id or directory, revision); the trained model is first
    options = {"device_map": "auto", "dtype": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
    models = {}
    for label, (name, revision) in sources.items():
        class_names = AutoConfig.from_pretrained(name, revision=revision).architectures or [""]
        architecture = getattr(transformers, class_names[0], AutoModelForCausalLM)  # the class that was trained
        models[label] = architecture.from_pretrained(name, revision=revision, **options)
    tokenizer = AutoTokenizer.from_pretrained(next(iter(sources.values()))[0])
    build_chat_page(models, tokenizer, ChatConfig(**settings)).launch(**GRADIO_LAUNCH_OPTIONS)


if __name__ == "__main__":
    main()
