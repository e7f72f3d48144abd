"""The plain chat template of base models, and the stop token that it implies."""

from typing import Any

from grpo_ext.models.tokenization import decode_with_reasoning, pin_template_date

_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content + '\\n\\n' }}"
    "{% else %}{{ message.role.title() + ': ' + message.content + '\\n' }}{% endif %}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def ensure_chat_template(tokenizer: Any) -> bool:
    """Give `tokenizer` the plain `User: … Assistant:` template if it has none, and return whether it had none.

    The template is saved with the tokenizer. An existing template is kept, with its date pinned.
    """
    if tokenizer.chat_template is not None:
        pin_template_date(tokenizer)
        return False
    adds_bos = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + _PLAIN_TEMPLATE
    return True


def has_plain_template(tokenizer: Any) -> bool:
    """Return whether `tokenizer` has the plain template, which means that it had no template before training."""
    return str(tokenizer.chat_template).endswith(_PLAIN_TEMPLATE)


def find_next_turn_token(tokenizer: Any) -> int | None:
    """Return the id of the token `User` at the start of a line, or None unless `tokenizer` has the plain template.

    A base model ends its completion with this token instead of EOS. The result is also None if `User` is not one token.
    """
    if not has_plain_template(tokenizer):
        return None
    token_id = tokenizer("a\nUser", add_special_tokens=False)["input_ids"][-1]
    return token_id if tokenizer.decode([token_id]) == "User" else None


def decode_completions(tokenizer: Any, rows: list[list[int]], next_turn: int | None) -> list[str]:
    """Decode `rows`, without a final `next_turn`: a stop token that is neither a special token nor completion text."""
    return decode_with_reasoning(tokenizer, [ids[:-1] if ids[-1] == next_turn else ids for ids in rows])
