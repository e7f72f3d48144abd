"""LaTeX rendering that escapes the text from runs."""

import re

from grpo_ext.report.tables import Table
from grpo_ext.validation import escape_control_characters

LATEX_HEADING = r"% Comparison by grpo_ext. These tables need \usepackage{booktabs,graphicx}."
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # `\\` would read these as its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {
        "–": r"\textendash{}",
        "−": "$-$",
        "…": r"\ldots{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
    }
)
_MINUS_SIGN = re.compile(r"(?<![^\s\[])-(?=\d)")


def escape_latex(text: str) -> str:
    text = _MINUS_SIGN.sub("−", escape_control_characters(" ".join(text.split())))
    return re.sub("-(?=-)", "-{}", text.translate(_ESCAPES))


def render_latex_table(table: Table) -> str:
    """Return `table` as a float, which is scaled down if it is wider than the text."""
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in [table.columns, *table.rows])
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(f'{table.title}. {table.caption}')}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines)
