"""The quoting of command-line values that Hydra's grammar would reject or convert."""

import re
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_CONTAINER_PATTERN = re.compile(r"(\[)(.*)(\])|(choice\()(.*)(\))", re.DOTALL)
# A quoted string, an escaped character or a plain character.
_TOKEN_PATTERN = re.compile(r"""(?:^|(?<=[,\[(:]))\s*(['"])(?:\\.|(?!\1).)*\1|\\.|.""", re.DOTALL)


def quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_value(value: str, is_text: bool, is_multirun: bool) -> str:
    """Return `value` in a form that Hydra parses to what the user typed.

    With `is_text` the setting is a string, so `1.10` stays text. With `is_multirun` a comma separates the values of
    a sweep; otherwise it is part of a string.
    """
    if is_multirun and len(parts := _split_elements(value)) > 1:
        return ",".join(quote_value(part, is_text, is_multirun) for part in parts)
    if (container := _CONTAINER_PATTERN.fullmatch(value)) and (is_multirun or value.startswith("[")):
        prefix, content, suffix = (group for group in container.groups() if group is not None)
        return prefix + quote_value(content, is_text, is_multirun=True) + suffix
    try:
        override = _get_parser().parse_override(f"key={value}")
    except HydraException:
        return value if value.startswith("{") and not is_text else quote_text(value)
    if override.is_sweep_override():
        return quote_text(value) if is_text and not is_multirun else value
    return quote_text(value) if is_text and type(override.value()) in (int, float) else value


def _split_elements(value: str) -> list[str]:
    """Split `value` at the commas that are outside brackets and quotes, and not escaped."""
    parts, depth = [""], 0
    for token in (match[0] for match in _TOKEN_PATTERN.finditer(value)):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


@cache
def _get_parser() -> OverridesParser:
    return OverridesParser.create()
