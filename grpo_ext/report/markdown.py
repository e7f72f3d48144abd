"""Markdown rendering that escapes the text from runs."""

import re
from collections.abc import Iterator

from tabulate import tabulate

from grpo_ext.report.tables import Table
from grpo_ext.validation import escape_control_characters

# Brackets around numbers and underscores inside words have no meaning in Markdown, so they are not escaped.
_SPECIAL_CHARACTERS = re.compile(r"[\\`*<>|&$~#!]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def escape_markdown(text: str) -> str:
    return _SPECIAL_CHARACTERS.sub(r"\\\g<0>", escape_control_characters(" ".join(text.split())))


def render_table_section(table: Table) -> Iterator[str]:
    """Yield the heading, the body and any caption of `table` as Markdown paragraphs."""
    rows = [list(map(escape_markdown, row)) for row in table.rows]
    yield f"## {escape_markdown(table.title)}"
    yield tabulate(rows, list(map(escape_markdown, table.columns)), tablefmt="github", disable_numparse=True)
    if table.caption:
        yield escape_markdown(table.caption)
