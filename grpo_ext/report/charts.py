"""The charts of the HTML page, as Plotly JSON. Plotly's Python classes take seconds to validate a large sweep."""

from base64 import b64encode
from html import escape
from typing import Any

import numpy as np

from grpo_ext.report.comparison import Comparison, Ranking
from grpo_ext.report.curves import (
    AXIS_LABELS,
    COLORS,
    assign_colors,
    compute_curves,
    get_metric_label,
    is_fraction_metric,
    list_metrics,
)
from grpo_ext.report.run_groups import RunGroup, format_setting_key, shorten_value
from grpo_ext.report.tables import format_interval, format_score

Chart = dict[str, Any]

_MIN_POINTS, _MAX_POINTS = 200, 1000  # of a curve; with more arms, each has fewer


def build_curve_data(groups: list[RunGroup]) -> dict[str, Any]:
    """Return the curve of every logged metric in every group, from which charts.js draws the charts.

    A curve's fields are indices into `arrays`, which holds each distinct array once, as float32 in base64.
    """
    array_indices: dict[bytes, int] = {}

    def add_array(values: np.ndarray) -> int:
        return array_indices.setdefault(values.astype("<f4").tobytes(), len(array_indices))

    max_points = max(_MAX_POINTS // len(groups), _MIN_POINTS)
    names = list_metrics(groups)
    curves_by_group = [compute_curves(group.runs, names, max_points) for group in groups]
    metrics = [
        {
            "label": _escape_label(get_metric_label(metric)),
            "is_fraction": is_fraction_metric(metric),
            "is_held_out": metric.startswith("eval_"),
            "curves": [
                {"arm": index} | dict(zip(curve._fields, map(add_array, curve), strict=True))
                for index, curves in enumerate(curves_by_group)
                if (curve := curves.get(metric))
            ],
        }
        for metric in names
    ]
    arms = [
        {"name": _escape_label(label), "color": color, "dash": index // len(COLORS)}
        for index, (label, color) in enumerate(assign_colors(groups).items())
    ]
    arrays = [b64encode(content).decode() for content in array_indices]
    return {"axes": AXIS_LABELS, "arms": arms, "metrics": metrics, "arrays": arrays}


def build_ranking_charts(comparison: Comparison, ranking: Ranking) -> list[Chart]:
    if len(ranking.entries) < 2:
        return []
    heat_maps = [_build_heat_map(comparison.axes, ranking)] if len(comparison.axes) == 2 else []
    return [_build_interval_chart(comparison, ranking), *heat_maps]


def _build_interval_chart(comparison: Comparison, ranking: Ranking) -> Chart:
    traces, colors = [], assign_colors(comparison.groups)
    for index, entry in enumerate(ranking.entries):
        (value, low, high), seed_means = (
            np.nan_to_num(entry.mean, nan=entry.mean.value).tolist(),
            entry.scores.mean(axis=1),
        )
        marker = {"color": colors[entry.group.label]}
        trace_fields = {"name": _escape_label(entry.group.label), "mode": "markers", "hoverinfo": "x+name"}
        error_bar = marker | {"symmetric": False, "array": [high - value], "arrayminus": [value - low]}
        traces.append(
            trace_fields | {"x": [value], "y": [index], "marker": marker | {"size": 11}, "error_x": error_bar}
        )
        seed_marker = marker | {"symbol": "circle-open", "size": 6}
        traces.append(
            trace_fields | {"x": seed_means.tolist(), "y": [index + 0.25] * len(seed_means), "marker": seed_marker}
        )
    labels = [_escape_label(entry.group.label) for entry in ranking.entries]
    x_axis = {
        "title": {"text": f"{_escape_label(ranking.eval_key.metric)}: mean, 95% interval and each seed"},
        "zeroline": False,
    }
    y_axis = {
        "tickvals": list(range(len(labels))),
        "ticktext": labels,
        "range": [len(labels) - 0.4, -0.6],
        "zeroline": False,
    }
    if ranking.eval_key.is_fraction:
        x_axis["tickformat"] = ".1~%"
    return {
        "data": traces,
        "layout": {"xaxis": x_axis, "yaxis": y_axis | {"showgrid": False}, "height": 90 + 32 * len(labels)},
    }


def _build_heat_map(axes: list[str], ranking: Ranking) -> Chart:
    cells = {tuple(entry.group.format_setting(key) for key in axes): entry.mean for entry in ranking.entries}
    rows, columns = (sorted({cell[axis_index] for cell in cells}, key=_get_numeric_sort_key) for axis_index in (0, 1))
    grid = [[cells.get((row, column)) for column in columns] for row in rows]
    is_fraction = ranking.eval_key.is_fraction
    trace = {
        "type": "heatmap",
        "z": [[cell and cell.value for cell in row] for row in grid],
        "text": [[format_score(cell and cell.value, is_fraction) for cell in row] for row in grid],
        "hovertext": [[format_interval(cell, is_fraction) for cell in row] for row in grid],
        **{"texttemplate": "%{text}", "hoverinfo": "text", "colorscale": "Viridis", "showscale": False},
        **{"xgap": 2, "ygap": 2},
    }
    layout: dict[str, Any] = {"height": max(90 + 32 * len(rows), 220)}
    for name, key, values in (("yaxis", axes[0], rows), ("xaxis", axes[1], columns)):
        ticks = {
            "tickvals": list(range(len(values))),
            "ticktext": [_escape_label(shorten_value(value)) for value in values],
        }
        layout[name] = ticks | {
            "title": {"text": _escape_label(format_setting_key(key))},
            "showgrid": False,
            "zeroline": False,
        }
    return {"data": [trace], "layout": layout}


def _get_numeric_sort_key(value: str) -> tuple[float, str]:
    try:
        return float(value), ""
    except ValueError:
        return np.inf, value


def _escape_label(text: str) -> str:
    """Escape `text` as HTML, because Plotly renders tags, including links, in any label."""
    return escape(text, quote=False)
