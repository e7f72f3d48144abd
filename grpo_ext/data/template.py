"""`prompt.template`: text in which `{name}` stands for a row's cell, and LaTeX keeps its braces."""

import json
import re
from dataclasses import dataclass

import pandas as pd

from grpo_ext.data.cells import convert_to_list, convert_to_text, format_cell, is_nested
from grpo_ext.data.columns import ColumnMapping, normalize_column_name
from grpo_ext.validation import InputError, make_unknown_name_error, unescape_newlines

_NAME = r"[^\W\d](?:[\w .-]*\w)?"
_PLACEHOLDER = re.compile(rf"\{{\{{(?P<escaped>{_NAME})?\}}\}}|\{{(?P<name>{_NAME})\}}")
_BEFORE_LATEX_ARGUMENT = re.compile(
    r"(\\[A-Za-z]+(\[[^]]*\])?|[_^]|\\([dt]?frac|binom|begin)\{([^{}]|\{[^{}]*\})*\})\Z"
)


@dataclass(frozen=True)
class QuestionTemplate:
    names: list[str]
    literals: list[str]  # the text before each of `names`, and after the last one

    def resolve_columns(self, headers: list[str], columns: ColumnMapping, source: str) -> list[str]:
        """Return the column of `headers` for each of `names`. `question` is the question column under any name."""
        resolved = []
        for name in self.names:
            matches = [header for header in headers if normalize_column_name(header) == normalize_column_name(name)]
            if name == "question":
                matches = [columns.resolve_column("question", headers, source)]
            if not matches:
                raise InputError(
                    f"{source}: prompt.template has {{{name}}}. {make_unknown_name_error('column', name, headers)} "
                    f"Write {{{{{name}}}}} for literal braces."
                )
            if len(matches) > 1 and matches.count(name) != 1:
                raise InputError(f"{source}: {{{name}}} in prompt.template could be any of {matches}; rename one.")
            resolved.append(name if name in matches else matches[0])
        if columns.question != "question" and columns.resolve_column("question", headers, source) not in resolved:
            raise InputError(
                f"data.question_column={columns.question} has no effect, because prompt.template does not contain "
                "{question}. Add it to the template, or unset data.question_column."
            )
        return resolved

    def render(self, values: list[pd.Series]) -> pd.Series:
        """Return the question of each row, given the text for each of `names`. It is empty if all of `values` are."""
        questions = self.literals[0] + values[0] + self.literals[1]
        has_text = values[0] != ""
        for texts, literal in zip(values[1:], self.literals[2:], strict=True):
            questions, has_text = questions + texts + literal, has_text | (texts != "")
        return questions.str.strip().where(has_text, "")


def parse_template(text: str) -> QuestionTemplate:
    r"""Parse `text`. In a LaTeX argument, `\frac{a}{b}` is literal and `\frac{{a}}{{b}}` has two placeholders."""
    text = unescape_newlines(text)
    names, literals, position = list[str](), [""], 0
    for match in _PLACEHOLDER.finditer(text):
        literals[-1] += text[position : match.start()]
        position, is_latex = match.end(), _BEFORE_LATEX_ARGUMENT.search(text, 0, match.start())
        if match["name"] and not is_latex:
            names.append(match["name"])
            literals.append("")
        elif match["escaped"] and is_latex:
            names.append(match["escaped"])
            literals[-1] += "{"
            literals.append("}")
        else:
            literals[-1] += match[0] if match["name"] else match[0][1:-1]
    literals[-1] += text[position:]
    if not names:
        raise InputError(
            f"prompt.template={text!r} names no column, so every question would be the same. "
            "Write a column's name in single braces, as in {question}."
        )
    return QuestionTemplate(names, literals)


def format_column(column: pd.Series, source: str) -> pd.Series:
    """Return the text that a placeholder inserts for each cell of `column`. Lists and objects are written as JSON."""
    if not is_nested(column):
        return convert_to_text(column)
    texts = []
    for cell in convert_to_list(column):
        if isinstance(cell, list) and cell and isinstance(cell[0], dict) and "role" in cell[0]:
            raise InputError(f"{source} holds chat messages, which prompt.template cannot insert; unset it.")
        is_json = isinstance(cell, list | dict)
        texts.append(json.dumps(cell, ensure_ascii=False, default=str) if is_json else format_cell(cell))
    return pd.Series(texts, column.index, dtype=str)
