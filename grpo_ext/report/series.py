"""The lines of a run's metrics.jsonl as one array for each metric and each curve axis."""

from typing import Any

import numpy as np


def build_series(lines: list[dict[str, Any]], ancestors: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Return the steps and values, (2, points), by name. The tokens and time include those of the `ancestors`."""
    rows_by_names: dict[tuple[str, ...], list[tuple[Any, ...]]] = {}
    for line in lines:  # one array for the lines with the same keys is much faster than a pass for each metric
        rows_by_names.setdefault(tuple(line), []).append(tuple(line.values()))
    parts: dict[str, list[np.ndarray]] = {}
    for names, rows in rows_by_names.items():
        columns = np.array(rows, dtype=float).T.copy()  # the first is the step
        for index, name in enumerate(names[1:], 1):
            parts.setdefault(f"{name} (metric)" if name in ("time", "tokens") else name, []).append(columns[[0, index]])
    series = {}
    for name, arrays in parts.items():
        points = arrays[0]
        if len(arrays) > 1:
            points = np.concatenate(arrays, axis=1)
            points = points.take(points[0].argsort(kind="stable"), axis=1)
        if (is_finite := np.isfinite(points[1])).any():
            series[name] = points.compress(is_finite, axis=1)
    for cumulative_name, name in (("time", "step_time"), ("tokens", "generated_tokens")):
        if name in series:
            series[cumulative_name] = np.stack([series[name][0], series[name][1].cumsum()])
    if "total_generated_tokens" in series:  # unlike the cumulative sum, it includes tokens from before a branch
        series["tokens"] = series["total_generated_tokens"]
    if ancestors:
        _add_branch_point(series, ancestors)
    return series | ({"step": np.array([[line["step"] for line in lines]] * 2, dtype=float)} if lines else {})


def _add_branch_point(series: dict[str, np.ndarray], ancestors: list[dict[str, Any]]) -> None:
    """Start the tokens and time of `series` at the parent's checkpoint. Remove the time if the parent's is unknown."""
    step = ancestors[-1]["step"]
    if {"tokens", "generated_tokens"} <= series.keys():
        inherited_count = series["tokens"][1, 0] - series["generated_tokens"][1, 0]
        series["tokens"] = np.insert(series["tokens"], 0, [step, inherited_count], axis=1)
    if (time := series.pop("time", None)) is not None and all("seconds" in record for record in ancestors):
        series["time"] = np.insert(time, 0, [step, 0], axis=1)
        series["time"][1] += sum(record["seconds"] for record in ancestors)


def has_learning_signal(lines: list[dict[str, Any]], is_finished: bool) -> bool:
    """Return False if the metrics in `lines` show that every gradient was zero, or that all rewards were equal.

    A critic or a KL term gives a gradient even if all rewards are equal.
    """
    grad_norms, rewards, uniform_fractions = (
        {line[name] for line in lines if name in line} for name in ("grad_norm", "reward", "frac_reward_zero_std")
    )
    if is_finished and not grad_norms and any("update_time" in line for line in lines):  # only a critic was trained
        return False
    return grad_norms != {0} and not (len(rewards) == 1 and uniform_fractions == {1})
