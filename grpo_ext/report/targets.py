"""The tokens or time that an arm needs to reach a target score. A run that never reaches it is right-censored."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from grpo_ext.report.results import RunResults
from grpo_ext.report.scores import EvalKey
from grpo_ext.report.statistics import ALPHA


class Cost(NamedTuple):
    value: float
    is_censored: bool  # if True, the cost is only known to exceed `value`


class MedianCost(NamedTuple):
    median: Cost
    low: Cost
    high: Cost
    confidence: float  # that the interval from `low` to `high` contains the median of all possible seeds
    reached_count: int


def compute_score_curve(run: RunResults, eval_key: EvalKey, is_scored: np.ndarray) -> np.ndarray:
    """Return the steps and mean scores, (2, points), on the problems that the mask `is_scored` selects.

    Unlike the logged means, these cover the same problems in every run, and omit the scores of an earlier scorer.
    """
    rows = {step: scores[is_scored] for step, scores in sorted(run.scores_by_step[eval_key].items())}
    return np.transpose([(step, np.nanmean(row)) for step, row in rows.items() if np.isfinite(row).any()])


def find_target_cost(curve: np.ndarray, axis: np.ndarray, target: float) -> Cost | None:
    """Return the value of the series `axis` at which `curve` first reaches `target`, interpolated between two points.

    Return None if the target was reached at some unknown step before the first point.
    """
    steps, scores = curve
    costs = np.interp(steps, axis[0], axis[1], left=0)
    is_reached = scores >= target - 1e-6  # the scores may have been rounded to float32
    if is_reached[0] and steps[0] > 0:
        return None
    if not is_reached.any():
        return Cost(float(costs[-1]), True)
    index = int(is_reached.argmax())
    segment = slice(max(index - 1, 0), index + 1)
    return Cost(float(np.interp(target, scores[segment], costs[segment])), False)


def estimate_target_cost(
    runs: list[RunResults], curves: list[np.ndarray], axis: str, target: float
) -> MedianCost | None:
    """Return the median cost of `target` for `runs`, which have the score `curves`, or None if any cost is unknown."""
    costs = [
        cost
        for run, curve in zip(runs, curves, strict=True)
        if axis in run.series and (cost := find_target_cost(curve, run.series[axis], target))
    ]
    return estimate_median_cost(costs) if len(costs) == len(runs) else None


def estimate_median_cost(costs: list[Cost]) -> MedianCost:
    """Return the median of `costs`, with the sign test's interval, which assumes no distribution.

    With fewer than six `costs`, even their range has a confidence below 95%.
    """
    count = len(costs)
    lower_bounds = sorted(cost.value for cost in costs)
    upper_bounds = sorted(math.inf if cost.is_censored else cost.value for cost in costs)

    def average_order_statistics(*indices: int) -> Cost:
        is_censored = any(upper_bounds[index] > lower_bounds[index] for index in indices)
        return Cost(sum(lower_bounds[index] for index in indices) / len(indices), is_censored)

    tail_probabilities = 2 * bdtr(np.arange(count), count, 0.5)
    trimmed_count = max(int((tail_probabilities <= ALPHA).sum()) - 1, 0)
    return MedianCost(
        median=average_order_statistics((count - 1) // 2, count // 2),
        low=average_order_statistics(trimmed_count),
        high=average_order_statistics(count - 1 - trimmed_count),
        confidence=1 - float(tail_probabilities[trimmed_count]),
        reached_count=sum(not cost.is_censored for cost in costs),
    )
