"""The output of a comparison to the terminal, Markdown, LaTeX and CSV. Each format escapes the text from runs."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from tabulate import tabulate

from grpo_ext.report.comparison import Comparison, compare_runs
from grpo_ext.report.curves import compute_curves, list_metrics, select_default_metrics
from grpo_ext.report.latex import LATEX_HEADING, render_latex_table
from grpo_ext.report.markdown import escape_markdown, render_table_section
from grpo_ext.report.page import PAGE_SIGNATURE, is_replaceable, write_page
from grpo_ext.report.reward_hacking import find_hacking_signs, format_hacking_warnings
from grpo_ext.report.run_groups import format_setting_key
from grpo_ext.report.tables import (
    Table,
    build_ranking_tables,
    build_settings_table,
    compute_episode_means,
    compute_mean_cost,
    format_conclusion,
)
from grpo_ext.runs import disk
from grpo_ext.validation import InputError, check_choice, escape_control_characters

_PAGE_FILE = "report.html"
_MARKDOWN_FILE = "comparison.md"
_SCORES_FILE = "comparison.csv"
_DIFFERENCES_FILE = "differences.csv"
_LATEX_FILE = "comparison.tex"
_CURVES_FILE = "curves.csv"
_FIGURES_DIRECTORY = "figures"
_HEADING = "# Comparison by grpo_ext"
_SIGNATURES = {
    _PAGE_FILE: PAGE_SIGNATURE,
    _MARKDOWN_FILE: _HEADING,
    _SCORES_FILE: "test,metric,",
    _DIFFERENCES_FILE: "test,metric,",
    _LATEX_FILE: LATEX_HEADING,
    _CURVES_FILE: "arm,metric,step,",
}
_TERMINAL_WIDTH = 120


def write_comparison(
    paths: list[Path],
    directory: Path | None = None,
    metric: str | None = None,
    gap: float | None = None,
    target: float | None = None,
    *,
    figure_metrics: Sequence[str] | None = None,
    figure_axis: str = "step",
    rollout_steps: Sequence[int] | None = None,
) -> Comparison:
    """Compare the runs in `paths`, print the result, and write its files to `directory`.

    `directory` defaults to the only element of `paths`, or to ./comparison if there are several. Figures are drawn
    unless `figure_metrics` is None, and an empty one selects the default metrics.
    """
    directory = (directory or (paths[0] if len(paths) == 1 else Path("comparison"))).expanduser()
    comparison = compare_runs(paths, metric, gap=gap, target=target)
    for name, signature in _SIGNATURES.items():
        if not is_replaceable(directory / name, signature):
            raise InputError(
                f"{directory / name} is not from a comparison, and would be overwritten. Move it, or run compare with "
                "another --output-dir."
            )
    scores, diagnostics = select_default_metrics(comparison.groups)
    for name in figure_metrics or ():
        check_choice("--figures", name, list_metrics(comparison.groups))
    if figure_metrics is not None:
        from grpo_ext.report.figures import write_figures  # matplotlib takes a second to import

        panel_metrics = list(dict.fromkeys(figure_metrics)) or scores[1:] + diagnostics
        write_figures(comparison, directory / _FIGURES_DIRECTORY, panel_metrics, figure_axis)
    hacking_signs = find_hacking_signs(comparison.groups)
    write_page(comparison, directory / _PAGE_FILE, hacking_signs, rollout_steps)
    comparison.notes[:0] = format_hacking_warnings(hacking_signs)
    disk.write_text(directory / _MARKDOWN_FILE, "\n\n".join(_render_markdown(comparison)) + "\n")
    tables = [table for ranking in comparison.rankings for table in build_ranking_tables(ranking)]
    disk.write_text(directory / _LATEX_FILE, "\n\n".join([LATEX_HEADING, *map(render_latex_table, tables)]) + "\n")
    curve_metrics = dict.fromkeys([*scores, *diagnostics, *(figure_metrics or ())])
    disk.write_text(directory / _CURVES_FILE, _format_csv(list(_build_curve_rows(comparison, curve_metrics))))
    disk.write_text(directory / _SCORES_FILE, _format_csv(list(_build_score_rows(comparison))))
    disk.write_text(directory / _DIFFERENCES_FILE, _format_csv(list(_build_difference_rows(comparison))))
    print(*(f"\n{part}" for part in _render_terminal_output(comparison)), sep="\n")
    print(f"\nreport: {directory / _PAGE_FILE}, with {', '.join(list(_SIGNATURES)[1:])} beside it")
    figures_status = "not drawn; run compare with --figures" if figure_metrics is None else None
    print(f"figures: {figures_status or directory / _FIGURES_DIRECTORY}", flush=True)
    return comparison


def format_terminal_table(table: Table) -> str:
    rows = [[escape_control_characters(cell) for cell in row] for row in table.rows]
    parts = (
        escape_control_characters(table.title),
        tabulate(rows, table.columns, disable_numparse=True),
        fill(table.caption, _TERMINAL_WIDTH),
    )
    return "\n".join(filter(None, parts))


def _render_terminal_output(comparison: Comparison) -> Iterator[str]:
    for ranking in comparison.rankings:
        yield from map(format_terminal_table, build_ranking_tables(ranking))
        yield fill(escape_control_characters(format_conclusion(ranking)), _TERMINAL_WIDTH)
    if comparison.differing_keys:
        keys = ", ".join(map(format_setting_key, comparison.differing_keys))
        yield fill(escape_control_characters(f"Settings that differ: {keys}."), _TERMINAL_WIDTH)
    yield from (f"note: {escape_control_characters(note)}" for note in comparison.ranking_errors + comparison.notes)


def _render_markdown(comparison: Comparison) -> Iterator[str]:
    yield _HEADING
    yield from (f"**Note:** {escape_markdown(note)}" for note in comparison.ranking_errors + comparison.notes)
    for ranking in comparison.rankings:
        for table in build_ranking_tables(ranking):
            yield from render_table_section(table)
        yield f"**Result:** {escape_markdown(format_conclusion(ranking))}"
    if (settings := build_settings_table(comparison)).rows:
        yield from render_table_section(settings)


def _build_score_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    has_episodes = any(ranking.eval_key.environment for ranking in comparison.rankings)
    for ranking in comparison.rankings:
        for entry in ranking.entries:
            row: dict[str, Any] = {
                "test": ranking.eval_key.label,
                "metric": ranking.eval_key.metric,
                "problems": ranking.problem_count,
            }
            row |= {"arm": entry.group.label, "seeds": len(entry.runs)}
            row |= dict(zip(("mean", "low", "high"), entry.mean, strict=True)) | {"untrained": entry.untrained_mean}
            row |= dict(zip(("steps", "generated_tokens", "seconds"), compute_mean_cost(entry).values(), strict=True))
            row["excluded"] = ranking.excluded_count
            row |= compute_episode_means(entry, ranking.eval_key) if has_episodes else {}
            yield row | {
                f"setting {format_setting_key(key)}": entry.group.format_setting(key)
                for key in comparison.differing_keys
            }


def _build_difference_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for ranking in comparison.rankings:
        for pair in ranking.differences:
            row: dict[str, Any] = {"test": ranking.eval_key.label, "metric": ranking.eval_key.metric}
            row |= {"first": pair.first.group.label, "second": pair.second.group.label}
            yield row | dict(zip(("difference", "low", "high"), pair.interval, strict=True)) | {"verdict": pair.verdict}


def _build_curve_rows(comparison: Comparison, metrics: Iterable[str]) -> Iterator[dict[str, Any]]:
    columns = ("step", "generated_tokens", "minutes", "mean", "low", "high")
    for group in comparison.groups:
        for metric, curve in compute_curves(group.runs, metrics).items():
            for point in np.transpose(curve).tolist():
                yield {"arm": group.label, "metric": metric} | dict(zip(columns, point, strict=True))


def _format_csv(rows: list[dict[str, Any]]) -> str:
    """Return `rows` as CSV that is safe to open in a spreadsheet.

    Text that starts like a formula is quoted so that it is not executed. Non-ASCII content gets a byte order mark,
    without which spreadsheets misread UTF-8.
    """

    def escape_cell(value: Any) -> Any:
        if isinstance(value, str):
            is_formula = re.match(r"\s*[=+\-@]|[\t\r]", value) and not re.fullmatch(r"-[\d.]+(e-?\d+)?", value)
            return f"'{value}" if is_formula else value
        return None if value is None or math.isnan(value) else value

    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_cell, row) for row in [*rows[:1], *(row.values() for row in rows)])
    text = buffer.getvalue()
    return text if text.isascii() else f"\ufeff{text}"
