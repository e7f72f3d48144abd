"""Intervals for scores of shape (seeds, problems), in which seeds and problems are both samples.

The variance is that of a crossed random-effects model, and the quantile is Student's. docs/comparison.md has the
formulas and their measured coverage.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

ALPHA = 0.05
POWER = 0.8
MAX_SEED_COUNT, _MAX_PROBLEM_COUNT = 1000, 10**6  # the largest sample sizes that are suggested


class Interval(NamedTuple):
    value: float
    low: float  # `low` and `high` are NaN if there are too few samples to estimate a variance
    high: float


class RunVariance(NamedTuple):
    """An estimate of the variance, between seeds, of a run's mean score on fixed problems."""

    value: float
    dof: int


class SampleSize(NamedTuple):
    seed_count: int  # in each arm
    problem_count: int


def compute_mean_interval(scores: np.ndarray, is_fraction: bool) -> Interval:
    """Return the mean of `scores` and its confidence interval. With one seed, it covers only the choice of problems.

    If `is_fraction`, this is a Wilson interval, which stays between 0 and 1.
    """
    mean = float(scores.mean())
    variance, quantile = _estimate_variance_and_quantile([scores], scores.mean(axis=0), ALPHA)
    problem_count = scores.shape[1]
    if not is_fraction or (variance == 0 and problem_count == 1):
        return _make_symmetric_interval(mean, quantile * math.sqrt(variance))
    # The number of Bernoulli trials whose mean would have this variance.
    effective_sample_size = mean * (1 - mean) / variance if variance > 1e-12 else problem_count
    k = quantile**2 / max(effective_sample_size, 1e-9)
    _, low, high = _make_symmetric_interval(
        (mean + k / 2) / (1 + k), math.sqrt(k * mean * (1 - mean) + k**2 / 4) / (1 + k)
    )
    return Interval(mean, *np.clip([low, high], 0, 1).tolist())


def compute_difference_interval(
    first: np.ndarray, second: np.ndarray, is_fraction: bool, comparison_count: int = 1
) -> Interval:
    """Return the interval of the mean of `first - second`, paired by problem.

    It is Bonferroni-corrected for `comparison_count` comparisons.
    """
    by_problem = first.mean(axis=0) - second.mean(axis=0)
    variance, quantile = _estimate_variance_and_quantile([first, second], by_problem, ALPHA / comparison_count)
    if is_fraction and len(by_problem) > 1:  # a sample variance of 0 does not prove a true variance of 0
        variance = max(variance, len(by_problem) ** -2)
    interval = _make_symmetric_interval(float(by_problem.mean()), quantile * math.sqrt(variance))
    return Interval(*np.clip(interval, -1, 1).tolist()) if is_fraction else interval


def estimate_sample_size(
    first: np.ndarray, second: np.ndarray, gap: float, is_fraction: bool, comparison_count: int = 1
) -> SampleSize | None:
    """Return the fewest seeds with which `compute_difference_interval` detects a true `gap` with probability `POWER`.

    If `MAX_SEED_COUNT` seeds are too few, return the fewest problems for that many seeds, or None if none are enough.
    """
    alpha, current_count = ALPHA / comparison_count, first.shape[1]
    run_variances, interaction = [], _estimate_problem_variance(first.mean(axis=0) - second.mean(axis=0))
    for scores in (first, second):
        seed_variance, residual, _ = _estimate_seed_variances(scores)
        run_variances.append((seed_variance * len(scores), residual * len(scores)))
        interaction = max(interaction - residual, 0.0)

    def has_power(seed_count: int, problem_count: int) -> bool:
        scale = current_count / problem_count
        components = [(seed / seed_count, rest * scale / seed_count, seed_count - 1) for seed, rest in run_variances]
        variance = interaction * scale + sum(seed + rest for seed, rest, _ in components)
        dof = _estimate_dof(components, variance, problem_count, alpha)
        standard_error = max(math.sqrt(variance), 1 / problem_count if is_fraction else 0.0)
        return bool(gap >= (stdtrit(dof, 1 - alpha / 2) + stdtrit(dof, POWER)) * standard_error)

    seed_count = bisect_left(range(MAX_SEED_COUNT + 1), True, lo=2, key=lambda count: has_power(count, current_count))
    if seed_count <= MAX_SEED_COUNT:
        return SampleSize(seed_count, current_count)
    problem_count = bisect_left(
        range(_MAX_PROBLEM_COUNT), True, lo=current_count, key=lambda count: has_power(MAX_SEED_COUNT, count)
    )
    return SampleSize(MAX_SEED_COUNT, problem_count) if problem_count < _MAX_PROBLEM_COUNT else None


def estimate_run_variance(scores: np.ndarray, problem_count: int) -> RunVariance:
    """Return the variance of one more run's mean score on `problem_count` problems like those of `scores`."""
    if len(scores) < 2 or not scores.size:
        return RunVariance(0.0, 0)
    seed_variance, residual_variance, dof = _estimate_seed_variances(scores)
    return RunVariance(len(scores) * (seed_variance + residual_variance * scores.shape[1] / problem_count), dof)


def pool_variances(variances: list[RunVariance]) -> RunVariance:
    dof = sum(variance.dof for variance in variances)
    return RunVariance(sum(variance.value * variance.dof for variance in variances) / max(dof, 1), dof)


def compute_margin(samples: list[tuple[RunVariance, int]]) -> float:
    """Return the smallest significant difference between two means, each given as a variance and a number of runs."""
    dof = min(variance.dof for variance, _ in samples)
    standard_error = math.sqrt(sum(variance.value / run_count for variance, run_count in samples))
    return float(stdtrit(dof, 1 - ALPHA / 2)) * standard_error if dof else math.inf


def _estimate_variance_and_quantile(
    group_scores: list[np.ndarray], by_problem: np.ndarray, alpha: float
) -> tuple[float, float]:
    """Return the variance of the mean of `by_problem`, and Student's quantile for a two-sided level `alpha`."""
    problem_count = len(by_problem)
    components = [_estimate_seed_variances(scores) for scores in group_scores if len(scores) > 1]
    if problem_count == 1 and not components:
        return 0.0, math.nan
    variance = sum(seed_component for seed_component, _, _ in components) + _estimate_problem_variance(by_problem)
    return variance, float(stdtrit(_estimate_dof(components, variance, problem_count, alpha), 1 - alpha / 2))


def _estimate_problem_variance(by_problem: np.ndarray) -> float:
    return float(by_problem.var(ddof=1)) / len(by_problem) if len(by_problem) > 1 else 0.0


def _estimate_dof(
    components: list[tuple[float, float, int]], variance: float, problem_count: int, alpha: float
) -> float:
    """Return the degrees of freedom of `variance`. `components` has each group's `_estimate_seed_variances`."""
    seed_variance = sum(seed_component for seed_component, _, _ in components)
    totals = [
        (seed_component + residual, dof)
        for seed_component, residual, dof in components
        if seed_component + residual > 0
    ]
    if not totals:
        return max(problem_count - 1, 1)
    seed_dof = sum(total for total, _ in totals) ** 2 / sum(total**2 / dof for total, dof in totals)
    # When a few seeds agree by chance, their variance is mistaken for residual variance. The smaller `alpha` is, the
    # more of the residual is therefore attributed to the seeds: a quarter at 5%, and nearly all of it below 1%.
    hidden_seed_variance = (1 - 0.75 * alpha / ALPHA) * sum(residual for _, residual, _ in components)
    seed_fraction = (
        1.0 if seed_variance + hidden_seed_variance >= variance else (seed_variance + hidden_seed_variance) / variance
    )
    return 1 / (seed_fraction / seed_dof + (1 - seed_fraction) / max(problem_count - 1, 1))


def _estimate_seed_variances(scores: np.ndarray) -> tuple[float, float, int]:
    """Return the seed and residual components of the variance of the mean of `scores`, and the degrees of freedom."""
    seed_count, problem_count = scores.shape
    residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
    residual_variance = float((residuals**2).sum()) / max((seed_count - 1) * (problem_count - 1), 1) / scores.size
    seed_variance = max(float(scores.mean(axis=1).var(ddof=1)) / seed_count - residual_variance, 0.0)
    return seed_variance, residual_variance, seed_count - 1


def _make_symmetric_interval(center: float, half_width: float) -> Interval:
    return Interval(center, center - half_width, center + half_width)
