"""Simulate whole studies, from the learning-rate search to the verdicts, and count the winners that they name.

A run answers a problem correctly when a sum is positive: the effect of its arm and learning rate, and normal terms for
the problem, its interactions with the arm and with the rate, the seed, and noise. The baseline procedure selects a rate
by one trial each, and tests only the difference at the selected rates.
"""

import argparse
import math
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from grpo_ext.report.learning_rates import Trial, TrialResult, search_learning_rates
from grpo_ext.report.statistics import compute_difference_interval
from grpo_ext.report.verdicts import Evidence, Outcome, assess_tuning, decide_outcome

_RATES = [1e-5, 3e-5, 1e-4]
_PROBLEM_EFFECT_STD, _INTERACTION_EFFECT_STD = 1.5, 0.2
_EFFECT_PER_POINT = 0.046  # the shift of the sum that gives one point of accuracy
_COLLAPSE_POINTS = 20


class Scenario(NamedTuple):
    """The conditions of a study. Its effects are in points of accuracy, near an accuracy of 50%."""

    drop: float  # the loss at half a decade from the best rate. It grows with the square of the distance
    seed_std: float = 2
    best_rates: tuple[float, float] = (2e-5, 5e-5)  # a study's best rate is log-uniform in this range
    collapse_probability: float = 0  # that a run scores `_COLLAPSE_POINTS` lower
    problem_count: int = 256  # in the validation split, and in the test split
    seed_count: int = 5


class _SimulatedArm:
    def __init__(self, scenario: Scenario, effects: np.ndarray, best_rate: float, rng: np.random.Generator) -> None:
        self._scenario, self._best_rate, self._rng = scenario, best_rate, rng
        self._effects = effects + rng.normal(0, _INTERACTION_EFFECT_STD, effects.shape)
        self._get_rate_effects = cache(lambda rate: rng.normal(0, _INTERACTION_EFFECT_STD, effects.shape))
        self._get_trial_result = cache(lambda trial: TrialResult(self._simulate_runs(trial.rate, 0, 1)[0], ""))
        self.get_test_scores = cache(lambda rate: self._simulate_runs(rate, 1, scenario.seed_count))

    def run_trials(self, batch: list[Trial]) -> list[TrialResult | None]:
        return list(map(self._get_trial_result, batch))

    def _simulate_runs(self, rate: float, split_index: int, run_count: int) -> np.ndarray:
        scenario, rng = self._scenario, self._rng
        points = rng.normal(
            -scenario.drop * (2 * math.log10(rate / self._best_rate)) ** 2, scenario.seed_std, run_count
        )
        points -= _COLLAPSE_POINTS * (rng.random(run_count) < scenario.collapse_probability)
        effects = (self._effects + self._get_rate_effects(rate))[split_index] + _EFFECT_PER_POINT * points[:, None]
        return (effects + rng.normal(size=effects.shape) > 0).astype(float)


def simulate_studies(scenario: Scenario, arm_count: int, gap: float, study_count: int) -> dict[str, float]:
    """Return how often each procedure names a winner, and the mean number of trials per arm.

    The first arm is `gap` points better than the others. If `gap` is 0, any winner counts; otherwise only a win of the
    first arm over the second does.
    """
    rng, rows = np.random.default_rng(0), []
    for _ in range(study_count):
        effects = rng.normal(0, _PROBLEM_EFFECT_STD, (2, scenario.problem_count))
        best_rate = math.exp(rng.uniform(*np.log(scenario.best_rates)))
        shifts = [gap * _EFFECT_PER_POINT] + [0.0] * (arm_count - 1)
        arms = [_SimulatedArm(scenario, effects + shift, best_rate, rng) for shift in shifts]
        row = []
        for is_baseline in (True, False):
            searches = [
                search_learning_rates(_RATES, len(_RATES) if is_baseline else None, arm.run_trials) for arm in arms
            ]
            scores = [arm.get_test_scores(trials.select_rate()) for arm, trials in zip(arms, searches, strict=True)]
            evidence = [
                Evidence(scenario.seed_count, True, None if is_baseline else assess_tuning(trials, arm_scores))
                for trials, arm_scores in zip(searches, scores, strict=True)
            ]
            order = sorted(range(arm_count), key=lambda index: -scores[index].mean())
            row.append(
                any(
                    decide_outcome(
                        evidence[first],
                        evidence[second],
                        compute_difference_interval(scores[first], scores[second], True, math.comb(arm_count, 2)),
                    )
                    is Outcome.BETTER
                    for first, second in ([(0, 1)] if gap else combinations(order, 2))
                )
            )
        rows.append([*row, np.mean([trials.trial_count for trials in searches])])
    return dict(zip(("baseline", "current", "trials"), np.mean(rows, axis=0), strict=True))


SCENARIOS = {
    "flat": Scenario(0),
    "broad": Scenario(3),
    "sharp": Scenario(10),
    "sharp, noisy seeds": Scenario(10, seed_std=5),
    "sharp, noisy seeds, 1,319 problems": Scenario(10, seed_std=5, problem_count=1319),
    "sharp, noisy seeds, three seeds": Scenario(10, seed_std=5, seed_count=3),
    "sharp, one run in five collapses": Scenario(10, collapse_probability=0.2),
    "broad, best rate outside the list": Scenario(3, best_rates=(1e-4, 1e-3)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000, help="for each false positive rate; power uses a quarter")
    options = parser.parse_args()
    cases = [(2, 0), (6, 0), (2, 10), (2, 20)]
    print("scenario", *(f"{arm_count} arms, gap {gap}" for arm_count, gap in cases), "trials per arm", sep=" | ")
    for name, scenario in SCENARIOS.items():
        results = [
            simulate_studies(scenario, arm_count, gap, options.studies // (4 if gap else 1)) for arm_count, gap in cases
        ]
        cells = [f"{result['current']:.1%} ({result['baseline']:.1%})" for result in results]
        print(name, *cells, f"{results[0]['trials']:.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
