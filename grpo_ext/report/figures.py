"""Figures for papers, drawn by matplotlib and saved as PDF, SVG and PNG."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from grpo_ext.report.comparison import Comparison, Ranking
from grpo_ext.report.curves import (
    AXIS_LABELS,
    COLORS,
    Curve,
    assign_colors,
    compute_curves,
    get_metric_label,
    is_fraction_metric,
    list_axes,
    select_default_metrics,
)
from grpo_ext.report.run_groups import RunGroup
from grpo_ext.report.tables import format_ranking_title
from grpo_ext.runs import disk
from grpo_ext.validation import InputError, escape_control_characters

_CREATOR = "figure by grpo_ext"  # in the metadata of each file, which marks it as safe to overwrite
_METADATA: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_WIDTH_INCHES, _PANEL_HEIGHT_INCHES, _LINE_HEIGHT_INCHES = 6.75, 1.9, 0.17  # the width of two columns
_LINE_STYLES = ("-", "--", "-.", (0, (1, 1)), (0, (5, 1, 1, 1, 1, 1)))  # distinguish the arms in grayscale
_USUAL_QUANTILE, _SPIKE_FACTOR = 0.96, 10
_STYLE = {
    "text.parse_math": False,  # a `$` in a label is text
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "svg.hashsalt": _CREATOR,
    "svg.fonttype": "none",  # text stays editable
    "figure.dpi": 200,
    "font.family": "serif",
    "font.serif": ["STIXGeneral", "Times New Roman"],  # matplotlib ships the first, which matches Times
    "font.size": 9,
    "text.hinting": "no_hinting",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 2.5,
    "legend.frameon": False,
}


def write_figures(comparison: Comparison, directory: Path, metrics: Sequence[str], axis: str) -> None:
    """Write the figures of `comparison` to `directory`. One has a panel for each of `metrics` against `axis`."""
    with matplotlib.style.context(["default", _STYLE]):
        figures = dict(_draw_figures(comparison, metrics, axis))
        for path in (directory / f"{name}.{suffix}" for name in figures for suffix in _METADATA):
            if path.exists() and _CREATOR.encode() not in path.read_bytes():
                raise InputError(
                    f"{path} is not from a comparison, and would be overwritten. Move it, or run compare with another "
                    "--output-dir."
                )
        for path in (path for suffix in _METADATA for path in directory.glob(f"ranking*.{suffix}")):
            if re.fullmatch(r"ranking(-\d+)?", path.stem) and _CREATOR.encode() in path.read_bytes():
                path.unlink()  # an earlier comparison may have had more rankings
        for name, figure in figures.items():
            figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
            figure.set_layout_engine(None)  # otherwise each format repeats the layout
            for suffix, metadata in _METADATA.items():
                with disk.write_atomically(directory / f"{name}.{suffix}") as path:
                    figure.savefig(path, format=suffix, metadata=metadata | {"Creator": _CREATOR})


def _draw_figures(comparison: Comparison, metrics: Sequence[str], axis: str) -> Iterator[tuple[str, Figure]]:
    shown = comparison.list_groups_best_first()[: len(COLORS)]
    groups = [group for group in comparison.groups if any(group is other for other in shown)]
    title = f"{len(groups)} of {len(comparison.groups)} arms" if len(groups) < len(comparison.groups) else None
    if scores := select_default_metrics(groups)[0]:
        yield "score", _draw_curves(groups, [(scores[0], name) for name in list_axes(groups)], title)
    if metrics:
        yield "metrics", _draw_curves(groups, [(metric, axis) for metric in metrics], title)
    for number, ranking in enumerate(comparison.rankings, 1):
        yield "ranking" if number == 1 else f"ranking-{number}", _draw_ranking(ranking, assign_colors(groups))


def _draw_curves(groups: list[RunGroup], panels: list[tuple[str, str]], legend_title: str | None) -> Figure:
    """Return a figure with a panel for each (metric, axis) in `panels`, and one legend."""
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count, width = math.ceil(len(panels) / column_count), _WIDTH_INCHES / (2 if column_count == 1 else 1)
    labels = [_wrap_label(group.label, int(width * 14)) for group in groups]
    longest_line = max(len(line) for label in labels for line in label.splitlines() or [""])
    legend_columns = max(min(int(width / (0.6 + 0.06 * longest_line)), len(labels)), 1)
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / legend_columns) + bool(legend_title)
    height = row_count * _PANEL_HEIGHT_INCHES + legend_lines * _LINE_HEIGHT_INCHES
    figure = Figure((width, height), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": color, "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)]}
        for index, color in enumerate(assign_colors(groups).values())
    ]
    curves_by_group = [compute_curves(group.runs, dict(panels)) for group in groups]
    for index, (metric, axis) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        _draw_panel(axes, [curves.get(metric) for curves in curves_by_group], styles, metric, axis)
        if index and metric == panels[0][0]:
            axes.sharey(figure.axes[0])
            axes.tick_params(labelleft=False)
        else:
            axes.set_ylabel(_wrap_label(get_metric_label(metric), 22))
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, title=legend_title)
    return figure


def _draw_panel(axes: Axes, curves: list[Curve | None], styles: list[dict[str, Any]], metric: str, axis: str) -> None:
    for curve, style in zip(curves, styles, strict=True):
        if curve:
            x = getattr(curve, axis)
            axes.fill_between(x, curve.low, curve.high, color=style["color"], alpha=0.15, linewidth=0)
            axes.plot(x, curve.mean, marker="o", markevery=[-1], **style)
    axes.set_xlabel(AXIS_LABELS[axis])
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=axis != "time"))
    if axis == "tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if is_fraction_metric(metric):
        axes.yaxis.set_major_formatter(_build_percent_formatter())
    elif means := [curve.mean for curve in curves if curve]:
        _compress_spikes(axes, np.abs(np.concatenate(means)))


def _compress_spikes(axes: Axes, magnitudes: np.ndarray) -> None:
    """If rare `magnitudes` would flatten the others, make the y axis logarithmic beyond the usual ones."""
    usual_limit = np.nanquantile(magnitudes, _USUAL_QUANTILE)
    if 0 < _SPIKE_FACTOR * usual_limit < np.nanmax(magnitudes):
        axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(usual_limit)), linscale=2)
        axes.yaxis.set_major_formatter("{x:g}")


def _draw_ranking(ranking: Ranking, colors: dict[str, str]) -> Figure:
    entries = ranking.entries[: len(COLORS)]
    labels = [_wrap_label(entry.group.label, 40) for entry in entries]
    width = _WIDTH_INCHES / (2 if max(map(len, labels)) <= 12 else 1)
    row_height = 0.08 + _LINE_HEIGHT_INCHES * max(label.count("\n") + 1 for label in labels)
    figure = Figure((width, 1.0 + row_height * len(entries)), layout="constrained")
    axes = figure.add_subplot()
    for index, entry in enumerate(entries):
        color, seed_means = colors.get(entry.group.label, "#555555"), entry.scores.mean(axis=1)
        axes.plot([entry.mean.low, entry.mean.high], [index, index], "|-", color=color, markersize=5)
        axes.plot(entry.mean.value, index, "o", color=color, markersize=4.5)
        axes.plot(seed_means, np.full(len(seed_means), index + 0.3), "o", color=color, fillstyle="none", mew=0.6)
    axes.set_yticks(range(len(entries)), labels)
    axes.set_ylim(len(entries) - 0.4, -0.6)
    axes.grid(visible=False, axis="y")
    subset = f" (best {len(entries)} of {len(ranking.entries)} arms)" if len(entries) < len(ranking.entries) else ""
    figure.supxlabel(_wrap_label(format_ranking_title(ranking) + subset, int(width * 16)), fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if ranking.eval_key.is_fraction:
        axes.xaxis.set_major_formatter(_build_percent_formatter())
    handles = [
        Line2D([], [], color="#555555", marker="o", markersize=4.5, label="mean and 95% interval"),
        Line2D([], [], color="#555555", marker="o", linestyle="", fillstyle="none", mew=0.6, label="one seed"),
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=2)
    return figure


def _build_percent_formatter() -> FuncFormatter:
    return FuncFormatter(lambda value, index: f"{round(100 * value, 8):g}%")


def _wrap_label(text: str, width: int) -> str:
    return fill(escape_control_characters(text), width)
