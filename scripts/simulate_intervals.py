"""Simulate the coverage of the comparison's confidence intervals, and the false positive rate on identical groups.

A run answers a problem correctly when the sum of four normal terms is positive: a problem effect, a group-problem
interaction, a seed effect and noise. Every group's true accuracy is 50%.
"""

import argparse
from itertools import combinations

import numpy as np

from grpo_ext.report.statistics import Interval, compute_difference_interval, compute_mean_interval

_PROBLEM_EFFECT_STD, _INTERACTION_EFFECT_STD = 1.5, 0.3
_SEED_EFFECT_STD_PER_POINT = 0.046  # the standard deviation of the seed effect that gives one point of accuracy


def simulate_coverage(problem_count: int, seed_stds: list[float], seeds: int, trials: int) -> dict[str, float]:
    """Return the coverage and false positive rates.

    `seed_stds` has each group's standard deviation between seeds, in points of accuracy.
    """
    rng, rows = np.random.default_rng(0), []

    def simulate_group(problem_effects: np.ndarray, seed_std: float) -> np.ndarray:
        seed_effects = rng.normal(0, seed_std * _SEED_EFFECT_STD_PER_POINT, (seeds, 1))
        interaction = rng.normal(0, _INTERACTION_EFFECT_STD, problem_count)
        noise = rng.normal(size=(seeds, problem_count))
        return (problem_effects + interaction + seed_effects + noise > 0).astype(float)

    def contains_value(interval: Interval, value: float) -> bool:
        return interval.low <= value <= interval.high

    for _ in range(trials):
        problem_effects = rng.normal(0, _PROBLEM_EFFECT_STD, problem_count)
        groups = [simulate_group(problem_effects, seed_std) for seed_std in seed_stds]
        pairs = list(combinations(groups, 2))
        has_false_positive = any(
            not contains_value(compute_difference_interval(*pair, True, len(pairs)), 0) for pair in pairs
        )
        mean_covered = contains_value(compute_mean_interval(groups[0], True), 0.5)
        difference_covered = contains_value(compute_difference_interval(*pairs[0], True), 0)
        rows.append([mean_covered, difference_covered, has_false_positive])
    return dict(zip(("mean covered", "difference covered", "any pair called"), np.mean(rows, axis=0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=2000)
    options = parser.parse_args()
    for problem_count in (30, 256, 1319):
        for seed_stds in ([0.0] * 6, [2.0] * 6, [5.0] * 6, [5.0, 1.0] * 3):
            rates = simulate_coverage(problem_count, seed_stds, options.seeds, options.trials)
            summary = ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items())
            print(f"{problem_count} problems, seed standard deviations {sorted(set(seed_stds))}: {summary}", flush=True)


if __name__ == "__main__":
    main()
