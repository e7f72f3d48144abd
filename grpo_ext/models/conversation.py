"""The tokens of a multi-turn conversation, which only grows: sampled tokens are never rendered or tokenized again."""

import re
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from jinja2 import TemplateError

from grpo_ext.envs.protocol import Message
from grpo_ext.models.chat_template import decode_completions, find_next_turn_token
from grpo_ext.models.tokenization import ChatTemplateArgs, ends_in_reasoning, get_tokenizer, render_prompts
from grpo_ext.models.tool_calls import PlainToolFormat, ToolSchema, select_tool_format
from grpo_ext.validation import InputError

_MARKER = uuid4().hex  # text that no message contains
_USER_MESSAGE = {"role": "user", "content": "?"}


class ConversationFormat:
    """Converts between messages and tokens with the chat template of `processing_class`. Turns end with `stop_ids`."""

    def __init__(self, processing_class: Any, args: ChatTemplateArgs, stop_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer = copy(get_tokenizer(processing_class))
        tokenizer.chat_template = processing_class.chat_template or tokenizer.chat_template
        self._options, self._next_turn_id = args.chat_template_kwargs or {}, find_next_turn_token(tokenizer)
        self._stop_ids = stop_ids
        self._stop_pattern = _compile_alternatives([tokenizer.decode([token_id]) for token_id in stop_ids])
        special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special_pattern = _compile_alternatives([*special_tokens, *tokenizer.all_special_tokens])

    @cached_property
    def tool_format(self) -> PlainToolFormat:
        return select_tool_format(self._tokenizer)

    def tokenize_prompt(self, messages: list[Message], schemas: list[ToolSchema]) -> list[int]:
        messages, options = self.tool_format.describe_tools(messages, schemas) if schemas else (messages, {})
        args: Any = SimpleNamespace(chat_template_kwargs=self._options | options)
        return render_prompts(self._tokenizer, args, [messages])[0]

    def tokenize_replies(self, message: Message, replies: list[Message], stop_id: int) -> list[int]:
        """Return the tokens between the model's `message`, which ended with `stop_id`, and its next message.

        They are what the template renders after the end of a placeholder for `message`. A special token that a reply
        spells out stays text, so that a tool's output cannot end its own turn.
        """
        escaped_tokens: list[str] = []

        def escape_token(match: re.Match[str]) -> str:
            escaped_tokens.append(match[0])
            return f"{_MARKER}-{len(escaped_tokens) - 1}-"

        if any(reply["role"] == "tool" for reply in replies):
            replies = self.tool_format.convert_replies(replies)
        replies = [reply | {"content": self._special_pattern.sub(escape_token, reply["content"])} for reply in replies]
        placeholder: Message = {"role": "assistant", "content": f"{_MARKER}."}
        if replies[0]["role"] == "tool":
            name = (message.get("tool_calls") or [{"function": {"name": "tool"}}])[-1]["function"]["name"]
            name = name if name.isidentifier() else "tool"
            call = {
                "type": "function",
                "id": "call00000",
                "function": {"name": name, "arguments": {"a": f"{_MARKER}."}},
            }
            placeholder |= {"content": "", "tool_calls": [call]}
            replies = [{"tool_call_id": call["id"]} | reply for reply in replies]
        text = self._render([_USER_MESSAGE, placeholder, *replies], add_generation_prompt=True)
        _, marker, text = text.rpartition(f"{_MARKER}.")
        if not marker or not (end_of_turn := self._stop_pattern.search(text)):
            raise InputError(
                f"The chat template of {self._tokenizer.name_or_path} does not end an assistant message with a stop "
                "token, so an episode cannot continue after it. Add its end-of-turn token to the model's eos_token_id."
            )
        # A base model may stop with EOS, before the `User` that begins the next turn of the plain template.
        is_next_turn_missing = self._next_turn_id not in (None, stop_id)
        # A message that ended with a stop string still needs the template's end-of-turn token.
        start = end_of_turn.end() if stop_id in self._stop_ids else end_of_turn.start()
        parts = re.split(rf"{_MARKER}-(\d+)-", text if is_next_turn_missing else text[start:])
        ids: list[int] = []
        for index, part in enumerate(parts):
            options = {"split_special_tokens": True} if index % 2 else {}
            part = escaped_tokens[int(part)] if index % 2 else part
            ids += self._tokenizer(part, add_special_tokens=False, verbose=False, **options)["input_ids"]
        return ids

    def decode_text(self, ids: list[int]) -> str:
        return decode_completions(self._tokenizer, [ids], self._next_turn_id)[0]

    def parse_message(self, ids: list[int], prefix: list[int], schemas: list[ToolSchema]) -> Message:
        """Return the message of the tokens `ids` that follow `prefix`, or raise `MalformedCallError`.

        Its reasoning block is in `reasoning_content`. Calls are parsed only if there are tool `schemas`.
        """
        text = self.decode_text(ids)
        if "</think>" not in text and (
            text.lstrip().startswith("<think>") or ends_in_reasoning(self._tokenizer, prefix)
        ):
            text += "</think>"
        reasoning, tag, content = text.rpartition("</think>")
        message = {"role": "assistant", "content": content.strip()}
        if tag:
            message["reasoning_content"] = reasoning.replace("<think>", "", 1).strip()
        return self.tool_format.parse_message(message, ids, prefix, schemas) if schemas else message

    def check_template(self, has_tools: bool, has_user_replies: bool) -> list[str]:
        """Raise `InputError` if the template cannot render such episodes, and return notes for the user."""
        roles = [role for role, is_used in (("tool", has_tools), ("user", has_user_replies)) if is_used]
        for role in roles:
            self.tokenize_replies({}, [{"role": role, "name": "tool", "content": "?"}], stop_id=-1)
        history = [_USER_MESSAGE, {"role": "assistant", "content": f"<think>\n{_MARKER}\n</think>\n\n!"}]
        first_turn = self._render(history[:1], add_generation_prompt=False)
        conversation = self._render([*history, _USER_MESSAGE], add_generation_prompt=True)
        if not has_user_replies or (_MARKER in conversation and conversation.startswith(first_turn)):
            return []
        return [
            f"The chat template of {self._tokenizer.name_or_path} rewrites earlier turns after a user message, for "
            "example by removing their reasoning. Episodes keep every turn as it was sampled, so a server that "
            "applies the template to the whole conversation gives the model another context."
        ]

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        options = self._options | {"add_generation_prompt": add_generation_prompt, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except TemplateError as error:
            roles = [message["role"] for message in messages[2:]]
            raise InputError(
                f"The chat template of {self._tokenizer.name_or_path} rejects replies with the roles {roles}: {error}. "
                "Change the environment's replies, or use another model."
            ) from error


def _compile_alternatives(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
