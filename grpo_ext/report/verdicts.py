"""The verdict on the difference between two arms, which covers their seeds, problems and learning rates."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from grpo_ext.report.learning_rates import LearningRateTrials, estimate_prior_variance
from grpo_ext.report.statistics import Interval, RunVariance, compute_margin, estimate_run_variance


class Outcome(StrEnum):
    BETTER = "is better"
    NO_DIFFERENCE = "no detectable difference"
    UNRESOLVED_RATE = "learning rate unresolved: no verdict"
    NO_SIGNAL = "no learning signal: no verdict"
    ONE_SEED = "one seed: no verdict"


@dataclass
class Tuning:
    """An arm's learning-rate search, with the ties that remain once the variance between its seeds is known."""

    trials: LearningRateTrials
    variance: RunVariance  # of the score of one trial
    tied_rates: list[float]
    validation_key: object  # the validation scores of two arms are comparable only if their keys are equal

    @property
    def is_at_edge(self) -> bool:
        return self.trials.find_extension() is not None


class Evidence(NamedTuple):
    """What a verdict needs to know about one arm, other than its scores."""

    seed_count: int
    has_learning_signal: bool
    tuning: Tuning | None  # None if the learning rate was given


def assess_tuning(trials: LearningRateTrials, held_out_scores: np.ndarray, scorer_key: object = None) -> Tuning:
    """Return the ties among `trials`. `held_out_scores`, (seeds, problems), give a variance and select nothing."""
    has_one_seed = len(held_out_scores) == 1 and held_out_scores.size > 0
    estimate_prior = estimate_prior_variance if has_one_seed else estimate_run_variance
    prior = estimate_prior(held_out_scores, trials.problem_count or held_out_scores.shape[1])
    variance = trials.estimate_variance(prior)
    return Tuning(trials, variance, trials.find_tied_rates(variance), (scorer_key, trials.problems_digest))


def decide_outcome(first: Evidence, second: Evidence, interval: Interval) -> Outcome:
    """Return the outcome of `first` against `second`, given the `interval` of their difference on the test problems."""
    if not (first.has_learning_signal and second.has_learning_signal):
        return Outcome.NO_SIGNAL
    if min(first.seed_count, second.seed_count) < 2:
        return Outcome.ONE_SEED
    if not interval.low > 0:
        return Outcome.NO_DIFFERENCE
    return Outcome.BETTER if _wins_at_tied_rates(first.tuning, second.tuning) else Outcome.UNRESOLVED_RATE


def _wins_at_tied_rates(winner: Tuning | None, loser: Tuning | None) -> bool:
    """Return whether the validation trials confirm `winner` at the rates that have no test scores.

    All of the conditions must hold, so they need no correction for multiple comparisons.
    """
    if loser is not None and loser.is_at_edge and not loser.tied_rates:  # its score still rises at the edge
        return False
    if winner is None or loser is None or winner.validation_key != loser.validation_key:
        return not any(tuning.tied_rates for tuning in (winner, loser) if tuning)
    winner_means, loser_means = winner.trials.compute_means(), loser.trials.compute_means()
    winner_rate = winner.trials.select_rate()
    # A suboptimal rate of `loser` causes a false positive, so each of its tied rates needs a significance test.
    for rate in loser.tied_rates + ([loser.trials.select_rate()] if loser.is_at_edge else []):
        samples = [
            (winner.variance, len(winner.trials.get_candidate_scores()[winner_rate])),
            (loser.variance, len(loser.trials.get_candidate_scores()[rate])),
        ]
        if not winner_means[winner_rate] - loser_means[rate] > compute_margin(samples):
            return False
    # A suboptimal rate of `winner` only reduces the difference, so a higher mean is enough at its tied rates.
    return all(winner_means[rate] > max(loser_means.values()) for rate in winner.tied_rates)
