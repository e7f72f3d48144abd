"""How a model is told about tools, and how its calls are parsed: by its chat template, or as JSON in plain messages."""

import json
import re
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema, supports_tool_calling

from grpo_ext.envs.protocol import Message
from grpo_ext.models.tokenization import unpin_template_date
from grpo_ext.validation import InputError

type ToolSchema = dict[str, Any]

_CALL_PATTERN = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
# Text that is left in a parsed message only if the model began a call that the parser did not recognize.
_UNPARSED_CALL_PATTERN = re.compile(
    r'</?tool_call>|<function=|\A\s*\{\s*"name"\s*:\s*"\w+"\s*,\s*"(parameters|arguments)"'
)


class MalformedCallError(ValueError):
    """The model began a tool call that cannot be parsed."""


def build_tool_schema(tool: Callable) -> ToolSchema:
    """Return the JSON schema of `tool`: its attribute `json_schema`, or else the one that its docstring describes."""
    try:
        return getattr(tool, "json_schema", None) or get_json_schema(tool)
    except Exception as error:  # transformers' errors for docstrings and type hints share no narrower base
        raise InputError(
            f"The tool {getattr(tool, '__name__', tool)} cannot be described to the model: {error}. It must be a "
            "function with type hints, and a docstring with an `Args:` section."
        ) from error


def build_tool_schemas(tools: Sequence[Callable]) -> list[ToolSchema]:
    schemas = list(map(build_tool_schema, tools))
    names = [schema["function"]["name"] for schema in schemas]
    if len(set(names)) < len(names):
        raise InputError(f"Two tools have the same name, among {names}; rename one, or list it once.")
    return schemas


class PlainToolFormat:
    """For a chat template without tools: they are listed in the system message, and results are user messages."""

    def describe_tools(
        self, messages: list[Message], schemas: list[ToolSchema]
    ) -> tuple[list[Message], dict[str, Any]]:
        """Return the opening `messages` and the template's arguments that together show the tools' `schemas`."""
        lines = ["You can call these tools:", *(json.dumps(schema["function"]) for schema in schemas)]
        lines.append('To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>')
        system = [messages[0]["content"]] if messages[0]["role"] == "system" else []
        return [{"role": "system", "content": "\n\n".join([*system, "\n".join(lines)])}, *messages[len(system) :]], {}

    def convert_replies(self, replies: list[Message]) -> list[Message]:
        if any(reply["role"] != "tool" for reply in replies):
            return [reply | {"role": "user"} for reply in replies]
        responses = [f"<tool_response>\n{reply['content']}\n</tool_response>" for reply in replies]
        return [{"role": "user", "content": "\n".join(responses)}]

    def parse_message(self, message: Message, ids: list[int], prefix: list[int], schemas: list[ToolSchema]) -> Message:
        """Return the decoded `message` with its `tool_calls`. `ids` are its tokens, which follow those of `prefix`."""
        try:
            calls = [{"function": json.loads(text)} for text in _CALL_PATTERN.findall(message["content"])]
        except (ValueError, RecursionError) as error:
            raise MalformedCallError(str(error)) from error
        return _validate_calls(message | {"content": _CALL_PATTERN.sub("", message["content"]).strip()}, calls)


class TemplateToolFormat(PlainToolFormat):
    """The format that the chat template of `tokenizer` defines, parsed with its response template or with TRL's."""

    def __init__(self, tokenizer: Any) -> None:
        self._parser = copy(tokenizer)
        if getattr(tokenizer, "response_template", None) is None:
            self._parser.chat_template = unpin_template_date(tokenizer.chat_template)  # TRL matches the exact text
            try:
                add_response_schema(self._parser)
            except ValueError as error:
                raise InputError(
                    f"The tool calls of {tokenizer.name_or_path} cannot be parsed, because TRL does not know its chat "
                    "template. Set the tokenizer's response_template, or use a model of a known family."
                ) from error

    def describe_tools(
        self, messages: list[Message], schemas: list[ToolSchema]
    ) -> tuple[list[Message], dict[str, Any]]:
        return messages, {"tools": schemas}

    def convert_replies(self, replies: list[Message]) -> list[Message]:
        return replies

    def parse_message(self, message: Message, ids: list[int], prefix: list[int], schemas: list[ToolSchema]) -> Message:
        try:
            parsed = self._parser.parse_response(ids, prefix=prefix, tools=schemas)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise MalformedCallError(str(error).partition("\n")[0]) from error
        if calls := parsed.get("tool_calls"):
            return _validate_calls(message | {"content": parsed.get("content") or ""}, calls)
        return _validate_calls(message, [])


def select_tool_format(tokenizer: Any) -> PlainToolFormat:
    return TemplateToolFormat(tokenizer) if supports_tool_calling(tokenizer) else PlainToolFormat()


def _validate_calls(message: Message, calls: Sequence[Any]) -> Message:
    """Return `message` with `calls` in the standard layout, or raise `MalformedCallError`."""
    if not calls:
        if _UNPARSED_CALL_PATTERN.search(message["content"]):
            raise MalformedCallError("it is incomplete")
        return message
    functions = []
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise MalformedCallError("it has no name")
        if not isinstance(arguments := function.get("arguments") or {}, dict):
            raise MalformedCallError("its arguments are not an object")
        functions.append({"name": function["name"], "arguments": arguments})
    return message | {"tool_calls": [{"type": "function", "function": function} for function in functions]}
