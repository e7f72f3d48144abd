"""The rule that selects a learning rate from validation trials. `launch/learning_rate_search.py` trains them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np

from grpo_ext.report.statistics import RunVariance, compute_margin, pool_variances

EXTRA_TRIAL_COUNT = 4  # by default, a search may run this many trials after the first of each listed rate
_MIN_EXTENSION_FACTOR, _MAX_EXTENSION_FACTOR = 2, 10
_PRIOR_DOF = 2  # the weight of the assumed variance of a trial, in degrees of freedom


class Trial(NamedTuple):
    rate: float
    seed_index: int


class TrialResult(NamedTuple):
    problem_scores: np.ndarray
    problems_digest: str


def format_rate(rate: float) -> str:
    return f"{rate:.10g}"


@dataclass
class LearningRateTrials:
    """The validation scores of a search."""

    listed_rates: list[float]  # in ascending order
    scores: dict[float, list[float | None]] = field(default_factory=dict)  # one per seed; None if the trial failed
    problem_count: int = 0  # 0 if it was not recorded
    problems_digest: str = ""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self | None:
        """Return the trials that a run's `config` records. With only `learning_rate_scores`, each rate had one."""
        if record := config.get("learning_rate_trials"):
            return cls(**record | {"scores": {float(name): scores for name, scores in record["scores"].items()}})
        scores = {float(name): [score] for name, score in (config.get("learning_rate_scores") or {}).items()}
        return cls(sorted(scores), scores) if scores else None

    def to_config(self) -> dict[str, Any]:
        rates, means = sorted(self.scores), self.compute_means()
        return {
            "learning_rate_scores": {format_rate(rate): means.get(rate) for rate in rates},
            "learning_rate_trials": vars(self) | {"scores": {format_rate(rate): self.scores[rate] for rate in rates}},
        }

    @property
    def trial_count(self) -> int:
        return sum(map(len, self.scores.values()))

    def get_candidate_scores(self) -> dict[float, list[float]]:
        """Return the scores of the rates with the lowest fraction of failed trials, in ascending order of rate."""
        finished = {rate: [score for score in scores if score is not None] for rate, scores in self.scores.items()}
        fractions = {rate: len(finished[rate]) / len(self.scores[rate]) for rate in sorted(finished) if finished[rate]}
        return {rate: finished[rate] for rate, fraction in fractions.items() if fraction == max(fractions.values())}

    def compute_means(self) -> dict[float, float]:
        return {rate: fmean(scores) for rate, scores in self.get_candidate_scores().items()}

    def select_rate(self) -> float:
        """Return the rate with the highest mean score, or the lowest of several such rates."""
        means = self.compute_means()
        return max(means, key=means.__getitem__)

    def estimate_variance(self, prior: RunVariance) -> RunVariance:
        """Return the variance of a trial's score, pooled from `prior` and the rates that have several trials."""
        repeated = [scores for scores in self.get_candidate_scores().values() if len(scores) > 1]
        return pool_variances([prior, *(RunVariance(np.var(each, ddof=1), len(each) - 1) for each in repeated)])

    def find_tied_rates(self, variance: RunVariance) -> list[float]:
        """Return the other rates that are not significantly worse than the selected rate, best first."""
        best, means, scores = self.select_rate(), self.compute_means(), self.get_candidate_scores()
        return [
            rate
            for rate in sorted(means.keys() - {best}, key=lambda rate: (-means[rate], rate))
            if means[best] - means[rate]
            <= compute_margin([(variance, len(scores[best])), (variance, len(scores[rate]))])
        ]

    def find_extension(self) -> float | None:
        """Return the next rate beyond the selected one, if that is the lowest or highest rate tried and scored best."""
        best, means, listed = self.select_rate(), self.compute_means(), self.listed_rates
        if best == 0 or min(self.scores) < best < max(self.scores) or list(means.values()).count(means[best]) > 1:
            return None
        is_highest = best == max(self.scores)
        low, high = listed[-2:] if is_highest else listed[:2]
        factor = min(max(high / low if low else math.inf, _MIN_EXTENSION_FACTOR), _MAX_EXTENSION_FACTOR)
        return float(f"{best * factor if is_highest else best / factor:.1g}")


def estimate_prior_variance(scores: np.ndarray, problem_count: int) -> RunVariance:
    """Return the sampling variance of a mean of `problem_count` scores, which is assumed until several seeds exist."""
    return RunVariance(float(scores.var()) / problem_count, _PRIOR_DOF)


def get_trial_limit(rates: list[float], max_trials: int | None) -> int:
    return max_trials or len(rates) + EXTRA_TRIAL_COUNT


def search_learning_rates(
    rates: list[float], max_trials: int | None, run_trials: Callable[[list[Trial]], list[TrialResult | None]]
) -> LearningRateTrials:
    """Call `run_trials` with one round of trials at a time, until one rate is best or `max_trials` have run.

    A round depends only on the earlier results, so a repeated search asks for the same trials.
    """
    trials, priors = LearningRateTrials(rates), []
    next_rates = rates
    while next_rates := next_rates[: get_trial_limit(rates, max_trials) - trials.trial_count]:
        batch = [Trial(rate, len(trials.scores.setdefault(rate, []))) for rate in next_rates]
        for trial, result in zip(batch, run_trials(batch), strict=True):
            trials.scores[trial.rate].append(None if result is None else float(result.problem_scores.mean()))
            if result is not None:
                trials.problem_count, trials.problems_digest = len(result.problem_scores), result.problems_digest
                priors.append(estimate_prior_variance(result.problem_scores, trials.problem_count))
        if not priors:
            break
        next_rates = _plan_round(trials, max(priors))
    return trials


def _plan_round(trials: LearningRateTrials, prior: RunVariance) -> list[float]:
    """Return a rate that extends the grid, or else those of the best and tied rates that have the fewest trials."""
    if (extension := trials.find_extension()) is not None:
        return [extension]
    if not (tied_rates := trials.find_tied_rates(trials.estimate_variance(prior))):
        return []
    counts = {rate: len(trials.scores[rate]) for rate in (trials.select_rate(), *tied_rates)}
    return [rate for rate, count in counts.items() if count == min(counts.values())]
