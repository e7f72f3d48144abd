"""The learning curve of a run group, and the metrics that the page, the figures and curves.csv show by default."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from grpo_ext.report.results import RunResults
from grpo_ext.report.run_groups import RunGroup, group_by_key
from grpo_ext.report.statistics import ALPHA

AXIS_LABELS = {"step": "step", "tokens": "generated tokens", "time": "training time (minutes)"}
_HELD_OUT_LABELS = {"eval_accuracy": "held-out accuracy", "eval_reward": "held-out reward"}
_TRAINING_LABELS = {"accuracy": "training accuracy", "reward": "training reward"}
_DIAGNOSTIC_LABELS = {
    "completions/mean_length": "completion length (tokens)",
    "entropy": "entropy (nats)",
    "kl": "KL (nats)",
    "episodes/turns": "turns per episode",
    "episodes/tool_calls": "tool calls per episode",
}
_FRACTION_METRICS = ("accuracy", "truncated", "verdicts", "frac_reward_zero_std", "clip_ratio", "skipped_rows")
# The Okabe-Ito palette, which color-blind readers can distinguish, followed by Tol's palette.
COLORS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #332288 #882255 #999933 #44aa99".split()  # noqa: SIM905


class Curve(NamedTuple):
    """Means over the seeds at equal steps. The first three fields are the axes, and are NaN if none was logged."""

    step: np.ndarray
    tokens: np.ndarray
    time: np.ndarray  # minutes
    mean: np.ndarray
    low: np.ndarray  # `low` and `high` bound the 95% interval of the mean, and are NaN with one seed
    high: np.ndarray


def assign_colors(groups: list[RunGroup]) -> dict[str, str]:
    return {group.label: COLORS[index % len(COLORS)] for index, group in enumerate(groups)}


def list_metrics(groups: list[RunGroup]) -> list[str]:
    return sorted({name for group in groups for run in group.runs for name in run.series} - AXIS_LABELS.keys())


def list_axes(groups: list[RunGroup]) -> list[str]:
    return [axis for axis in AXIS_LABELS if any(axis in run.series for group in groups for run in group.runs)]


def select_default_metrics(groups: list[RunGroup]) -> tuple[list[str], list[str]]:
    """Return the held-out and the training score, and the diagnostics, as far as `groups` have logged them."""
    logged = list_metrics(groups)
    scores = [[name for name in labels if name in logged][:1] for labels in (_HELD_OUT_LABELS, _TRAINING_LABELS)]
    return scores[0] + scores[1], [name for name in _DIAGNOSTIC_LABELS if name in logged]


def get_metric_label(metric: str) -> str:
    return (_HELD_OUT_LABELS | _TRAINING_LABELS | _DIAGNOSTIC_LABELS).get(metric, metric)


def is_fraction_metric(metric: str) -> bool:
    return metric.removeprefix("eval_").partition("/")[0] in _FRACTION_METRICS


def compute_curves(runs: list[RunResults], metrics: Iterable[str], max_points: int = 100) -> dict[str, Curve]:
    """Return the curve of each of `metrics` that is logged, over the finished `runs`, or over all if none has finished.

    A finished run keeps its last values while the others continue, so a curve ends at the mean of the runs' last
    values, steps, tokens and times. An unfinished run counts only up to its last step. Adjacent steps are averaged down
    to `max_points`, except for the first and the last.
    """

    def identify_steps(metric: str) -> tuple[bytes, ...]:
        return tuple(run.series[metric][0].tobytes() if metric in run.series else b"" for run in runs)

    curves: dict[str, Curve] = {}
    for names in group_by_key(metrics, identify_steps):
        if logging_runs := [run for run in runs if names[0] in run.series]:
            finished_runs = [run for run in logging_runs if run.is_finished]
            curves |= _compute_aligned_curves(finished_runs or logging_runs, names, max_points)
    return curves


def _compute_aligned_curves(runs: list[RunResults], metrics: list[str], max_points: int) -> dict[str, Curve]:
    """Return the curves of `metrics`, which each of `runs` has logged at the same steps."""
    grid = np.unique(np.concatenate([run.series[metrics[0]][0] for run in runs]))
    starts = np.arange(len(grid))
    if len(grid) > max_points:
        starts = np.append(0, np.linspace(1, len(grid) - 1, max_points - 1).astype(int))
    values, has_value = map(np.array, zip(*(_average_bins(run, metrics, grid, starts) for run in runs), strict=True))
    seed_counts = has_value.sum(axis=0)
    means = values.sum(axis=0) / seed_counts  # (axes + metrics, bins)
    dof = np.where(seed_counts > 1, seed_counts - 1, np.nan)
    variances = ((values - means) ** 2 * has_value[:, None]).sum(axis=0) / dof
    margins = stdtrit(dof, 1 - ALPHA / 2) * np.sqrt(variances / seed_counts)
    lows = np.maximum(means - margins, np.where(values.min(axis=(0, 2)) >= 0, 0, -np.inf)[:, None])
    curves = {}
    for row, metric in enumerate(metrics, len(AXIS_LABELS)):
        high = np.minimum(means[row] + margins[row], 1 if is_fraction_metric(metric) else np.inf)
        curves[metric] = Curve(means[0], means[1], means[2] / 60, means[row], lows[row], high)
    return curves


def _average_bins(
    run: RunResults, metrics: list[str], grid: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means, (axes + metrics, bins), and which bins `run` covers. The means of the others are 0.

    `starts` has the index in `grid`, an array of steps, of each bin's first step.
    """
    steps = run.series[metrics[0]][0]
    is_covered = (grid >= steps[0]) & (run.is_finished | (grid <= steps[-1]))
    grid = np.minimum(grid, steps[-1])
    rows = [
        np.interp(grid, run.series[name][0], run.series[name][1], left=0)
        if name in run.series
        else np.full(len(grid), np.nan)
        for name in (*AXIS_LABELS, *metrics)
    ]
    counts = np.add.reduceat(is_covered, starts, dtype=int)
    return np.add.reduceat(np.array(rows) * is_covered, starts, axis=1) / np.maximum(counts, 1), counts > 0
